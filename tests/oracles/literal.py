"""The likelihood of each edit in `gallery.py`, in NumPy and SciPy, and the checks that rest on it.

Sites have a leading axis of independent replicates. Only the priors are drawn by NumPyro.
"""

import dataclasses
from typing import NamedTuple

import gallery
import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from scipy import special, stats

from sharedparts.inference import BlockedGibbs, Move
from sharedparts.inference.problem import read_problem
from sharedparts.model import Corpus, Priors
from sharedparts.model.call import ModelCall

HALF_WIDTH = 4.0
OF_AN_IMAGE = "reference", "image_weights", "scale", "flip", "raw"
PRIORS = Priors(
    alpha=1.5,
    beta=0.7,
    part_cov_dof=8,
    part_cov_scale=0.8,
    part_mean_strength=0.3,
    reference_cov_dof=8,
    reference_cov_scale=0.5,
    reference_mean_strength=1.0,
    origin=0,
)


class Parts(NamedTuple):
    """Replicate × image × part × ... Clutter, if any, is one more entry of weights and words."""

    weights: np.ndarray
    words: np.ndarray
    mean: np.ndarray
    cov: np.ndarray
    dof: np.ndarray | None
    by_axis: bool = False  # Whether a Student-t's axes are independent.


def blank(edit, lengths, labels, num_words):
    num_axes = 3 if edit is gallery.solid else 2
    positions = [np.zeros((n, num_axes)) for n in lengths]
    ones = {name: [np.ones(n) for n in lengths] for name in ("seconds", "foot")}
    marks = ones if edit is gallery.marked else None
    corpus = Corpus.from_arrays(
        [[0] * n for n in lengths], positions, labels, num_words, marks=marks
    )
    return corpus.with_covariates(age=np.random.default_rng(0).normal(size=len(lengths)))


def parts_of(edit, sites, corpus):
    s, category = {name: np.asarray(x, float) for name, x in sites.items()}, corpus.category_index
    if edit is gallery.category_logits:
        s["logits"] = s["spread"][:, None, None] * s["raw"]
    if "logits" in s:
        weights = special.softmax(s["logits"], axis=-1)[:, category]
    else:
        weights = s.get("image_weights", s["part_weights"][:, category])
    if edit is gallery.covariate:
        weights = weights * np.exp(corpus.covariates["age"][:, None] * s["effect"][:, None])
    words, mean = s["word_probs"], s["part_mean"][:, None]
    if edit is gallery.clutter:
        share = s["clutter_share"][:, None, None] + 0 * weights[..., :1]
        weights = np.concatenate([(1 - share) * weights, share], axis=-1)
        words = np.concatenate([words, s["clutter_words"]], axis=1)
    if edit is gallery.lkj:
        root = s["part_sd"][..., None] * s["part_correlation"]
        s["part_cov"] = root @ root.mT
    if edit in gallery.BY_AXIS:
        s["part_cov"] = s["part_sd"][..., None] ** 2 * np.eye(2)
    cov = s["part_cov"][:, None]
    stretch = np.ones((1, len(corpus), 1, corpus.num_axes))
    if edit in (gallery.image_scale, gallery.scaled_axes):
        stretch = stretch * s["scale"][..., None, None]
    if edit is gallery.flip:
        stretch = np.stack([1 - 2 * s["flip"], 1 + 0 * s["flip"]], axis=-1)[:, :, None]
    if edit is gallery.non_centred:
        s["reference"] = s["centre"][:, category] + s["spread"][:, None, None] * s["raw"]
    return Parts(
        weights / weights.sum(axis=-1, keepdims=True),
        words,
        s["reference"][:, :, None] + stretch * mean,
        stretch[..., None] * cov * stretch[..., None, :],
        s.get("dof"),
        edit is gallery.student_axes,
    )


