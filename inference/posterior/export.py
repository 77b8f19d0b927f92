"""Conversion of a finished run of any sampler to a DataTree for ArviZ."""

import dataclasses
import warnings
from typing import Any

import jax
import numpy as np
import pandas as pd
import xarray as xr
from numpyro.infer import MCMC, Predictive
from numpyro.infer.mcmc import MCMCKernel

from sharedparts.inference.adapter import ProgramKernel
from sharedparts.inference.gibbs.kernel import GibbsKernel, GibbsState
from sharedparts.inference.posterior.arviz_labels import mend_arviz
from sharedparts.inference.posterior.datatree import (
    algorithm_attrs,
    disputed_parts,
    draw_numbers,
    image_coordinate,
    named_dataset,
    posterior_tree,
    sites_in,
)
from sharedparts.inference.posterior.overview import with_overview
from sharedparts.inference.posterior.searches import with_search
from sharedparts.inference.problem import Problem
from sharedparts.inference.reading import read_structure
from sharedparts.inference.reading.summary import parameters_of
from sharedparts.model.call import Draw, ModelCall
from sharedparts.model.corpus import appearances_at
from sharedparts.model.parameters import Parameters
from sharedparts.model.program import Program, at_each_draw
from sharedparts.model.scoring.scorer import Scorer
from sharedparts.model.structure import Structure


def to_arviz(
    mcmc: MCMC,
    *,
    relabel: bool = True,
    fix_origin: bool = True,
    log_likelihood: bool = False,
    posterior_predictive: bool = False,
    prior_predictive: bool = False,
    log_prior: bool = False,
) -> xr.DataTree:
    """Convert a finished `MCMC` run to an ArviZ DataTree with named dimensions.

    This works with any kernel. By default it also undoes label switching and drift of the origin,
    which would otherwise make R-hat and the summaries of individual parts meaningless.

    Args:
        mcmc: A finished run of a built-in model or of an edited copy.
        relabel: Whether to renumber the parts so that they match across all draws and chains. The
            group `alignment` then holds each part's `agreement` between chains, and there is a
            warning if the chains disagree on any part. Parts that the model distinguishes, for
            example by their priors, keep their numbers.
        fix_origin: Whether to shift the origin so that the reference positions average zero.
        log_likelihood: Whether to add each image's log likelihood, with the image's own latent
            sites integrated out, for leave-one-out cross-validation.
        posterior_predictive: Whether to add replicated words and positions for each draw, together
            with the observed ones.
        prior_predictive: Whether to add 100 draws from the prior, with their words and positions.
        log_prior: Whether to add the log prior density of each site that the images share. ArviZ's
            prior sensitivity analysis needs both this and `log_likelihood`.

    Returns:
        An `xarray.DataTree` with the groups `posterior`, `sample_stats` and `overview`, and any
        that the options add. A Gibbs run also has the group `moves`, and a run whose chains
        began with searches has the group `search`.

    Example:
        Estimate the predictive accuracy of a run::

            tree = to_arviz(mcmc, log_likelihood=True)
            arviz.loo(tree)
    """
    mend_arviz()
    kernel = mcmc.sampler
    call = ModelCall(kernel.model, mcmc._args, mcmc._kwargs)
    structure = read_structure(call)
    draws, fields = jax.device_get((mcmc.get_samples(True), mcmc.get_extra_fields(True)))
    tree = posterior_tree(call, structure, draws, fields, relabel=relabel, fix_origin=fix_origin)
    tree = with_algorithm(with_overview(tree), kernel, mcmc.last_state)
    if isinstance(kernel, ProgramKernel):
        tree = with_search(tree, call, structure, kernel.searches.record(mcmc.num_chains))
    if relabel and (count := int(disputed_parts(tree).sum())):
        warnings.warn(
            f"The chains do not agree on {count} of the parts, whose summaries therefore mix "
            "different parts. See tree['alignment'] and diagnose(tree).",
            stacklevel=2,
        )
    wanted = log_likelihood, posterior_predictive, prior_predictive
    return with_groups(tree, call, structure, *wanted, log_prior_of=draws if log_prior else None)


def describe_moves(run: MCMC | xr.DataTree) -> pd.DataFrame:
    """List the moves in a Gibbs sweep, to show how each site was updated.

    Args:
        run: A finished `MCMC`, a tree from `to_arviz`, or an estimator's `posterior_`.

    Returns:
        A DataFrame with one row per move, in the order of the sweep. Its columns are `sites`,
        `move` and `acceptance_rate`. The rate excludes warm-up.

    Raises:
        ValueError: If the run did not use a Gibbs sampler.

    Example:
        Find the moves that are seldom accepted::

            describe_moves(mcmc).query("acceptance_rate < 0.2")
    """
    tree = (
        with_algorithm(xr.DataTree(), run.sampler, run.last_state) if isinstance(run, MCMC) else run
    )
    if "moves" not in tree.children:
        raise ValueError("This run has no record of moves. Only the Gibbs samplers keep one.")
    return tree["moves"].to_dataset().to_dataframe().reset_index(drop=True)


def with_algorithm(tree: xr.DataTree, kernel: MCMCKernel, last_states: Any) -> xr.DataTree:
    """Record in the tree which algorithm ran, and add the group `moves` for a Gibbs kernel."""
    tree.attrs |= algorithm_attrs(kernel)
    if isinstance(kernel, GibbsKernel) and isinstance(last_states, GibbsState):
        moves = kernel.moves(last_states.structure)
        columns = {
            "sites": [", ".join(move.sites) for move in moves],
            "move": [move.name for move in moves],
            "acceptance_rate": [
                float(np.mean(last_states.acceptance[move.label])) for move in moves
            ],
        }
        tree["moves"] = xr.Dataset({name: ("step", values) for name, values in columns.items()})
    return tree


