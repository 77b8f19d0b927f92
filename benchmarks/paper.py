"""Section 4 of the paper: do sharing and positions help, and when?

Prints recognition accuracy and detection AUC by the number of training photos, as means and
standard errors over random splits, and draws them.
"""

import argparse
import sys

import baselines
import caltech
import constellation
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from matplotlib.figure import Figure
from sklearn.metrics import balanced_accuracy_score

from sharedparts import SharedParts
from sharedparts.model import Corpus, observe, per_category

SIZES = 1, 3, 5, 15, 30
FEATURES_PER_IMAGE = 640
CONSTELLATION_PARTS = 6  # Per category, as is usual for that model.


def unshared_topics(corpus, num_parts, priors, reference):
    """`unshared_parts` without positions."""
    with numpyro.plate("category", corpus.num_categories):
        weights = numpyro.sample("part_weights", dist.Dirichlet(priors.alpha * np.ones(num_parts)))
    with numpyro.plate("part", num_parts), numpyro.plate("category", corpus.num_categories):
        words = numpyro.sample(
            "word_probs", dist.Dirichlet(priors.beta * np.ones(corpus.num_words))
        )
    observe(corpus, per_category(weights), per_category(dist.Categorical(words)))


def fitted(corpus, model, num_parts, seed):
    lengths = {"num_chains": 1, "num_warmup": 100, "num_samples": 1}
    return SharedParts(num_parts, model=model, **lengths, random_state=seed, progress=False).fit(
        corpus
    )


def mixtures(seed, num_parts, test, background, negatives):
    """A function from training data to scores for labels, of objects and of the background."""
    each = num_parts // test.num_categories
    # Shared and unshared parts meet the same background model, so only they differ.
    pairs = {
        "positions": [("shared", "shared_parts", num_parts), ("unshared", "unshared_parts", each)],
        "no positions": [
            ("shared", "author_topic", num_parts),
            ("unshared", unshared_topics, each),
        ],
    }
    clutter = {}
    for kind, [(_, model, _), _] in pairs.items():
        run = fitted(background, model, num_parts, seed)
        clutter[kind] = run.log_likelihood(test), run.log_likelihood(negatives)

    def scores(train):
        for kind, models in pairs.items():
            for name, model, parts in models:
                run = fitted(train, model, parts, seed)
                present, absent = run.log_likelihood(test), run.log_likelihood(negatives)
                ratios = present - clutter[kind][0], absent - clutter[kind][1]
                yield f"{name}, {kind}", (present, *ratios)

    return scores


def classifiers(seed, num_parts, test, background, negatives):
    def scores(train):
        both = joined(train, background)
        present, absent = baselines.naive_bayes(both, test, negatives)
        yield "naive Bayes", (present[:, :-1], present - present[:, -1:], absent - absent[:, -1:])
        [present] = baselines.pyramid_svm(train, test)
        yield "pyramid SVM", (present, *baselines.pyramid_detectors(both, test, negatives))

    return scores


def constellations(seed, num_parts, test, background, negatives):
    def scores(train):
        found = constellation.fit(train, background, CONSTELLATION_PARTS, seed=seed)
        present, absent = (constellation.log_ratios(each, found) for each in (test, negatives))
        yield "constellation", (present, present, absent)

    return scores


FAMILIES = {family.__name__: family for family in (mixtures, classifiers, constellations)}


def one_split(seed, num_parts, families):
    pool, test, background, negatives = caltech.random_split(seed)
    background, truth = caltech.trimmed(background, FEATURES_PER_IMAGE, seed), test.category_index
    scorers = [FAMILIES[name](seed, num_parts, test, background, negatives) for name in families]
    for size in SIZES:
        train = pool.subsample(images_per_category=size, seed=seed)
        train = caltech.trimmed(train, FEATURES_PER_IMAGE, seed)
        for scores in scorers:
            for method, (for_labels, present, absent) in scores(train):
                yield {
                    "split": seed,
                    "photos": size,
                    "method": method,
                    "accuracy": balanced_accuracy_score(truth, for_labels.argmax(axis=1)),
                    "AUC": baselines.mean_auc(truth, present, absent),
                }
        print(f"Split {seed}, {size} photos", file=sys.stderr)


def joined(train, background):
    """The background as a last category."""
    images = [corpus[index] for corpus in (train, background) for index in range(len(corpus))]
    return Corpus.from_arrays(
        [image.words for image in images],
        [image.positions for image in images],
        [*train.labels, *background.labels],
        train.num_words,
        categories=train.categories + background.categories,
        image_sizes=np.vstack([train.image_sizes, background.image_sizes]),
    )


def report(table, picture):
    figure = Figure((10, 4), layout="constrained")
    for ax, measure in zip(figure.subplots(1, 2), ("accuracy", "AUC"), strict=True):
        wide = 100 * table.pivot(index=["photos", "split"], columns="method", values=measure)
        wide = wide[table["method"].unique()]
        for method, values in wide.items():
            by_size = values.groupby("photos")
            style = ":" if "," not in method else "--" if "no pos" in method else "-"
            ax.errorbar(SIZES, by_size.mean(), by_size.sem(), ls=style, capsize=2, label=method)
        ax.set(xscale="log", xlabel="Training photos per category")
        ax.set_ylabel("Recognition accuracy (%)" if measure == "accuracy" else "Detection AUC (%)")
        ax.set_xticks(SIZES, SIZES)
        ax.minorticks_off()
        if "shared, positions" in wide:
            wide["gain from sharing"] = wide["shared, positions"] - wide["unshared, positions"]
            wide["gain from positions"] = wide["shared, positions"] - wide["shared, no positions"]
        cells = wide.groupby("photos").agg(lambda x: f"{x.mean():.1f} ± {x.sem():.1f}")
        print(f"\n{measure}\n{cells.T.to_string()}")
    ax.legend()
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--splits", type=int, default=5)
    parser.add_argument("--parts", type=int, default=32, help="in all, shared or not")
    parser.add_argument("--picture", default="paper.png")
    parser.add_argument("--only", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    options = parser.parse_args()
    splits = (one_split(seed, options.parts, options.only) for seed in range(options.splits))
    report(pd.DataFrame([row for split in splits for row in split]), options.picture)
