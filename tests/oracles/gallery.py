"""Edits of the model, each a few lines away from `shared_parts`, for the tests and benchmarks.

`literal.py` states each one's likelihood again in NumPy, with no use of `observe`.
"""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro import plate, sample

from sharedparts.model import Priors, observe, per_category
from sharedparts.model.models import reference_positions


def stock(corpus, num_parts, priors, weights=True, words=True, cov=True, reference=True):
    """The sites that an edit leaves as they are: θ for each image, φ, μ, Λ and r."""
    priors = (priors or Priors()).for_corpus(corpus)
    alpha, beta = priors.concentrations(corpus, num_parts)
    theta = appearance = mean = covariance = r = None
    if weights:
        with plate("category", corpus.num_categories):
            theta = sample("part_weights", dist.Dirichlet(alpha))[corpus.category_index]
    with plate("part", num_parts):
        if words:
            appearance = dist.Categorical(sample("word_probs", dist.Dirichlet(beta)))
        if cov:
            covariance = sample(
                "part_cov", dist.InverseWishart(priors.part_cov_dof, priors.part_cov_scale)
            )
            prior = dist.MultivariateNormal(priors.origin, covariance / priors.part_mean_strength)
            mean = sample("part_mean", prior)
    if reference:
        r = reference_positions(corpus, priors)[:, None]
    return theta, appearance, mean, covariance, r


def lkj(corpus, num_parts, priors=None):
    theta, words, _, _, r = stock(corpus, num_parts, priors, cov=False)
    typical = sample("log_size", dist.Normal(-1, 0.5))
    with plate("part", num_parts):
        mean = sample("part_mean", dist.Normal(jnp.zeros(2), 1.5).to_event(1))
        sd = sample("part_sd", dist.LogNormal(jnp.full(2, typical), 0.3).to_event(1))
        root = sd[..., None] * sample("part_correlation", dist.LKJCholesky(2, 2.0))
    observe(corpus, theta, words, dist.MultivariateNormal(r + mean, scale_tril=root))


def logistic_normal(corpus, num_parts, priors=None):
    _, words, mean, cov, r = stock(corpus, num_parts, priors, weights=False)
    spread = sample("spread", dist.LogNormal(0, 0.5))
    with plate("category", corpus.num_categories):
        logits = sample("logits", dist.Normal(jnp.zeros(num_parts), spread).to_event(1))
    theta = numpyro.deterministic("part_weights", jax.nn.softmax(logits))
    observe(corpus, per_category(theta), words, dist.MultivariateNormal(r + mean, cov))


def hierarchy(corpus, num_parts, priors=None):
    _, words, mean, cov, r = stock(corpus, num_parts, priors, weights=False)
    popularity = sample("popularity", dist.Dirichlet(jnp.full(num_parts, 2.0)))
    likeness = sample("likeness", dist.LogNormal(jnp.log(2.0 * num_parts), 0.7))
    with plate("category", corpus.num_categories):
        theta = sample("part_weights", dist.Dirichlet(likeness * popularity))
    observe(corpus, per_category(theta), words, dist.MultivariateNormal(r + mean, cov))


def image_weights(corpus, num_parts, priors=None):
    theta, words, mean, cov, r = stock(corpus, num_parts, priors)
    likeness = sample("likeness", dist.LogNormal(jnp.log(5.0 * num_parts), 0.5))
    with plate("image", corpus.num_images):
        own = sample("image_weights", dist.Dirichlet(likeness * theta))
    observe(corpus, own, words, dist.MultivariateNormal(r + mean, cov))


def correlated_weights(corpus, num_parts, priors=None, num_factors=2):
    _, words, mean, cov, _ = stock(corpus, num_parts, priors, weights=False, reference=False)
    spread = sample("spread", dist.LogNormal(-0.5, 0.5))
    with plate("category", corpus.num_categories):
        logits = sample("logits", dist.Normal(jnp.zeros(num_parts), 2).to_event(1))
    with plate("part", num_parts):
        loadings = sample("loadings", dist.Normal(jnp.zeros(num_factors), 1).to_event(1))
    with plate("image", corpus.num_images):
        factors = sample("factors", dist.Normal(jnp.zeros(num_factors), 1).to_event(1))
        expected = jax.nn.softmax(logits[corpus.category_index] + factors @ loadings.T)
        own = sample("image_weights", dist.Dirichlet(num_parts / spread**2 * expected))
    numpyro.deterministic("part_weights", jax.nn.softmax(logits))
    observe(corpus, own, words, dist.MultivariateNormal(mean, cov))


