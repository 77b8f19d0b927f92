"""The headline figures, on the fixed split of the Caltech photos. Name the studies to run."""

import argparse
import dataclasses
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import caltech
import numpy as np
import scipy.stats

from sharedparts import SharedParts, draw_toys, evaluate, load
from sharedparts.features import DenseSift, Dinov2, Vocabulary
from sharedparts.features.listing import PhotoList
from sharedparts.model import Corpus
from sharedparts.toys.pictures import SIDE

ROOT = caltech.folder()


def corpora(**settings):
    vocabulary = Vocabulary(**settings, progress=False)
    return vocabulary.fit_transform(ROOT / "train"), vocabulary.transform(ROOT / "test")


def accuracy(run, test):
    return f"{evaluate(run, test).balanced_accuracy:.3f}"


def through_the_command(*options):
    def command(*arguments):
        line = [sys.executable, "-m", "sharedparts", *map(str, arguments)]
        return subprocess.run(line, capture_output=True, text=True, check=True).stdout

    with tempfile.TemporaryDirectory() as folder:
        path, began = Path(folder) / "run.nc", time.perf_counter()
        background = ROOT / "background"
        print(
            command(
                "fit", ROOT / "train", "--background", background / "train", "-o", path, *options
            )
        )
        seconds, usage = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
        print(f"fit: {seconds:.0f} s, {usage.ru_maxrss / 2**20:.2f} GB")
        print(f"file: {path.stat().st_size / 2**20:.0f} MB")
        negatives = "--negatives", background / "test"
        result = json.loads(command("evaluate", path, ROOT / "test", *negatives, "--json"))
        print({name: round(result[name], 3) for name in ("balanced_accuracy", "calibration_error")})
        print(f"mean detection AUC: {np.mean(list(result['detection_auc'].values())):.3f}")
        return load(path)


def defaults():
    run = through_the_command()
    test = run.vocabulary_.transform(ROOT / "test")
    run.predict(test[:2])
    began = time.perf_counter()
    run.predict(test)
    print(f"{len(test) / (time.perf_counter() - began):.0f} photos per second from their words")


def paper_sizes():
    through_the_command("--parts", 32, "--words", 600)


def dinov2():
    """From three photos, the words too are learned from those three."""
    train, test = corpora(features="dinov2")
    print("30 photos:", accuracy(SharedParts(progress=False).fit(train), test))
    few = train.subsample(images_per_category=3)
    photos = PhotoList(list(few.names), few.labels.tolist())
    run = SharedParts(features="dinov2", progress=False).fit(photos)
    print("3 photos:", accuracy(run, ROOT / "test"))


def moved(corpus, rng, crop=False):
    """Each image shifted, and perhaps cut by up to 30% on each side. Also returns the shifts."""
    shifts, words, positions = rng.normal(0, 0.3, (len(corpus), 2)), [], []
    for index, shift in enumerate(shifts):
        image = corpus[index]
        low, high = image.positions.min(axis=0), image.positions.max(axis=0)
        cuts = crop * rng.uniform(0, 0.3, (2, 2)) * (high - low)
        kept = ((image.positions >= low + cuts[0]) & (image.positions <= high - cuts[1])).all(
            axis=1
        )
        words.append(image.words[kept])
        positions.append(image.positions[kept] + shift)
    return Corpus.from_arrays(words, positions, corpus.labels, corpus.num_words), shifts


def shifts():
    """Can the model find an object that has moved? With 32 parts."""
    rng, (train, test) = np.random.default_rng(0), corpora()
    shifted_train, shifted_test = moved(train, rng)[0], moved(test, rng)[0]
    for reference in (False, True):
        run = SharedParts(32, reference=reference, progress=False)
        still = accuracy(run.fit(train), test)
        shifted = accuracy(run.fit(shifted_train), shifted_test)
        print(f"reference={reference}: {still} as they are, {shifted} shifted")


def crops():
    """Does r or the centroid better recover the shift of a cropped photo? With default parts."""

    def measure(title, train, test, num_parts=256):
        rng = np.random.default_rng(0)
        run = SharedParts(num_parts, progress=False).fit(moved(train, rng, crop=True)[0])
        cropped, truth = moved(test, rng, crop=True)
        centroids = np.array([cropped[index].positions.mean(axis=0) for index in range(len(test))])
        guesses = np.stack([run.reference_positions(cropped), centroids]) - truth
        for origins, groups in {"one": np.zeros(len(test)), "by category": test.labels}.items():
            same = groups[:, None] == groups
            offsets = same @ guesses / same.sum(axis=1, keepdims=True)
            by_r, by_centroid = np.linalg.norm(guesses - offsets, axis=2)
            gain = by_centroid - by_r
            print(
                f"{title}, origins {origins}: mean error of r {by_r.mean():.4f}, of the centroid "
                f"{by_centroid.mean():.4f}, gain {gain.mean():.4f} ± {scipy.stats.sem(gain):.4f}",
                flush=True,
            )

    with tempfile.TemporaryDirectory() as folder:
        toys = draw_toys(folder)
        words = Vocabulary(200, DenseSift(min_contrast=4), progress=False)
        train, test = words.fit_transform(f"{folder}/train"), words.transform(f"{folder}/test")
        measure("toys", *(centred(corpus, toys) for corpus in (train, test)), num_parts=24)
    for features in ("dense-sift", "keypoint-sift"):
        measure(features, *corpora(features=features))
    measure("dinov2 without context", *corpora(features=Dinov2(context=0)))


def centred(corpus, toys):
    """Toys are drawn at random places, which would count as error."""
    places = toys.set_index("path").loc[list(corpus.names), ["x", "y"]].to_numpy() / SIDE - 0.5
    return dataclasses.replace(corpus, positions=corpus.positions - places[corpus.image_index])


def new_categories():
    """Four categories join the other twelve, with five photos each. With 128 parts."""
    train, test = corpora()
    is_new = train.category_index % 4 == 3
    old = train[~is_new].with_categories(sorted(set(train.labels[~is_new])))
    new = train[is_new].subsample(images_per_category=5)
    estimator = SharedParts(128, progress=False).fit(old)
    began = time.perf_counter()
    grown = estimator.add_categories(new)
    between = time.perf_counter()
    refitted = SharedParts(128, progress=False).fit(grown.corpus_)
    seconds = between - began, time.perf_counter() - between
    for name, run, took in zip(("added", "refitted"), (grown, refitted), seconds, strict=True):
        counts = evaluate(run, test).confusion.to_numpy()
        recalls = counts.diagonal() / counts.sum(axis=1)
        print(f"{name}: {took:.0f} s, old {recalls[:-4].mean():.3f}, new {recalls[-4:].mean():.3f}")


if __name__ == "__main__":
    functions = defaults, paper_sizes, dinov2, shifts, crops, new_categories
    studies = {f.__name__: f for f in functions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="+", choices=studies)
    for name in parser.parse_args().studies:
        print(f"== {name}", flush=True)
        studies[name]()
