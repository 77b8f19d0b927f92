"""Checks of a sampler against the model's joint distribution, drawn here with NumPy and SciPy.

Arrays have a leading axis of independent replicates, so standard errors need no autocorrelation.
"""

import dataclasses

import jax
import numpy as np
import numpyro.distributions as dist
from scipy import stats

from sharedparts.inference.problem import read_problem
from sharedparts.inference.reading import read_structure
from sharedparts.model import Corpus, Priors, unshared_parts
from sharedparts.model.call import ModelCall

LENGTHS, LABELS, NUM_WORDS, NUM_PARTS = (3, 1, 2, 4), (1, 0, 1, 0), 3, 2
BLANK = Corpus.from_arrays(
    [[0] * n for n in LENGTHS], [np.zeros((n, 2)) for n in LENGTHS], LABELS, NUM_WORDS
)
FIXED = Priors(
    alpha=[0.7, 1.6],
    beta=[0.4, 0.8, 1.5],
    part_cov_dof=4.5,
    part_cov_scale=[[2.0, 0.7], [0.7, 1.0]],
    part_mean_strength=0.6,
    reference_cov_dof=5.5,
    reference_cov_scale=[[1.0, -0.5], [-0.5, 1.5]],
    reference_mean_strength=0.9,
    origin=[1.0, -2.0],
)
LEARNED = dataclasses.replace(FIXED, alpha=dist.Gamma(4.0, 3.0), beta=dist.Gamma(5.0, 6.0))


def problem_of(model, priors, blank=BLANK):
    call = ModelCall(model, (blank, NUM_PARTS, priors), {})
    return read_problem(call, read_structure(call))


def with_priors(problem, **changes):
    """The problem with other conjugate priors than its model's, which makes a wrong sampler."""
    return dataclasses.replace(problem, conjugate_priors=problem.priors._replace(**changes))


def from_prior(rng, model, priors, count):
    """Every site but the data."""
    draw, owners = {}, (2, NUM_PARTS) if model is unshared_parts else (NUM_PARTS,)
    for name, site, shape in [
        ("alpha", "part_weights", (2, NUM_PARTS)),
        ("beta", "word_probs", (*owners, NUM_WORDS)),
    ]:
        value = getattr(priors, name)
        if isinstance(value, dist.Gamma):
            draw[name] = rng.gamma(float(value.concentration), 1 / float(value.rate), count)
            value = draw[name].reshape(-1, *[1] * len(shape))
        gammas = rng.gamma(value, size=(count, *shape)) + 1e-30
        draw[site] = gammas / gammas.sum(axis=-1, keepdims=True)
    for owner, shape, centre in [("part", owners, priors.origin), ("reference", (2,), 0)]:
        dof, scale, strength = (
            getattr(priors, f"{owner}_{name}") for name in ("cov_dof", "cov_scale", "mean_strength")
        )
        cov = draw[f"{owner}_cov"] = stats.invwishart(dof, scale).rvs((count, *shape), rng)
        draw[f"{owner}_mean"] = _normal(rng, centre, cov / strength)
    labels = BLANK.category_index
    mean, cov = draw["reference_mean"][:, labels], draw["reference_cov"][:, labels]
    return draw | {"reference": _normal(rng, mean, cov)}


def features_given(rng, draw):
    """Parts, words and positions, by eq. (2)."""
    category = BLANK.category_index[BLANK.image_index]
    parts = _categorical(rng, draw["part_weights"][:, category])
    words = _categorical(rng, _of_parts(draw, "word_probs", parts))
    mean = draw["reference"][:, BLANK.image_index] + _of_parts(draw, "part_mean", parts)
    return parts, words, _normal(rng, mean, _of_parts(draw, "part_cov", parts))


