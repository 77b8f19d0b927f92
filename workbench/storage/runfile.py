"""Runs and checkpoints as NetCDF groups. docs/commands.md describes the format."""

import json

import numpy as np
import xarray as xr

from sharedparts.features import FeatureType
from sharedparts.inference.history import History
from sharedparts.inference.posterior.alignment import renumbered
from sharedparts.inference.posterior.datatree import sites_in
from sharedparts.inference.posterior.diagnosis import Agreement
from sharedparts.inference.posterior.overview import with_overview
from sharedparts.model.call import NAMED_MODELS, Draw, Model
from sharedparts.model.numerics.trees import take
from sharedparts.model.parameters import Parameters
from sharedparts.model.structure import Structure
from sharedparts.runs.identity import Signature
from sharedparts.runs.results import Background, Results, Task
from sharedparts.runs.settings import priors_as_data, priors_from_data
from sharedparts.storage import schema
from sharedparts.storage.corpusfile import (
    corpus_dataset,
    corpus_groups,
    read_corpus,
    read_vocabulary,
)
from sharedparts.storage.early_formats import SignatureOfSums
from sharedparts.storage.files import PathName
from sharedparts.storage.netcdf import Groups, opened, write_groups
from sharedparts.storage.schema import as_arrays, as_dataset, parameters_dataset

_TO_SCORE = "corpus", "vocabulary", "estimates", "parameters", "assignments"
_SIGNATURE = "signature", "signature_draw"


def write_run(results: Results, path: PathName, overwrite: bool = False) -> None:
    task = results.task
    priors = priors_as_data(task.priors)
    priors_from_data(priors)  # Fail now if the priors could not be read back.
    saved = [name for name in schema.ARVIZ_GROUPS if name in results.posterior.children]
    groups = {name: results.posterior.children[name].to_dataset() for name in saved}
    groups |= corpus_groups(task.corpus, path) | {"estimates": as_dataset(results.estimates)}
    groups["parameters"] = parameters_dataset(results.parameters)
    if results.assignments is not None:
        groups["assignments"] = xr.Dataset({"part": (("chain", "feature"), results.assignments)})
    if results.clutter is not None:
        groups["background_corpus"] = corpus_dataset(results.clutter, path)
    if results.background is not None and results.background_parameters is not None:
        groups["background_parameters"] = parameters_dataset(results.background_parameters)
        groups["background_estimates"] = as_dataset(results.background.estimates)
    if (history := results.history) is not None:
        # Relabelling can be undone exactly. Fixing the origin cannot, so the sites that it changes
        # cannot be recovered from the posterior.
        intact = {*results.structure.latent} - results.structure.frame_sites
        moved = {name: x for name, x in history.draws().items() if name not in intact}
        groups |= history_groups(history, moved)
    groups |= signature_groups(task.signature_at(take(results.estimates, 0)))
    facts = {
        "settings": task.recipe,
        "priors": priors,
        "num_parts": task.num_parts,
        "float64": results.float64,
        "temperature": results.temperature,
        "agreement": results.agreement,
        "familiarities": results.familiarities,
        "forgets": results.forgets,
        "warnings": results.warnings,
        "variation": results.variation,
    }
    attrs = {name: results.posterior.attrs[name] for name in schema.ARVIZ_ATTRS}
    write_groups(path, "run", groups, attrs | {"run": json.dumps(facts)}, overwrite)


