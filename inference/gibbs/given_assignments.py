"""The moves that update a model's sites, as opposed to its assignments.

Reading a model yields a list of `Step` records, each of which says how to update some sites. This
module turns each record into the `Move` that carries it out.
"""

from sharedparts.inference.gibbs.moves.dirichlet import dirichlet_draw
from sharedparts.inference.gibbs.moves.discrete import discrete_draw
from sharedparts.inference.gibbs.moves.gaussian import (
    category_shift,
    covariance_draw,
    normal_draw,
    origin_draw,
)
from sharedparts.inference.gibbs.moves.hmc import hamiltonian_step
from sharedparts.inference.gibbs.moves.slices import slice_step
from sharedparts.inference.gibbs.moves.urns import table_draw
from sharedparts.inference.sweep import Move
from sharedparts.model.structure import Step, Structure

_MAKERS = {
    "dirichlet": dirichlet_draw,
    "beta": dirichlet_draw,
    "normal-inverse-wishart": covariance_draw,
    "inverse-wishart": covariance_draw,
    "normal": normal_draw,
    "category shift": category_shift,
    "tables": table_draw,
    "hmc": hamiltonian_step,
    "discrete": discrete_draw,
}


def exact_moves(structure: Structure, may_overrelax: bool = False) -> list[Move]:
    """Return one move per step of the structure, skipping sites with no known update.

    A sampler may overrelax only if it never integrates the sites out, which leaves them stale.
    """
    steps = (x._replace(overrelaxed=x.overrelaxed and may_overrelax) for x in structure.steps)
    return [move_for(step) for step in steps if step.kind != "none"]


def move_for(step: Step) -> Move:
    """Return the move for a step. Kinds that are not in `_MAKERS` use slice sampling."""
    if step.kind == "origin" and step.block:
        return origin_draw(step)
    return _MAKERS.get(step.kind, slice_step)(step)