def image_scale(corpus, num_parts, priors=None):
    theta, words, mean, cov, r = stock(corpus, num_parts, priors)
    spread = sample("spread", dist.LogNormal(-1.5, 0.5))
    with plate("image", corpus.num_images):
        scale = sample("scale", dist.LogNormal(0, spread))[:, None, None]
    place = dist.MultivariateNormal(r + scale * mean, scale[..., None] ** 2 * cov)
    observe(corpus, theta, words, place)


def flip(corpus, num_parts, priors=None):
    theta, words, mean, cov, r = stock(corpus, num_parts, priors)
    share = sample("flip_share", dist.Beta(2, 4))
    with plate("image", corpus.num_images):
        flipped = sample("flip", dist.Bernoulli(share))
    signs = jnp.where(flipped[:, None, None], jnp.array([-1, 1]), 1)
    place = dist.MultivariateNormal(r + signs * mean, signs[..., None] * cov * signs[..., None, :])
    observe(corpus, theta, words, place)


def clutter(corpus, num_parts, priors=None, half_width=4.0):
    theta, words, mean, cov, r = stock(corpus, num_parts, priors)
    share = sample("clutter_share", dist.Beta(2, 6))
    with plate("clutter", 1):
        stray = sample("clutter_words", dist.Dirichlet(jnp.ones(corpus.num_words)))
    weights = jnp.hstack([(1 - share) * theta, jnp.full((len(theta), 1), share)])
    anywhere = dist.Uniform(jnp.full(2, -half_width), half_width).to_event(1)
    places = [dist.MultivariateNormal(r + mean, cov), anywhere]
    observe(corpus, weights, [words, dist.Categorical(stray)], places)


def student(corpus, num_parts, priors=None):
    theta, words, mean, cov, r = stock(corpus, num_parts, priors)
    dof = sample("dof", dist.LogNormal(jnp.log(6.0), 0.5))
    observe(
        corpus, theta, words, dist.MultivariateStudentT(dof, r + mean, jnp.linalg.cholesky(cov))
    )


def student_table(corpus, num_parts, priors=None):
    theta, words, mean, cov, _ = stock(corpus, num_parts, priors, reference=False)
    dof = sample("dof", dist.LogNormal(jnp.log(6.0), 0.5))
    with plate("category", corpus.num_categories):
        concentration = sample("concentration", dist.LogNormal(2.5, 2))[corpus.category_index]
    with plate("image", corpus.num_images):
        own = sample("group_weights", dist.Dirichlet(concentration[:, None] * theta))
    observe(corpus, own, words, dist.MultivariateStudentT(dof, mean, jnp.linalg.cholesky(cov)))


def covariate(corpus, num_parts, priors=None):
    theta, words, mean, cov, r = stock(corpus, num_parts, priors)
    spread = sample("spread", dist.LogNormal(-0.5, 0.5))
    effect = sample("effect", dist.Normal(jnp.zeros(num_parts), spread).to_event(1))
    weights = theta * jnp.exp(corpus.covariates["age"][:, None] * effect)
    observe(corpus, weights, words, dist.MultivariateNormal(r + mean, cov))


def solid(corpus, num_parts, priors=None):
    """The stock model, on a corpus whose positions have three axes."""
    theta, words, mean, cov, r = stock(corpus, num_parts, priors)
    observe(corpus, theta, words, dist.MultivariateNormal(r + mean, cov))


def non_centred(corpus, num_parts, priors=None):
    theta, words, mean, cov, _ = stock(corpus, num_parts, priors, reference=False)
    spread = sample("spread", dist.LogNormal(-1, 0.5))
    with plate("category", corpus.num_categories):
        centre = sample("centre", dist.Normal(jnp.zeros(2), 0.5).to_event(1))
    with plate("image", corpus.num_images):
        raw = sample("raw", dist.Normal(jnp.zeros(2), 1).to_event(1))
    r = numpyro.deterministic("reference", centre[corpus.category_index] + spread * raw)
    observe(corpus, theta, words, dist.MultivariateNormal(r[:, None] + mean, cov))


def marked(corpus, num_parts, priors=None):
    theta, words, mean, cov, r = stock(corpus, num_parts, priors)
    spread = sample("spread", dist.LogNormal(-0.5, 0.5))
    with plate("part", num_parts):
        delay = sample("delay", dist.Normal(0, 1))
        feet = sample("feet", dist.Dirichlet(jnp.ones(3)))
    marks = {"seconds": dist.LogNormal(delay, spread), "foot": dist.Categorical(feet)}
    observe(corpus, theta, words, dist.MultivariateNormal(r + mean, cov), marks=marks)


