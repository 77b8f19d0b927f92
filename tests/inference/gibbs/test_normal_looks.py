"""Geweke's (2004) test of `descriptor_parts`, with its data drawn here in NumPy."""

import dataclasses

import jax
import literal
import numpy as np
import pytest
from scipy import stats

from sharedparts.inference import BlockedGibbs
from sharedparts.inference.problem import read_problem
from sharedparts.model import Corpus, descriptor_parts
from sharedparts.model.call import ModelCall

LENGTHS, HALF, REPLICATES = (3, 1, 2, 4), 9, 1000
RNG = np.random.default_rng(0)
CORPUS = Corpus.from_arrays(
    None,
    [RNG.normal(size=(n, 2)) for n in LENGTHS],
    (1, 0, 1, 0),
    descriptors=[RNG.normal(size=(n, 2 * HALF)) for n in LENGTHS],
)
ARGS, KWARGS = (CORPUS, 2, literal.PRIORS), {"num_clutter": 1, "sharing": 2.0}
CATEGORY = CORPUS.category_index[CORPUS.image_index]


def of_features(draw, z):
    """Each feature's look, and its part's mean and covariance as its image shows them."""
    replicate, part = np.arange(len(z))[:, None], np.minimum(z, 1)
    halves = (
        draw["part_look"][replicate, part, :HALF],
        draw["category_look"][replicate, CATEGORY, part],
    )
    look = np.where(z[..., None] == 2, draw["clutter_look"], np.concatenate(halves, axis=-1))
    signs = np.where(draw["flip"][:, CORPUS.image_index, None], [-1, 1], 1)
    cov = signs[..., None] * draw["part_cov"][replicate, part] * signs[..., None, :]
    return look, signs * draw["part_mean"][replicate, part], cov


def features_given(draw, noise=1.0):
    weights = draw["part_weights"][:, CATEGORY]
    z = (weights.cumsum(-1)[..., :-1] < RNG.random((*weights.shape[:2], 1))).sum(-1, np.int32)
    look, mean, cov = of_features(draw, z)
    placed = mean + (np.linalg.cholesky(cov) @ RNG.normal(size=(*mean.shape, 1)))[..., 0]
    stray = RNG.uniform(-3, 3, placed.shape) * CORPUS.spread
    descriptors = RNG.normal(look, noise * draw["look_sd"][:, None, None])
    return z, descriptors, np.where(z[..., None] == 2, stray, placed)


def quantities(draw, z, descriptors, positions):
    look, mean, _ = of_features(draw, z)
    gaps = draw["category_look"] - draw["part_look"][:, None, :, HALF:]
    found = draw | {"z": z, "place fit": (positions - mean) * (z < 2)[..., None]}
    found["look fit"] = (descriptors - look) / draw["look_sd"][:, None, None]
    found["category fit"] = gaps / draw["look_sd"][:, None, None, None]
    flat = {name: np.arcsinh(x.reshape(len(z), -1).astype(float)) for name, x in found.items()}
    return np.array([f for x in flat.values() for f in (x[:, -1], (x**2).mean(axis=1))])


@pytest.mark.slow
@pytest.mark.rotating
def test_the_sampler_keeps_the_joint_distribution_and_not_that_of_noisier_data():
    kernel, z = BlockedGibbs(descriptor_parts), np.zeros(CORPUS.num_features, int)
    first = kernel.init(jax.random.PRNGKey(0), 0, {"assignments": z}, ARGS, KWARGS)
    problem = read_problem(ModelCall(descriptor_parts, ARGS, KWARGS), first.structure)

    @jax.jit(compiler_options={"xla_backend_optimization_level": 0})
    def sweep(*replicates):
        def one(replicate):
            key, draw, (z, descriptors, positions) = replicate
            corpus = dataclasses.replace(
                problem.corpus, descriptors=descriptors, positions=positions
            )
            own = problem.on(corpus)
            state = kernel.step(own, first._replace(draw=draw, assignments=z, rng_key=key))
            return state.draw, state.assignments, state.acceptance

        return jax.lax.map(one, replicates)

    def model(*args):
        return descriptor_parts(*args, **KWARGS)

    prior = literal.from_prior(model, ARGS, jax.random.key(1), 11 * REPLICATES)
    direct = {name: x[REPLICATES:] for name, x in prior.items()}
    direct, worst = quantities(direct, *features_given(direct)), []
    for noise in (1.1, 1.0):
        draw = {name: x[:REPLICATES] for name, x in prior.items()}
        for _ in range(8):
            features = features_given(draw, noise)
            keys = RNG.integers(2**32, size=(REPLICATES, 2), dtype=np.uint32)
            draw, z, acceptance = jax.device_get(sweep(keys, draw, features))
        swept = quantities(draw, z, *features[1:])
        worst.append(np.abs(stats.ttest_ind(swept, direct, axis=1, equal_var=False)[0]).max())
    # With 24 scores, a false alarm has probability 0.0015.
    assert worst[1] < 4 < worst[0]
    for site in ("part_look", "category_look", "clutter_look"):
        assert acceptance[f"normal draw: {site}"].mean() > 0.999
