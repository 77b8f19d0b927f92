"""Random models, each written twice: with `observe`, and in plain NumPyro without it."""

import dataclasses
import random
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import deterministic, factor, handlers, plate, sample
from numpyro.infer.reparam import LocScaleReparam

from sharedparts.model import Corpus, observe, per_category

NUM_PARTS, NUM_WORDS, LABELS, LENGTHS = 3, 5, (0, 1, 1, 0, 1, 0), (4, 2, 3, 1, 5, 3)
# The first option of each is the paper's. An option that is listed again is chosen more often.
CHOICES = {
    "unit": [1.0, 1.0, 1.0, 1e-9, 1e-4, 30.0, 1e6],
    "origin": [0.0, 0.0, 0.0, 1e-9, 5.0, 1e6],
    "weights": ["category"] * 3
    + ["uneven", "global", "hierarchy", "logits", "own", "own", "tilted", "gamma"],
    "words": ["dirichlet"] * 3 + ["learned", "logits", "mixed", "per category"],
    "place": ["conjugate"] * 4
    + ["none", "jittered", "clipped", "diagonal", "student", "laplace", "factored"],
    "reference": ["centred"] * 3 + ["none", "none", "doubled", "not centred", "drift"],
    "distortion": ["none"] * 4 + ["scale", "flip"],
    "clutter": ["none"] * 3 + ["first", "last", "both"],
    "extra": ["none"] * 3
    + ["age", "age", "count", "penalty", "readings", "masked", "coins", "summed", "switch"],
    "derived": ["none", "none", "in a plate", "by category", "by part", "draw", "word"],
    "handler": ["none"] * 8 + ["scope", "condition", "scale", "reparam", "tempered", "subsample"],
    "part_plate": ["part"] * 6 + ["topic"],
    "category_plate": ["category"] * 6 + ["team"],
    "image_plate": ["image"] * 12 + ["document"],
    "other_plate": ["lab", "chain", "axis", "a/b"],
    "mark": ["none"] * 4 + ["normal", "log-normal", "levels", "flag", "count"],
}
Recipe = dataclasses.make_dataclass(
    "Recipe", [(name, object, options[0]) for name, options in CHOICES.items()], frozen=True
)


def random_recipe(seed):
    rng = random.Random(seed)
    recipe = Recipe(**{name: rng.choice(options) for name, options in CHOICES.items()})
    # Not even float64 can tell points apart that are much further from the origin than this.
    return dataclasses.replace(recipe, origin=min(recipe.origin, 1e7 * recipe.unit))


def corpus_of(recipe):
    rng, lengths = np.random.default_rng(0), LENGTHS
    words = [rng.integers(NUM_WORDS, size=n) for n in lengths]
    positions = [recipe.origin + recipe.unit * rng.uniform(-2, 2, (n, 2)) for n in lengths]
    covariates = {"age": rng.normal(size=len(lengths)), "count": rng.poisson(3, len(lengths))}
    known = {"categories": (0, 1), "covariates": covariates}
    if recipe.mark != "none":
        values = rng.integers(2 if recipe.mark == "flag" else 3, size=sum(lengths)) + 0.0
        values += rng.random(len(values)) * recipe.mark.endswith("normal")
        values[1::3] = np.nan
        known["marks"] = {"mark": np.split(values, np.cumsum(lengths)[:-1])}
    return Corpus.from_arrays(words, positions, LABELS, NUM_WORDS, **known)


def random_value(recipe, name, shape, rng):
    """A plausible value of a site, by its name."""
    name, noise = name.split("/")[-1], rng.normal(size=shape)
    is_real = {"theta": recipe.weights == "logits", "phi": recipe.words == "logits"}.get(name)
    if is_real or name in ("effect", "typical", "level", "level_decentered", "raw", "mark_mean"):
        return noise
    if name in ("flip", "switch"):
        return (noise > 0).astype(int)
    if name in ("mean", "r_mean", "r", "slope"):
        return recipe.origin + recipe.unit * noise if name == "mean" else 0.3 * recipe.unit * noise
    if name in ("cov", "r_cov"):
        return recipe.unit**2 * (noise @ noise.mT / 4 + np.eye(2)) / (1 if name == "cov" else 9)
    if name in ("bias", "first_share", "last_share", "mark_chance"):
        return rng.uniform(0.1, 0.6, shape)
    positive = np.exp(noise / 3) * (recipe.unit if name == "sd" else 1)
    if name in ("sd", "size", "likeness", "spread", "beta", "dof", "mark_sd") or (
        name,
        recipe.weights,
    ) == (
        "theta",
        "gamma",
    ):
        return positive
    return positive / positive.sum(axis=-1, keepdims=True)


