"""The constellation model beside shared parts, by the number of parts, on caltech16's keypoints.

`--tune` tries the constellation's priors on the training photos alone. Times are CPU seconds, after
a short run that compiles.
"""

import argparse
import time

import baselines
import caltech
import constellation
import numpy as np
from constellation.learning import Prior
from sklearn.metrics import balanced_accuracy_score

from sharedparts import SharedParts


def timed(function, *args, **kwargs):
    began = time.process_time()
    return function(*args, **kwargs), time.process_time() - began


def measures(test, for_labels, present, absent):
    truth = test.category_index
    auc = baselines.mean_auc(truth, present, absent)
    return f"accuracy {balanced_accuracy_score(truth, for_labels.argmax(1)):.3f}, AUC {auc:.3f}"


def constellations(train, test, background, negatives, sizes, width):
    for num_parts in sizes:
        rough = constellation.fit(train, background, num_parts, num_sweeps=1)
        constellation.log_ratios(test[[test.lengths.argmax()]], rough, width)
        found, fitting = timed(constellation.fit, train, background, num_parts)
        present, scoring = timed(constellation.log_ratios, test, found, width)
        absent = constellation.log_ratios(negatives, found, width)
        figures = measures(test, present, present, absent)
        print(f"constellation, {num_parts} per category: {figures}")
        print(f"  fit {fitting:.1f} s, scoring {scoring:.1f} s", flush=True)


def shared(train, test, background, negatives, sizes):
    def fitted(corpus, num_parts, num_sweeps=100):
        lengths = {"num_chains": 1, "num_warmup": num_sweeps - 1, "num_samples": 1}
        return SharedParts(num_parts, **lengths, progress=False).fit(corpus)

    clutter = fitted(background, 32)
    of_test, of_negatives = clutter.log_likelihood(test), clutter.log_likelihood(negatives)
    for num_parts in sizes:
        fitted(train, num_parts, 2).log_likelihood(test[:2])
        run, fitting = timed(fitted, train, num_parts)
        present, scoring = timed(run.log_likelihood, test)
        ratios = present - of_test, run.log_likelihood(negatives) - of_negatives
        print(f"shared, {num_parts} in all: {measures(test, present, *ratios)}")
        print(f"  fit {fitting:.1f} s, scoring {scoring:.1f} s", flush=True)


def tune(train, background, num_parts=6):
    """Two thirds of the training photos against the rest, one setting at a time."""
    held = np.arange(len(train)) % 3 == 0
    tries = {"word_strength": (3, 30, 100), "shape_strength": (5, 200)}
    tries |= {"part_sd": (0.12, 0.5), "shift_sd": (0.1, 0.5)}
    for change in [{}, *({name: float(x)} for name, values in tries.items() for x in values)]:
        found = constellation.fit(train[~held], background, num_parts, prior=Prior(**change))
        present, absent = (constellation.log_ratios(x, found) for x in (train[held], background))
        print(change, measures(train[held], present, present, absent), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--each", type=int, nargs="*", default=[2, 4, 8, 16, 32])
    parser.add_argument("--shared", type=int, nargs="*", default=[8, 32, 128, 512])
    parser.add_argument("--width", type=int, default=48, help="of the constellation's beam")
    parser.add_argument("--tune", action="store_true")
    options, train = parser.parse_args(), caltech.keypoint_corpus()
    folders = "test", "background/train", "background/test"
    test, background, negatives = (caltech.keypoint_corpus(name) for name in folders)
    if options.tune:
        tune(train, background)
    else:
        constellations(train, test, background, negatives, options.each, options.width)
        if options.shared:
            shared(train, test, background, negatives, options.shared)
