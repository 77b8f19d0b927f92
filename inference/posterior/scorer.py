"""Scoring new images under some states of a fit, in whichever way the model's structure allows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import coo_array
from scipy.special import logsumexp

from sharedparts.model import Corpus
from sharedparts.model.call import Draw, ModelCall, mixture_at
from sharedparts.model.mixture import Mixture
from sharedparts.model.numerics.plane import take
from sharedparts.model.parameters import Parameters
from sharedparts.model.scoring.integration import integrate_states
from sharedparts.model.scoring.likelihood import (
    Method,
    averaged,
    check_integral,
    every_category,
    score_states,
)
from sharedparts.model.scoring.new_images import alone
from sharedparts.model.structure import Structure


@dataclass(frozen=True)
class Scorer:
    """`states` and their `parameters` have a leading axis. `call` is only made if needed."""

    structure: Structure
    train: Corpus
    states: Draw
    parameters: Parameters
    call: Callable[[], ModelCall]

    def __post_init__(self) -> None:
        if self.structure.scoring == "none":
            raise ValueError(
                f"This model cannot score new images: {self.structure.obstacle} "
                "The posterior is still available."
            )

    def by_state(
        self,
        corpus: Corpus,
        categories: Int[np.ndarray, "image choice"],
        method: Method = "integral",
    ) -> Float[np.ndarray, "image state choice"]:
        """Each image's log likelihood under each state, and under each category chosen for it."""
        if self.structure.scoring == "stock":
            return score_states(corpus, self.parameters, categories, method)[0]
        if self.structure.scoring == "lda":
            return np.take_along_axis(self._by_nearest_images(corpus), categories[:, None], axis=2)
        check_integral(method)
        return integrate_states(self.call(), corpus, self.states, categories)[0]

    def by_category(
        self, corpus: Corpus, method: Method = "integral"
    ) -> Float[np.ndarray, "image category"]:
        """Eq. (13)."""
        return averaged(
            self.by_state(corpus, every_category(corpus, self.train.num_categories), method)
        )

    def of_own_category(self, corpus: Corpus) -> Float[np.ndarray, " image"]:
        return averaged(self.by_state(corpus, corpus.category_index[:, None]))[:, 0]

    def placed(
        self, image: Corpus, category: int, state: int
    ) -> tuple[Mixture, Float[np.ndarray, " axis"]]:
        """Eq. (2) for one new image with its own sites at their best, and how far they move it."""
        chosen, one = np.array([[category]]), take(self.parameters, slice(state, state + 1))
        parameters, shift = take(one, 0), np.zeros(image.num_axes)
        if self.structure.scoring == "model":
            call, states = self.call(), take(self.states, slice(state, state + 1))
            best = take(integrate_states(call, image, states, chosen)[1], (0, 0, 0))
            covariates = {name: image.covariates[name][0] for name in call.corpus.covariates}
            mixture = mixture_at(
                alone(call, category, image.lengths[0], covariates), take(states, 0) | best
            )
            if mixture.places:
                places = np.asarray(mixture.locations())[0, self.structure.part_span]
                shift = (places - parameters.of_category(category).part_mean).mean(axis=0)
            return mixture, shift
        if self.structure.scoring == "lda":
            parameters = parameters._replace(
                part_weights=category_shares(self.train) @ parameters.part_weights
            )
        elif parameters.reference_mean is not None:
            shift = score_states(image, one, chosen)[1][0, 0, 0]
        return parameters._replace(reference=shift[None]).mixture(chosen[0], False), shift

    def _by_nearest_images(self, corpus: Corpus) -> Float[np.ndarray, "image state category"]:
        """LDA knows no categories, so a new image takes the θ of one of a category's own images."""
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


def category_shares(corpus: Corpus) -> Float[np.ndarray, "category image"]:
    """The matrix that averages over each category's images."""
    members = corpus.category_index == np.arange(corpus.num_categories)[:, None]
    return members / np.maximum(members.sum(axis=1, keepdims=True), 1)
