"""Parts over descriptors: do they follow birds' keypoints, and do they tell categories apart?

python benchmarks/parts.py DATA birds ablations caltech timing
"""

import argparse
import hashlib
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from numpyro import plate, sample
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import adjusted_rand_score, balanced_accuracy_score
from sklearn.metrics import normalized_mutual_info_score as nmi

from sharedparts import SharedParts, evaluate
from sharedparts.features import Dinov2, Vocabulary
from sharedparts.features.descriptors import dinov2
from sharedparts.features.extraction import describe_photo
from sharedparts.features.listing import PhotoList, labelled_photos
from sharedparts.model import observe, per_category
from sharedparts.plots.chain_view import ChainView
from sharedparts.report.explorer import uses_part


def remember_tokens(folder):
    """Keep the network's output on disk, so that each photo is described once."""
    network_output = dinov2._tokens
    folder.mkdir(exist_ok=True)

    def remembered(network, pixels):
        path = folder / f"{hashlib.sha1(pixels.tobytes()).hexdigest()}.npy"
        if not path.exists():
            np.save(path, network_output(network, pixels))
        return np.load(path)

    dinov2._tokens = remembered


def keypoint_scores(data, table):
    """100 × NMI and ARI between the keypoints' names and the parts of their nearest features."""
    keypoints, rows = pd.read_csv(data / "birds/keypoints.csv"), []
    by_image = dict(list(table.groupby("image")))
    for image, points in keypoints.groupby("image"):
        features = by_image[str(data / "birds" / image)]
        gaps = points[["x", "y"]].to_numpy()[:, None] - features[["x", "y"]].to_numpy()
        parts = features["part"].to_numpy()[(gaps**2).sum(axis=-1).argmin(axis=1)]
        rows.append(points.assign(part=parts, species=image.split("/")[1]))
    found = pd.concat(rows)
    # The model's settings were chosen with the keypoints of every second species.
    unseen = found[found["species"].isin(sorted(set(found["species"]))[1::2])]
    return {
        "NMI": 100 * nmi(found["keypoint"], found["part"]),
        "ARI": 100 * adjusted_rand_score(found["keypoint"], found["part"]),
        "NMI, other species": 100 * nmi(unseen["keypoint"], unseen["part"]),
    }


def probe(train, test):
    """Logistic regression on the class token."""

    def class_tokens(photos):
        found, network_output = [], dinov2._tokens
        dinov2._tokens = lambda *given: found.append(network_output(*given)) or found[-1]
        for path in photos.paths:
            describe_photo(path, Dinov2())
        dinov2._tokens = network_output
        return np.array([tokens[0] / np.linalg.norm(tokens[0]) for tokens in found])

    classifier = LogisticRegression(C=100, max_iter=1000).fit(class_tokens(train), train.labels)
    return balanced_accuracy_score(test.labels, classifier.predict(class_tokens(test)))


def fitted(data, seed=0, model="descriptor_parts", **settings):
    return SharedParts(16, model=model, random_state=seed, progress=False, **settings).fit(data)


def bird_figures(data, run, test):
    table = run.explain(test)
    labels = list(table.attrs["label"].values())
    accuracy = {"accuracy": balanced_accuracy_score(test.labels, labels)}
    return keypoint_scores(data, table) | accuracy


def bird_corpora(data):
    vocabulary = Vocabulary(descriptors=True, progress=False)
    return vocabulary.fit_transform(data / "birds/train"), vocabulary.transform(data / "birds/test")


