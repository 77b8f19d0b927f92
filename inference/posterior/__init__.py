"""Relabelling, output for ArviZ, and the diagnosis."""
