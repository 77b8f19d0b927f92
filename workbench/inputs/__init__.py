"""Turning what a user passes as data into a corpus."""
