"""Checking whether a model is the paper's conjugate model, even if sites are renamed or fixed.

The collapsed samplers integrate out the paper's parameters, so they need to know which site plays
the role of each. The dependencies in the traced program suggest the roles. Every parameter of the
likelihood and the priors is then compared exactly with its value in the paper's model.
"""

import dataclasses

from sharedparts.inference.problem import Problem, with_roles
from sharedparts.inference.reading.outline import likelihood_sources
from sharedparts.model.call import Draw
from sharedparts.model.factors import Dirichlet, Gaussians, InverseWishart
from sharedparts.model.fingerprints import WEIGHTS, WEIGHTS_TOTAL, WORDS, fingerprints
from sharedparts.model.numerics.identities import Expression, identical
from sharedparts.model.parameters import site_dims
from sharedparts.model.program import CATEGORY, OTHER_DATA, Program
from sharedparts.model.structure import Site, Structure

FORMS = {
    "part_weights": (Dirichlet, "Dirichlet(α)"),
    "word_probs": (Dirichlet, "Dirichlet(β)"),
    "part_cov": (InverseWishart, "InverseWishart(ν, Δ)"),
    "part_mean": (Gaussians, "Normal(centre, part_cov / κ)"),
    "reference_cov": (InverseWishart, "InverseWishart(ν, Δ)"),
    "reference_mean": (Gaussians, "Normal(centre, reference_cov / κ)"),
    "reference": (Gaussians, "Normal(reference_mean, reference_cov), eq. (1)"),
}


class EditError(Exception):
    """The model departs from the conjugate form, in the way that the message says."""


def conjugate_structure(program: Program, plain: Structure) -> Structure:
    """Return the structure with its roles filled in, or raise an `EditError` if not conjugate."""
    if program.mixture.descriptor_families:
        raise EditError("site 'descriptor' holds vectors, but the paper's model observes words")
    if marks := program.mixture.marks:
        raise EditError(f"site {marks[0].name!r} is a mark, which the paper's model lacks")
    if not program.mixture.is_planar_gaussian or program.corpus.num_axes != 2:
        raise EditError("site 'position' is not a mixture of Gaussians in the plane")
    roles = _roles(program, plain)
    for name, site in program.priors.items():
        if name not in roles.values() and program.sources(site) & {*plain.latent}:
            raise EditError(f"site {name!r} is not part of the shared-parts model")
    structure = _cast_in_roles(program, plain, roles)
    _check_paper_form(Problem(program, structure))
    return structure


def _cast_in_roles(program: Program, plain: Structure, roles: dict[str, str]) -> Structure:
    """Record these roles in the structure, or raise an `EditError` if a shape is wrong."""
    corpus, shapes = program.corpus, {r: program.sites[x].value.shape for r, x in roles.items()}
    in_plates = program.sites[roles["part_weights"]].facts.plates
    by_image = "image" in in_plates or shapes["part_weights"][:1] != (corpus.num_categories,)
    unshared, num_parts = len(shapes["word_probs"]) == 3, (0, *shapes["part_weights"])[-1]
    sizes = {"category": corpus.num_categories, "image": corpus.num_images, "part": num_parts}
    sizes |= {"word": corpus.num_words, "axis": 2, "other_axis": 2}
    sites = dict(plain.sites)
    for role, name in roles.items():
        dims = site_dims(role, unshared, by_image)
        if shapes[role] != (expected := tuple(sizes[dim] for dim in dims)):
            raise EditError(
                f"site {name!r} has shape {shapes[role]}, but its shape in the paper's model is "
                f"{expected}"
            )
        if name in sites:
            sites[name] = Site(sites[name].kind, dims)
    cast = dataclasses.replace(plain, sites=sites, roles=roles, num_parts=num_parts, clutter=(0, 0))
    return dataclasses.replace(cast, unshared=unshared, weights_by_image=by_image)


def _check_family(program: Program, role: str, name: str) -> None:
    """Raise an `EditError` unless the site has the prior family that the paper gives this role."""
    site = program.sites[name]
    if site.facts.kind not in ("continuous", "observed") or site.scale is not None:
        raise EditError(
            f"site {name!r} must be a continuous sample site, with no weight from handlers.scale"
        )
    has_rank = site.value.ndim - site.log_prob.ndim == 1 + role.endswith("cov")
    has_form = role in FORMS and isinstance(site.form, FORMS[role][0])
    if role in FORMS and not (has_form and has_rank and site.facts.support != "positive"):
        raise EditError(f"site {name!r} does not have the prior {FORMS[role][1]}")


