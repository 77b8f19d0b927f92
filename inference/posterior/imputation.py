"""Predicting a mark for the features of new images, given everything else about them.

The sites that images share are held at a fitted state. The blocked Gibbs sampler averages over each
image's own sites, and the categories are weighted by the image's likelihood under each.

If a feature's mark is observed, it is predicted as though it were missing. This uses leave-one-out
importance sampling: each draw is weighted by the inverse of its density for the observed value.
"""

import dataclasses
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from scipy.special import log_softmax

from sharedparts.inference.gibbs.blocked import BlockedGibbs
from sharedparts.inference.gibbs.estimates import at_prior_modes
from sharedparts.inference.problem import Problem
from sharedparts.inference.reading.outline import Outline
from sharedparts.inference.reading.planning import Planner
from sharedparts.inference.sweep import State
from sharedparts.model.call import Draw, ModelCall
from sharedparts.model.corpus import Corpus, with_provenance, with_scales_of
from sharedparts.model.mixture import Features, Mixture
from sharedparts.model.numerics import streams
from sharedparts.model.numerics.compilation import compiled
from sharedparts.model.scoring.new_images import check_new_images
from sharedparts.model.scoring.replicates import log_mean_exp
from sharedparts.model.scoring.scorer import Scorer, every_category
from sharedparts.model.structure import Step, Structure

_NUM_WARMUP, _NUM_DRAWS = 10, 20
# The floor on log densities, so that an impossible value cannot make the weights 0 / 0.
_LOWEST_LOG = -1e4

# For each feature, the log of a total weight, and the weighted mean of its predictions.
Average = tuple[Float[Array, " feature"], Float[Array, "feature entry"]]


def imputed(
    scorer: Scorer, structure: Structure, corpus: Corpus, mark: str, feature_weight: float
) -> Float[np.ndarray, "feature entry"]:
    """Predict one mark for every feature, giving equal weight to each fitted state.

    Args:
        scorer: The fitted states.
        structure: The model's structure, as read from its function.
        corpus: The new images, recoded to match the training corpus.
        mark: The name of a mark that the model observes.
        feature_weight: The weight of each feature in the updates of its image's own sites.

    Returns:
        One row per feature, with the probabilities of the mark's levels or the mark's mean.
    """
    call, train = scorer.call(), scorer.train
    check_new_images(call, corpus)
    problem, own = _problem_for(call, structure, corpus), structure.image_sites
    if feature_weight != 1:  # An urn counts each feature once.
        steps = tuple(x._replace(is_urn=False) for x in problem.structure.steps)
        problem = dataclasses.replace(
            problem, structure=dataclasses.replace(problem.structure, steps=steps)
        )
    num_states, number = len(scorer.states[structure.latent[0]]), structure.marks.index(mark)
    kernel = BlockedGibbs(call.model).without_model()
    log_shares = np.zeros((len(corpus), num_states, 1))
    starts: Draw = {}
    if train.num_categories > 1:
        replicates, starts = scorer.with_own_sites(
            corpus, every_category(corpus, train.num_categories)
        )
        log_shares = log_softmax(np.maximum(log_mean_exp(replicates), -1e12), axis=-1)

    def under(state: int, category: int) -> Average:
        indices = np.full(len(corpus), category, np.int32)
        given = problem.on(dataclasses.replace(problem.corpus, category_index=indices))
        program = given.program
        draw = {x: scorer.states[x][state] for x in structure.latent if x not in own}
        for name, axis in ((name, program.image_sites[name]) for name in own):
            if starts:
                draw[name] = np.moveaxis(
                    starts[name][:, state, category].take(0, axis + 1), 0, axis
                )
            else:
                draw[name] = np.asarray(program.values(draw)[name])
        draw = at_prior_modes(given, draw, own) if own and not starts else draw
        key = np.array([state, category], np.uint32)
        log_weights, means = _averaged(kernel, given, draw, key, feature_weight, number)
        return log_weights + log_shares[corpus.image_index, state, category], means

    by_state = []
    for state in range(num_states):
        averages = [under(state, category) for category in range(train.num_categories)]
        nothing = jnp.full_like(averages[0][0], -jnp.inf), jnp.zeros_like(averages[0][1])
        average = reduce(_joined, averages, nothing)
        by_state.append(np.asarray(average[1], float))
    return np.mean(by_state, axis=0)