def features_given(rng, parts, corpus):
    """Each replicate's assignments, words and positions."""

    def choose(probabilities):
        return (
            probabilities.cumsum(-1)[..., :-1] < rng.random((*probabilities.shape[:-1], 1))
        ).sum(-1)

    replicate, image = np.arange(len(parts.mean))[:, None], corpus.image_index
    z = choose(parts.weights[:, image])
    own = replicate, image, np.minimum(z, parts.mean.shape[2] - 1)
    cov = np.broadcast_to(parts.cov, (*parts.mean.shape, corpus.num_axes))[own]
    noise = (np.linalg.cholesky(cov) @ rng.normal(size=(*cov.shape[:-1], 1)))[..., 0]
    if parts.dof is not None:
        dof = parts.dof[:, None, None]
        noise /= np.sqrt(rng.chisquare(dof, (*z.shape, 1 + parts.by_axis)) / dof)
    stray = rng.uniform(-HALF_WIDTH, HALF_WIDTH, noise.shape)
    positions = np.where((z == parts.mean.shape[2])[..., None], stray, parts.mean[own] + noise)
    return z.astype(np.int32), choose(parts.words[replicate, z]).astype(np.int32), positions


def marks_given(rng, sites, z):
    """Those of `gallery.marked`, with a third missing. Any other edit has none."""
    if "delay" not in sites:
        return {}
    own = np.arange(len(z))[:, None], z
    feet = np.sum(sites["feet"][own].cumsum(-1)[..., :-1] < rng.random((*z.shape, 1)), axis=-1)
    marks = {"seconds": rng.lognormal(sites["delay"][own], sites["spread"][:, None]), "foot": feet}
    return {name: np.where(rng.random(z.shape) < 1 / 3, np.nan, x) for name, x in marks.items()}


def mark_fits(sites, z, marks):
    """How well the marks suit their parts, in each replicate."""
    if not marks:
        return {}
    own, feet = (np.arange(len(z))[:, None], z), np.nan_to_num(marks["foot"]).astype(int)
    gaps = (np.log(marks["seconds"]) - sites["delay"][own]) / sites["spread"][:, None]
    terms = {"seconds": np.abs(gaps), "foot": sites["feet"][*own, feet] + 0 * marks["foot"]}
    return {f"{name} fit": np.nansum(x, axis=1) for name, x in terms.items()}


def log_joints(parts, corpus, words, positions):
    """log p(z, w, x), as replicate × feature × part."""
    image, size = corpus.image_index, corpus.num_axes
    gaps = positions[:, :, None] - parts.mean[:, image]
    precision = np.linalg.inv(parts.cov)[:, image]
    log_volume = np.linalg.slogdet(parts.cov)[1][:, image]
    squares = np.einsum("...i,...ij,...j->...", gaps, precision, gaps)
    places = -(squares + log_volume + size * np.log(2 * np.pi)) / 2
    if parts.by_axis:
        sd = np.sqrt(parts.cov.diagonal(0, -2, -1))[:, image]
        places = stats.t.logpdf(gaps, parts.dof[:, None, None, None], 0, sd).sum(axis=-1)
    elif parts.dof is not None:  # In the plane its gamma functions cancel.
        dof = parts.dof[:, None, None]
        places = -log_volume / 2 - np.log(2 * np.pi) - (dof / 2 + 1) * np.log1p(squares / dof)
    if parts.weights.shape[-1] > places.shape[-1]:
        inside = (np.abs(positions) < HALF_WIDTH).all(axis=-1, keepdims=True)
        stray = np.where(inside, -2 * np.log(2 * HALF_WIDTH), -np.inf) + 0 * places[..., :1]
        places = np.concatenate([places, stray], axis=-1)
    of_words = np.take_along_axis(parts.words.mT, words[..., None], axis=1)
    return np.log(np.maximum(parts.weights[:, image] * of_words, 1e-300)) + places


def from_prior(edit, args, key, count, **fixed):
    """The latent sites. Any that are `fixed` keep those values."""

    def one(key):
        model = handlers.seed(handlers.substitute(edit, jax.tree.map(jnp.asarray, fixed)), key)
        sites = handlers.trace(model).get_trace(*args).values()
        return {
            s["name"]: s["value"] for s in sites if s["type"] == "sample" and not s["is_observed"]
        }

    return jax.device_get(
        jax.jit(lambda keys: jax.lax.map(one, keys))(jax.random.split(key, count))
    )


def planted(edit, corpus, num_parts, priors=PRIORS, seed=0, **fixed):
    """The blank corpus with features, and the sites and assignments that made them."""
    truth = from_prior(edit, (corpus, num_parts, priors), jax.random.key(seed), 1, **fixed)
    z, words, positions = features_given(
        np.random.default_rng(seed), parts_of(edit, truth, corpus), corpus
    )
    truth = {name: x[0] for name, x in truth.items()}
    return corpus.with_observations(words[0], positions[0]), truth, z[0]


