"""The search for a starting point. `first_assignments` chooses among the methods."""