def _roles(program: Program, plain: Structure) -> dict[str, str]:
    roles: dict[str, str] = {}
    sites, feeding = program.sites, likelihood_sources(program)

    def cast(role: str, sources: set[str], needed: bool = True) -> None:
        """Give the role to the one latent site among the sources, or else to a conditioned one."""
        sources = sources - {CATEGORY, OTHER_DATA, *roles.values()}
        if not (found := sorted(sources & {*plain.latent})) and (needed or role == "reference"):
            found = [name for name in sorted(sources) if any(sites[name].facts.plates)]
        if len(found) > 1:
            names = " and ".join(f"site {name!r}" for name in found)
            raise EditError(
                f"the parameter {role} depends on {names}, but in the paper's model it is a single "
                "site"
            )
        if needed and not found:
            raise EditError(
                f"the paper's model has a site for {role}, but no site here plays that role"
            )
        for name in found:
            _check_family(program, role, name)
            roles[role] = name

    cast("part_weights", feeding["weights"])
    cast("word_probs", feeding["appearance"])
    for role, child in {"alpha": "part_weights", "beta": "word_probs"}.items():
        cast(role, program.sources(sites[roles[child]].form), needed=False)
        if role in roles and roles[child] not in plain.sites:
            raise EditError(
                f"site {roles[role]!r} is learned, but it sets the prior of site {roles[child]!r}, "
                "which is held fixed"
            )
    if plain.has_positions:
        cast("part_cov", feeding["cov"])
        cast("reference", feeding["loc"] & program.image_sites.keys(), needed=False)
        cast("part_mean", feeding["loc"])
    if "reference" in roles:
        prior = sites[roles["reference"]].form
        assert isinstance(prior, Gaussians)
        cast("reference_cov", program.sources(prior.cov))
        cast("reference_mean", program.sources(prior.loc))
    return roles


def _check_paper_form(bare: Problem) -> None:
    """Raise an `EditError` unless the priors, and the mixture of `observe`, are the paper's."""
    program, roles, category = bare.program, bare.structure.roles, bare.corpus.category_index
    # The comparison does not cover these priors, so they must be constant.
    for name in (roles[x] for x in ("alpha", "beta", "part_cov", "reference_cov") if x in roles):
        sources = program.sources(program.sites[name].log_prob) - {name}
        if parents := sources & {*roles.values(), *bare.structure.latent}:
            raise EditError(
                f"site {name!r} has a prior that depends on site {min(parents)!r}, but its prior "
                "in the paper's model is fixed"
            )

    def stated_and_assumed(values: Draw) -> Draw:
        problem = with_roles(bare)
        priors = problem.priors
        parameters = problem.parameters(values)
        values_of = program.at(values)
        forms = values_of({role: program.sites[name].form for role, name in roles.items()})
        alpha, beta = priors.concentrations(parameters)
        pairs: Draw = {
            "part_weights": (forms["part_weights"].concentration, alpha),
            "word_probs": (forms["word_probs"].concentration, beta.mT),
        }
        for owner, prior in {"part": priors.parts, "reference": priors.references}.items():
            if prior is not None:
                cov = getattr(parameters, f"{owner}_cov") / prior.strength[..., None, None]
                pairs[f"{owner}_mean"] = (
                    forms[f"{owner}_mean"].as_vectors(),
                    (prior.centre.array(), cov),
                )
        if priors.references is not None:
            of_images = parameters.reference_mean[category], parameters.reference_cov[category]
            pairs["reference"] = forms["reference"].as_vectors(), of_images
        stated, assumed = map(fingerprints, (values_of(program.mixture), problem.mixture(values)))
        return pairs | {term: (stated[term], assumed[term]) for term in assumed}

    found = Expression(stated_and_assumed, {name: x.value for name, x in program.latent.items()})()
    for name in (name for name, pair in found.items() if not identical(*pair)):
        if name in FORMS:
            raise EditError(f"site {roles[name]!r} does not have the prior {FORMS[name][1]}")
        site = "word" if name in (WEIGHTS, WEIGHTS_TOTAL, WORDS) else "position"
        raise EditError(f"site {site!r} does not have the likelihood of the paper's model")
