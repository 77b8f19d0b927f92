"""Boxes around the objects in cluttered photos."""