def read_run(
    path: PathName, model: Model | None, features: FeatureType | None, *, draws: bool = True
) -> Results:
    """Read a run's results from a file.

    With `draws` False, the draws, which are most of the file, are skipped. The results can then
    score images, but do little else.
    """
    with opened(path, "run", only=None if draws else _TO_SCORE + _SIGNATURE) as tree:
        facts = json.loads(tree.attrs["run"])
        recipe, vocabulary = facts["settings"], read_vocabulary(tree, features)
        if recipe["model"] in NAMED_MODELS and model not in (None, NAMED_MODELS[recipe["model"]]):
            raise ValueError(
                f"{path} was made with {recipe['model']}, a built-in model, so load cannot take "
                "another. Leave model out."
            )
        task = Task(
            recipe,
            NAMED_MODELS.get(recipe["model"], model),
            read_corpus(tree["corpus"], vocabulary, path),
            facts["num_parts"],
            priors_from_data(facts["priors"]),
            read_signature(tree),
        )
        groups = {
            name: tree[name].to_dataset() for name in schema.ARVIZ_GROUPS if name in tree.children
        }
        posterior = xr.DataTree.from_dict(groups)
        posterior.attrs |= {
            name: np.asarray(tree.attrs[name]).item() for name in schema.ARVIZ_ATTRS
        }
        structure = Structure.from_json(tree.attrs["structure"])
        results = Results(
            task,
            structure,
            with_overview(posterior) if draws else posterior,
            as_arrays(tree["estimates"]),
            Parameters(**as_arrays(tree["parameters"])),
            as_arrays(tree["assignments"])["part"] if "assignments" in tree else None,
            facts["float64"],
            read_history(tree, as_sampled(posterior, structure))
            if "sampler_state" in tree
            else None,
            temperature=facts["temperature"],
            agreement=facts["agreement"] and Agreement(*facts["agreement"]),
            familiarities=facts["familiarities"],
            forgets=facts.get("forgets", False),
            warnings=facts.get("warnings", []),
            variation=facts.get("variation"),
        )
        if "background_corpus" in tree:
            results.clutter = corpus = read_corpus(tree["background_corpus"], vocabulary, path)
        if "background_estimates" in tree:
            results.background = Background(corpus, as_arrays(tree["background_estimates"]))
            results.background_parameters = Parameters(**as_arrays(tree["background_parameters"]))
    if model is not None and recipe["model"] not in NAMED_MODELS:
        task.call()  # This raises if the model is not the one that was fitted.
    return results


def signature_groups(signature: Signature | None) -> Groups:
    """Return the groups that store a model's signature. A built-in model has none."""
    if signature is None:
        return {}
    facts = {name: x for name, x in vars(signature).items() if name not in ("terms", "draw")}
    return {
        "signature": as_dataset(signature.terms, facts=json.dumps(facts)),
        "signature_draw": as_dataset(signature.draw),
    }


def read_signature(tree: xr.DataTree) -> Signature | None:
    if "signature" not in tree.children:
        return None
    terms, draw = (as_arrays(tree[name]) for name in _SIGNATURE)
    facts = json.loads(tree["signature"].attrs["facts"])
    if sums := facts.pop("sums", None):
        return SignatureOfSums(sums=sums)
    return Signature(**facts, terms=terms, draw=draw)


def history_groups(history: History, draws: Draw) -> Groups:
    """Return the groups that store the chains' history, with only the given draws."""
    progress = {"iteration": history.iteration, "float64": history.float64}
    progress_text = json.dumps(progress | {"numbers": history.numbers.tolist()})
    return {
        "sampler_state": as_dataset(schema.state_as_saved(history.state), place=progress_text),
        "sampler_draws": as_dataset(draws),
        "sampler_fields": as_dataset(history.stats),
        "sampler_sums": as_dataset(history.estimate_sums),
        "sampler_search": as_dataset(history.search),
    } | {f"sampler_estimates_{at}": as_dataset(each) for at, each in history.estimates.items()}


def read_history(tree: xr.DataTree, other_draws: Draw) -> History:
    progress, prefix = json.loads(tree["sampler_state"].attrs["place"]), "sampler_estimates_"
    kept = sorted(int(name.removeprefix(prefix)) for name in tree.children if prefix in name)
    return History(
        progress["iteration"],
        progress["float64"],
        (other_draws | as_arrays(tree["sampler_draws"]),),
        np.array(progress["numbers"], np.int64),
        as_arrays(tree["sampler_fields"]),
        {at: as_arrays(tree[f"{prefix}{at}"]) for at in kept},
        as_arrays(tree["sampler_sums"]),
        schema.state_as_used(as_arrays(tree["sampler_state"])),
        as_arrays(tree["sampler_search"]),
    )


def as_sampled(tree: xr.DataTree, structure: Structure) -> Draw:
    """The posterior, with the latent sites' parts numbered as the sampler had them."""
    draws = sites_in(tree, structure)
    if "alignment" not in tree.children:
        return draws
    return renumbered(draws, np.argsort(as_arrays(tree["alignment"])["sampled_part"]), structure)
