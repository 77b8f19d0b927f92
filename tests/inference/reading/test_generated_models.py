"""Random models get plain NumPyro's answers, and the audit notices when they do not."""

import dataclasses

import numpy as np
import pytest
from audit import audit
from generated import Recipe, random_recipe

from sharedparts.inference.reading import symmetry
from sharedparts.model.numerics import identities
from sharedparts.model.program import Program
from sharedparts.model.scoring import scorer

pytestmark = pytest.mark.slow


@pytest.mark.rotating
@pytest.mark.parametrize("seed", range(16))
def test_a_generated_model_gets_no_wrong_answer(seed):
    audit(random_recipe(seed))


def overlook_tiny_numbers(patch):
    exact = identities._encoded

    def rounded(constant):
        is_real = getattr(constant.dtype, "kind", "") == "f"
        return exact(np.where(np.abs(constant) < 1e-12, 0.0, constant) if is_real else constant)

    patch.setattr(identities, "_encoded", rounded)


def relabel_every_model(patch):
    honest = symmetry.with_part_axes

    def careless(outline, structure):
        return dataclasses.replace(honest(outline, structure), relabels=True)

    patch.setattr(symmetry, "with_part_axes", careless)


def leave_observed_sites_out_of_scores(patch):
    every = Program.image_sites.fget
    latent = property(lambda self: {n: x for n, x in every(self).items() if n in self.latent})
    patch.setattr(Program, "image_sites", latent)
    patch.setattr(scorer, "obstacle", lambda call: None)


@pytest.mark.parametrize(
    ("fault", "recipe", "check"),
    [
        (overlook_tiny_numbers, Recipe(unit=1e-9, place="jittered"), "check_density"),
        (relabel_every_model, Recipe(place="none", extra="penalty"), "check_symmetries"),
        (leave_observed_sites_out_of_scores, Recipe(place="none", extra="age"), "check_score"),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
@pytest.mark.rotating
def test_the_audit_finds_a_fault(fault, recipe, check, monkeypatch):
    assert audit(recipe) is None
    fault(monkeypatch)
    with pytest.raises(AssertionError) as failure:
        audit(recipe)
    assert failure.traceback[-1].name == check
