"""Drawn toys: data that needs no download."""

from sharedparts.toys.pictures import draw_toys

__all__ = ["draw_toys"]
