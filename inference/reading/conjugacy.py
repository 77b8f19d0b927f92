"""Is a model the paper's conjugate one, under any names, and with any sites held fixed?

The wiring says which site plays each role. Then every parameter of the likelihood and of the priors
is compared with the paper's, at random values of the sites and of the model's other arguments.
Those functions are analytic, or the model is turned down, so they then agree everywhere.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sharedparts.inference.problem import read_problem
from sharedparts.inference.reading.outline import CATEGORY, OTHER_DATA, Outline, family_of, wires
from sharedparts.inference.reading.provenance import Dependence
from sharedparts.model.appearances import WordTable
from sharedparts.model.call import Draw, ModelCall, plates_of
from sharedparts.model.parameters import site_dims
from sharedparts.model.probing import alike, probe, probing, run_once
from sharedparts.model.rows import Rows
from sharedparts.model.structure import Site, Structure

FORMS = {
    "part_weights": ("dirichlet", "Dirichlet(α)"),
    "word_probs": ("dirichlet", "Dirichlet(β)"),
    "part_cov": ("inverse-wishart", "InverseWishart(ν, Δ)"),
    "part_mean": ("normal", "Normal(centre, part_cov / κ)"),
    "reference_cov": ("inverse-wishart", "InverseWishart(ν, Δ)"),
    "reference_mean": ("normal", "Normal(centre, reference_cov / κ)"),
    "reference": ("normal", "Normal(reference_mean, reference_cov), eq. (1)"),
}


class EditError(Exception):
    """The model departs from the conjugate form, in the way that the message says."""


def conjugate_structure(
    outline: Outline, wiring: dict[str, Dependence], plain: Structure
) -> Structure:
    """The structure with its roles, or an `EditError`."""
    if outline.mixture.looks:
        raise EditError("site 'descriptor' holds vectors, where the paper has words")
    if not outline.is_gaussian:
        raise EditError("site 'position' is not a mixture of Gaussians in the plane")
    roles = _roles(outline, wiring, plain)
    for name in outline.trace:
        sources = wiring.get(f"{name}.density", Dependence()).sources
        if name not in roles.values() and sources & {*plain.latent}:
            raise EditError(f"site {name!r} is not part of the shared-parts model")
    structure = with_roles(outline, plain, roles)
    if not outline.call.built_in:
        _compare(outline.call, structure)
    return structure


def with_roles(outline: Outline, plain: Structure, roles: dict[str, str]) -> Structure:
    """The structure of a model whose likelihood is made of these sites, if their shapes suit."""
    corpus = outline.call.corpus
    shapes = {r: jnp.shape(outline.trace[n]["value"]) for r, n in roles.items()}
    in_plates = plates_of(outline.trace).get(roles["part_weights"], {}).values()
    by_image = "image" in in_plates or shapes["part_weights"][:1] != (corpus.num_categories,)
    unshared, (*_, num_parts) = len(shapes["word_probs"]) == 3, (0, *shapes["part_weights"])
    sizes = {"category": corpus.num_categories, "image": corpus.num_images, "part": num_parts}
    sizes |= {"word": corpus.num_words, "axis": 2, "other_axis": 2}
    sites = dict(plain.sites)
    for role, name in roles.items():
        dims = site_dims(role, unshared, by_image)
        if shapes[role] != (expected := tuple(sizes[dim] for dim in dims)):
            raise EditError(f"site {name!r} has shape {shapes[role]}, not {expected}")
        if name in sites:
            sites[name] = Site(sites[name].kind, dims)
    cast = dataclasses.replace(plain, sites=sites, roles=roles, num_parts=num_parts, clutter=(0, 0))
    return dataclasses.replace(cast, unshared=unshared, weights_by_image=by_image)


def check_families(outline: Outline, roles: dict[str, str]) -> None:
    for role, name in roles.items():
        site = outline.trace[name]
        if site["type"] != "sample" or site["scale"] is not None:
            raise EditError(f"site {name!r} is not a plain sample site")
        if role in FORMS and (
            family_of(site) != FORMS[role][0]
            or len(site["fn"].event_shape) != 1 + role.endswith("cov")
        ):
            raise EditError(f"site {name!r} does not have the prior {FORMS[role][1]}")
        if site["fn"].support.is_discrete:
            raise EditError(f"site {name!r} is discrete")


def _roles(outline: Outline, wiring: dict[str, Dependence], plain: Structure) -> dict[str, str]:
    roles: dict[str, str] = {}
    plates = plates_of(outline.trace)

    def cast(role: str, wire: str, among: set[str] | None = None, needed: bool = True) -> None:
        """Give the role to the one site that feeds the wire. A conditioned one is second choice."""
        sources = wiring.get(wire, Dependence()).sources - {CATEGORY, OTHER_DATA, *roles.values()}
        sources &= sources if among is None else among
        if not (found := sorted(sources & {*plain.latent})) and (needed or role == "reference"):
            found = [name for name in sorted(sources) if plates[name]]
        if len(found) > 1 or (needed and not found):
            culprit = f"site {found[-1]!r} has a say in" if found else "no site stands for"
            raise EditError(f"{culprit} the paper's {role}")
        if found:
            roles[role] = found[0]
            check_families(outline, {role: found[0]})

    cast("part_weights", "weights")
    cast("word_probs", "appearance")
    cast("alpha", f"{roles['part_weights']}.concentration", needed=False)
    cast("beta", f"{roles['word_probs']}.concentration", needed=False)
    if plain.has_positions:
        cast("part_cov", "cov")
        cast("reference", "loc", {n for n in plates if "image" in plates[n].values()}, needed=False)
        cast("part_mean", "loc")
    if "reference" in roles:
        cast("reference_cov", f"{roles['reference']}.cov")
        cast("reference_mean", f"{roles['reference']}.loc")

    for role, child in {"alpha": "part_weights", "beta": "word_probs"}.items():
        if role in roles and roles[child] not in plain.sites:
            raise EditError(f"site {roles[role]!r} is learned from a site that is held fixed")

    # Whatever the comparison does not cover must be constant, and what it covers analytic.
    for role, name in roles.items():
        parents = wiring[f"{name}.density"].sources & {*roles.values(), *plain.latent} - {name}
        if parents and role in ("alpha", "beta", "part_cov", "reference_cov"):
            raise EditError(f"site {name!r} has a prior that depends on {min(parents)!r}")
    for wire, found in wiring.items():
        if not wire.endswith(".density") and (kinked := found.kinked & {*plain.latent}):
            raise EditError(f"site {min(kinked)!r} is transformed on its way into {wire}")
    return roles


def _compare(call: ModelCall, structure: Structure) -> None:
    with probing(call) as call:
        rng, corpus = np.random.default_rng(0), call.corpus

        def disturbed(leaf: np.ndarray) -> np.ndarray:
            return leaf * rng.uniform(1, 1.1) + 1e-3 if leaf.dtype.kind == "f" else leaf

        # A temperature that happens to be 1 could be given another value when the run goes on.
        call = jax.tree.map(disturbed, call).with_corpus(corpus)
        stated, assumed = jax.device_get(_both_forms(call, structure, probe(call, seed=0)))
    for wire, value in assumed.items():
        if not alike(*np.broadcast_arrays(value, stated[wire])):
            name = wire.rpartition(".")[0]
            role = next((role for role in FORMS if structure.roles.get(role) == name), None)
            raise EditError(
                f"site {name!r} does not have the prior {FORMS[role][1]}"
                if role
                else f"site {'position' if wire in ('loc', 'cov') else 'word'!r} departs from "
                f"eq. (2) in its {wire}"
            )


@run_once
def _both_forms(call: ModelCall, structure: Structure, values: Draw) -> tuple[Draw, Draw]:
    problem, roles = read_problem(call, structure), structure.roles
    priors, parameters = problem.priors, problem.parameters(values)
    category, mixture = call.corpus.category_index, problem.mixture(values)
    alpha, beta = priors.concentrations(parameters)
    words = mixture.appearance
    assert isinstance(words, WordTable)
    assumed = {"weights": mixture.weights, "appearance": words.probs}
    assumed[f"{roles['part_weights']}.concentration"] = alpha
    assumed[f"{roles['word_probs']}.concentration"] = beta.mT
    for owner, prior in {"part": priors.parts, "reference": priors.references}.items():
        if prior is not None:
            cov = getattr(parameters, f"{owner}_cov") / prior.strength[..., None, None]
            name = roles[f"{owner}_mean"]
            assumed |= {f"{name}.loc": prior.centre.array(), f"{name}.cov": cov}
    if mixture.places:
        assumed |= {"loc": [mixture.places[0].loc], "cov": [mixture.places[0].cov]}
    if priors.references is not None:
        assumed[f"{roles['reference']}.loc"] = parameters.reference_mean[category]
        assumed[f"{roles['reference']}.cov"] = parameters.reference_cov[category]
    stated = wires(call.trace(values))

    def array(wire: Any) -> jax.Array:
        rows = wire[0] if isinstance(wire, list) else wire
        return rows.by_image(category) if isinstance(rows, Rows) else rows

    if words.owner == stated["appearance"].owner:  # Spare a table for each image.
        assumed["appearance"] = words.probs.values
        stated["appearance"] = stated["appearance"].values
    return {w: array(stated[w]) for w in assumed}, {w: array(x) for w, x in assumed.items()}