def with_observe(recipe):
    def likelihood(corpus, weights, words, places, marks):
        if recipe.words == "per category":
            words = [per_category(each) for each in words]
        observe(corpus, weights, words, places or None, marks={"mark": marks} if marks else None)

    return _handled(recipe, likelihood)


def in_plain_numpyro(recipe, assignments):
    """The features count twice here: as the site "summed out", and as the site "assigned"."""

    def likelihood(corpus, weights, words, places, marks):
        images, count = corpus.image_index, corpus.num_features
        rows = corpus.category_index[images] * (recipe.words == "per category")
        shares = jnp.broadcast_to(weights, (len(corpus), weights.shape[-1]))[images]
        tables = [x.probs.reshape((1,) * (3 - x.probs.ndim) + x.probs.shape) for x in words]
        of_words = [x[rows % len(x), :, corpus.words] for x in tables]
        terms = jnp.log(shares / shares.sum(-1, keepdims=True) * jnp.hstack(of_words))

        def of_positions(place):
            points = corpus.positions[:, None, None]
            found = jnp.where(place.support(points), place.log_prob(points), -jnp.inf)
            return found[np.arange(count), images % found.shape[1]]

        terms += jnp.hstack([*map(of_positions, places)]) if places else 0
        if marks:
            values = jnp.asarray(corpus.marks["mark"])[:, None]
            filled = jnp.nan_to_num(values, nan=1)
            filled = filled.astype(int) if marks[0].support.is_discrete else filled
            terms += jnp.where(
                jnp.isnan(values), 0, jnp.hstack([x.log_prob(filled) for x in marks])
            )
        factor("summed out", jax.nn.logsumexp(terms, axis=-1))
        factor("assigned", terms[np.arange(count), assignments])

    return _handled(recipe, likelihood)


def _handled(recipe, likelihood):
    def model(corpus):
        weights, (words, mean, cov) = _weights(recipe, corpus), _parts(recipe, corpus)
        places = [] if recipe.place == "none" else [_place(recipe, corpus, mean, cov)]
        _extras(recipe, corpus, weights, words)
        marks = _marks(recipe)
        weights, words, places = _with_clutter(recipe, corpus, weights, words, places)
        with handlers.scale(scale=0.5) if recipe.handler == "tempered" else nullcontext():
            likelihood(corpus, weights, words, places, marks)

    if recipe.handler == "scope":
        return handlers.scope(model, "first")
    if recipe.handler == "condition":
        return handlers.condition(model, {"cov": recipe.unit**2 * np.tile(np.eye(2), (3, 1, 1))})
    if recipe.handler == "reparam":
        return handlers.reparam(model, {"level": LocScaleReparam(0)})
    return model


def _weights(recipe, corpus):
    ones, kind = jnp.ones(NUM_PARTS), recipe.weights
    if kind == "global":
        return sample("theta", dist.Dirichlet(2 * ones))
    prior = dist.Dirichlet(np.array([1.0, 2.0, 4.0]) if kind == "uneven" else 2 * ones)
    if kind == "hierarchy":
        popularity = sample("popularity", dist.Dirichlet(4 * ones))
        prior = dist.Dirichlet(sample("likeness", dist.Gamma(20, 2)) * popularity)
    elif kind == "logits":
        prior = dist.Normal(0 * ones, sample("spread", dist.LogNormal(0, 0.3))).to_event(1)
    elif kind == "gamma":
        prior = dist.Gamma(3 * ones).to_event(1)
    with plate(recipe.category_plate, corpus.num_categories):
        theta = sample("theta", prior)
    theta = (jax.nn.softmax(theta) if kind == "logits" else theta)[corpus.category_index]
    if kind == "own":
        with plate(recipe.image_plate, corpus.num_images):
            return sample("own", dist.Dirichlet(6 * theta))
    if kind == "tilted":
        with plate(recipe.part_plate, NUM_PARTS):
            effect = sample("effect", dist.Normal(0, 0.5))
        return theta * jnp.exp(corpus.covariates["age"][:, None] * effect)
    return theta


