"""Whether to believe a run, in plain words."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import xarray as xr
from arviz_stats.base import array_stats
from numpy.typing import NDArray
from scipy.special import entr

from sharedparts.inference.posterior.datatree import disputed_parts, parameters_in, sites_in
from sharedparts.inference.reading.released import structure_of_tree
from sharedparts.model.parameters import Parameters
from sharedparts.model.structure import Structure

Verdict = Literal["converged", "converged on predictions", "not converged"]

_MOST_R_HAT = 1.05
_MOST_PART_R_HAT = 1.1  # Looser, because it is the worst of many.
_FEWEST_DRAWS = 20
# On a large corpus R-hat detects gaps that are far too small to matter. These gaps in log
# likelihood, in nats a feature, are the practical limits within a chain and between chains.
_MOST_DRIFT, _MOST_GAP = 0.01, 0.03


@dataclass(frozen=True)
class Diagnosis:
    """A verdict with its grounds. `str` gives the message.

    Attributes:
        r_hat: The largest R-hat among summaries that do not depend on the parts' numbers.
        ess_bulk: The smallest bulk effective sample size among those.
        ess_tail: The smallest tail effective sample size among those.
        part_r_hat: The largest R-hat among a few summaries of each part.
        disputed_parts: How many parts the chains do not agree on.
    """

    verdict: Verdict
    message: str
    approximate: bool
    r_hat: float = np.nan
    ess_bulk: float = np.nan
    ess_tail: float = np.nan
    part_r_hat: float = np.nan
    disputed_parts: int = 0
    divergences: int = 0

    def __str__(self) -> str:
        return self.message


def diagnose(tree: xr.DataTree) -> Diagnosis:
    """Judge the output of `to_arviz`, or a run's `posterior_`."""
    posterior = tree["posterior"].to_dataset()
    stats = tree["sample_stats"].to_dataset()
    approximate = bool(tree.attrs.get("approximate", False))
    structure, notes = structure_of_tree(tree), []
    if not structure.relabels:
        notes.append(
            "The parts keep their numbers as sampled, since the model may tell them apart."
        )
    if approximate:
        notes.append(
            f"{tree.attrs['algorithm']} is approximate: for exact draws, use the collapsed or "
            "blocked sampler."
        )
    if posterior.sizes["chain"] == 1:
        notes.append("One chain cannot reveal other modes. Run at least two.")
    divergences = int(stats["diverging"].sum()) if "diverging" in stats else 0
    if (num_draws := posterior.sizes["draw"]) < _FEWEST_DRAWS:
        text = f"Not converged: {num_draws} draws are too few to judge. Take at least 100."
        return Diagnosis(
            "not converged", " ".join([text, *notes]), approximate, divergences=divergences
        )

    stats = stats.sel(draw=posterior["draw"])
    parameters = parameters_in(tree, structure)
    overall = _label_free_summaries(tree, structure, parameters, stats)
    of_parts = _part_summaries(tree, structure, parameters)
    r_hat, part_r_hat = _worst(np.max, "rhat", overall), _worst(np.max, "rhat", of_parts)
    bulk = _worst(np.min, "ess", overall, method="bulk")
    tail = _worst(np.min, "ess", overall, method="tail", prob=(0.05, 0.95))
    disputed = disputed_parts(tree)
    drift, gap = _drift_and_gap(stats)
    figures = f"R-hat is {r_hat:.2f} on label-free summaries and {part_r_hat:.2f} on the parts."

    verdict: Verdict = "not converged"
    if divergences > 0.01 * num_draws * posterior.sizes["chain"]:
        text = (
            f"Not converged: {divergences} transitions diverged. "
            "Raise target_accept_prob, or use a Gibbs sampler."
        )
    elif r_hat < _MOST_R_HAT and not part_r_hat >= _MOST_PART_R_HAT and not disputed.any():
        verdict, text = "converged", f"Converged. {figures} Bulk ESS is at least {bulk:.0f}."
    elif r_hat < _MOST_R_HAT or (disputed.any() and drift < _MOST_DRIFT and gap < _MOST_GAP):
        verdict = "converged on predictions"
        differ = (
            f"{int(disputed.sum())} of {disputed.size} parts"
            if disputed.any()
            else "details of the parts"
        )
        text = (
            f"Converged on predictions but with different parts. The chains fit the data within "
            f"{gap:.3f} nats a feature of each other, but differ on {differ}. {figures} "
            "Predictions can be used. Look at parts one chain at a time, or try fewer parts."
        )
    elif drift >= _MOST_DRIFT:
        text = (
            f"Not converged: the fit still moves by {drift:.3f} nats a feature within a chain. "
            f"{figures} Try a longer warm-up."
        )
    elif gap >= _MOST_GAP:
        text = (
            f"Not converged: the chains sit in modes {gap:.3f} nats a feature apart. {figures} "
            "Try a longer warm-up, more chains, or more parts."
        )
    else:
        text = f"Not converged: the chains mix slowly. {figures} Try more draws."
    message = " ".join([text, *notes])
    return Diagnosis(
        verdict,
        message,
        approximate,
        r_hat,
        bulk,
        tail,
        part_r_hat,
        int(disputed.sum()),
        divergences,
    )


