"""Explaining an image's label, by dividing its margin over the runner-up among its features."""

from collections import Counter
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy.special import softmax

from sharedparts.model import Corpus
from sharedparts.model.mixture import Features, Mixture
from sharedparts.model.numerics.precision import precision
from sharedparts.model.numerics.trees import take
from sharedparts.model.scoring.replicates import log_mean_exp
from sharedparts.model.scoring.scorer import averaged, every_category
from sharedparts.model.structure import Structure
from sharedparts.recognition.background import per_image, under_the_average_image
from sharedparts.recognition.scores import check_tells_categories_apart
from sharedparts.runs.results import Results

_TILE = 256
# A sampler state with less weight than this is skipped, and its contribution goes into `rest`.
_LEAST_SHARE = 1e-4


class Assigned(NamedTuple):
    """Each feature's most probable part, where −1 is clutter.

    It also holds the feature's log joint density with that part, and its log density summed over
    all the parts.
    """

    parts: Int[np.ndarray, " feature"]
    fits: Float[np.ndarray, " feature"]
    log_likelihoods: Float[np.ndarray, " feature"]


class Explanation(NamedTuple):
    """The evidence for one category over another.

    Attributes:
        parts: Each feature's most probable part under the first category.
        evidence: Each feature's log likelihood under the first, minus that under the second.
        rivals: The two categories, or the only one that there is.
        margins: Each image's log likelihood under the first, minus that under the second.
        chain: The chain whose parts these are.
        rival_parts: The `parts` under the second category, if the two were chosen.
    """

    parts: Int[np.ndarray, " feature"]
    evidence: Float[np.ndarray, " feature"]
    rivals: Int[np.ndarray, "image rival"]
    margins: Float[np.ndarray, " image"]
    chain: int
    rival_parts: Int[np.ndarray, " feature"] | None = None


def explained(
    results: Results, corpus: Corpus, chain: int | None = None, between: Sequence[Any] | None = None
) -> Explanation:
    """Compute each feature's evidence for the predicted label against the runner-up.

    With `between`, the evidence is for its first label against its second. The parts are those of
    `chain`. The evidence weights the stored sampler states as eq. (13) does, so that it adds up to
    the margin.
    """
    categories = results.task.corpus.categories
    if len(categories) > 1:
        check_tells_categories_apart(results)
    if between is None:
        return _explained(results, corpus, results.chain_or_best(chain))
    pair = [categories.index(x) if x in categories else -1 for x in between]
    if isinstance(between, str) or len(pair) != 2 or len({*pair} - {-1}) != 2:
        raise ValueError(f"between must be two of the labels {list(categories)}, not {between!r}.")
    return _explained(results, corpus, results.chain_or_best(chain), pair)


def part_shares(results: Results, corpus: Corpus) -> Float[np.ndarray, "image part"]:
    """Return the fraction of each image's features in each part, leaving out clutter.

    Each row sums to 1, unless all of the image's features are clutter.
    """
    structure, why = (
        results.structure,
        _explained(results, corpus, results.best_chain, only_parts=True),
    )
    banks = results.task.corpus.num_categories if structure.unshared else 1
    counts = np.zeros((len(corpus), banks, structure.num_parts + 1))
    np.add.at(counts, (corpus.image_index, why.rivals[corpus.image_index, 0] % banks, why.parts), 1)
    kept = counts[..., :-1].reshape(len(corpus), -1)
    return kept / np.maximum(kept.sum(axis=1, keepdims=True), 1)


