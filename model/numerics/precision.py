"""When float32 is too coarse for a corpus's positions."""

import warnings
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from sharedparts.model.corpus import Corpus


def needs_float64(positions: ArrayLike, spread: Any) -> bool:
    """Whether the origin is far off (map coordinates), or determinants would leave the range."""
    furthest = np.abs(np.asarray(positions)).max(initial=0)
    return bool(furthest > 100 * float(spread) or not 1e-3 < float(spread) < 1e4)


def float64_is_on() -> bool:
    return jax.dtypes.canonicalize_dtype(float) == np.float64


def precision(float64: bool) -> AbstractContextManager[None]:
    """Switch this thread to float64 or float32 for a while."""
    return jax.enable_x64(bool(float64))


def warn_if_too_coarse(corpus: Corpus) -> None:
    if isinstance(corpus.positions, jax.core.Tracer):
        return
    if not float64_is_on() and needs_float64(corpus.positions, corpus.spread):
        warnings.warn(
            "float32 is too coarse for these positions. Centre and rescale them, or call "
            "numpyro.enable_x64() first.",
            stacklevel=3,
        )
