"""Any algorithm's run as one DataTree for ArviZ."""

import warnings
from typing import Any

import jax
import numpy as np
import xarray as xr
from numpyro.infer import MCMC, Predictive

from sharedparts.inference.posterior.datatree import (
    algorithm_attrs,
    disputed_parts,
    named_dataset,
    posterior_tree,
    site_dims,
)
from sharedparts.inference.reading.released import changed_likelihood
from sharedparts.model.call import Draw, ModelCall
from sharedparts.model.mixture import image_groups
from sharedparts.model.scoring.likelihood import score_states


def to_arviz(
    mcmc: MCMC,
    *,
    relabel: bool = True,
    fix_origin: bool = True,
    log_likelihood: bool = False,
    posterior_predictive: bool = False,
    prior_predictive: bool = False,
) -> xr.DataTree:
    """A finished `MCMC` as a DataTree with named dimensions, whichever kernel ran.

    Args:
        mcmc: A run of one of the models, or of an edited copy.
        relabel: Number the parts alike in all draws. The group `alignment` then holds each part's
            `agreement` between chains, and parts that they do not agree on raise a warning.
        fix_origin: Move the origin so that the reference positions average zero.
        log_likelihood: Add each image's log likelihood, with r integrated out, for LOO.
        posterior_predictive: Add words and positions for each draw, and the observed ones.
        prior_predictive: Add 100 draws from the prior, with their words and positions.
    """
    kernel = mcmc.sampler
    call = ModelCall(kernel.model, mcmc._args, mcmc._kwargs)
    draws, fields = jax.device_get((mcmc.get_samples(True), mcmc.get_extra_fields(True)))
    tree = posterior_tree(call, draws, fields, relabel=relabel, fix_origin=fix_origin)
    tree.attrs |= algorithm_attrs(kernel)
    if relabel and (count := int(disputed_parts(tree).sum())):
        warnings.warn(
            f"The chains do not agree on {count} of the parts, whose summaries therefore mix "
            "different parts. See tree['alignment'] and diagnose(tree).",
            stacklevel=2,
        )
    return with_groups(tree, call, log_likelihood, posterior_predictive, prior_predictive)


def with_groups(
    tree: xr.DataTree, call: ModelCall, log_likelihood: bool, posterior: bool, prior: bool
) -> xr.DataTree:
    """A copy of the tree with the optional groups."""
    tree, corpus = tree.copy(), jax.device_get(call.corpus)
    sampled = tree["posterior"].to_dataset()
    shape = sampled.sizes["chain"], sampled.sizes["draw"]
    flat = {str(name): site.values.reshape(-1, *site.shape[2:]) for name, site in sampled.items()}
    if log_likelihood:
        if site := changed_likelihood(call):
            raise ValueError(f"Site {site!r} has another likelihood than the one we can integrate.")
        by_image = "image" in sampled["part_weights"].dims
        groups = np.asarray(image_groups(flat, corpus, by_image))[:, None]
        scores = score_states(corpus, flat, groups)[0][..., 0].T.reshape(*shape, -1)
        group = named_dataset({"features": scores}, {"features": ["image"]}, corpus)
        tree["log_likelihood"] = group.assign_coords(draw=sampled["draw"])
    dims = {"word": ["feature"], "position": ["feature", "axis"]}
    blank = call.with_corpus(corpus.without_observations())
    if posterior:
        made = _predict(blank, shape, posterior_samples=flat, return_sites=list(dims))
        tree["posterior_predictive"] = named_dataset(made, dims, corpus).assign_coords(
            draw=sampled["draw"]
        )
    if prior:
        made = _predict(blank, (1, 100), num_samples=100)
        observed = {name: made.pop(name) for name in dims if name in made}
        tree["prior"] = named_dataset(made, site_dims(call, made), corpus)
        tree["prior_predictive"] = named_dataset(observed, dims, corpus)
    if log_likelihood or posterior or prior:
        data = {"word": corpus.words[None, None], "position": corpus.positions[None, None]}
        tree["observed_data"] = named_dataset(data, dims, corpus).isel(chain=0, draw=0, drop=True)
        indices = {
            "image_index": ("feature", corpus.image_index),
            "label": ("image", corpus.labels),
        }
        tree["constant_data"] = xr.Dataset(indices)
    return tree


def _predict(call: ModelCall, shape: tuple[int, int], **options: Any) -> Draw:
    made = Predictive(call.model, **options)(jax.random.key(0), *call.args, **call.kwargs)
    return {
        name: np.asarray(value).reshape(*shape, *value.shape[1:]) for name, value in made.items()
    }
