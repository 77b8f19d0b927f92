"""Summaries of a posterior that do not depend on how its parts are numbered."""

import warnings
from typing import Protocol

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Int
from scipy.special import entr

from sharedparts.inference.posterior.datatree import (
    parameters_in,
    sites_in,
    structure_of_tree,
    variable_names,
)
from sharedparts.inference.posterior.modes import best_chain, in_different_modes, is_refined
from sharedparts.inference.start.optima import MINOR_SHARE
from sharedparts.model.call import Draw
from sharedparts.model.structure import Structure

_MOST_SITES_SHOWN = 6


class HasPosterior(Protocol):
    """A fitted estimator, or any other object that holds its draws in `posterior_`."""

    @property
    def posterior_(self) -> xr.DataTree: ...


def tree_of(run: HasPosterior | xr.DataTree) -> xr.DataTree:
    return run if isinstance(run, xr.DataTree) else run.posterior_


def parts_in_use(run: HasPosterior | xr.DataTree, min_share: float | None = None) -> pd.Series:
    """Estimate the posterior distribution of the number of parts that the data use.

    Fit the model with more parts than you expect and a small α, such as 0.01, so that the parts
    which are not needed become empty. If the chains are in different modes, the fraction of draws
    in each mode is not a posterior probability. The function then warns, and describes only the
    best chain. It also warns if most draws use every part.

    Args:
        run: A fitted estimator, or a tree from `to_arviz`.
        min_share: The smallest weight, averaged over the categories, at which a part counts as in
            use. The default is `0.1 / num_parts`.

    Returns:
        A pandas Series of probabilities, indexed by the number of parts.

    Example:
        Let the data choose among up to 12 parts::

            mcmc.run(key, corpus, num_parts=12, priors=Priors(alpha=0.01))
            parts_in_use(to_arviz(mcmc))
    """
    tree = tree_of(run)
    counts, limit = counts_in_use(tree, min_share)
    name = "probability within one mode" if is_refined(tree) else "probability"
    if in_different_modes(tree) or _differ_between_chains(counts):
        usual = ", ".join(str(np.bincount(each).argmax()) for each in counts)
        counts, name = counts[best := best_chain(tree)], "probability within one mode"
        warnings.warn(
            f"The chains are in different modes, and mostly use {usual} parts respectively. The "
            f"result describes only chain {best}, which fits best, and not the whole posterior.",
            stacklevel=2,
        )
    if np.mean(counts == limit) > 0.5:
        warnings.warn(
            f"All {limit} parts are in use, so the data may hold more. Raise num_parts or lower α.",
            stacklevel=2,
        )
    found = pd.Series(counts.ravel(), name="parts").value_counts(normalize=True)
    return found.sort_index().rename(name)


def _differ_between_chains(counts: Int[np.ndarray, "chain draw"]) -> bool:
    """Whether two chains' distributions of the count overlap by less than half."""
    shares = np.array([np.bincount(each, minlength=counts.max() + 1) for each in counts])
    return bool(np.minimum(shares, shares[:, None]).sum(axis=-1).min() < counts.shape[1] / 2)


def counts_in_use(
    tree: xr.DataTree, min_share: float | None = None
) -> tuple[Int[np.ndarray, "chain draw"], int]:
    """Return the number of parts in use at each draw, and the largest possible number."""
    if min_share is not None and not 0 < min_share < 1:
        raise ValueError(f"min_share must be a share between 0 and 1, not {min_share}.")
    structure = structure_of_tree(tree)
    if (weights := parameters_in(tree, structure).part_weights) is None:
        raise ValueError(
            "This run has no draws of the parts' weights, which are needed to count the parts in "
            "use."
        )
    shares = weights if structure.unshared else weights.mean(axis=2, keepdims=True)
    used = shares >= (min_share or MINOR_SHARE / weights.shape[-1])
    return used.sum(axis=(2, 3)), used[0, 0].size


def category_summaries(tree: xr.DataTree, structure: Structure) -> Draw:
    """Compute the entropy of each category's words and the spread of its parts' means, per draw."""
    parameters, found = parameters_in(tree, structure), {}
    if parameters.part_weights is None or structure.weights_by_image:
        return {}
    weights = parameters.part_weights[..., None, :]
    weights = weights / weights.sum(axis=-1, keepdims=True)  # Clutter has the rest.
    if parameters.word_probs is not None:
        found["word_entropy"] = entr(weights @ parameters.word_probs).sum(axis=(-2, -1))
    if parameters.part_mean is not None and weights.shape[-1] > 1:
        offsets = parameters.part_mean - weights @ parameters.part_mean
        squares = weights @ (offsets**2).sum(axis=-1, keepdims=True)
        found["spread_of_parts"] = np.sqrt(squares[..., 0, 0])
    return found


def with_overview(tree: xr.DataTree) -> xr.DataTree:
    """Add the group `overview`, which holds a few scalars per draw for a readable trace plot."""
    structure, posterior = structure_of_tree(tree), tree["posterior"].to_dataset()
    stats = tree["sample_stats"].to_dataset()
    fits = [name for name in ("log_joint", "lp", "feature_log_likelihood") if name in stats]
    found = {name: stats[name].sel(draw=posterior["draw"]).values for name in fits}
    found |= {name: x.mean(axis=2) for name, x in category_summaries(tree, structure).items()}
    scalars = [(name, x) for name, x in sites_in(tree, structure).items() if x.ndim == 2]
    found |= {variable_names(structure.dims)[name]: x for name, x in scalars[:_MOST_SITES_SHOWN]}
    coords = {name: posterior[name] for name in ("chain", "draw")}
    tree["overview"] = xr.Dataset({n: (("chain", "draw"), x) for n, x in found.items()}, coords)
    return tree
