"""Convergence diagnostics that end in a verdict and advice in plain words."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import xarray as xr
from scipy import special

from sharedparts.inference.posterior.convergence import Mixing, mixing_of
from sharedparts.inference.posterior.datatree import disputed_parts, sites_in, structure_of_tree
from sharedparts.inference.posterior.modes import (
    LARGEST_GAP,
    best_chain,
    drift_and_gap,
    independent_chains,
    is_refined,
    nats_behind,
)
from sharedparts.inference.start.optima import CLOSE
from sharedparts.model.corpus import Nouns

Verdict = Literal[
    "converged", "converged within one mode", "converged on predictions", "not converged"
]

_MOST_R_HAT, MOST_PART_R_HAT = 1.05, 1.1
# A site in a plate has a lower limit, because its ESS is the smallest of many noisy estimates.
_LEAST_ESS, _LEAST_ESS_IN_PLATE = 100, 50
_FEWEST_DRAWS, _ENOUGH_DRAWS = 20, 100
# The limit on drift, in nats per feature. On a large corpus, R-hat detects far smaller drifts.
_MOST_DRIFT = 0.01
_LEAST_AGREEMENT, _FEWEST_IMAGES = 0.95, 20
_LINE_WIDTH = 88
_REFINE = "Next, {}: call run.refine(), which returns a new run, or run `sharedparts refine`."
_LONGER = (
    "Next, sample for longer: give refine() a time_budget, or `sharedparts refine` a --time-budget."
)


class Agreement(NamedTuple):
    """How reproducible the predicted labels are.

    Attributes:
        chains: The fraction of new images to which two chains give the same label.
        fits: The same fraction for two whole fits, each with its chains pooled.
        num_images: The number of images from which the fractions were estimated.
    """

    chains: float = np.nan
    fits: float = np.nan
    num_images: int = 0

    @property
    def interval(self) -> tuple[float, float]:
        """Jeffreys's 95% interval for `chains`, with the images as the independent units."""
        counts = np.array([self.chains, 1 - self.chains]) * self.num_images + 0.5
        low, high = special.betaincinv(*counts, [0.025, 0.975])
        return float(np.minimum(low, self.chains)), float(np.maximum(high, self.chains))


class _Finding(NamedTuple):
    """The verdict, what led to it, what to do next, and whether more draws might change it."""

    verdict: Verdict
    cause: str
    remedy: str = ""
    needs_draws: bool = False


