"""Bringing an older file up to the present format, one version at a time, as it is read."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from sharedparts.inference.posterior.datatree import image_coordinate
from sharedparts.model.parameters import Parameters
from sharedparts.storage.early_formats import version_1_structure
from sharedparts.storage.schema import FORMAT_VERSION, as_arrays, as_dataset, parameters_dataset

_PRIORS_OF_VERSION_3 = {"alpha": 1.0, "beta": 0.2, "part_cov_dof": 6.0, "part_mean_strength": 0.01}
_PRIORS_OF_VERSION_3 |= {"reference_cov_dof": 6.0, "reference_mean_strength": 0.01}
_TABLE_PRIORS_OF_VERSION_3 = {"alpha": 0.5, "beta": 0.1}


def migrated(tree: xr.DataTree) -> xr.DataTree:
    for version in range(int(tree.attrs["format_version"]), FORMAT_VERSION):
        tree = _FROM[version](tree.copy())
    return tree


def _from_version_1(tree: xr.DataTree) -> xr.DataTree:
    """Upgrade to version 2, which added the structure, parameters, model arguments and signature.

    Version 2 corpora may also hold descriptors and covariates. Those are optional, so older corpora
    need no change.
    """
    kind = tree.attrs["sharedparts_file"]
    if kind == "corpus":
        return tree
    facts = (
        json.loads(tree.attrs["run"])
        if kind == "run"
        else {"settings": json.loads(tree.attrs["settings"])}
    )
    settings = facts["settings"] | {"model_kwargs": {}}
    if "sampler_state" in tree.children and "assignments" in (state := tree["sampler_state"]):
        # Acceptance was not recorded, so its mean starts here.
        left = min(json.loads(state.attrs["place"])["iteration"] - settings["num_warmup"], 0)
        iteration = as_dataset({"iteration": np.full(settings["num_chains"], left, np.int32)})
        tree["sampler_state"] = state.to_dataset().assign(iteration)
    if kind == "checkpoint":
        tree.attrs |= {"settings": json.dumps(settings), "signature": "{}"}
        return tree
    structure = version_1_structure(tree, facts.pop("changed_site"))
    for prefix in ("", "background_"):
        if f"{prefix}estimates" in tree.children:
            sites = as_arrays(tree[f"{prefix}estimates"])
            parameters = Parameters.of(
                {role: sites[role] for role in structure.roles}, structure.unshared
            )
            tree[f"{prefix}parameters"] = parameters_dataset(parameters)
    facts |= {"settings": settings, "signature": None, "agreement": None, "familiarities": None}
    tree.attrs |= {"structure": structure.to_json(), "run": json.dumps(facts)}
    return tree


def _from_version_2(tree: xr.DataTree) -> xr.DataTree:
    """Upgrade to version 3, which stores a fuller signature of a user's model, in two groups.

    The samplers of version 3 also have different moves. A move that finds no saved tuning under its
    name starts its adaptation again.
    """
    sums = None
    if tree.attrs["sharedparts_file"] == "checkpoint":
        sums = json.loads(tree.attrs["signature"])
    elif tree.attrs["sharedparts_file"] == "run":
        sums = json.loads(tree.attrs["run"])["signature"]
    if "sample_stats" in tree.children and "feature_log_likelihood" in tree["sample_stats"]:
        fit = tree["sample_stats"]["feature_log_likelihood"]
        fit.attrs["num_features"] = tree["corpus"].sizes["feature"]
    if sums:
        tree["signature"] = as_dataset({}, facts=json.dumps({"sums": sums}))
        tree["signature_draw"] = as_dataset({})
    return tree


def _from_version_3(tree: xr.DataTree) -> xr.DataTree:
    """Upgrade to version 4, whose settings hold only the priors that were stated.

    A run's settings take the priors with which it was fitted wherever those may differ from
    today's defaults, so that fitting it again gives the same model. Version 4 also records the
    search for the best mode, of which an older file knows nothing, and names the images.
    """
    added = {"search_rounds": None, "most_draws": None}
    if "sampler_state" in tree.children:
        tree["sampler_search"] = as_dataset({})
    if tree.attrs["sharedparts_file"] == "run":
        facts = json.loads(tree.attrs["run"])
        is_table = bool(json.loads(tree["corpus"].attrs.get("columns", "null")))
        defaults: dict[str, Any] = _PRIORS_OF_VERSION_3
        if is_table:
            dof = tree["corpus"].sizes["axis"] + 0.5
            defaults = defaults | _TABLE_PRIORS_OF_VERSION_3 | {"part_cov_dof": dof}
        used = {name: facts["priors"][name] for name in defaults}
        if is_table:  # Today these two follow the tightest cluster.
            used["part_cov_scale"] = facts["priors"]["part_cov_scale"]
            defaults["part_mean_strength"] = None
        facts["settings"] = _with_own_reference(facts["settings"]) | added
        facts["settings"]["priors"] |= _without(defaults, used)
        tree.attrs["run"] = json.dumps(facts)
        names = image_coordinate(json.loads(tree["corpus"].attrs["names"]), is_table)
        for group in {"posterior", "parts"} & tree.children.keys():
            if "image" in tree[group].dims:
                tree[group] = tree[group].to_dataset().assign_coords(image=names)
    elif tree.attrs["sharedparts_file"] == "checkpoint":
        settings = json.loads(tree.attrs["settings"]) | added
        # True was the default. For a user's own model, the signature reveals any difference.
        settings["reference"] = None if settings["reference"] else False
        settings["priors"] = _without(_PRIORS_OF_VERSION_3, settings["priors"] or {})
        tree.attrs |= {"settings": json.dumps(settings), "planned_samples": settings["num_samples"]}
    return tree


def _with_own_reference(settings: dict[str, Any]) -> dict[str, Any]:
    """Leave `reference` to the model, where that gives the same as the old default of true."""
    is_built_in = not settings["model"].startswith("custom:")
    return settings | {"reference": None} if is_built_in and settings["reference"] else settings


def _without(defaults: dict[str, float], priors: dict[str, object]) -> dict[str, object]:
    return {name: None if x == defaults.get(name) else x for name, x in priors.items()}


_FROM: dict[int, Callable[[xr.DataTree], xr.DataTree]] = {
    1: _from_version_1,
    2: _from_version_2,
    3: _from_version_3,
}
