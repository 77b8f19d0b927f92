"""One chain's point estimates, in one form for all four models."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from sharedparts.plots.canvas import NothingToDrawError
from sharedparts.recognition.scores import weights_by_image

if TYPE_CHECKING:
    from sharedparts.estimator import SharedParts

Floats = NDArray[np.float64]

MOST_PANELS = 24


class ChainState:
    """Θ̂ at the end of one chain. Chains may find different parts, so plots never average them.

    Attributes:
        weights: θ, category × part. For LDA, the mean over each category's images.
        references: r of each training image. Zero in the aligned model.
    """

    def __init__(self, run: SharedParts, chain: int) -> None:
        if not {"part_weights", "word_probs"} <= run.estimates_.keys():
            raise NothingToDrawError("This run's model lacks the sites part_weights or word_probs.")
        num_chains = run.posterior_["posterior"].sizes["chain"]
        self.corpus = corpus = run.corpus_
        state = checked_number("chain", chain, num_chains)
        self.sites = {name: np.asarray(site[state], float) for name, site in run.estimates_.items()}
        self.unshared = self.sites["word_probs"].ndim == 3
        self.has_positions = {"part_mean", "part_cov"} <= self.sites.keys()
        self.references = self.sites.get("reference", np.zeros((len(corpus), 2)))
        self.weights = self.sites["part_weights"]
        if weights_by_image(run._results):
            members = corpus.category_index == np.arange(corpus.num_categories)[:, None]
            self.weights = members @ self.weights / np.maximum(members.sum(axis=1)[:, None], 1)

    def of_parts(self, site: str, category: int) -> Floats:
        """A site of the parts that this category draws on."""
        return self.sites[site][category] if self.unshared else self.sites[site]

    def log_joint(
        self, category: int, words: NDArray[Any], offsets: Floats, parts: Any = slice(None)
    ) -> Floats:
        """log p(z, w, x | o) up to a constant, feature × part. `offsets` are x − r."""
        joint = self.weights[category, parts] * self.of_parts("word_probs", category)[parts].T
        terms = np.log(np.maximum(joint, np.finfo(float).tiny))[words]
        if not self.has_positions:
            return terms
        cov = self.of_parts("part_cov", category)[parts]
        gaps = offsets[:, None] - self.of_parts("part_mean", category)[parts]
        distances = np.einsum("fpi,pij,fpj->fp", gaps, np.linalg.inv(cov), gaps, optimize=True)
        return terms - (distances + np.linalg.slogdet(cov)[1]) / 2


def checked_number(what: str, number: Any, count: int) -> int:
    if not isinstance(number, int | np.integer) or not 0 <= number < count:
        raise ValueError(f"There is no {what} {number!r}. They are numbered 0 to {count - 1}.")
    return int(number)


def category_numbers(known: tuple[Any, ...], wanted: Any) -> list[int]:
    """The places of one label or several. None means the first `MOST_PANELS`."""
    if wanted is None:
        return list(range(min(len(known), MOST_PANELS)))
    labels = [wanted] if isinstance(wanted, str) or not isinstance(wanted, Iterable) else [*wanted]
    if unknown := [label for label in labels if label not in known]:
        raise ValueError(f"There is no category {unknown[0]!r}. The categories are {list(known)}.")
    if not labels:
        raise ValueError("Name at least one category.")
    return [known.index(label) for label in labels]


def require_positions(run: SharedParts) -> None:
    if not {"part_mean", "part_cov"} <= run.estimates_.keys():
        raise NothingToDrawError("This run's model has no positions, so there are none to draw.")