def _parts(recipe, corpus):
    ones, unit, centre = jnp.ones(NUM_WORDS), recipe.unit, np.full(2, recipe.origin)
    prior = dist.Dirichlet(
        ones * (sample("beta", dist.Gamma(9, 4)) if recipe.words == "learned" else 2)
    )
    prior = dist.Normal(0 * ones, 1).to_event(1) if recipe.words == "logits" else prior
    mean = cov = None
    with plate(recipe.part_plate, NUM_PARTS):
        with plate(recipe.category_plate, 2) if recipe.words == "per category" else nullcontext():
            words = sample("phi", prior)
        if recipe.place in ("diagonal", "laplace"):
            mean = sample("mean", dist.Normal(centre, unit).to_event(1))
            cov = sample("sd", dist.LogNormal(np.full(2, np.log(unit)), 0.2).to_event(1))
        elif recipe.place != "none":
            cov = sample("cov", dist.InverseWishart(12, 9 * unit**2 * np.eye(2)))
            mean = sample("mean", dist.MultivariateNormal(centre, 2 * cov))
    words = jax.nn.softmax(words) if recipe.words == "logits" else words
    return 0.9 * words + 0.1 / NUM_WORDS if recipe.words == "mixed" else words, mean, cov


def _reference(recipe, corpus):
    unit, zero, category = recipe.unit, np.zeros(2), corpus.category_index
    if recipe.reference == "none":
        return np.zeros((1, 2))
    if recipe.reference == "drift":
        slope = sample("slope", dist.Normal(zero, 0.3 * unit).to_event(1))
        return corpus.covariates["age"][:, None] * slope
    with plate(recipe.category_plate, corpus.num_categories):
        cov = sample("r_cov", dist.InverseWishart(12, unit**2 * np.eye(2)))
        mean = sample("r_mean", dist.MultivariateNormal(zero, cov))
    with plate(recipe.image_plate, corpus.num_images):
        if recipe.reference == "not centred":
            return mean[category] + 0.3 * unit * sample("raw", dist.Normal(zero, 1).to_event(1))
        r = sample("r", dist.MultivariateNormal(mean[category], cov[category]))
    return 2 * r if recipe.reference == "doubled" else r


def _place(recipe, corpus, mean, cov):
    r, unit, stretch = _reference(recipe, corpus)[:, None], recipe.unit, np.ones((1, 1, 2))
    if recipe.distortion != "none":
        with plate(recipe.image_plate, corpus.num_images):
            if recipe.distortion == "scale":
                stretch = stretch * sample("size", dist.LogNormal(0, 0.2))[:, None, None]
            else:
                flipped = sample("flip", dist.Bernoulli(0.5))[:, None, None]
                stretch = jnp.where(flipped, np.array([-1.0, 1.0]), 1.0)
        mean = recipe.origin + stretch * (mean - recipe.origin)
    if recipe.place in ("diagonal", "laplace"):
        family = dist.Normal if recipe.place == "diagonal" else dist.Laplace
        return family(r + mean, jnp.abs(stretch) * cov).to_event(1)
    if recipe.distortion != "none":
        cov = stretch[..., None] * cov * stretch[..., None, :]
    if recipe.place == "student":
        dof = sample("dof", dist.Gamma(12, 2))
        return dist.MultivariateStudentT(dof, r + mean, jnp.linalg.cholesky(cov))
    if recipe.place == "factored":
        return dist.MultivariateNormal(r + mean, scale_tril=jnp.linalg.cholesky(cov))
    if recipe.place == "clipped":
        mean = jnp.minimum(mean, recipe.origin + unit)
    return dist.MultivariateNormal(
        r + mean, cov + 0.5 * unit**2 * np.eye(2) if recipe.place == "jittered" else cov
    )


