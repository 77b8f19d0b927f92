"""Whether to believe a run, in plain words."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import xarray as xr

from sharedparts.inference.posterior.convergence import Mixing, mixing_of
from sharedparts.inference.posterior.datatree import disputed_parts, sites_in
from sharedparts.inference.reading.released import structure_of_tree

Verdict = Literal["converged", "converged on predictions", "not converged"]

_MOST_R_HAT, _MOST_PART_R_HAT = 1.05, 1.1
_LEAST_ESS, _LEAST_ESS_IN_PLATE = 100, 50  # The second is the worst of many noisy estimates.
_FEWEST_DRAWS, _ENOUGH_DRAWS = 20, 100
# On a large corpus R-hat detects gaps that are far too small to matter. These gaps in log
# likelihood, in nats a feature, are the practical limits within a chain and between chains.
_MOST_DRIFT, _MOST_GAP = 0.01, 0.03
_LEAST_AGREEMENT, _FEWEST_IMAGES = 0.95, 20


class Agreement(NamedTuple):
    """The share of new images that get one label from two chains, and from two whole fits."""

    chains: float = np.nan
    fits: float = np.nan
    num_images: int = 0


@dataclass(frozen=True)
class Diagnosis:
    """A verdict with its grounds. `str` gives the message.

    Attributes:
        r_hat: The largest R-hat among sites and summaries that do not depend on the parts' numbers.
        ess_bulk: The smallest bulk effective sample size among those.
        ess_tail: The smallest tail effective sample size among those.
        part_r_hat: The largest R-hat among the sites of the parts.
        disputed_parts: How many parts do not recur in every chain.
        prediction_agreement: The share of new images on which two chains are expected to give the
            same label. Only an estimator's `diagnosis_` has it, and only with several chains.
        refit_agreement: The same for this run and a new fit, each with its chains pooled.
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
    prediction_agreement: float = np.nan
    refit_agreement: float = np.nan

    def __str__(self) -> str:
        return self.message


def diagnose(tree: xr.DataTree) -> Diagnosis:
    """Judge the output of `to_arviz`. An estimator's `diagnosis_` also looks at predictions."""
    return diagnosis_given(tree, Agreement())


def diagnosis_given(tree: xr.DataTree, agreement: Agreement) -> Diagnosis:
    """The diagnosis of a run whose predictions agree this well."""
    structure, stats = structure_of_tree(tree), tree["sample_stats"].to_dataset()
    long_enough = tree["posterior"].sizes["draw"] >= _FEWEST_DRAWS
    mixing = mixing_of(tree, structure) if long_enough else []
    label_free = [each for each in mixing if not each.of_parts]
    r_hat = _worst(np.fmax, label_free, "r_hat")
    part_r_hat = _worst(np.fmax, [each for each in mixing if each.of_parts], "r_hat")
    divergences = int(stats["diverging"].sum()) if "diverging" in stats else 0
    verdict, text = _judged(tree, mixing, agreement, divergences)

    sentences = [text]
    if not np.isnan([r_hat, part_r_hat]).any():
        of_parts, of_rest = _printed(part_r_hat), _printed(r_hat)
        sentences += [f"The largest R-hat is {of_parts} on the parts and {of_rest} elsewhere."]
    if not np.isnan(agreement.chains):
        sentences += [
            f"Two chains should give the same label to {_percent(agreement.chains)} of new images, "
            f"and a new fit would change about {1 - agreement.fits:.0%} of the pooled labels "
            f"(estimated from {agreement.num_images} training images)."
        ]
    if divergences and "diverged" not in text:
        sentences += [f"{divergences} transitions diverged."]
    if dropped := sorted({*structure.latent} - sites_in(tree, structure).keys()):
        sentences += [f"The run did not keep {', '.join(dropped)}, which is therefore unchecked."]
    if not structure.relabels:
        sentences += ["The parts keep their numbers as sampled: the model may tell them apart."]
    if (approximate := bool(tree.attrs.get("approximate", False))) and "loss" not in stats:
        sentences += [f"{tree.attrs['algorithm']} is approximate; the blocked sampler is exact."]
    return Diagnosis(
        verdict,
        " ".join(sentences),
        approximate,
        r_hat,
        _worst(np.fmin, label_free, "ess_bulk"),
        _worst(np.fmin, label_free, "ess_tail"),
        part_r_hat,
        int(disputed_parts(tree).sum()),
        divergences,
        agreement.chains,
        agreement.fits,
    )


