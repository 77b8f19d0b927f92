"""From a model's program to its `Structure`."""

from sharedparts.inference.reading.reader import read_structure
from sharedparts.model.tracing import UnsupportedModelError

__all__ = ["UnsupportedModelError", "read_structure"]
