"""The scores of new images that have Dirichlet weights of their own, beside a long particle filter.

python benchmarks/scores.py football|simulated [--other PYTHON]

It fits the model, and then reports the CPU time to score the test images, the mean absolute gap to
the filter, and how many gaps lie within one and two of the stated standard errors.
`--other` times the same scoring in another checkout.
"""

import argparse
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from numpyro import plate, sample
from scipy import special, stats

from sharedparts import SharedParts
from sharedparts.model import Corpus, log_likelihood, observe

NUM_PARTICLES = 5000


def own_weights(corpus, num_parts, priors):
    likeness = sample("likeness", dist.LogNormal(2, 1))
    with plate("category", corpus.num_categories):
        typical = sample("typical", dist.Dirichlet(jnp.ones(num_parts)))
    with plate("part", num_parts):
        words = sample("words", dist.Dirichlet(jnp.full(corpus.num_words, 0.2)))
        cov = sample("cov", dist.InverseWishart(priors.part_cov_dof, priors.part_cov_scale))
        mean = sample("mean", dist.MultivariateNormal(priors.origin, 100 * cov))
    with plate("image", corpus.num_images):
        own = sample("own", dist.Dirichlet(likeness * typical[corpus.category_index]))
    observe(corpus, own, dist.Categorical(words), dist.MultivariateNormal(mean, cov))


def football():
    folder = Path(os.environ["SHAREDPARTS_DATA"], "football")
    frames = [pd.read_csv(folder / f"{name}.csv") for name in ("train", "test")]
    types = pd.Index(sorted(set(pd.concat(frames)["type"])))
    for frame in frames:
        groups = [group for _, group in frame.groupby("group", sort=False)]
        yield Corpus.from_arrays(
            [types.get_indexer(group["type"]) for group in groups],
            [group[["x", "y"]].to_numpy() for group in groups],
            [group["category"].iloc[0] for group in groups],
            len(types),
        )


def simulated():
    """Images of 50 to 400 features, whose weights over 32 overlapping parts are sparse."""
    rng = np.random.default_rng(0)
    typical, words = rng.dirichlet(np.ones(32), 3), rng.dirichlet(np.full(100, 0.2), 32)
    means, labels = rng.normal(size=(32, 2)), np.arange(124) % 3
    parts = [
        rng.choice(32, rng.integers(50, 400), p=rng.dirichlet(16 * typical[o])) for o in labels
    ]
    seen = [[rng.choice(100, p=words[part]) for part in z] for z in parts]
    positions = [means[z] + rng.normal(0, 0.4, (len(z), 2)) for z in parts]
    corpus = Corpus.from_arrays(seen, positions, labels, 100)
    return corpus[:100], corpus[100:]


def long_filter(image, sites, category, rng):
    """A fully adapted filter, twisted by Π Γ(a + n + m) / Γ(a + n) for the later features' m.

    The twist leaves it unbiased. Without it, 60,000 particles would still be off by 0.26 nats on
    the simulated images, which is far more than the errors that are being checked.
    """
    places = zip(sites["mean"], sites["cov"], strict=True)
    logs = np.column_stack([stats.multivariate_normal(*x).logpdf(image.positions) for x in places])
    logs += np.log(sites["words"][:, image.words].T)
    prior = sites["likeness"] * sites["typical"][category]
    shares = likelihoods = special.softmax(logs, axis=1)
    for _ in range(30):
        shares = likelihoods * (prior + shares.sum(axis=0) - shares)
        shares /= shares.sum(axis=1, keepdims=True)
    later = np.vstack([np.cumsum(shares[::-1] ** 1.5, axis=0)[::-1], 0 * prior])
    urns = prior + np.arange(len(logs))[:, None]
    total = special.logsumexp(logs, axis=1).sum()
    total += np.sum(special.gammaln(prior + later[0]) - special.gammaln(prior))
    counts, rows = np.zeros((NUM_PARTICLES, len(prior)), int), np.arange(NUM_PARTICLES)
    for seen, row in enumerate(likelihoods):
        changes = special.gammaln(urns + later[seen + 1]) - special.gammaln(urns + later[seen])
        odds = ((prior + later[seen + 1] + counts) * row).cumsum(axis=1)
        totals = np.cumsum(odds[:, -1] * np.exp(np.take_along_axis(changes, counts, 0).sum(axis=1)))
        total += np.log(totals[-1] / len(rows) / (prior.sum() + seen))
        parents = np.searchsorted(totals[:-1], (rows + rng.random()) / len(rows) * totals[-1])
        counts, odds = counts[parents], odds[parents]
        counts[rows, (odds < rng.random((len(rows), 1)) * odds[:, -1:]).sum(axis=1)] += 1
    return total


def time_scores(path):
    """In a new process, so that compiling counts."""
    test, estimates, arguments = pickle.loads(Path(path).read_bytes())
    began = time.process_time()
    scores = log_likelihood(test, estimates, model=own_weights, **arguments)
    print(f"{time.process_time() - began:.1f} s, and {np.mean(~np.isfinite(scores)):.0%} infinite")


if __name__ == "__main__":
    if sys.argv[1] == "--time":
        sys.exit(time_scores(sys.argv[2]))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=["football", "simulated"])
    parser.add_argument("--other", help="the Python of another checkout")
    options = parser.parse_args()
    (train, test), count = (football(), 10) if options.data == "football" else (simulated(), 32)
    run = SharedParts(count, model=own_weights, progress=False).fit(train)
    began = time.process_time()
    scores, errors = run.log_likelihood(test, return_error=True)
    print(
        f"{len(test)} images scored in {time.process_time() - began:.1f} s;",
        f"{np.sum(~np.isfinite(scores))} scores are infinite",
        flush=True,
    )

    rng, gaps, stated, noise = np.random.default_rng(0), [], [], []
    states = [
        {n: np.float64(x[k]) for n, x in run.estimates_.items()}
        for k in range(len(run.estimates_["cov"]))
    ]
    pairs = np.argwhere(np.isfinite(scores))
    for image, category in pairs[rng.permutation(len(pairs))[:240]]:
        runs = [[long_filter(test[image], x, category, rng) for x in states] for _ in range(2)]
        first, second = special.logsumexp(runs, axis=1) - np.log(len(states))
        gaps.append(scores[image, category] - np.logaddexp(first, second) + np.log(2))
        stated.append(errors[image, category])
        noise.append((first - second) / 2)
    gaps, stated = np.array(gaps), np.array(stated)
    print(f"The filter's own error is {np.std(noise):.3f}, and is part of the gap.")
    print(
        f"Gap to the filter: mean {gaps.mean():+.3f}, mean absolute {np.abs(gaps).mean():.3f}, "
        f"largest {np.abs(gaps).max():.2f}. Mean stated error {stated.mean():.3f}. Within one "
        f"error {np.mean(abs(gaps) < stated):.0%}, and within two "
        f"{np.mean(abs(gaps) < 2 * stated):.0%}.",
        flush=True,
    )
    arguments = {"num_parts": count, "priors": run.priors_}
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(pickle.dumps((test, run.estimates_, arguments)))
        for python in (sys.executable, options.other) if options.other else ():
            print(python, end=": ", flush=True)
            subprocess.run([python, __file__, "--time", file.name], check=True)