def geweke(edit, num_parts=2, replicates=1000, steps=8, lengths=(3, 1, 2, 4)):
    """Geweke's (2004) z-scores of the blocked sampler, and of one with a wrong move added.

    That move shrinks the edit's own site by a quarter. Also returns the moves' acceptance rates.
    """
    name = (gallery.EDITS | gallery.BY_AXIS).get(edit, "spread")

    def shrink(key, problem, state):
        transform = problem.at(state.draw)(problem.program.sites[name].transform)
        shrunk = transform(0.75 * transform.inv(state.draw[name]))
        value = jnp.where(state.tuning[wrong.label], shrunk, state.draw[name])
        return state._replace(draw=state.draw | {name: value}), 1.0

    wrong = Move("shrink", name, shrink, tuning=lambda *_: jnp.array(False))
    kernel, rng = BlockedGibbs(edit, moves=[wrong]), np.random.default_rng(0)
    corpus = planted(edit, blank(edit, lengths, (1, 0, 1, 0), 3), num_parts)[0]
    args = corpus, num_parts, PRIORS
    z = {"assignments": np.zeros(corpus.num_features, int)}
    first = kernel.init(jax.random.PRNGKey(0), 0, z, args, {})
    problem = read_problem(ModelCall(edit, args, {}), first.structure)

    @jax.jit(compiler_options={"xla_backend_optimization_level": 0})
    def sweep(tuning, *replicates):
        def one(replicate):
            key, draw, (z, words, positions, marks) = replicate
            corpus = dataclasses.replace(
                problem.corpus, words=words, positions=positions, mark_values=marks
            )
            state = first._replace(draw=draw, assignments=z, rng_key=key, tuning=tuning)
            state = kernel.step(problem.on(corpus), state)
            return state.draw, state.assignments, state.acceptance

        return jax.lax.map(one, replicates)

    def data_given(draw):
        features = features_given(rng, parts_of(edit, draw, corpus), corpus)
        return *features, marks_given(rng, draw, features[0])

    def quantities(draw, z, words, positions, marks):
        joints = log_joints(parts_of(edit, draw, corpus), corpus, words, positions)
        found = {"fit": np.arcsinh(np.take_along_axis(joints, z[..., None], -1)).mean(axis=(1, 2))}
        found |= mark_fits(draw, z, marks)
        for site, values in draw.items():
            values = np.arcsinh(values.reshape(len(z), -1).astype(float))
            found |= {f"{site} last": values[:, -1], f"{site} squares": (values**2).mean(axis=1)}
        return {key: x for key, x in found.items() if x.std() > 1e-5}

    prior = from_prior(edit, args, jax.random.key(1), 11 * replicates)
    direct = {site: x[replicates:] for site, x in prior.items()}
    direct = quantities(direct, *data_given(direct))
    scores = []
    for is_wrong in (True, False):
        draw = {site: x[:replicates] for site, x in prior.items()}
        for _ in range(steps):
            features = data_given(draw)
            keys = rng.integers(2**32, size=(replicates, 2), dtype=np.uint32)
            tuning = first.tuning | {wrong.label: np.array(is_wrong)}
            draw, z, acceptance = jax.device_get(sweep(tuning, keys, draw, features))
        swept = quantities(draw, z, *features[1:])
        scores.append(
            {
                key: stats.ttest_ind(swept[key], direct[key], equal_var=False).statistic
                for key in direct
            }
        )
    return scores[1], scores[0], {label: float(x.mean()) for label, x in acceptance.items()}


def long_importance_sample(edit, args, shared, image, count=400_000):
    """log p(image | its category), by drawing the image's own sites from their prior."""
    own = from_prior(edit, (image, *args), jax.random.key(0), count, **shared)
    totals = []
    for first in range(0, count, 20_000):
        parts = parts_of(edit, {name: x[first : first + 20_000] for name, x in own.items()}, image)
        joints = log_joints(parts, image, image.words[None], image.positions[None])
        totals.append(special.logsumexp(joints, axis=-1).sum(axis=-1))
    totals = np.concatenate(totals)
    effective = np.exp(2 * special.logsumexp(totals) - special.logsumexp(2 * totals))
    return special.logsumexp(totals) - np.log(count), effective