def _judged(
    tree: xr.DataTree, mixing: list[Mixing], agreement: Agreement, divergences: int
) -> tuple[Verdict, str]:
    """The first fault that applies, with one remedy."""
    stats, sizes = tree["sample_stats"].to_dataset(), tree["posterior"].sizes
    (drift, gap), disputed = _drift_and_gap(stats), disputed_parts(tree)
    unmixed = [each for each in mixing if each.r_hat >= _r_hat_limit(each)]
    worst = max(unmixed, key=lambda each: each.r_hat, default=None)
    scarce = [each for each in mixing if each.ess_bulk < _ess_floor(each)]

    if "loss" in stats:
        fault = "SVI is approximate, and R-hat cannot vouch for its draws. Check it by MCMC."
    elif sizes["draw"] < _FEWEST_DRAWS:
        fault = f"{sizes['draw']} draws are too few to judge. Take at least {_ENOUGH_DRAWS}."
    elif stuck := [each.name for each in mixing if each.stuck]:
        fault = f"a chain is stuck: {stuck[0]} never moves or is not finite. Check its prior."
    elif divergences > 0.01 * stats.sizes["draw"] * sizes["chain"]:
        fault = f"{divergences} transitions diverged. Raise target_accept_prob, or use Gibbs."
    elif worst and drift >= _MOST_DRIFT:
        fault = f"the fit still moves by {drift:.3f} nats a feature. Try a longer warm-up."
    elif worst and gap >= _MOST_GAP:
        fault = (
            f"the chains sit in modes {gap:.3f} nats a feature apart, so one fits worse. "
            "Try another seed. Interpret only parts that recur: see plots.part_stability."
        )
    elif disputed.any():
        recurring = int(tree["alignment"].to_dataset()["agreed"].sum())
        cause = (
            f"the chains found different parts, and {recurring} of {disputed.size} recur in all. "
            "More sweeps seldom help. Interpret only parts that recur: see plots.part_stability."
        )
        # A hyperparameter that differs between chains is a result that must not be passed over.
        of_model = [each for each in unmixed if each.is_site and not each.in_plate]
        measured = agreement.num_images >= _FEWEST_IMAGES and stats.sizes["draw"] >= _ENOUGH_DRAWS
        if measured and agreement.chains >= _LEAST_AGREEMENT and not of_model:
            return "converged on predictions", f"Converged on predictions only: {cause}"
        fault = cause + "".join(
            f" R-hat is {_printed(x.r_hat)} for {x.name}." for x in of_model[:1]
        )
    elif worst:
        fault = f"R-hat is {_printed(worst.r_hat)} for {worst.name}. Try more draws."
    elif scarce:
        least = min(scarce, key=lambda each: each.ess_bulk / _ess_floor(each))
        fault = (
            f"{least.name} has an effective sample size of {int(least.ess_bulk)}, and needs "
            f"{_ess_floor(least)}. Try more draws."
        )
    elif sizes["chain"] == 1:
        fault = "one chain cannot reveal other modes, though this one is steady. Run at least two."
    else:
        bulk = _worst(np.fmin, mixing, "ess_bulk")
        return "converged", f"Converged, with a bulk ESS of at least {bulk:.0f}."
    return "not converged", f"Not converged: {fault}"


def _r_hat_limit(mixing: Mixing) -> float:
    return _MOST_PART_R_HAT if mixing.of_parts else _MOST_R_HAT


def _ess_floor(mixing: Mixing) -> int:
    return _LEAST_ESS_IN_PLATE if mixing.in_plate else _LEAST_ESS


def _worst(worse: np.ufunc, mixing: list[Mixing], figure: str) -> float:
    return float(worse.reduce([np.nan, *(getattr(each, figure) for each in mixing)]))


def _printed(r_hat: float) -> str:
    """A discrete site that stands still at different values has no finite R-hat."""
    return f"{r_hat:.2f}" if r_hat < 100 else "over 100"


def _percent(share: float) -> str:
    """Rounded down, so that a share below a limit never reads as the limit."""
    return f"{int(100 * share + 1e-9)}%"


def _drift_and_gap(stats: xr.Dataset) -> tuple[float, float]:
    """The largest change in fit between a chain's halves, and between two chains."""
    if "feature_log_likelihood" not in stats:
        return np.nan, np.nan
    fit = stats["feature_log_likelihood"].dropna("draw", how="all").values
    if fit.shape[1] < 2:
        return np.nan, np.nan
    first, second = (half.mean(axis=1) for half in np.array_split(fit, 2, axis=1))
    return float(np.abs(second - first).max()), float(np.ptp(fit.mean(axis=1)))
