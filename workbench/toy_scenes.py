"""The public home of `draw_scenes`."""

from sharedparts.toys.scenes import draw_scenes

__all__ = ["draw_scenes"]
