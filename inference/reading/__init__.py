"""Reading a model: analysing its traced program to find its `Structure`.

Reading finds which sites are conjugate, which symmetries the model has, how each site should be
updated, and how new images can be scored. `read_structure` is the entry point.
"""

from sharedparts.inference.reading.reader import read_structure
from sharedparts.model.tracing import UnsupportedModelError

__all__ = ["UnsupportedModelError", "read_structure"]
