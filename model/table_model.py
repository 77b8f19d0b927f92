"""The default model for tables, in which each group has part weights of its own.

It is an ordinary NumPyro model, which you can copy and edit.
"""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array

from sharedparts.model.corpus import Corpus
from sharedparts.model.models import reference_positions
from sharedparts.model.observation import observe
from sharedparts.model.priors import Priors


def varying_weights(
    corpus: Corpus, num_parts: int, priors: Priors | None = None, reference: bool = False
) -> None:
    """A model of shared parts in which each group's weights vary around those of its category.

    The parts are those of `shared_parts`. A group's own weights (`group_weights`) have a Dirichlet
    distribution whose mean is its category's weights (`part_weights`). The larger the category's
    `concentration`, the more alike its groups are.

    The model uses all the corpus's covariates and marks. A covariate multiplies a part's expected
    weight by exp(`effect`) per standard deviation. Each part has its own distribution of each mark.

    Args:
        corpus: The labelled groups.
        num_parts: The number of parts.
        priors: The hyperparameters. None uses the defaults of `Priors`.
        reference: Whether each group also has a reference position, which shifts all its parts.
    """
    priors = (priors or Priors()).for_corpus(corpus)
    alpha, beta = priors.concentrations(corpus, num_parts)
    category = corpus.category_index

    with numpyro.plate("category", corpus.num_categories):
        part_weights = jnp.asarray(numpyro.sample("part_weights", dist.Dirichlet(alpha)))
        concentration = jnp.asarray(numpyro.sample("concentration", dist.LogNormal(2.5, 2)))

    with numpyro.plate("part", num_parts):
        word_probs = numpyro.sample("word_probs", dist.Dirichlet(beta))
        cov_prior = dist.InverseWishart(priors.part_cov_dof, priors.part_cov_scale)
        part_cov = numpyro.sample("part_cov", cov_prior)
        mean_prior = dist.MultivariateNormal(priors.origin, part_cov / priors.part_mean_strength)
        part_mean = numpyro.sample("part_mean", mean_prior)
        marks = {name: _mark(corpus, name) for name in sorted(corpus.mark_values)}

    expected = part_weights[category]
    if corpus.covariates:
        expected = jax.nn.softmax(jnp.log(expected) + _log_factors(corpus, num_parts))
    with numpyro.plate("image", corpus.num_images):
        prior = dist.Dirichlet(concentration[category, None] * expected)
        group_weights = numpyro.sample("group_weights", prior)

    r = reference_positions(corpus, priors)[:, None] if reference else 0
    place = dist.MultivariateNormal(r + part_mean, part_cov)
    observe(corpus, group_weights, dist.Categorical(word_probs), place, marks=marks)


def _log_factors(corpus: Corpus, num_parts: int) -> Array:
    """Sample the covariates' effects, and return their sum for each group and part."""
    summaries = corpus.covariate_summaries
    x = jnp.column_stack(
        [(corpus.covariates[name] - of.mean) / of.sd for name, of in sorted(summaries.items())]
    )
    with numpyro.plate("part", num_parts):
        prior = dist.Normal(jnp.zeros(x.shape[1]), 1).to_event(1)
        raw = jnp.asarray(numpyro.sample("raw_effect", prior, infer={"dims": ["covariate"]}))
        # An effect that all parts have in common would change nothing, so it is taken out.
        effect = numpyro.deterministic("effect", raw - raw.mean(axis=0))
    return x @ jnp.transpose(effect)


def _mark(corpus: Corpus, name: str) -> dist.Distribution:
    """Sample the parameters of a mark's distribution, in the family that suits its values."""
    if levels := corpus.mark_levels.get(name):
        prior = dist.Dirichlet(jnp.full(len(levels), 0.5))
        dims = {"dims": [f"mark_{name}"]}
        return dist.Categorical(numpyro.sample(f"mark_{name}_probs", prior, infer=dims))
    summary = corpus.mark_summaries[name]
    if summary.kind == "binary":
        return dist.Bernoulli(numpyro.sample(f"mark_{name}_prob", dist.Beta(0.5, 0.5)))
    mean = numpyro.sample(f"mark_{name}_mean", dist.Normal(summary.mean, 3 * summary.sd))
    precision = numpyro.sample(f"mark_{name}_precision", dist.Gamma(1, summary.sd**2 / 20))
    sd = numpyro.deterministic(f"mark_{name}_sd", precision**-0.5)
    return (dist.LogNormal if summary.kind == "positive" else dist.Normal)(mean, sd)
