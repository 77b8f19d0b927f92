"""Support for models that never call `observe`, such as copies of the first release's models.

The likelihood of such a model cannot be read from its trace, so this is the only module that
guesses. It infers each site's role from its name, and then checks the guess by comparing the
model's likelihood with the paper's at trial values. It also reads runs saved by that release.
"""

import dataclasses
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from sharedparts.inference.conditionals import gaussians_of
from sharedparts.inference.problem import Problem
from sharedparts.inference.reading.axes import sites_of
from sharedparts.inference.reading.conjugacy import (
    FORMS,
    EditError,
    cast_in_roles,
    check_family,
    check_paper_form,
)
from sharedparts.model.call import Draw
from sharedparts.model.numerics.compilation import run_rarely
from sharedparts.model.numerics.plane import Gaussian, Vector
from sharedparts.model.numerics.trees import take
from sharedparts.model.parameters import AXES
from sharedparts.model.program import Program
from sharedparts.model.structure import Origin, Site, Structure

_ORIGIN = "part_mean", "reference_mean", "reference"
_ADVICE = "Write the model with sharedparts.model.observe."


def structure_by_names(program: Program) -> Structure:
    """Infer a model's structure from the names of its sites.

    A model with the paper's likelihood can score new images. If it has the paper's priors too, the
    Gibbs kernels can sample it.
    """
    trace, sites = program.sites, sites_of(program)
    structure = Structure(
        sites,
        0,
        has_positions="position" in trace,
        observes=False,
        edit="",
        images_move="reference" in sites,
    )
    try:
        if roles := _roles_among(trace):
            structure = cast_in_roles(program, structure, roles)
        _check_complete(structure)
        _compare_likelihoods(Problem(program, structure))
    except EditError as edit:
        return _of_unknown_likelihood(structure, edit)
    try:
        if others := sorted(program.priors.keys() - {*roles, "word", "position"}):
            raise EditError(f"site {others[0]!r} is not part of the shared-parts model")
        for name in trace.keys() & {"word", "position"}:
            if trace[name].scale is not None:
                raise EditError(f"site {name!r} is tempered by handlers.scale")
        for role in roles:
            check_family(program, role, role)
        check_paper_form(Problem(program, dataclasses.replace(structure, edit=None)))
    except EditError as edit:
        return _of_stock_likelihood(structure, str(edit))
    return _of_stock_likelihood(structure, None)


def structure_of_tree(tree: xr.DataTree, changed_site: str | None = None) -> Structure:
    """Return the structure stored in a tree, or infer it from site names if none is stored."""
    if "structure" in tree.attrs:
        return Structure.from_json(tree.attrs["structure"])
    posterior = tree["posterior"].to_dataset()
    sites = {str(n): Site("continuous", tuple(map(str, x.dims[2:]))) for n, x in posterior.items()}
    roles = _roles_among(sites)
    structure = Structure(
        sites,
        posterior.sizes.get("part", 0),
        has_positions="part_mean" in sites or "reference" in sites,
        unshared=bool(roles) and "category" in sites["word_probs"].dims,
        weights_by_image=bool(roles) and "image" in sites["part_weights"].dims,
        observes=False,
        roles=roles,
        images_move="reference" in sites,
        relabels="alignment" in tree.children,
    )
    try:
        if changed_site:
            raise EditError(f"site {changed_site!r} has been edited")
        _check_complete(structure)
    except EditError as edit:
        return _of_unknown_likelihood(structure, edit)
    return _of_stock_likelihood(
        structure, "its structure was inferred from the names of its sites alone"
    )


def _roles_among(names: Collection[str]) -> dict[str, str]:
    """Find the roles among these names. All need θ and φ, and positions need both μ and Λ."""
    found = [name for name in AXES if name in names]
    if not {"part_weights", "word_probs"} <= {*found}:
        return {}
    if not {"part_mean", "part_cov"} <= {*found}:
        found = [name for name in found if "axis" not in AXES[name]]
    return {name: name for name in found}


