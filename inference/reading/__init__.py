"""From a model function to its `Structure`."""

from sharedparts.inference.reading.reader import UnsupportedModelError, read_structure

__all__ = ["UnsupportedModelError", "read_structure"]