@dataclass(frozen=True)
class Diagnosis:
    """The result of `diagnose`: a verdict on convergence, and the statistics behind it.

    Print it to see the message. A statistic that could not be computed is NaN.

    Attributes:
        verdict: One of four strings. "converged" means that every check passed. "converged within
            one mode" means that they passed, but that another mode may matter: either `refine`
            restarted the chains from the best one, or there are `unvisited_modes`.
            "converged on predictions" means that the chains are in different modes but predict
            nearly the same labels. Any other run is "not converged".
        message: The reason for the verdict, and what to do next.
        approximate: Whether the algorithm only approximates the posterior.
        r_hat: The largest R-hat among the sites and summaries that do not depend on how the parts
            are numbered.
        ess_bulk: The smallest bulk effective sample size among those sites and summaries.
        ess_tail: The smallest tail effective sample size among those sites and summaries.
        part_r_hat: The largest R-hat among the sites that describe individual parts.
        disputed_parts: The number of parts that do not recur in every chain.
        divergences: The number of divergent transitions.
        prediction_agreement: The fraction of new images to which two chains are expected to give
            the same label. Only an estimator's `diagnosis_` has it, and only with several chains.
        refit_agreement: The same fraction for this run and a new fit, each with its chains pooled.
        prediction_agreement_interval: A 95% interval for `prediction_agreement`.
        best_chain: The index of the chain that fits the training data best. Plots show this chain
            by default.
        nats_behind: For each chain, the number of nats by which its mean log likelihood lies below
            that of the best chain.
        searches_at_best: The number of chains whose own search reached the best mode that any
            search found, or None if there were no searches.
        unvisited_modes: For each optimum with other parts that a search met within three nats of
            the best, and that no chain visits, the nats by which it lies behind.
        next_step: The one action that the verdict calls for, or empty if there is none.
        model_fits: Whether the model passes the check of the variation between groups. Only a
            table's `diagnosis_` makes that check, and otherwise this is None.
        model_message: The result of that check, and what to do next.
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
    prediction_agreement_interval: tuple[float, float] = (np.nan, np.nan)
    best_chain: int = 0
    nats_behind: tuple[float, ...] = ()
    searches_at_best: int | None = None
    unvisited_modes: tuple[float, ...] = ()
    next_step: str = ""
    model_fits: bool | None = None
    model_message: str = ""

    def __str__(self) -> str:
        return self.message


def diagnose(tree: xr.DataTree) -> Diagnosis:
    """Check whether a run has converged, and say what to do if it has not.

    The checks cover R-hat, effective sample sizes, divergences, stuck chains, drift in the fit,
    and chains in different modes. R-hat must be below 1.05, or below 1.1 for the sites of the
    parts. The bulk effective sample size must be at least 100, or 50 for a site in a plate. An
    estimator's `diagnosis_` makes the same checks, and also compares the chains' predictions.

    Args:
        tree: The output of `to_arviz`.

    Returns:
        A `Diagnosis` with the verdict, a message and the statistics behind them.

    Example:
        Check a finished NumPyro run::

            print(diagnose(to_arviz(mcmc)))
    """
    return diagnosis_given(tree, Agreement())


def diagnosis_given(
    tree: xr.DataTree,
    agreement: Agreement,
    nouns: Nouns = Nouns(),  # noqa: B008
    model_fits: bool | None = None,
    of_model: Sequence[str] = (),
) -> Diagnosis:
    """Diagnose a run, given how well its chains' predictions agree, and any check of its model."""
    structure, stats = structure_of_tree(tree), tree["sample_stats"].to_dataset()
    long_enough = tree["posterior"].sizes["draw"] >= _FEWEST_DRAWS
    mixing = mixing_of(tree, structure) if long_enough else []
    label_free = [each for each in mixing if not each.of_parts]
    r_hat = _worst(np.fmax, label_free, "r_hat")
    part_r_hat = _worst(np.fmax, [each for each in mixing if each.of_parts], "r_hat")
    divergences = int(stats["diverging"].sum()) if "diverging" in stats else 0
    verdict, cause, remedy, _ = _judged(tree, mixing, agreement, divergences)
    cause = cause.replace("per feature", f"per {nouns.feature}")

    notes = [*_about_searches(tree), *_about_modes(tree, verdict)]
    if not np.isnan([r_hat, part_r_hat]).any():
        of_parts, of_rest = _printed(part_r_hat), _printed(r_hat)
        notes += [f"The largest R-hat is {of_parts} on the parts and {of_rest} elsewhere."]
    if not np.isnan(agreement.chains):
        low, high = map(_percent, agreement.interval)
        notes += [
            f"Two independent chains should give the same label to {_percent(agreement.chains)} of "
            f"new {nouns.image}s (95% interval {low} to {high}, from {agreement.num_images} "
            f"training {nouns.image}s). A new fit would change about {1 - agreement.fits:.0%} of "
            "the pooled labels."
        ]
    if divergences and "diverged" not in cause:
        notes += [f"{divergences} transitions diverged."]
    if dropped := sorted({*structure.latent} - sites_in(tree, structure).keys()):
        notes += [f"The run did not keep {', '.join(dropped)}, which is therefore unchecked."]
    if not structure.relabels:
        notes += [
            "The parts keep their numbers as sampled, without relabelling, because the model may "
            "tell them apart."
        ]
    if (approximate := bool(tree.attrs.get("approximate", False))) and "loss" not in stats:
        notes += [
            f"The sampler {tree.attrs['algorithm']} is approximate, so do not report its "
            "intervals. Refining makes it exact."
        ]
    wrapper = textwrap.TextWrapper(_LINE_WIDTH, break_on_hyphens=False)
    return Diagnosis(
        verdict,
        "\n".join(wrapper.fill(text) for text in (cause, remedy, *notes, *of_model) if text),
        approximate,
        r_hat,
        _worst(np.fmin, label_free, "ess_bulk"),
        _worst(np.fmin, label_free, "ess_tail"),
        part_r_hat,
        int(disputed_parts(tree).sum()),
        divergences,
        agreement.chains,
        agreement.fits,
        agreement.interval,
        best_chain(tree),
        tuple(nats_behind(tree).tolist()),
        int(tree["search"]["reached"].sum()) if "search" in tree.children else None,
        _unvisited(tree),
        remedy,
        model_fits,
        " ".join(of_model),
    )


