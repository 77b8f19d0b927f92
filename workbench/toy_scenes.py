"""The public home of `draw_scenes` and `draw_landscapes`."""

from sharedparts.toys.landscapes import draw_landscapes
from sharedparts.toys.scenes import draw_scenes

__all__ = ["draw_landscapes", "draw_scenes"]
