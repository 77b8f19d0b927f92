"""One chain's point estimates, in one form for every model."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from sharedparts.estimator import SharedParts, results_of
from sharedparts.model import Corpus
from sharedparts.model.corpus import has_types
from sharedparts.model.mixture import Mixture
from sharedparts.model.numerics.precision import precision
from sharedparts.model.numerics.trees import take
from sharedparts.model.program import mixture_at
from sharedparts.model.rows import joined
from sharedparts.model.scoring.scorer import category_shares
from sharedparts.plots.canvas import AxesArray, MissingModelError, NothingToDrawError
from sharedparts.plots.framing import Floats
from sharedparts.plots.reliability import alignment_of
from sharedparts.recognition.explanation import Assigned, assigned
from sharedparts.runs.results import Results

MOST_PANELS = 24


class ChainView:
    """The point estimate Θ̂ at the end of one chain, in the form that the plots need.

    Chains may find different parts, so plots never average over chains.

    Attributes:
        weights: The part weights θ, category × part. If each image has its own weights, these are
            their means per category.
        references: Each training image's reference position r, or more generally the shift that its
            own latent sites give its parts.
    """

    def __init__(self, run: SharedParts, chain: int | None = None) -> None:
        self.results = results = results_of(run)
        self.structure, self.corpus = results.structure, results.task.corpus
        if not self.structure.has_parameters:
            raise NothingToDrawError(
                "This run's model lacks the sites part_weights or word_probs, so its parts "
                "cannot be drawn. Write its likelihood with observe."
            )
        self.chain = chain = results.chain_or_best(chain)
        self.parameters = jax.tree.map(lambda x: np.asarray(x[chain], float), results.parameters)
        self.weights, r = self.parameters.part_weights, self.parameters.reference
        self.references = np.zeros((len(self.corpus), self.corpus.num_axes)) if r is None else r
        if self.structure.weights_by_image:
            self.weights = category_shares(self.corpus) @ self.weights

    @property
    def caption(self) -> str:
        return chain_caption(self.results, self.chain)

    def outlines(self, category: int) -> tuple[Floats, Floats]:
        """Return the means and covariances to draw for the parts, with the axes (copy, part).

        A table is drawn in its own coordinates. An outline then includes the spread of the part's
        centre between the category's groups, each weighted by its points in that part.
        """
        parts, images = (
            self.parameters.of_category(category),
            self.corpus.category_index == category,
        )
        if not (images.any() and (self.corpus.columns or self.structure.copies > 1)):
            return parts.part_mean[None], parts.part_cov[None]
        means, covs = (x[images] if len(x) > 1 else x for x in self._placed)
        weights = (self._counts[images] + 1e-6)[:, None, :, None]
        weights = weights / weights.sum(axis=0)
        gaps = means - (centres := (weights * means).sum(axis=0))
        spreads = covs + gaps[..., None] * gaps[..., None, :]
        return centres, (weights[..., None] * spreads).sum(axis=0)

    @cached_property
    def _placed(self) -> tuple[Floats, Floats]:
        """The parts' means and covariances in each image, with the axes (image, copy, part)."""
        categories, structure, size = (
            self.corpus.category_index,
            self.structure,
            self.corpus.num_axes,
        )
        try:
            families, span = self.mixture.position_families, structure.copy_span
        except MissingModelError:  # The parameters hold only each part's first copy.
            families, span = (
                self.parameters.mixture(categories, False).position_families,
                slice(None),
            )
        means, covs = (
            np.asarray(
                joined([getattr(x, name) for x in families], categories).by_image(categories), float
            )[:, span]
            for name in ("loc", "cov")
        )
        means = means if self.corpus.columns else means - self.references[:, None]
        shape = -1, structure.num_parts, size
        return means.reshape(len(means), *shape), covs.reshape(len(covs), *shape, size)

    @cached_property
    def _counts(self) -> Floats:
        return self.results.part_counts(self.chain)

    @property
    def drawn_positions(self) -> Floats:
        """The training positions in the frame of the drawn parts."""
        if self.corpus.columns is not None:
            return self.corpus.positions
        return self.corpus.positions - self.references[self.corpus.image_index]

    def commonest_types(self, part: int, category: int, count: int) -> list[tuple[Any, float]]:
        """The part's likeliest words, by name, with their probabilities. Rare ones are left out."""
        probs, names = (
            self.parameters.of_category(category).word_probs[part],
            self.corpus.word_names,
        )
        count *= has_types(self.corpus)
        words = [word for word in np.argsort(-probs)[:count] if probs[word] >= probs.max() / 20]
        return [(names[word] if names else word, probs[word]) for word in words]

    def stability(self, category: int) -> Floats:
        """Each part's least overlap between two chains. It is NaN if they cannot be compared."""
        return self._between_chains("agreement", category, np.nan)

    def recurs(self, category: int) -> np.ndarray:
        """Whether each part recurs in every chain. All do if the chains cannot be compared."""
        return self._between_chains("agreed", category, True)

    def _between_chains(self, name: str, category: int, otherwise: float) -> np.ndarray:
        try:
            values = alignment_of(self.results.posterior)[name].values
        except NothingToDrawError:
            return np.full(self.weights.shape[1], otherwise)
        return values[category] if values.ndim == 2 else values

    @cached_property
    def mixture(self) -> Mixture:
        """The mixture of eq. (2) for the training images."""
        results = self.results
        with precision(results.float64):
            if self.structure.roles or self.structure.scoring == "stock":
                return self.parameters.mixture(
                    self.corpus.category_index, self.structure.weights_by_image
                )
            require_model(results)
            return mixture_at(results.task.call().program, take(results.estimates, self.chain))

    @cached_property
    def training(self) -> Assigned:
        """The training features' most probable parts."""
        return self.assigned(self.mixture, self.corpus)

    @cached_property
    def exemplars(self) -> NDArray[np.intp]:
        """For each image and part, the best-fitting feature assigned to that part, best first."""
        parts, fits, _ = self.training
        order = np.argsort(-fits, kind="stable")
        cells = (self.corpus.image_index.astype(int) * (self.structure.num_parts + 1) + parts)[
            order
        ]
        return order[np.sort(np.unique(cells, return_index=True)[1])]

    def assigned(self, mixture: Mixture, corpus: Corpus) -> Assigned:
        with precision(self.results.float64):
            return assigned(mixture, corpus, self.structure)

    def example_of(self, category: int) -> int | None:
        """The category's first training image, or its first unflipped one if images can flip."""
        images = np.flatnonzero(self.corpus.category_index == category)
        if mirror := self.structure.mirror:
            flips = self.results.estimates[mirror.flip][self.chain, images]
            images = images[np.argsort(flips, kind="stable")]
        return next(iter(images.tolist()), None)