def needs_more_draws(tree: xr.DataTree) -> bool:
    """Whether the run fails a check that longer chains might pass."""
    is_long = tree["posterior"].sizes["draw"] >= _FEWEST_DRAWS
    mixing = mixing_of(tree, structure_of_tree(tree)) if is_long else []
    return _judged(tree, mixing, Agreement(), 0).needs_draws


def _judged(
    tree: xr.DataTree, mixing: list[Mixing], agreement: Agreement, divergences: int
) -> _Finding:
    """Run the checks in order, and report the first that fails together with one remedy."""
    stats, sizes = tree["sample_stats"].to_dataset(), tree["posterior"].sizes
    (drift, gap), refined = drift_and_gap(tree), is_refined(tree)
    unmixed = [each for each in mixing if each.r_hat >= _r_hat_limit(each)]
    worst = max(unmixed, key=lambda each: each.r_hat, default=None)
    scarce = [each for each in mixing if each.ess_bulk < _ess_floor(each)]
    longer = _LONGER if refined else _REFINE.format("sample until the checks pass")

    def fault(cause: str, remedy: str, needs_draws: bool = True) -> _Finding:
        return _Finding("not converged", f"Not converged: {cause}", remedy, needs_draws)

    if "loss" in stats:
        cause = "SVI is approximate, and R-hat cannot vouch for its draws."
        return fault(cause, _REFINE.format("check it by MCMC"), needs_draws=False)
    if sizes["draw"] < _FEWEST_DRAWS:
        cause = f"{sizes['draw']} draws are too few to judge."
        return fault(cause, longer)
    if stuck := [each.name for each in mixing if each.stuck]:
        cause = f"a chain is stuck: {stuck[0]} never moves or is not finite."
        remedy = "Next, check that site's prior. describe_moves() shows how often its update moves."
        return fault(cause, remedy, needs_draws=False)
    if divergences > 0.01 * stats.sizes["draw"] * sizes["chain"]:
        cause = f"{divergences} transitions diverged."
        remedy = 'Next, fit with inference="blocked", or --inference blocked, which cannot diverge.'
        return fault(cause, remedy)
    if disputed_parts(tree).any() or (worst and gap >= LARGEST_GAP and not drift >= gap):
        # Chains that began in one mode, or in equally good ones, may only be slow to cross over.
        are_level = "search" not in tree.children or bool(
            tree["search"]["nats_behind"].max() < CLOSE
        )
        return _different_modes(tree, unmixed, agreement)._replace(needs_draws=are_level)
    if (worst or scarce) and drift >= _MOST_DRIFT:
        cause = f"the fit still moves by {drift:.3f} nats per feature."
        return fault(cause, _REFINE.format("let the chains settle"))
    if worst:
        return fault(f"R-hat is {_printed(worst.r_hat)} for {worst.name}.", longer)
    if scarce:
        least = min(scarce, key=lambda each: each.ess_bulk / _ess_floor(each))
        size, needed = int(least.ess_bulk), _ess_floor(least)
        cause = f"{least.name} has an effective sample size of {size}, and needs at least {needed}."
        return fault(cause, longer)
    if sizes["chain"] == 1:
        cause = "one chain cannot reveal other modes, although this one passed every other check."
        return fault(cause, "Next, fit again with num_chains=4, or --chains 4.", needs_draws=False)
    enough = f"with a bulk ESS of at least {_worst(np.fmin, mixing, 'ess_bulk'):.0f}."
    if not (refined or _unvisited(tree)):
        return _Finding("converged", f"Converged, {enough}")
    remedy = "Its intervals describe this mode, and do not cover any other."
    return _Finding("converged within one mode", f"Converged within one mode, {enough}", remedy)