def _label_free_summaries(
    tree: xr.DataTree, structure: Structure, parameters: Parameters, stats: xr.Dataset
) -> list[NDArray[Any]]:
    """The fit, the hyperparameters, and each category's word entropy and spread of positions."""
    fits = [
        stats[name].values
        for name in ("log_joint", "lp", "feature_log_likelihood")
        if name in stats
    ]
    sites, moved = sites_in(tree, structure), structure.origin or ()
    summaries = fits + [
        sites[name]
        for name in structure.latent
        if name in sites and name not in moved
        if not {"part", "component", "image", "word", "category"} & {*structure.sites[name].dims}
    ]
    if parameters.part_weights is None or structure.weights_by_image:
        return summaries
    weights = parameters.part_weights[..., None, :]
    if parameters.word_probs is not None:
        summaries.append(entr(weights @ parameters.word_probs).sum(axis=-1))
    if parameters.part_mean is not None:
        offsets = parameters.part_mean - weights @ parameters.part_mean
        summaries.append(weights @ (offsets**2).sum(axis=-1, keepdims=True))
    return summaries


def _part_summaries(
    tree: xr.DataTree, structure: Structure, parameters: Parameters
) -> list[NDArray[Any]]:
    """Each part's weight, word entropy, place and size, for parts with enough features."""
    measures: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "part_weights": lambda weights: weights if structure.unshared else weights.mean(axis=2),
        "word_probs": lambda probs: entr(probs).sum(axis=-1),
        "part_mean": np.asarray,
        "part_cov": np.linalg.det,
    }
    sites = parameters.by_role(structure.unshared)
    summaries = [measure(sites[role]) for role, measure in measures.items() if role in sites]
    if "alignment" in tree.children:
        minor = tree["alignment"].to_dataset()["minor"].values
        return [summary[:, :, ~minor] for summary in summaries]
    return summaries


def _worst(worst: Any, statistic: str, summaries: list[NDArray[Any]], **options: Any) -> float:
    columns = [summary.reshape(*summary.shape[:2], -1) for summary in summaries]
    if not columns:
        return np.nan
    values = np.concatenate(columns, axis=-1, dtype=float)
    values = values[..., ~(np.ptp(values, axis=(0, 1)) == 0)]
    if len(values) == 1:  # R-hat compares chains, so let the halves stand in for two.
        values = values[0, values.shape[1] % 2 :].reshape(2, -1, values.shape[-1])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # A stuck chain has no variance.
        figures = getattr(array_stats, statistic)(values, chain_axis=0, draw_axis=1, **options)
    return float(worst(figures)) if np.size(figures) else np.nan


def _drift_and_gap(stats: xr.Dataset) -> tuple[float, float]:
    """The largest change in fit between a chain's halves, and between two chains."""
    if "feature_log_likelihood" not in stats:
        return np.nan, np.nan
    fit = stats["feature_log_likelihood"].values
    first, second = (half.mean(axis=1) for half in np.array_split(fit, 2, axis=1))
    return float(np.abs(second - first).max()), float(np.ptp(fit.mean(axis=1)))
