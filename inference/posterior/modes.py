"""Ranking the chains by their fit, and detecting chains that are in different modes.

Chains are ranked by their log likelihood with the assignments summed out. The log joint density
would favour a mode whose assignments are nearly certain, although such a mode need not hold more
posterior mass. A *refined* run is one whose chains were all restarted from the best chain of an
earlier run of independent chains.
"""

import numpy as np
import xarray as xr
from jaxtyping import Float

from sharedparts.inference.posterior.datatree import disputed_parts

# The group of a refined run that describes the independent chains from which it came.
INDEPENDENT = "independent_chains"
# On a large corpus R-hat detects gaps that are far too small to matter. This gap in log likelihood
# between chains, in nats per feature, is the practical limit.
LARGEST_GAP = 0.03

_HOPELESS_R_HAT = 1.5
_FIT = "feature_log_likelihood"


def nats_behind(tree: xr.DataTree) -> Float[np.ndarray, " chain"]:
    """Return the number of nats by which each chain's mean log likelihood is below the best.

    The mean is over the second half of the draws. If the run has no log likelihood, its log density
    is used instead. If it has neither, the result is NaN.
    """
    stats = tree["sample_stats"].to_dataset()
    name = next((name for name in (_FIT, "log_joint", "lp") if name in stats), None)
    if name is None:
        return np.full(tree["posterior"].sizes["chain"], np.nan)
    fits = stats[name].sel(draw=tree["posterior"]["draw"]).values.astype(float)
    means = fits[:, fits.shape[1] // 2 :].mean(axis=1) * stats[name].attrs.get("num_features", 1)
    finite = np.isfinite(means)
    return np.where(finite, means[finite].max(initial=-np.inf) - np.where(finite, means, 0), np.inf)


def best_chain(tree: xr.DataTree) -> int:
    """Return the index of the chain that fits best, or 0 if the chains cannot be ranked."""
    return int(np.argmin(nats_behind(tree))) if "posterior" in tree.children else 0


def drift_and_gap(tree: xr.DataTree) -> tuple[float, float]:
    """Return two differences in mean log likelihood, in nats per feature.

    The drift is the largest difference between the two halves of a chain. The gap is the largest
    difference between two chains.
    """
    if _FIT not in (stats := tree["sample_stats"].to_dataset()):
        return np.nan, np.nan
    fit = stats[_FIT].dropna("draw", how="all").values
    if fit.shape[1] < 2:
        return np.nan, np.nan
    first, second = (half.mean(axis=1) for half in np.array_split(fit, 2, axis=1))
    return float(np.abs(second - first).max()), float(np.ptp(fit.mean(axis=1)))


def in_different_modes(tree: xr.DataTree) -> bool:
    """Whether the chains have different parts, or clearly different fits."""
    return bool(disputed_parts(tree).any()) or drift_and_gap(tree)[1] >= LARGEST_GAP


def have_parted(tree: xr.DataTree, r_hat: float) -> bool:
    """Whether the chains are in different modes, or so far apart by R-hat that they might be."""
    return in_different_modes(tree) or bool(r_hat > _HOPELESS_R_HAT)


def is_refined(tree: xr.DataTree) -> bool:
    return INDEPENDENT in tree.children


def independent_chains(tree: xr.DataTree) -> xr.Dataset:
    """Summarise the independent chains: the run's own, or those from which it was refined.

    Returns:
        A dataset with `nats_behind` for each chain, and `other_modes`, which says whether the
        chains were in different modes. If their parts were matched, it also has `agreement`,
        `agreed` and `minor` for each part.
    """
    if is_refined(tree):
        return tree[INDEPENDENT].to_dataset()
    behind = xr.DataArray(nats_behind(tree), dims="independent_chain")
    found = {"nats_behind": behind, "other_modes": in_different_modes(tree)}
    if "alignment" not in tree.children:
        return xr.Dataset(found)
    return tree["alignment"].to_dataset()[["agreement", "agreed", "minor"]].assign(found)