def _marks(recipe):
    """The mark's distributions: the parts', and a fixed one for any clutter."""
    kind = recipe.mark
    if kind == "none":
        return []
    with plate(recipe.part_plate, NUM_PARTS):
        if kind == "levels":
            own = dist.Categorical(sample("mark_probs", dist.Dirichlet(jnp.full(3, 2.0))))
        elif kind == "flag":
            own = dist.Bernoulli(sample("mark_chance", dist.Beta(2, 2)))
        elif kind == "count":
            own = dist.Poisson(jnp.exp(sample("mark_mean", dist.Normal(0, 0.5))))
        else:
            family = dist.Normal if kind == "normal" else dist.LogNormal
            own = family(
                sample("mark_mean", dist.Normal()), sample("mark_sd", dist.LogNormal(0, 0.3))
            )
    stray = {
        "levels": dist.Categorical(jnp.array([0.2, 0.3, 0.5])),
        "flag": dist.Bernoulli(0.4),
        "count": dist.Poisson(1.5),
    }.get(kind, dist.LogNormal() if kind == "log-normal" else dist.Laplace())
    sides = [[stray] * (recipe.clutter in (side, "both")) for side in ("first", "last")]
    return [*sides[0], own, *sides[1]]


def _extras(recipe, corpus, weights, words):
    kind, ages, category = recipe.extra, corpus.covariates["age"], corpus.category_index
    if kind in ("age", "count", "summed"):
        with plate(recipe.category_plate, corpus.num_categories):
            typical = sample("typical", dist.Normal(1, 1))[category]
    if kind == "summed":
        factor("ages", dist.Normal(typical, 0.5).log_prob(ages).sum())
    elif kind in ("age", "count"):
        with plate(recipe.image_plate, corpus.num_images):
            family = dist.Normal(typical, 0.5) if kind == "age" else dist.Poisson(jnp.exp(typical))
            sample(kind, family, obs=corpus.covariates[kind])
    elif kind == "penalty":
        factor("penalty", -30 * jax.nn.relu(words[..., 0, 0] - 0.01).sum() ** 2)
    elif kind == "switch":
        factor("switched", sample("switch", dist.Bernoulli(0.5)) * words.sum())
    elif kind == "coins":
        with plate(recipe.other_plate, 4):
            sample("coins", dist.Bernoulli(sample("bias", dist.Beta(2, 3))), obs=np.arange(4) < 3)
    if kind in ("readings", "masked") or recipe.handler in ("scale", "reparam", "subsample"):
        readings = np.array([0.3, -99.0 if kind == "masked" else 2.0, 1.1, 0.4])
        with plate(
            recipe.other_plate + "s" * (kind == "coins"),
            4,
            2 if recipe.handler == "subsample" else None,
        ) as rows:
            level = sample("level", dist.Normal(0.5, 2))
            with handlers.scale(scale=3.0) if recipe.handler == "scale" else nullcontext():
                seen = jnp.asarray(readings)[rows]
                family = (
                    dist.Exponential(jnp.exp(level / 2)).mask(seen > 0)
                    if kind == "masked"
                    else dist.Normal(level, 1)
                )
                sample("readings", family, obs=seen)

    by_category = jnp.broadcast_to(weights, (len(corpus), NUM_PARTS)).max() * jnp.arange(2.0)
    if recipe.derived == "in a plate":
        with plate(recipe.category_plate, corpus.num_categories):
            deterministic("derived", by_category)
    elif recipe.derived == "by category":
        deterministic("derived", by_category)
    elif recipe.derived == "by part":
        deterministic("derived", words.reshape(-1, NUM_PARTS, NUM_WORDS)[0].max(axis=-1))
    elif recipe.derived != "none":  # A site that has the name of an axis.
        deterministic("draw" if recipe.derived == "draw" else "other_axis", words.max())


def _with_clutter(recipe, corpus, weights, words, places):
    """The weights, and the lists of distributions, with a component before or after the parts."""
    words = [dist.Categorical(words)]
    box = recipe.origin + recipe.unit * np.array([[-3.0, -3.0], [3.0, 3.0]])
    for side in {"none": [], "both": ["first", "last"]}.get(recipe.clutter, [recipe.clutter]):
        share = sample(f"{side}_share", dist.Beta(3, 9))
        stray = dist.Categorical(sample(f"{side}_words", dist.Dirichlet(jnp.ones(NUM_WORDS))))
        place = dist.Uniform(*box) if side == "first" else dist.Normal(box.mean(0), 2 * recipe.unit)
        order = -1 if side == "first" else 1
        pieces = [(1 - share) * weights, share * jnp.ones_like(weights[..., :1])]
        weights = jnp.concatenate(pieces[::order], axis=-1)
        words = [x for piece in [words, [stray]][::order] for x in piece]
        places = places and [x for piece in [places, [place.to_event(1)]][::order] for x in piece]
    return weights, words, places
