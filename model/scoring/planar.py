"""Recognising the paper's likelihood in an edited model, so that the fast scorer can be used."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from sharedparts.model.appearances import WordTable
from sharedparts.model.call import Draw, ModelCall
from sharedparts.model.factors import Gaussians
from sharedparts.model.numerics.identities import Expression, identical
from sharedparts.model.parameters import Parameters
from sharedparts.model.program import CATEGORY, OTHER_DATA, Program
from sharedparts.model.scoring.new_images import for_image


def is_planar(call: ModelCall) -> bool:
    """Whether a new image's density has the form of eq. (14): words and Gaussians in the plane.

    The image may have one site of its own, a normal reference position r that is added to every
    part's mean. Call this only on a model for which `obstacle` returns None.
    """
    with call.reading():
        program = call.program
        mixture, own = program.mixture, {name: program.sites[name] for name in program.image_sites}
        if (
            not mixture.is_planar_gaussian
            or mixture.descriptor_families
            or mixture.marks
            or len(own) > 1
        ):
            return False
        if OTHER_DATA in program.sources([mixture, [site.log_prob for site in own.values()]]):
            return False
        if not own:
            return True
        ((name, site),) = own.items()
        is_real = site.facts.kind == "continuous" and site.facts.support == "real"
        is_normal = is_real and isinstance(site.form, Gaussians)
        others = (
            mixture.weights,
            mixture.appearance,
            [family.cov for family in mixture.position_families],
        )
        if not (
            is_normal and mixture.position_families and site.value.shape == (len(program.corpus), 2)
        ):
            return False
        if name in program.sources(others):
            return False

        def without_r(values: Draw) -> Array:
            return program.at(values)(mixture).locations() - values[name][:, None]

        means = Expression(without_r, {name: x.value for name, x in program.latent.items()})
        return identical(means(), means({name: 0 * means.base[name]}))


def planar_parameters(single: Program, draw: Draw) -> Parameters:
    """The paper's parameters at a draw of a model that `is_planar`, from its one-image program."""
    own = {name: single.sites[name] for name in single.image_sites}
    mixture = single.mixture
    covariates = {name: x[0] for name, x in single.corpus.covariates.items()}
    assert isinstance(mixture.appearance, WordTable)
    tables = {"word_probs": mixture.appearance.probs}
    for family in mixture.position_families:
        tables |= {"part_mean": family.loc, "part_cov": family.cov}

    def of_category(category: Array) -> Draw:
        zero = {name: jnp.zeros((1, 2)) for name in own}
        values_of = for_image(single, category, 1, covariates).at(draw | zero)
        found = {role: values_of(rows).at(0, category) for role, rows in tables.items()}
        found["part_weights"] = values_of(mixture).shares().at(0, category)
        for site in own.values():
            loc, cov = values_of(site.form).as_vectors()
            found["reference_mean"] = jnp.broadcast_to(loc, (1, 2))[0]
            found["reference_cov"] = jnp.broadcast_to(cov, (1, 2, 2))[0]
        return found

    found = jax.vmap(of_category)(jnp.arange(single.corpus.num_categories))
    for role, rows in tables.items():  # What all categories share is kept only once.
        if rows.owner == "all" and CATEGORY not in single.sources(rows):
            found[role] = found[role][:1]
    return Parameters(**found, reference=next(map(draw.get, own), None))
