"""Whether the diagnosis and the comparison can be believed. Name one or more studies.

verdicts: Good and broken runs, and how many of each are called converged.
agreement: `prediction_agreement` on caltech16, beside that of separate fits on the test photos.
gaps: How often `compare` claims a difference that is not there, and finds one that is.
count: Planted numbers of parts, from a limit of 20.
demo: The demo's verdict under five seeds.
"""

import argparse
import itertools
import tempfile
from collections import Counter
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from caltech import folder
from sklearn.metrics import adjusted_rand_score, balanced_accuracy_score

import sharedparts
from sharedparts import SharedParts, compare
from sharedparts.cli.demo import demo_estimator
from sharedparts.estimator import results_of
from sharedparts.features import Vocabulary
from sharedparts.inference import BlockedGibbs, Move, parts_in_use, register
from sharedparts.model import Priors, observe, per_category, shared_parts, simulate
from sharedparts.model.models import reference_positions
from sharedparts.model.scoring.scorer import every_category


def with_own_site(corpus, num_parts, priors, reference=True):
    shared_parts(corpus, num_parts, priors, reference)
    numpyro.sample("own", dist.Normal())


def popular_parts(corpus, num_parts, priors):
    """Hierarchical weights. Sparse popularity lets a part fall empty in all categories at once."""
    popularity = numpyro.sample("popularity", dist.Dirichlet(jnp.full(num_parts, 0.05)))
    with numpyro.plate("category", corpus.num_categories):
        weights = numpyro.sample("part_weights", dist.Dirichlet(5 * popularity))
    with numpyro.plate("part", num_parts):
        words = numpyro.sample("word_probs", dist.Dirichlet(jnp.full(corpus.num_words, 0.2)))
        cov = numpyro.sample("part_cov", dist.InverseWishart(6.0, priors.part_cov_scale))
        mean = numpyro.sample("part_mean", dist.MultivariateNormal(priors.origin, cov * 100))
    place = dist.MultivariateNormal(reference_positions(corpus, priors)[:, None] + mean, cov)
    observe(corpus, per_category(weights), dist.Categorical(words), place)


def _broken_moves():
    """Samplers with a known fault, registered by its name."""

    def hold(name):
        def update(key, problem, state):
            return state, 0.0

        return Move("hold", name, update, replaces=True)

    def creep(key, problem, state):
        first, second = jax.random.split(key)
        own = state.draw["own"] + 0.05 * jax.random.normal(first)
        return state.metropolis(second, problem, {"own": own})

    for name, move in {
        "stuck": hold("word_probs"),
        "slow": Move("creep", "own", creep, replaces=True),
    }.items():
        register(name, lambda model, move=move: BlockedGibbs(model, moves=[move]))


def verdicts():
    """The truth of a run is known from how it was made, and from the planted assignments."""
    _broken_moves()
    hard = {"num_parts": 12, "num_samples": 300, "search_rounds": 0}
    kinds = {
        "good: gibbs-em": {},
        "good: blocked": {"inference": "blocked"},
        "good: collapsed": {"inference": "collapsed"},
        "good: own site": {"model": with_own_site},
        "broken: short": {"num_warmup": 0, "num_samples": 25, "inference": "blocked"},
        "broken: stuck": {"inference": "stuck"},
        "broken: own site has not mixed": {"model": with_own_site, "inference": "slow"},
        "broken: modes": hard,
    }
    for kind, settings in kinds.items():
        found, seeds = Counter(), itertools.count()
        while found.total() < 6:
            seed, modes = next(seeds), settings is hard
            corpus, truth = simulate(
                seed=seed, num_parts=12 if modes else 4, part_sd=0.06 if modes else 0.2
            )
            usual = {"num_parts": 4, "num_samples": 400, "random_state": seed, "progress": False}
            run = SharedParts(**usual | settings).fit(corpus)
            scores = [adjusted_rand_score(truth["assignments"], z) for z in run.assignments_]
            if not modes or adjusted_rand_score(*run.assignments_) < 0.9:
                found[run.diagnosis_.verdict] += 1
            assert min(scores) > 0.95 or "good" not in kind
        print(f"{kind:32}{dict(found)}", flush=True)


