"""Inference algorithms by name."""

from collections.abc import Callable

from numpyro.infer.mcmc import MCMCKernel

from sharedparts.inference.gibbs.blocked import BlockedGibbs
from sharedparts.inference.gibbs.collapsed import CollapsedGibbs
from sharedparts.inference.gibbs.gibbs_em import CollapsedGibbsEM
from sharedparts.inference.gradient.nuts import TunedNUTS
from sharedparts.inference.gradient.svi import MeanFieldSVI
from sharedparts.model.call import Model
from sharedparts.model.structure import Structure

Algorithm = Callable[[Model], MCMCKernel]

_ALGORITHMS: dict[str, Algorithm] = {
    "gibbs-em": CollapsedGibbsEM,
    "collapsed": CollapsedGibbs,
    "blocked": BlockedGibbs,
    "nuts": TunedNUTS,
    "svi": MeanFieldSVI,
}
_BUILT_IN = frozenset({*_ALGORITHMS, "auto"})


def register(name: str, algorithm: Algorithm) -> None:
    """Name a function from a model to an `MCMCKernel`, for the estimator and `compare` to use.

    A kernel may set `approximate = True` for the diagnosis, or `needs_float64 = True`.
    """
    if name in _BUILT_IN:
        raise ValueError(f"{name!r} is a built-in algorithm. Choose another name.")
    if not callable(algorithm):
        raise TypeError("An algorithm is a function from a model to a kernel, such as NUTS itself.")
    _ALGORITHMS[name] = algorithm


def algorithms() -> dict[str, Algorithm]:
    """Every registered algorithm.

    >>> list(algorithms())[:5]
    ['gibbs-em', 'collapsed', 'blocked', 'nuts', 'svi']
    """
    return dict(_ALGORITHMS)


def resolved(name: str, structure: Structure) -> str:
    """The name "auto" is the paper's sampler where that can run, and otherwise the blocked one."""
    if name != "auto":
        return name
    return "gibbs-em" if structure.conjugate else "blocked"