def with_groups(
    tree: xr.DataTree,
    call: ModelCall,
    structure: Structure,
    log_likelihood: bool,
    posterior: bool,
    prior: bool,
    log_prior_of: Draw | None = None,
) -> xr.DataTree:
    """Return a copy of the tree with the optional groups that `to_arviz` describes.

    `log_prior_of` must hold the draws as sampled, because shifting the origin changes their prior
    density.
    """
    tree, corpus = tree.copy(), jax.device_get(call.corpus)
    numbers, draws = draw_numbers(tree), sites_in(tree, structure)
    shape = tree["posterior"].sizes["chain"], len(numbers)
    needs_all = log_likelihood or posterior or log_prior_of is not None
    if needs_all and (dropped := [name for name in structure.latent if name not in draws]):
        raise ValueError(
            "The options log_likelihood, posterior_predictive and log_prior need the draws of "
            f"every latent site, but the run did not keep {dropped[0]!r}. Sample again without "
            "dropping that site in extra_fields, or leave these options off."
        )
    flat = {
        name: x.reshape(-1, *x.shape[2:]) for name, x in draws.items() if name in structure.latent
    }
    if log_likelihood:
        # LDA predicts from its training images' weights, but here they are integrated out.
        is_lda = structure.scoring == "lda"
        scored = dataclasses.replace(structure, scoring="model") if is_lda else structure
        is_stock = scored.scoring == "stock"
        parameters = parameters_of(call, structure, flat) if is_stock else Parameters()
        scorer = Scorer(scored, corpus, flat, parameters, lambda: call)
        scores = scorer.by_state(corpus, corpus.category_index[:, None])
        by_draw = {"features": scores[..., 0].T.reshape(*shape, -1)}
        terms = named_dataset(by_draw, {"features": ["image"]}, corpus, numbers)
        # ArviZ pairs the terms of two runs by their order, whatever their names.
        tree["log_likelihood"] = terms.sortby("image")
    if log_prior_of is not None:
        priors = at_each_draw(_log_priors, log_prior_of, 2, Problem(call.program, structure))
        tree["log_prior"] = named_dataset(priors, dict.fromkeys(priors, ()), corpus, numbers)
    has_vectors = structure.appearance == "descriptor"
    dims: dict[str, tuple[str, ...]] = {
        structure.scope + structure.appearance: ("feature", "entry")[: 1 + has_vectors],
        f"{structure.scope}position": ("feature", "axis"),
    } | {structure.scope + name: ("feature",) for name in structure.marks}
    blank = call.with_corpus(corpus.without_observations())
    if posterior:
        made = _predict(blank, shape, posterior_samples=flat, return_sites=list(dims))
        tree["posterior_predictive"] = named_dataset(made, dims, corpus, numbers)
    if posterior and log_likelihood:
        # `loo_pit` looks these up by name. As coordinates, they do not make `loo` ambiguous.
        of_features = at_each_draw(_feature_terms, draws, 2, call.program, structure)
        wanted = tree["posterior_predictive"].to_dataset()
        by_feature = xr.DataArray(of_features, dims=("chain", "draw", "feature"))
        coords = {name: by_feature.broadcast_like(x) for name, x in wanted.items()}
        tree["log_likelihood"] = tree["log_likelihood"].to_dataset().assign_coords(coords)
    if prior:
        made = _predict(blank, (1, 100), num_samples=100)
        for group, axes in {"prior": structure.dims, "prior_predictive": dims}.items():
            tree[group] = named_dataset({n: made[n] for n in axes if n in made}, axes, corpus)
    if log_likelihood or posterior or prior:
        positions = corpus.positions if structure.has_positions or not posterior else None
        arrays = [appearances_at(corpus, structure.appearance), positions]
        arrays += [corpus.mark_values[name] for name in structure.marks]
        data = {name: x[None, None] for name, x in zip(dims, arrays, strict=True) if x is not None}
        tree["observed_data"] = named_dataset(data, dims, corpus).isel(chain=0, draw=0, drop=True)
        indices = {
            "image_index": ("feature", corpus.image_index),
            "label": ("image", corpus.labels),
        }
        tree["constant_data"] = xr.Dataset(
            indices, {"image": image_coordinate(corpus.names, bool(corpus.columns))}
        )
    return tree


def _log_priors(problem: Problem, draw: Draw) -> Draw:
    """Return the log prior density of each site that is not counted in the likelihood.

    An image's own sites are integrated into its likelihood, so they are left out.
    """
    structure = problem.structure
    own = structure.image_sites
    terms = problem.prior_terms(draw, [name for name in structure.latent if name not in own])
    return {name: term.values.sum() for name, term in terms.items()}


def _feature_terms(program: Program, structure: Structure, draw: Draw) -> jax.Array:
    """Return each feature's log likelihood given its image's sites, to match the replicates."""
    names = (
        structure.scope + name for name in (structure.appearance, "position", *structure.marks)
    )
    terms = program.at(draw)(
        [program.sites[name].log_prob for name in names if name in program.sites]
    )
    return jax.numpy.stack(terms).sum(axis=0)


def _predict(call: ModelCall, shape: tuple[int, int], **options: Any) -> Draw:
    made = Predictive(call.model, **options)(jax.random.key(0), *call.args, **call.kwargs)
    return {
        name: np.asarray(value).reshape(*shape, *value.shape[1:]) for name, value in made.items()
    }