def _problem_for(call: ModelCall, structure: Structure, corpus: Corpus) -> Problem:
    """The model on the new images, with a plan that updates only their own sites."""
    train = call.corpus
    corpus = dataclasses.replace(
        with_scales_of(train, with_provenance(corpus, columns=train.columns)),
        categories=train.categories,
        category_index=np.zeros(len(corpus), np.int32),
        covariates={x: corpus.covariates[x].astype(y.dtype) for x, y in train.covariates.items()},
    )
    structure = dataclasses.replace(structure, steps=_own_steps(call, structure))
    return jax.device_put(Problem(call.with_corpus(corpus).program, structure))


def _own_steps(call: ModelCall, structure: Structure) -> tuple[Step, ...]:
    if "own steps" not in call.cache and structure.image_sites:
        with call.reading():
            problem, held = (
                Problem(call.program, structure),
                {*structure.latent} - {*structure.image_sites},
            )
            call.cache["own steps"] = (*Planner(problem, Outline(problem)).steps(held),)
    for step in (step for step in call.cache.get("own steps", ()) if step.kind == "none"):
        raise ValueError(
            f"Imputing a mark requires sampling the discrete site {step.sites[0]!r} for each new "
            "image, but there is no built-in update for that site. Give it one value per image, "
            "from a finite set, that affects only that image, or sum it out in the model."
        )
    return call.cache.get("own steps", ())


@partial(compiled, static=(0, 5))
def _averaged(
    kernel: BlockedGibbs,
    problem: Problem,
    draw: Draw,
    key: PRNGKeyArray,
    weight: float,
    number: int,
) -> Average:
    """The predictions of one mark, averaged over draws of the images' own sites."""

    def predictions(draw: Draw) -> Average:
        mixture = problem.mixture(draw)
        return _predictions(mixture, mixture.features(problem.corpus), number)

    if not problem.structure.steps:
        return predictions(draw)
    moves, parts = kernel.moves(problem.structure), 0 * problem.corpus.image_index
    first = State(draw, parts, problem.statistics(draw, parts), None, {}, jnp.array(True))
    first = first._replace(tuning={x.label: x.tuning(problem, first) for x in moves if x.tuning})

    def sweep(index: Array, carry: tuple[State, Average]) -> tuple[State, Average]:
        state, average = carry
        keys = streams.split(jax.random.fold_in(key, index), len(moves))
        for move, own_key in zip(moves, keys, strict=True):
            state, _ = move.update(own_key, problem, state._replace(adapting=index < _NUM_WARMUP))
            if move.sites == ("assignments",):
                state = state._replace(statistics=state.statistics.map_sums(lambda x: weight * x))
        return state, jax.lax.cond(
            state.adapting, lambda: average, lambda: _joined(average, predictions(state.draw))
        )

    log_weights, means = jax.tree.map(jnp.zeros_like, jax.eval_shape(predictions, draw))
    start = first, (log_weights - jnp.inf, means)
    return jax.lax.fori_loop(0, _NUM_WARMUP + _NUM_DRAWS, sweep, start)[1]


def _predictions(mixture: Mixture, features: Features, number: int) -> Average:
    """Predict the mark at one draw, and return the log importance weights and the predictions.

    A prediction mixes the parts' expectations by p(z | everything but the mark). Its weight is the
    inverse of the predictive density of the observed value.
    """
    log_joints, of_marks = mixture.log_joints(), mixture.mark_log_densities()
    expectations = mixture.marks[number].expectations(mixture.categories)

    def of_feature(feature: Features) -> tuple[Array, Array]:
        appearance, point, image = feature
        hidden = point.at[number - len(mixture.marks)].set(jnp.nan)
        logs = jax.nn.log_softmax(log_joints(appearance, hidden, image))
        log_density = jax.nn.logsumexp(logs + of_marks(point, image)[number])
        mean = jnp.exp(logs) @ expectations[image % len(expectations)]
        return -jnp.maximum(log_density, _LOWEST_LOG), mean

    return jax.lax.map(of_feature, features, batch_size=512)


def _joined(first: Average, second: Average) -> Average:
    """Combine two weighted means. An entry of the second whose weight is NaN is ignored."""
    log_weights = jnp.where(jnp.isnan(second[0]), -jnp.inf, second[0])
    total = jnp.logaddexp(first[0], log_weights)
    share = jnp.exp(log_weights - total)[:, None]
    return total, jnp.where(share > 0, first[1] + share * (second[1] - first[1]), first[1])