def birds(data):
    train, test = bird_corpora(data)
    runs = [fitted(train, seed) for seed in range(3)]
    rows = {f"descriptor_parts, seed {n}": bird_figures(data, x, test) for n, x in enumerate(runs)}
    table = runs[0].explain(test)
    for count in (16, 24):
        clusters = KMeans(count, n_init=3, random_state=0).fit(train.descriptors)
        parts = clusters.predict(test.descriptors)
        rows[f"k-means, {count}"] = keypoint_scores(data, table.assign(part=parts))
    cells = (table[["x", "y"]] * 4 // 227) @ [1, 4]
    rows["4 × 4 grid"] = keypoint_scores(data, table.assign(part=cells))
    photos = (labelled_photos(data / "birds" / split) for split in ("train", "test"))
    rows["linear probe"] = {"accuracy": probe(*photos)}
    print(pd.DataFrame(rows).T.round(3).to_string())
    print("Species that use each part:", sorted(uses_part(ChainView(runs[0], 0)).sum(0).tolist()))
    foreign = runs[0].vocabulary_.transform(data / "caltech16/background/test")
    print(str(evaluate(runs[0], test, foreign, abstain=0.05)).splitlines()[2])


def without_positions(corpus, num_parts):
    """`descriptor_parts` without its places, and so without its flip."""
    half, scale = corpus.descriptor_size // 2, corpus.descriptor_scale
    appearance_prior = dist.Normal(np.zeros(2 * half), scale).to_event(1)
    sd = sample("look_sd", dist.LogNormal(jnp.log(scale), 1))
    with plate("category", corpus.num_categories):
        weights = sample("part_weights", dist.Dirichlet(np.ones(num_parts + 8)))
    with plate("part", num_parts):
        look = sample("part_look", appearance_prior)
        with plate("category", corpus.num_categories):
            own = sample("category_look", dist.Normal(look[:, half:], sd / 30**0.5).to_event(1))
    with plate("clutter", 8):
        stray = sample("clutter_look", appearance_prior)
    look = jnp.concatenate([jnp.tile(look[:, :half], (len(own), 1, 1)), own], axis=-1)
    looks = [dist.Normal(each, sd).to_event(1) for each in (look, stray)]
    observe(corpus, per_category(weights), per_category(looks))


def ablations(data):
    train, test = bird_corpora(data)
    variants = {
        "no flip": {"model_kwargs": {"flip": False}},
        "no positions": {"model": without_positions},
        "no clutter": {"model_kwargs": {"num_clutter": 0}},
    }
    rows = {
        (name, seed): bird_figures(data, fitted(train, seed, **settings), test)
        for name, settings in variants.items()
        for seed in range(3)
    }
    print(pd.DataFrame(rows).T.round(3).to_string())


def caltech(data):
    every, test = (labelled_photos(data / "caltech16" / split) for split in ("train", "test"))
    for count, first in (3, 0), (3, 3), (3, 6), (30, 0):
        chosen = [n for n in range(len(every)) if first <= n % 30 < first + count]
        train = PhotoList([every.paths[n] for n in chosen], [every.labels[n] for n in chosen])
        runs = [fitted(train, features=Dinov2(context=context)) for context in (0, 1)]
        alone, with_class = (evaluate(run, test).balanced_accuracy for run in runs)
        users = sorted(uses_part(ChainView(runs[0], 0)).sum(axis=0).tolist())
        print(
            f"{count} photos from {first}: {alone:.3f}, with the class token {with_class:.3f}, "
            f"probe {probe(train, test):.3f}. Categories that use each part: {users}"
        )
    negatives = data / "caltech16/background/test"
    print(str(evaluate(runs[0], test, negatives, abstain=0.05)).splitlines()[2])


def timing(data):
    """The second of two whole fits from photos, which has nothing left to compile."""
    clocks = time.perf_counter, time.process_time
    for _ in range(2):
        marks = [[clock() for clock in clocks]]
        train = Vocabulary(descriptors=True, progress=False).fit_transform(data / "birds/train")
        marks.append([clock() for clock in clocks])
        fitted(train)
        marks.append([clock() for clock in clocks])
        print(pd.DataFrame(np.diff(marks, axis=0), ["describing", "fitting"], ["wall", "CPU"]))


if __name__ == "__main__":
    studies = {study.__name__: study for study in (birds, ablations, caltech, timing)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("studies", nargs="+", choices=studies)
    parser.add_argument("--tokens", type=Path, help="A folder in which to keep the photos' tokens.")
    arguments = parser.parse_args()
    if arguments.tokens:
        remember_tokens(arguments.tokens)
    for name in arguments.studies:
        studies[name](arguments.data)
