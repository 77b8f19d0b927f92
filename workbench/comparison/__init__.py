"""Comparing algorithms, priors or models on the same held-out images."""

from sharedparts.comparison.table import compare

__all__ = ["compare"]