def between_chains(run, test):
    scores = results_of(run).scorer().by_state(test, every_category(test, test.num_categories))
    return np.mean(scores[:, 0].argmax(axis=1) == scores[:, 1].argmax(axis=1))


def agreement():
    vocabulary = Vocabulary(progress=False)
    train = vocabulary.fit_transform(folder() / "train")
    test = vocabulary.transform(folder() / "test")
    for num_parts in (32, None):
        runs = [SharedParts(num_parts, random_state=s, progress=False).fit(train) for s in (0, 1)]
        labels = [run.predict(test) for run in runs]
        print(
            f"{runs[0].num_parts_} parts: "
            f"chains {[round(r.diagnosis_.prediction_agreement, 3) for r in runs]}, "
            f"the first fit's chains on test photos {between_chains(runs[0], test):.3f}, "
            f"refits {[round(r.diagnosis_.refit_agreement, 3) for r in runs]}, "
            f"separate fits on test photos {np.mean(labels[0] == labels[1]):.3f}, "
            f"accuracy {[round(balanced_accuracy_score(test.labels, x), 3) for x in labels]}\n"
            f"{runs[0].diagnosis_}",
            flush=True,
        )


def gaps(num_trials=40):
    """β = 4.5 costs about 0.03 nats. Twelve parts have many modes, so their runs vary widely."""

    def trial(seed, num_parts, beta):
        corpus, _ = simulate(num_parts=num_parts, part_sd=0.12, images_per_category=40, seed=seed)
        rows = {
            name: SharedParts(
                num_parts,
                priors=Priors(beta=value),
                random_state=2 * seed + name,
                num_samples=10,
                progress=False,
            )
            for name, value in enumerate([0.2, beta])
        }
        table = compare(rows, *corpus.split(0.5), time_budget=None)
        sign = np.sign(table["difference"] @ [1, -1])
        worse = table.loc[table["difference"].idxmin()]
        gap, error = worse["difference"], worse["difference_se"]
        return sign * abs(gap), worse["difference_high"] < 0, abs(gap) > 2 * error, error

    for num_parts, beta in [(4, 0.2), (4, 4.5), (12, 0.2)]:
        gap, by_interval, by_error, error = np.transpose(
            [trial(s, num_parts, beta) for s in range(num_trials)]
        )
        right = (gap > 0) | (beta == 0.2)
        print(
            f"{num_parts} parts, β 0.2 against {beta}: gap {gap.mean():.4f}, sd {gap.std():.4f}, "
            f"se {error.mean():.4f}; found in {np.mean(by_interval * right):.0%} by the interval, "
            f"{np.mean(by_error * right):.0%} by two standard errors",
            flush=True,
        )


def count():
    models = {"α = 0.01": {"priors": Priors(alpha=0.01)}, "hierarchical": {"model": popular_parts}}
    for (name, settings), planted in itertools.product(models.items(), (4, 8)):
        for seed in range(3):
            corpus, _ = simulate(num_parts=planted, num_words=24, part_sd=0.15, seed=seed)
            run = SharedParts(20, num_warmup=3000, num_samples=500, progress=False, **settings)
            found = parts_in_use(run.fit(corpus)).round(2).to_dict()
            print(f"{name}, {planted} planted: {found}", flush=True)


def demo():
    for seed in range(5):
        with tempfile.TemporaryDirectory() as toys:
            sharedparts.draw_toys(toys, seed=seed, plain=True)
            run = demo_estimator(seed)
            run.progress = False
            print(seed, run.fit(Path(toys, "train")).diagnosis_, flush=True)


if __name__ == "__main__":
    studies = {study.__name__: study for study in (verdicts, agreement, gaps, count, demo)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="+", choices=studies)
    for name in parser.parse_args().studies:
        studies[name]()
