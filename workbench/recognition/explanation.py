"""Why an image got its label: the margin over the runner-up, shared out among its features."""

from collections import Counter
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy.special import softmax

from sharedparts.model import Corpus
from sharedparts.model.mixture import Features, Mixture
from sharedparts.model.numerics.plane import take
from sharedparts.model.numerics.precision import precision
from sharedparts.model.scoring.likelihood import averaged, every_category
from sharedparts.model.scoring.replicates import log_mean_exp
from sharedparts.model.structure import Structure
from sharedparts.recognition.background import per_image, under_the_average_image
from sharedparts.recognition.scores import check_tells_categories_apart
from sharedparts.results import Results

_TILE = 1024
_LEAST_SHARE = 1e-4  # A state that counts for less is left to the rest.


class Assigned(NamedTuple):
    """Each feature's most probable part (−1 for clutter), its log joint there, and over all."""

    parts: Int[np.ndarray, " feature"]
    fits: Float[np.ndarray, " feature"]
    log_likelihoods: Float[np.ndarray, " feature"]


class Explanation(NamedTuple):
    """`rivals` has the predicted category and the runner-up, unless there is only one."""

    parts: Int[np.ndarray, " feature"]
    evidence: Float[np.ndarray, " feature"]
    rivals: Int[np.ndarray, "image rival"]
    margins: Float[np.ndarray, " image"]
    chain: int


def explained(results: Results, corpus: Corpus, chain: int | None = None) -> Explanation:
    """Parts are the chain's. Evidence weighs each state as eq. (13) does, so that it adds up."""
    if results.task.corpus.num_categories > 1:
        check_tells_categories_apart(results)
    return _explained(results, corpus, results.chain_or_best(chain))


def part_shares(results: Results, corpus: Corpus) -> Float[np.ndarray, "image part"]:
    """Rows add up to 1, unless all of an image is clutter."""
    structure, why = results.structure, _explained(results, corpus, results.best_chain)
    banks = results.task.corpus.num_categories if structure.unshared else 1
    counts = np.zeros((len(corpus), banks, structure.num_parts + 1))
    np.add.at(counts, (corpus.image_index, why.rivals[corpus.image_index, 0] % banks, why.parts), 1)
    kept = counts[..., :-1].reshape(len(corpus), -1)
    return kept / np.maximum(kept.sum(axis=1, keepdims=True), 1)


def _explained(results: Results, corpus: Corpus, chain: int) -> Explanation:
    scorer, count = results.scorer(), results.task.corpus.num_categories
    with precision(results.float64):
        replicates, own = scorer.with_own_sites(corpus, every_category(corpus, count))
        scores = log_mean_exp(replicates)
        pooled, shares = averaged(scores), softmax(scores, axis=1)
        rivals = np.argsort(-pooled, axis=1, kind="stable")[:, :2]

        def under(image: Corpus, number: int, state: int, category: int) -> Assigned:
            sites = take(own, (number, state, category))
            return assigned(scorer.mixture(image, category, state, sites), image, results.structure)

        parts, terms = np.zeros(corpus.num_features, int), np.zeros((2, corpus.num_features))
        for number, pair in enumerate(rivals.tolist()):
            image, span = corpus[number], slice(*corpus.offsets[number : number + 2])
            parts[span] = under(image, number, chain, pair[0]).parts
            for state, rival in np.argwhere(shares[number][:, pair] > _LEAST_SHARE).tolist():
                found = under(image, number, state, pair[rival]).log_likelihoods
                terms[rival, span] += shares[number, state, pair[rival]] * found
    totals = np.take_along_axis(pooled, rivals, axis=1).T
    if count == 1:
        terms[1] = under_the_average_image(results, corpus)
        totals = np.stack([totals[0], per_image(corpus, terms[1])])
    return Explanation(parts, terms[0] - terms[1], rivals, totals[0] - totals[1], chain)


def explanation_frame(
    explanation: Explanation, corpus: Corpus, categories: tuple[object, ...]
) -> pd.DataFrame:
    """The table of `SharedParts.explain`."""
    # A photo and its mirror image share a name. Other images that do could not be told apart.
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
    # Not pandas' own strings, which cannot hold a file name that is not UTF-8.
    names = pd.Series(np.array(corpus.names, object)[corpus.image_index], dtype=object)
    types = {"word": np.array(corpus.word_names)[corpus.words]} if corpus.word_names else {}
    taken = {"image", "word", "part", "evidence"}
    axes = [f"{name}_" if name in taken else name for name in corpus.axis_names]
    table = pd.DataFrame({"image": names} | types | dict(zip(axes, points.T, strict=True)))
    table = table.assign(part=explanation.parts, evidence=explanation.evidence)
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
    size = _TILE if count < 16 * _TILE else 16 * _TILE
    for first in range(0, count, size):  # Tiles of one size compile once.
        chosen = np.minimum(first + np.arange(size), count - 1)
        found.append(jax.device_get(_assigned(mixture, take(mixture.features(corpus), chosen))))
    parts, fits, totals = (np.concatenate(column)[:count] for column in zip(*found, strict=True))
    parts = parts - structure.clutter[0]
    return Assigned(np.where((parts >= 0) & (parts < structure.num_parts), parts, -1), fits, totals)


@jax.jit
def _assigned(mixture: Mixture, features: Features) -> tuple[jax.Array, ...]:
    log_joints = mixture.log_joints()

    def of_feature(feature: Features) -> tuple[jax.Array, ...]:
        logs = log_joints(*feature)
        return logs.argmax(), logs.max(), jax.nn.logsumexp(logs)

    return jax.lax.map(of_feature, features, batch_size=128)
