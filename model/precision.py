"""When float32 is too coarse for a corpus's positions."""

import warnings

import jax
import numpy as np

from sharedparts.model.corpus import Corpus


def needs_float64(corpus: Corpus) -> bool:
    """Whether the origin is far off (map coordinates), or determinants would leave the range."""
    spread, furthest = float(corpus.spread), np.abs(np.asarray(corpus.positions)).max(initial=0)
    return bool(furthest > 100 * spread or not 1e-3 < spread < 1e4)


def warn_if_too_coarse(corpus: Corpus) -> None:
    if not jax.config.jax_enable_x64 and needs_float64(corpus):  # type: ignore[attr-defined]
        warnings.warn(
            "float32 is too coarse for these positions. Centre and rescale them, or call "
            "numpyro.enable_x64() first.",
            stacklevel=3,
        )
