"""Scoring new images under a fitted model, by the method that suits the model's structure."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import coo_array
from scipy.special import logsumexp

from sharedparts.model.call import Draw, ModelCall
from sharedparts.model.corpus import Corpus
from sharedparts.model.mixture import Mixture
from sharedparts.model.numerics.trees import take
from sharedparts.model.parameters import Parameters
from sharedparts.model.program import mixture_at
from sharedparts.model.scoring.integration import integrate_states
from sharedparts.model.scoring.new_images import for_image, obstacle, one_image_program
from sharedparts.model.scoring.planar import is_planar
from sharedparts.model.scoring.replicates import log_mean_exp, standard_error
from sharedparts.model.scoring.stock import MANY_FEATURES, Method, score_states
from sharedparts.model.structure import Structure


def scoring_of(call: ModelCall) -> tuple[Literal["stock", "model", "none"], str | None]:
    """Choose how a model scores a new image, as `Structure.scoring` and `Structure.obstacle`."""
    if reason := obstacle(call):
        return "none", reason
    return "stock" if is_planar(call) else "model", None


@dataclass(frozen=True)
class Scorer:
    """Computes the likelihoods of new images under several states of a fit.

    Attributes:
        structure: The model's structure.
        train: The training corpus.
        states: The values of the model's sites, with a leading axis of states.
        parameters: The same states in the form of the paper's parameters.
        call: A function that builds the model call. It is called only if the model is needed.
    """

    structure: Structure
    train: Corpus
    states: Draw
    parameters: Parameters
    call: Callable[[], ModelCall]

    def __post_init__(self) -> None:
        if self.structure.scoring == "none":
            raise ValueError(
                f"This model cannot score new images: {self.structure.obstacle} "
                "Its posterior is still available."
            )

    def by_state(
        self, corpus: Corpus, categories: Int[np.ndarray, "image choice"]
    ) -> Float[np.ndarray, "image state choice"]:
        """Each image's log likelihood under each state, and under each category chosen for it."""
        return log_mean_exp(self.with_own_sites(corpus, categories, thorough=False)[0])

    def with_own_sites(
        self,
        corpus: Corpus,
        categories: Int[np.ndarray, "image choice"],
        method: Method = "integral",
        thorough: bool = True,
    ) -> tuple[Float[np.ndarray, "image state choice replicate"], Draw]:
        """Return replicates of `by_state`, and the best values of each image's own sites."""
        if self.structure.scoring == "stock":
            scores, references = score_states(
                corpus, self.parameters, categories, method, MANY_FEATURES if thorough else -1
            )
            return scores, {"reference": references}
        if self.structure.scoring == "lda":
            scores = self._by_nearest_images(corpus)
            return np.take_along_axis(scores, categories[:, None], axis=2)[..., None], {}
        if method != "integral":
            raise ValueError(
                f"An edited likelihood is scored by method='integral', not {method!r}."
            )
        return integrate_states(self._call, corpus, self.states, categories, thorough)

    def replicates(
        self, corpus: Corpus, method: Method = "integral"
    ) -> Float[np.ndarray, "image category replicate"]:
        """Return replicates of the log likelihood per image and category.

        The likelihood is averaged over the fitted states, as in eq. (13) of the paper.
        """
        categories = every_category(corpus, self.train.num_categories)
        return averaged(self.with_own_sites(corpus, categories, method)[0])

    def errors(self, corpus: Corpus, replicates: np.ndarray, method: Method) -> np.ndarray:
        """Return the standard errors of `replicates`.

        Where those hold Laplace's approximation, its error is measured by importance sampling.
        """
        errors, large = standard_error(replicates), np.flatnonzero(corpus.lengths > MANY_FEATURES)
        if self.structure.scoring == "stock" and self.structure.images_move and len(large):
            choices = every_category(corpus[large], self.train.num_categories)
            again = averaged(
                score_states(corpus[large], self.parameters, choices, method, np.inf)[0]
            )
            gaps = log_mean_exp(again) - log_mean_exp(replicates[large])
            errors[large] = np.hypot(gaps, standard_error(again))
        return errors

    def mixture(self, image: Corpus, category: int, state: int, own: Draw) -> Mixture:
        """Return one new image's mixture over parts, given the values `own` of its own sites."""
        if self.structure.scoring == "model":
            covariates = {name: image.covariates[name][0] for name in self.train.covariates}
            single = for_image(
                one_image_program(self._call), category, image.lengths[0], covariates
            )
            return mixture_at(single, take(self.states, state) | own)
        parameters = take(self.parameters, state)
        if self.structure.scoring == "lda":
            weights = category_shares(self.train) @ parameters.part_weights
            parameters = parameters._replace(part_weights=weights)
        shift = own.get("reference", np.zeros(image.num_axes))
        return parameters._replace(reference=shift[None]).mixture(jnp.array([category]), False)

    def placed(
        self, image: Corpus, category: int, state: int
    ) -> tuple[Mixture, Float[np.ndarray, " axis"]]:
        """Return the `mixture` at the image's best own sites, and the mean shift of its parts."""
        own = take(
            self.with_own_sites(image, np.array([[category]]), thorough=False)[1], (0, state, 0)
        )
        mixture = self.mixture(image, category, state, own)
        if not self.structure.images_move:
            return mixture, np.zeros(image.num_axes)
        centres = np.asarray(mixture.locations())[0, self.structure.part_span]
        typical = take(self.parameters, state).of_category(category).part_mean
        return mixture, (centres - typical).mean(axis=0)

    @cached_property
    def _call(self) -> ModelCall:
        return self.call()

    def _by_nearest_images(self, corpus: Corpus) -> Float[np.ndarray, "image state category"]:
        """Score images under LDA, which has no parameters per category.

        The likelihood under a category is averaged over the weights θ of its training images.
        """
        shape = len(corpus), corpus.num_words
        counts = coo_array(
            (np.ones(corpus.num_features), (corpus.image_index, corpus.words)), shape
        )
        tables = np.log(
            self.parameters.part_weights.astype(float) @ self.parameters.word_probs[:, 0]
        )
        scores = np.stack([counts @ table.T for table in tables], axis=1)
        return np.stack(
            [logsumexp(scores, axis=-1, b=share) for share in category_shares(self.train)], axis=-1
        )


def every_category(corpus: Corpus, num_categories: int) -> Int[np.ndarray, "image category"]:
    """Return the indices of all categories, repeated in one row per image."""
    return np.tile(np.arange(num_categories), (len(corpus), 1))


def averaged(
    scores: Float[np.ndarray, "image state *choice"],
) -> Float[np.ndarray, "image *choice"]:
    """Average the likelihoods over the states, as in eq. (13). Input and output are logarithms."""
    return log_mean_exp(scores, axis=1)


def category_shares(corpus: Corpus) -> Float[np.ndarray, "category image"]:
    """The matrix that averages over each category's images."""
    members = corpus.category_index == np.arange(corpus.num_categories)[:, None]
    return members / np.maximum(members.sum(axis=1, keepdims=True), 1)
