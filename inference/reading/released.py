"""Does a model, perhaps copied and edited, say what the samplers and the scoring assume?"""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array

from sharedparts.inference.conjugate.problem import UnsupportedModelError, read_problem
from sharedparts.model.call import Draw, ModelCall, latent_values
from sharedparts.model.mixture import feature_log_joints
from sharedparts.model.models import MODELS
from sharedparts.model.numerics.plane import Gaussian, Symmetric, Vector

# Optimising a function that runs twice would take longer than running it.
_run_once = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})

_PROBED_FEATURES = 1000
_FORMS = {
    "part_weights": "Dirichlet(α)",
    "word_probs": "Dirichlet(β)",
    "part_cov": "InverseWishart(ν, Δ)",
    "part_mean": "Normal(centre, part_cov / κ)",
    "reference_cov": "InverseWishart(ν, Δ)",
    "reference_mean": "Normal(centre, reference_cov / κ)",
    "reference": "Normal(reference_mean, reference_cov), eq. (1)",
    "word": "Categorical(part_weights @ word_probs)",
    "position": "a mixture of Normal(reference + part_mean, part_cov), eq. (2)",
}


def check_model(call: ModelCall) -> None:
    """Refuse, by the site's name, a model whose density is not the Gibbs samplers' own."""
    if call.corpus.words is None:
        raise ValueError("This corpus has no observations, so there is nothing to fit.")
    # The comparison takes seconds to compile, and the tests make it for the built-in models.
    if call.model in MODELS.values():
        return
    if name := _first_mismatch(call, _all_densities):
        form = _FORMS.get(name, "a prior that depends on no other site")
        raise UnsupportedModelError.at(name, f"does not have the log density of {form}")


def changed_likelihood(call: ModelCall) -> str | None:
    """The site, if any, at which the model would score a new image otherwise than eq. (14)."""
    if call.model in MODELS.values():
        return None
    try:
        return _first_mismatch(call, _likelihood_densities)
    except KeyError as missing:
        return str(missing.args[0])


def _first_mismatch(call: ModelCall, densities: Any) -> str | None:
    """Compare densities at random parameters, in float64 and on a few features of each image."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(call)):
        raise TypeError(
            "The model is checked at the start of a run, so do not jit or vmap the run."
        )
    # Chains may be starting under pmap or vmap, whose tracing this steps out of.
    with jax.core.eval_context(), jax.enable_x64():
        whole = jax.device_get(call.corpus)
        corpus = whole.subsample(features_per_image=_PROBED_FEATURES // len(whole) + 1)
        call = call.with_corpus(dataclasses.replace(corpus, spread=whole.spread))
        call = jax.tree.map(lambda leaf: _widened(np.asarray(leaf)), call)
        shapes = latent_values.eval_shape(call)
        rng = np.random.default_rng(0)
        # Tight covariances expose a small jitter, but drown the other terms: so try both.
        for tightness in (1.0, 1e-5):
            values = {
                name: _probe(rng, name, like.shape, whole, tightness)
                for name, like in shapes.items()
                if name in _FORMS
            }
            stated, assumed = densities(call, values, rng.normal(size=2))
            for name in sorted(assumed, key=[*assumed.keys() - _FORMS.keys(), *_FORMS].index):
                if not np.isclose(stated[name], assumed[name], rtol=1e-5, atol=1e-3):
                    return str(name)
    return None


def _widened(array: np.ndarray) -> np.ndarray:
    return array.astype(float) if array.dtype.kind == "f" else array


def _probe(rng: Any, name: str, shape: tuple[int, ...], corpus: Any, tightness: float) -> Any:
    if name in ("part_weights", "word_probs"):
        return rng.dirichlet(np.ones(shape[-1]), shape[:-1])
    noise = rng.normal(size=shape) * corpus.spread
    if name.endswith("cov") and shape[-2:] == (2, 2):
        return (noise @ noise.mT + np.eye(2) * corpus.spread**2) * tightness
    return noise


@_run_once
def _all_densities(call: ModelCall, values: Draw, noise: Array) -> tuple[Draw, Draw]:
    problem = read_problem(call)
    assumed = {}
    for index, (name, prior) in enumerate(problem.learned.items()):
        values = values | {name: dist.biject_to(prior.support)(noise[index])}
        assumed[name] = prior.log_prob(values[name])
    alpha, beta = problem.concentrations(values)
    assumed["part_weights"] = dist.Dirichlet(alpha).log_prob(values["part_weights"])
    assumed["word_probs"] = dist.Dirichlet(beta.mT).log_prob(values["word_probs"])
    for owner, prior in {"part": problem.parts, "reference": problem.references}.items():
        if prior is not None:
            mean, cov = Vector.of(values[f"{owner}_mean"]), Symmetric.of(values[f"{owner}_cov"])
            assumed[f"{owner}_mean"], assumed[f"{owner}_cov"] = prior.log_densities(mean, cov)
    assumed |= _likelihood(call, values, problem.image_group)

    sites = call.trace(values)
    stated = {
        name: site["fn"].log_prob(site["value"]) * (1 if site["scale"] is None else site["scale"])
        for name, site in sites.items()
    }
    return jax.tree.map(jnp.sum, (stated, assumed))


@_run_once
def _likelihood_densities(call: ModelCall, values: Draw, _: Array) -> tuple[Draw, Draw]:
    corpus, sites = call.corpus, call.trace(values)
    plates = [frame.name for frame in sites["part_weights"]["cond_indep_stack"]]
    groups = jnp.arange(corpus.num_images) if "image" in plates else corpus.category_index
    if "position" in sites and "part_cov" not in sites:
        raise KeyError("part_cov")
    assumed = _likelihood(call, {name: site["value"] for name, site in sites.items()}, groups)
    stated = {name: sites[name]["fn"].log_prob(sites[name]["value"]) for name in assumed}
    return jax.tree.map(jnp.sum, (stated, assumed))


def _likelihood(call: ModelCall, values: Draw, image_group: Array) -> Draw:
    corpus = call.corpus
    features = corpus.words, corpus.positions, corpus.image_index
    of_word, of_both = jax.vmap(feature_log_joints(values, corpus, image_group))(*features)
    densities = {"word": jax.nn.logsumexp(of_word, axis=-1)}
    if "part_mean" in values:
        densities["position"] = jax.nn.logsumexp(of_both, axis=-1) - densities["word"]
    if "reference" in values:
        mean, cov = (values[f"reference_{name}"][corpus.category_index] for name in ("mean", "cov"))
        prior = Gaussian.of(Vector.of(mean), Symmetric.of(cov))
        densities["reference"] = prior.log_density(Vector.of(values["reference"]))
    return densities
