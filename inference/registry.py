"""The registry of inference algorithms, from which the estimator chooses one by name."""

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
    """Make an inference algorithm available by name to the estimator and to `compare`.

    The kernel's state must be a pytree of arrays with a field `rng_key`. The kernel may set
    `approximate = True` to tell the diagnostics that it is not exact, and `needs_float64 = True` to
    be run in double precision.

    Args:
        name: The name to pass as `inference`. Registering a name again replaces its algorithm.
        algorithm: A function from a model to an `MCMCKernel`, such as a kernel's class.

    Raises:
        ValueError: If the name is that of a built-in algorithm, or is "auto".
        TypeError: If the algorithm is not callable.

    Example:
        Use NumPyro's NUTS with short trajectories::

            register("shallow-nuts", lambda model: NUTS(model, max_tree_depth=4))
            run = SharedParts(4, inference="shallow-nuts").fit(corpus)
    """
    if name in _BUILT_IN:
        raise ValueError(f"{name!r} is a built-in algorithm. Choose another name.")
    if not callable(algorithm):
        raise TypeError("An algorithm is a function from a model to a kernel, such as NUTS itself.")
    _ALGORITHMS[name] = algorithm


def algorithms() -> dict[str, Algorithm]:
    """List the built-in and registered algorithms.

    Returns:
        A new dictionary from each algorithm's name to the function that makes its kernel.

    >>> list(algorithms())[:5]
    ['gibbs-em', 'collapsed', 'blocked', 'nuts', 'svi']
    """
    return dict(_ALGORITHMS)


def resolved(name: str, structure: Structure, is_table: bool) -> str:
    """Replace "auto" by the exact "blocked", or by "gibbs-em" for the paper's model of photos."""
    if name != "auto":
        return name
    return "gibbs-em" if structure.conjugate and not is_table else "blocked"