def runner(kernel, **jit_options):
    """A function that gives each replicate's sites and parts after one sweep over its own data."""

    @jax.jit(**jit_options)
    def run(problem, key, draw, features):
        def one(replicate):
            key, draw, (parts, words, positions) = replicate
            corpus = dataclasses.replace(problem.corpus, words=words, positions=positions)
            own = problem.on(corpus)
            state = kernel.start(key, own, {"assignments": parts})._replace(draw=draw)
            state = kernel.step(own, state)
            return state.draw, state.assignments

        return jax.lax.map(one, (key, draw, features))

    def call(rng, problem, draw, features):
        keys = rng.integers(2**32, size=(len(features[0]), 2), dtype=np.uint32)
        return jax.device_get(run(problem, keys, draw, features))

    return call


def quantities(draw, features):
    """Scalar functions of parameters and data, with light tails."""
    parts, words, positions = features
    count, category = len(parts), BLANK.category_index[BLANK.image_index]
    found = {name: np.log(draw[name]) for name in ("alpha", "beta") if name in draw}
    for name in ("part_weights", "word_probs"):
        found[name] = draw[name].reshape(count, -1)[:, 0]
        found[f"{name} squared"] = (draw[name] ** 2).reshape(count, -1).mean(axis=1)
    for name in ("part_cov", "reference_cov"):
        cov = draw[name].reshape(count, -1, 2, 2)
        found[f"{name} xx"] = np.log(cov[..., 0, 0]).mean(axis=1)
        found[f"{name} determinant"] = np.log(np.linalg.det(cov.astype(float))).mean(axis=1)
        found[f"{name} correlation"] = cov[:, 0, 0, 1] / np.sqrt(cov[:, 0, 0, 0] * cov[:, 0, 1, 1])
    for name in ("part_mean", "reference_mean", "reference"):
        points = draw[name].reshape(count, -1, 2)
        found[f"{name} x"], found[f"{name} y"] = np.arcsinh(points.mean(axis=1)).T
        found[f"{name} norm"] = np.log1p((points**2).sum(axis=-1)).mean(axis=1)
    gaps = positions - draw["reference"][:, BLANK.image_index] - _of_parts(draw, "part_mean", parts)
    found["position fit"] = _distance(gaps, _of_parts(draw, "part_cov", parts))
    gaps = draw["reference"] - draw["reference_mean"][:, BLANK.category_index]
    found["reference fit"] = _distance(gaps, draw["reference_cov"][:, BLANK.category_index])
    of_words = np.take_along_axis(_of_parts(draw, "word_probs", parts), words[..., None], -1)
    found["word fit"] = of_words.mean(axis=(1, 2))
    found["weight fit"] = draw["part_weights"][np.arange(count)[:, None], category, parts].mean(1)
    return found


def geweke(run, problem, model, priors, *, replicates, steps, seed=0):
    """z-scores of Geweke's (2004) test: alternating sweeps and new data must keep the prior."""
    rng = np.random.default_rng(seed)
    draw = from_prior(rng, model, priors, replicates)
    for _ in range(steps):
        features = features_given(rng, draw)
        draw, parts = run(rng, problem, draw, features)
    swept = quantities(draw, (parts, *features[1:]))
    draw = from_prior(rng, model, priors, 10 * replicates)
    direct = quantities(draw, features_given(rng, draw))
    return {
        name: stats.ttest_ind(swept[name], direct[name], equal_var=False).statistic
        for name in swept
    }


def _of_parts(draw, name, parts):
    replicate, category = np.arange(len(parts))[:, None], BLANK.category_index[BLANK.image_index]
    unshared = draw["word_probs"].ndim == 4
    return draw[name][(replicate, category, parts) if unshared else (replicate, parts)]


def _distance(gaps, cov):
    return np.log1p((gaps * np.linalg.solve(cov, gaps[..., None])[..., 0]).sum(-1)).mean(axis=1)


def _normal(rng, mean, cov):
    root = np.linalg.cholesky(cov.astype(float))
    return mean + (root @ rng.normal(size=(*cov.shape[:-1], 1)))[..., 0]


def _categorical(rng, probabilities):
    levels = rng.random((*probabilities.shape[:-1], 1))
    return (probabilities.cumsum(axis=-1)[..., :-1] < levels).sum(axis=-1, dtype=np.int32)