def chain_caption(results: Results, chain: int) -> str:
    """Which chain a plot shows."""
    is_best = results.task.recipe["num_chains"] > 1 and chain == results.best_chain
    return f"chain {chain}" + ", the best" * is_best


def category_numbers(known: tuple[Any, ...], wanted: Any) -> list[int]:
    """Return the indices of one label or several. None means the first `MOST_PANELS`."""
    if wanted is None:
        return list(range(min(len(known), MOST_PANELS)))
    labels = [wanted] if isinstance(wanted, str) or not isinstance(wanted, Iterable) else [*wanted]
    if unknown := [label for label in labels if label not in known]:
        raise ValueError(f"There is no category {unknown[0]!r}. The categories are {list(known)}.")
    if not labels:
        raise ValueError("Name at least one category.")
    return [known.index(label) for label in labels]


def say_which(panels: AxesArray, corpus: Corpus, wanted: Any) -> AxesArray:
    """Note on the figure if `category_numbers` has left categories out."""
    if wanted is None and corpus.num_categories > MOST_PANELS:
        note = f"The first {MOST_PANELS} of {corpus.num_categories} categories"
        panels[0].figure.suptitle(note, size="medium")
    return panels


def require_model(results: Results) -> None:
    if results.task.model is None:
        raise MissingModelError(
            "This plot needs your own model, which is not saved with the run. Pass it again: "
            "load(path, model=...)."
        )


def require_positions(run: SharedParts) -> None:
    if results_of(run).parameters.part_mean is None:
        raise NothingToDrawError("This run's model has no positions, so there are none to draw.")