def _different_modes(tree: xr.DataTree, unmixed: list[Mixing], agreement: Agreement) -> _Finding:
    """Judge chains that are in different modes, which may still agree in their predictions."""
    (drift, gap), disputed = drift_and_gap(tree), disputed_parts(tree)
    cause = f"the chains sit in modes {gap:.3f} nats per feature apart, so one fits worse."
    if disputed.any():
        recurring = int(tree["alignment"].to_dataset()["agreed"].sum())
        cause = (
            f"the chains found different parts, and {recurring} of {disputed.size} recur in all."
        )
    # A hyperparameter that differs between chains is a result that must not be passed over.
    of_model = [each for each in unmixed if each.is_site and not each.in_plate]
    cause += "".join(f" R-hat is {_printed(x.r_hat)} for {x.name}." for x in of_model[:1])
    if is_moving := bool(unmixed) and drift >= _MOST_DRIFT:
        cause += f" Their fit also still moves by {drift:.3f} nats per feature."
    if is_refined(tree):
        cause += " They began together, so this mode has others close by."
        remedy = "Next, fit again with fewer parts: lower num_parts, or --parts."
        return _Finding("not converged", f"Not converged: {cause}", remedy)
    remedy = _REFINE.format("restart every chain from the best one")
    num_draws = tree["sample_stats"].sizes["draw"]
    is_measured = agreement.num_images >= _FEWEST_IMAGES and num_draws >= _ENOUGH_DRAWS
    differ = of_model or is_moving or (unmixed and gap >= LARGEST_GAP)
    if is_measured and agreement.chains >= _LEAST_AGREEMENT and not differ:
        cause = f"Converged on predictions only: {cause}"
        return _Finding("converged on predictions", cause, remedy)
    return _Finding("not converged", f"Not converged: {cause}", remedy)


def _unvisited(tree: xr.DataTree) -> tuple[float, ...]:
    if "search" not in tree.children:
        return ()
    return tuple(np.asarray(tree["search"]["unvisited"]).tolist())


def _about_searches(tree: xr.DataTree) -> Iterator[str]:
    """Yield notes on how many searches reached the best mode, and on close modes that they met."""
    if "search" not in tree.children:
        return
    reached, behind = (np.asarray(tree["search"][name]) for name in ("reached", "nats_behind"))
    if len(reached) > 1:
        note = f"{reached.sum()} of {len(reached)} independent searches reached the best mode."
        if behind.max() >= CLOSE:
            note += f" The worst is {behind.max():,.0f} nats behind."
        yield note
    if unvisited := _unvisited(tree):
        modes = "a mode" if len(unvisited) == 1 else f"{len(unvisited)} modes"
        yield (
            f"The searches also met {modes} with other parts that no chain visits, only "
            f"{min(unvisited):.1f} nats behind the best."
        )


def _about_modes(tree: xr.DataTree, verdict: Verdict) -> Iterator[str]:
    """Yield notes on the best chain and, for a refined run, on the modes found before refining."""

    def amounts(nats: np.ndarray) -> str:
        ends = dict.fromkeys(f"{x:,.0f}" for x in np.sort(nats)[[1, -1]])
        return f"{' to '.join(ends)} nats of log likelihood"

    behind = nats_behind(tree)
    if verdict in ("not converged", "converged on predictions") and np.isfinite(behind).sum() > 1:
        yield f"Chain {best_chain(tree)} fits best, by {amounts(behind)}."
    if not is_refined(tree):
        return
    record = independent_chains(tree)
    if (count := record.sizes["independent_chain"]) == 1:
        yield "It was refined from a single chain, so nothing is known of other modes."
    elif not record["other_modes"]:
        yield f"The {count} independent chains from which it was refined found no other mode."
    else:
        yield (
            f"The {count} independent chains from which it was refined found other modes, which "
            f"fit worse than their best by {amounts(record['nats_behind'].values)}."
        )
        if "agreed" in record:
            agreed = record["agreed"]
            yield f"{int(agreed.sum())} of the {agreed.size} parts recurred in all of them."


def _r_hat_limit(mixing: Mixing) -> float:
    return MOST_PART_R_HAT if mixing.of_parts else _MOST_R_HAT


def _ess_floor(mixing: Mixing) -> int:
    return _LEAST_ESS_IN_PLATE if mixing.in_plate else _LEAST_ESS


def _worst(worse: np.ufunc, mixing: list[Mixing], figure: str) -> float:
    return float(worse.reduce([np.nan, *(getattr(each, figure) for each in mixing)]))


def _printed(r_hat: float) -> str:
    """Format an R-hat, which is infinite if a discrete site is stuck at different values."""
    return f"{r_hat:.2f}" if r_hat < 100 else "over 100"


def _percent(share: float) -> str:
    """Format a percentage, rounding down so that a value below a limit never prints as it."""
    return f"{int(100 * share + 1e-9)}%"