# Each edit, with the site that is most its own.
EDITS = {
    lkj: "log_size",
    logistic_normal: "spread",
    hierarchy: "likeness",
    image_weights: "likeness",
    image_scale: "spread",
    flip: "flip_share",
    clutter: "clutter_share",
    student: "dof",
    covariate: "spread",
    solid: "reference_cov",
    non_centred: "spread",
}


# Edits of other kinds, for the study of mixing.
def rotation(corpus, num_parts, priors=None):
    theta, words, mean, cov, r = stock(corpus, num_parts, priors)
    spread = sample("spread", dist.HalfNormal(0.3))
    with plate("image", corpus.num_images):
        angle = sample("angle", dist.Normal(0, spread))[:, None]
    turn = jnp.stack([jnp.cos(angle), -jnp.sin(angle), jnp.sin(angle), jnp.cos(angle)], axis=-1)
    turn = turn.reshape(-1, 1, 2, 2)
    place = dist.MultivariateNormal(r + (turn @ mean[..., None])[..., 0], turn @ cov @ turn.mT)
    observe(corpus, theta, words, place)


def category_offsets(corpus, num_parts, priors=None):
    theta, words, mean, cov, r = stock(corpus, num_parts, priors)
    spread = sample("spread", dist.HalfNormal(0.3))
    with plate("part", num_parts), plate("category", corpus.num_categories):
        offset = sample("offset", dist.Normal(jnp.zeros(2), spread).to_event(1))
    place = dist.MultivariateNormal(r + mean + offset[corpus.category_index], cov)
    observe(corpus, theta, words, place)


def category_logits(corpus, num_parts, priors=None):
    """Logistic-normal weights that are not centred."""
    _, words, mean, cov, r = stock(corpus, num_parts, priors, weights=False)
    spread = sample("spread", dist.HalfNormal(2))
    with plate("category", corpus.num_categories):
        raw = sample("raw", dist.Normal(jnp.zeros(num_parts), 1).to_event(1))
    theta = per_category(jax.nn.softmax(spread * raw))
    observe(corpus, theta, words, dist.MultivariateNormal(r + mean, cov))


def stick_breaking(corpus, num_parts, priors=None):
    _, words, mean, cov, r = stock(corpus, num_parts, priors, weights=False)
    spread = sample("spread", dist.Gamma(2, 1))
    with plate("category", corpus.num_categories):
        cuts = sample("cuts", dist.Beta(1, jnp.full(num_parts - 1, spread)).to_event(1))
    left = jnp.pad(jnp.cumprod(1 - cuts, axis=-1), [(0, 0), (1, 0)], constant_values=1)
    theta = left * jnp.pad(cuts, [(0, 0), (0, 1)], constant_values=1)
    observe(corpus, per_category(theta), words, dist.MultivariateNormal(r + mean, cov))


def logit_words(corpus, num_parts, priors=None):
    theta, _, mean, cov, r = stock(corpus, num_parts, priors, words=False)
    spread = sample("spread", dist.HalfNormal(2))
    with plate("part", num_parts):
        logits = sample("logits", dist.Normal(jnp.zeros(corpus.num_words), spread).to_event(1))
    observe(corpus, theta, dist.Categorical(logits=logits), dist.MultivariateNormal(r + mean, cov))


OTHERS = rotation, category_offsets, category_logits, stick_breaking, logit_words


# Edits that make a sweep costly, for the study of speed.
def axis_parts(num_parts):
    with plate("part", num_parts):
        mean = sample("part_mean", dist.Normal(jnp.zeros(2), 1.5).to_event(1))
        return mean, sample("part_sd", dist.LogNormal(jnp.full(2, -1.6), 0.3).to_event(1))


def scaled_axes(corpus, num_parts, priors=None):
    """A scale per image, and one standard deviation per part and axis."""
    theta, words, _, _, r = stock(corpus, num_parts, priors, cov=False)
    spread, (mean, sd) = sample("spread", dist.LogNormal(-1.5, 0.5)), axis_parts(num_parts)
    with plate("image", corpus.num_images):
        scale = sample("scale", dist.LogNormal(0, spread))[:, None, None]
    observe(corpus, theta, words, dist.Normal(r + scale * mean, scale * sd).to_event(1))


def student_axes(corpus, num_parts, priors=None):
    """Independent Student-t axes, whose degrees of freedom are learned."""
    theta, words, _, _, r = stock(corpus, num_parts, priors, cov=False)
    dof, (mean, sd) = sample("dof", dist.LogNormal(jnp.log(6.0), 0.5)), axis_parts(num_parts)
    observe(corpus, theta, words, dist.StudentT(dof, r + mean, sd).to_event(1))


BY_AXIS = {scaled_axes: "spread", student_axes: "dof"}
