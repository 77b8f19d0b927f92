"""Algorithms, priors or models side by side, on the same held-out images."""

from sharedparts.comparison.table import compare

__all__ = ["compare"]
