"""The search for a starting point."""
