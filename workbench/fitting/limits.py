"""Checking, before a fit starts, that it will not exhaust the memory or overflow its numbers."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from sharedparts.model import Corpus, Priors
from sharedparts.model.numerics.precision import float64_is_on


def check_memory(
    recipe: dict[str, Any],
    size_of_draw: int,
    num_images: int,
    num_parts: int,
    num_features: int = 0,
    num_entries: int = 0,
) -> None:
    """Raise an error if the fit is likely to need more memory than is available."""
    num_chains, num_samples = recipe["num_chains"] or 1, recipe["num_samples"] or 1
    # Bytes per entry, rounded up from the peak memory of real fits.
    per_chain = 80 * num_features + 200 * num_images * num_parts + 150 * size_of_draw
    per_chain += 100 * ((recipe["num_warmup"] or 0) + num_samples)
    advice = "Use fewer parts, words, chains or photos."
    if recipe["inference"] in ("nuts", "svi"):
        per_chain += 80 * num_features * num_parts
        advice += " The Gibbs samplers need far less."
    draws = min(recipe["max_draws_mb"] * 2**20, 8 * size_of_draw * num_chains * num_samples)
    needed = num_chains * per_chain + 4 * draws + 40 * num_parts**2 + 60 * num_features
    needed += 40 * num_features * num_entries
    if needed > (available := memory_limit()):
        raise ValueError(
            f"This fit would need about {needed / 2**30:,.1f} GB of memory, and the limit here "
            f"is {available / 2**30:.1f} GB. {advice}"
        )


def memory_limit(root: Path = Path("/")) -> int:
    """Return the machine's memory in bytes, or this process's control group limit if lower."""
    limits, groups = [psutil.virtual_memory().total], ["/"]
    with suppress(OSError):
        groups += [x.split(":", 2)[2] for x in (root / "proc/self/cgroup").read_text().splitlines()]
    for group in (each for name in groups for each in (Path(name), *Path(name).parents)):
        for pattern in (
            "sys/fs/cgroup/{}/memory.max",
            "sys/fs/cgroup/memory/{}/memory.limit_in_bytes",
        ):
            with suppress(OSError, ValueError):  # Without a limit the file says "max".
                limits.append(int((root / pattern.format(group)).read_text()))
    return min(limits)


def check_scales(priors: Priors, corpus: Corpus) -> None:
    """Raise an error if the scales are too large or small for the floating-point type.

    Determinants contain squared variances, so variances may use only half of the exponent's range.
    """
    limit = 1e100 if float64_is_on() or corpus.needs_float64() else 1e15
    for name in ("part_cov_scale", "reference_cov_scale"):
        variances = np.linalg.eigvalsh(getattr(priors, name))
        if not (1 / limit <= variances.min() and variances.max() <= limit):
            raise ValueError(
                f"The prior's {name} must be between {1 / limit:g} and {limit:g}. It is a "
                "variance, so choose it in relation to the variance of the positions, which is "
                f"{corpus.spread**2:.3g}."
            )
    if np.abs(priors.origin - corpus.centre).max() > limit**0.5:
        raise ValueError(
            f"The prior's origin, {priors.origin}, is too far from the positions. Choose an "
            "origin near their mean."
        )
