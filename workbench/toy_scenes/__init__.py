"""Drawn scenes with boxes or masks, which need no download."""

from sharedparts.toy_scenes.landscapes import draw_landscapes
from sharedparts.toy_scenes.scenes import draw_scenes

__all__ = ["draw_landscapes", "draw_scenes"]