def _check_complete(structure: Structure) -> None:
    has_references = any(role.startswith("reference") for role in structure.roles)
    for name in list(FORMS)[: 7 if has_references else 4 if structure.has_positions else 2]:
        if name not in structure.roles:
            raise EditError(f"site {name!r} is missing")
    if others := sorted({*structure.image_sites} - {"reference", "part_weights"}):
        raise EditError(f"site {others[0]!r} has one value per image, unlike in the paper's model")


def _of_unknown_likelihood(structure: Structure, edit: EditError) -> Structure:
    return dataclasses.replace(
        structure,
        edit=str(edit),
        has_mixture=False,
        origin=_origin(structure, free=False),
        scoring="none",
        obstacle=(
            f"{edit}, so eq. (14) is not its likelihood. That equation is the paper's likelihood "
            "of a new image, and the only one that can be used if a model does not call observe. "
            f"{_ADVICE}"
        ),
    )


def _of_stock_likelihood(structure: Structure, edit: str | None) -> Structure:
    structure = dataclasses.replace(structure, edit=edit, origin=_origin(structure, free=True))
    if not structure.weights_by_image:
        return structure
    if not structure.has_positions:
        return dataclasses.replace(structure, scoring="lda")
    reason = f"each image has weights of its own, as well as positions. {_ADVICE}"
    return dataclasses.replace(structure, scoring="none", obstacle=reason)


def _origin(structure: Structure, free: bool) -> Origin | None:
    sampled = all(structure.samples(name) and name in structure.latent for name in _ORIGIN)
    return Origin(*_ORIGIN, free) if sampled else None


def trial_values(program: Program) -> Draw:
    """A value for each latent site, with normal noise in its unconstrained coordinates."""
    rng, shapes = np.random.default_rng(0), jax.eval_shape(Program.coordinates, program, {})
    shapes |= {name: site.value for name, site in program.of_kind("discrete").items()}
    noise = {name: rng.normal(0, 0.7, shapes[name].shape) for name in sorted(shapes)}
    return jax.device_get(_values_at(program, noise))


@run_rarely
def _values_at(program: Program, noise: Draw) -> Draw:
    options = program.at()(
        {x: s.options for x, s in program.latent.items() if s.options is not None}
    )
    discrete = {
        x: each[(1000 * jnp.abs(noise[x])).astype(int) % len(each)] for x, each in options.items()
    }
    return program.values(discrete, {name: noise[name] for name in program.of_kind("continuous")})


def _compare_likelihoods(problem: Problem) -> None:
    """Raise an `EditError` if the model's likelihood differs from the paper's at trial values.

    The whole corpus is used, because an edited likelihood may depend on its size.
    """
    # Tiny covariances reveal a small added jitter but swamp the other terms, so try both sizes.
    for tightness in (1.0, 1e-5):
        values = trial_values(problem.program)
        for name in values.keys() & {"part_cov", "reference_cov"}:
            values[name] = values[name] * tightness * problem.corpus.spread**2
        stated, assumed = _densities(problem, values)
        for name in sorted(assumed, key=[*AXES, "word", "position"].index):
            if not np.isclose(stated.get(name, np.nan), assumed[name], rtol=1e-5, atol=1e-3):
                form = FORMS.get(name, (None, "the paper's model"))[1]
                raise EditError(f"site {name!r} does not have the log density of {form}")


@run_rarely
def _densities(problem: Problem, values: Draw) -> tuple[Draw, Draw]:
    corpus, sites, mixture = problem.corpus, problem.program.priors, problem.mixture(values)
    features = mixture.features(corpus)
    every_value = problem.at(values)({n: x.value for n, x in problem.program.sites.items()})
    assumed = {
        "word": dataclasses.replace(mixture, position_families=()).log_likelihoods(*features)
    }
    if mixture.position_families:
        assumed["position"] = mixture.log_likelihoods(*features) - assumed["word"]
    if "reference" in (gaussians := gaussians_of(problem.parameters(every_value))):
        prior = Gaussian.of(*take(gaussians["reference"], corpus.category_index))
        assumed["reference"] = prior.log_density(Vector.of(every_value["reference"]))
    stated = problem.at(values)({name: sites[name].log_prob for name in assumed if name in sites})
    return jax.tree.map(jnp.sum, (stated, assumed))
