"""Draws as xarray datasets with named dimensions, parts relabelled and the origin fixed."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from sharedparts.inference.posterior.alignment import match_parts, reordered, with_origin_fixed
from sharedparts.inference.reading.released import changed_likelihood
from sharedparts.model import Corpus
from sharedparts.model.call import Draw, ModelCall
from sharedparts.model.mixture import feature_log_joints, image_groups
from sharedparts.model.numerics.plane import take

# Two chains agree on a part if their versions of it overlap this much.
_AGREEMENT = 0.9
# A part with less than this fraction of an equal share has too few features to be matched.
_MINOR_SHARE = 0.1
_PROBED_FEATURES = 4000

_MEAN, _COV = ["axis"], ["axis", "other_axis"]
_EVENT_DIMS = {"part_weights": ["part"], "word_probs": ["word"], "reference": _MEAN}
_EVENT_DIMS |= {
    "part_mean": _MEAN,
    "part_cov": _COV,
    "reference_mean": _MEAN,
    "reference_cov": _COV,
}
_BATCH_DIMS = {"part_weights": ["category"], "reference": ["image"]}
_BATCH_DIMS |= {"reference_mean": ["category"], "reference_cov": ["category"]}
_ARVIZ_NAMES = {"num_steps": "n_steps", "accept_prob": "acceptance_rate"}
_ARVIZ_NAMES |= {"adapt_state.step_size": "step_size", "potential_energy": "lp"}


def algorithm_attrs(kernel: Any) -> dict[str, Any]:
    return {
        "algorithm": type(kernel).__name__,
        "approximate": int(getattr(kernel, "approximate", False)),
    }


def posterior_tree(
    call: ModelCall,
    draws: Draw,
    fields: Draw,
    *,
    numbers: NDArray[Any] | None = None,
    relabel: bool = True,
    fix_origin: bool = True,
) -> xr.DataTree:
    """The groups `posterior`, `sample_stats` and `alignment`. Thinned draws have `numbers`."""
    corpus = jax.device_get(call.corpus)
    dims, standard = site_dims(call, draws), changed_likelihood(call) is None
    groups = {"sample_stats": sample_stats(fields)}
    if standard and fix_origin:
        draws = with_origin_fixed(draws, corpus)
    if relabel and {"part_weights", "word_probs"} <= draws.keys():
        orders, agreement = match_parts(draws)
        draws = reordered(draws, orders, dims)
        groups["alignment"] = _alignment(orders, agreement, draws["part_weights"])
    posterior = named_dataset(draws, dims, corpus)
    if numbers is not None:
        posterior = posterior.assign_coords(draw=numbers)
    if standard:
        by_draw = _training_fit(draws, corpus, "image" in dims["part_weights"])
        fit = xr.DataArray(by_draw, [posterior["chain"], posterior["draw"]])
        groups["sample_stats"] = groups["sample_stats"].assign(feature_log_likelihood=fit)
    return xr.DataTree.from_dict({"posterior": posterior} | groups)


def sample_stats(fields: Draw) -> xr.Dataset:
    """The per-draw numbers among a sampler's fields, under ArviZ's names."""
    stats = {
        _ARVIZ_NAMES.get(name, name): -values if name == "potential_energy" else values
        for name, values in fields.items()
        if isinstance(values, np.ndarray) and values.ndim == 2
    }
    return _numbered(
        xr.Dataset({name: (("chain", "draw"), values) for name, values in stats.items()})
    )


def site_dims(call: ModelCall, draws: Draw) -> dict[str, list[str]]:
    """The names of each site's axes. A user's own sites take them from their plates."""
    plates, dims = call.plates(), {}
    for name, values in draws.items():
        rank, named = values.ndim - 2, plates.get(name, {})
        dims[name] = [named.get(axis, f"{name}_dim_{axis}") for axis in range(rank)]
        if name in _EVENT_DIMS:
            batch = ["image"] if "image" in named.values() else _BATCH_DIMS.get(name)
            known = (batch or ["category", "part"]) + _EVENT_DIMS[name]
            dims[name] = (
                known[-rank:] if len(_EVENT_DIMS[name]) < rank <= len(known) else dims[name]
            )
    return dims


def disputed_parts(tree: xr.DataTree) -> xr.DataArray:
    """Which parts matter and yet differ between chains."""
    if "alignment" not in tree.children:
        return xr.DataArray(False)
    alignment = tree["alignment"].to_dataset()
    return ~alignment["agreed"] & ~alignment["minor"]


def _alignment(orders: NDArray[Any], agreement: NDArray[Any], weights: NDArray[Any]) -> xr.Dataset:
    part = ("category", "part")[-agreement.ndim :]
    shares = weights.mean(axis=1 if agreement.ndim == 2 else (1, 2)).max(axis=0)
    return xr.Dataset(
        {
            "sampled_part": (("chain", "draw", *part), orders.astype(np.int32)),
            "agreement": (part, agreement),
            "agreed": (part, agreement >= _AGREEMENT),
            "minor": (part, shares < _MINOR_SHARE / weights.shape[-1]),
        }
    )


def named_dataset(values: Draw, dims: dict[str, list[str]], corpus: Corpus) -> xr.Dataset:
    dataset = xr.Dataset({name: (["chain", "draw", *dims[name]], values[name]) for name in values})
    names = {"category": list(corpus.categories), "axis": ["x", "y"], "other_axis": ["x", "y"]}
    return _numbered(
        dataset.assign_coords({dim: names[dim] for dim in names if dim in dataset.dims})
    )


def _numbered(dataset: xr.Dataset) -> xr.Dataset:
    sizes = dataset.sizes.items()
    return dataset.assign_coords(
        {dim: np.arange(n) for dim, n in sizes if dim not in dataset.coords}
    )


def _training_fit(draws: Draw, corpus: Corpus, by_image: bool) -> NDArray[Any]:
    """The mean log likelihood of a fixed sample of features. Part numbers do not affect it."""
    sample = corpus.subsample(features_per_image=_PROBED_FEATURES // len(corpus) + 1)
    groups, chains = image_groups(draws, corpus, by_image), range(len(draws["part_weights"]))
    return np.stack([_mean_log_likelihoods(take(draws, chain), sample, groups) for chain in chains])


@jax.jit
def _mean_log_likelihoods(draws: Draw, corpus: Corpus, groups: jax.Array) -> jax.Array:
    def of_draw(draw: Draw) -> jax.Array:
        log_joints = jax.vmap(feature_log_joints(draw, corpus, groups))
        _, terms = log_joints(corpus.words, corpus.positions, corpus.image_index)
        return jnp.mean(jax.nn.logsumexp(terms, axis=-1))

    return jax.lax.map(of_draw, draws)