def _explained(
    results: Results,
    corpus: Corpus,
    chain: int,
    between: list[int] | None = None,
    only_parts: bool = False,
) -> Explanation:
    scorer, count = results.scorer(), results.task.corpus.num_categories
    choices = np.tile(between, (len(corpus), 1)) if between else every_category(corpus, count)
    with precision(results.float64):
        replicates, own = scorer.with_own_sites(corpus, choices)
        scores = log_mean_exp(replicates)
        pooled, shares = averaged(scores), softmax(scores, axis=1)
        ranks = np.argsort(-pooled, axis=1, kind="stable")[:, :2]
        ranks = np.sort(ranks, axis=1) if between else ranks

        def under(image: Corpus, number: int, state: int, rank: int) -> Assigned:
            sites, category = take(own, (number, state, rank)), int(choices[number, rank])
            return assigned(scorer.mixture(image, category, state, sites), image, results.structure)

        parts, terms = np.zeros((2, corpus.num_features), int), np.zeros((2, corpus.num_features))
        for number, pair in enumerate(ranks.tolist()):
            span = slice(*corpus.offsets[number : number + 2])
            given = cache(partial(under, corpus[number], number))
            for rival in range(2 if between else 1):
                parts[rival, span] = given(chain, pair[rival]).parts
            matters = (shares[number][:, pair] > _LEAST_SHARE) & (not only_parts)
            for state, rival in np.argwhere(matters).tolist():
                found = given(state, pair[rival]).log_likelihoods
                terms[rival, span] += shares[number, state, pair[rival]] * found
    rivals, totals = (np.take_along_axis(x, ranks, axis=1) for x in (choices, pooled))
    totals = totals.T
    if count == 1:
        terms[1] = under_the_average_image(results, corpus)
        totals = np.stack([totals[0], per_image(corpus, terms[1])])
    margins, rival_parts = totals[0] - totals[1], parts[1] if between else None
    return Explanation(parts[0], terms[0] - terms[1], rivals, margins, chain, rival_parts)


def explanation_frame(
    explanation: Explanation, corpus: Corpus, categories: tuple[object, ...]
) -> pd.DataFrame:
    """The table of `SharedParts.explain`."""
    # The table identifies images by name, so only a photo and its reflection may share one.
    if corpus.image_sizes is None and len(set(corpus.names)) < len(corpus):
        name = Counter(corpus.names).most_common(1)[0][0]
        raise ValueError(
            f"Several images are named {name!r}, and the table tells images apart by name. Give "
            "them distinct names, or explain each corpus by itself."
        )
    points = corpus.positions
    if corpus.image_sizes is not None:
        sizes = corpus.image_sizes[corpus.image_index]
        points = points * np.sqrt(sizes.prod(axis=1, keepdims=True)) + (sizes - 1) / 2
    # Use the object dtype, since pandas' strings cannot hold a file name that is not UTF-8.
    names = pd.Series(np.array(corpus.names, object)[corpus.image_index], dtype=object)
    types = {"word": np.array(corpus.word_names)[corpus.words]} if corpus.word_names else {}
    taken = {"image", "word", "part", "evidence", "rival_part"}
    axes = [f"{name}_" if name in taken else name for name in corpus.axis_names]
    table = pd.DataFrame({"image": names} | types | dict(zip(axes, points.T, strict=True)))
    table = table.assign(part=explanation.parts, evidence=explanation.evidence)
    if explanation.rival_parts is not None:
        table["rival_part"] = explanation.rival_parts
    labels = [[*(categories[o] for o in pair), None] for pair in explanation.rivals]
    of_images = {
        "label": [pair[0] for pair in labels],
        "runner_up": [pair[1] for pair in labels],
        "margin": explanation.margins.tolist(),
        "rest": (explanation.margins - per_image(corpus, explanation.evidence)).tolist(),
    }
    table.attrs = {key: dict(zip(corpus.names, x, strict=True)) for key, x in of_images.items()}
    table.attrs["chain"] = explanation.chain
    return table


def assigned(mixture: Mixture, corpus: Corpus, structure: Structure) -> Assigned:
    """The corpus's `image_index` must count through the mixture's images."""
    count, found = corpus.num_features, [(np.zeros(0, int), np.zeros(0), np.zeros(0))]
    size = _TILE if count < 64 * _TILE else 64 * _TILE
    for first in range(0, count, size):  # Equal batches need only one compilation.
        chosen = np.minimum(first + np.arange(size), count - 1)
        found.append(jax.device_get(_assigned(mixture, take(mixture.features(corpus), chosen))))
    parts, fits, totals = (np.concatenate(column)[:count] for column in zip(*found, strict=True))
    return Assigned(structure.part_of(parts), fits, totals)


@jax.jit
def _assigned(mixture: Mixture, features: Features) -> tuple[jax.Array, ...]:
    log_joints = mixture.log_joints()

    def of_feature(feature: Features) -> tuple[jax.Array, ...]:
        logs = log_joints(*feature)
        return logs.argmax(), logs.max(), jax.nn.logsumexp(logs)

    return jax.lax.map(of_feature, features, batch_size=128)
