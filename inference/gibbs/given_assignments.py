"""The moves that follow the assignments in a sweep, for any model."""

import dataclasses
from collections.abc import Sequence

from sharedparts.inference.gibbs.moves.concentrations import learn_concentrations
from sharedparts.inference.gibbs.moves.conjugate_proposals import conjugate_proposal
from sharedparts.inference.gibbs.moves.discrete import discrete_draw
from sharedparts.inference.gibbs.moves.gaussians import draw_gaussians
from sharedparts.inference.gibbs.moves.hamiltonian import hamiltonian_step
from sharedparts.inference.gibbs.moves.origin import propose_origin, shift_origin
from sharedparts.inference.gibbs.moves.probabilities import draw_appearance, draw_weights
from sharedparts.inference.gibbs.moves.references import draw_references
from sharedparts.inference.gibbs.moves.walks import carrying_walk, integrated_walk, trade_of_sizes
from sharedparts.inference.sweep import Move
from sharedparts.model.structure import Step, Structure

# α and β move with θ and φ integrated out, so those must be drawn afterwards.
PARAMETER_MOVES = learn_concentrations, draw_weights, draw_appearance, draw_gaussians


def exact_moves(structure: Structure) -> list[Move]:
    """The paper's closed forms for a conjugate model, and the planned steps for an edited one."""
    if not structure.conjugate:
        return [move_for(step) for step in structure.steps if step.kind != "none"]
    has_ridge = structure.origin is not None and structure.origin.free
    return for_roles(structure, [*PARAMETER_MOVES, draw_references, *[shift_origin] * has_ridge])


def move_for(step: Step) -> Move:
    makers = {"gradient": hamiltonian_step, "discrete": discrete_draw, "origin": propose_origin}
    makers |= {"walk": integrated_walk, "carry": carrying_walk, "sizes": trade_of_sizes}
    return makers.get(step.kind, conjugate_proposal)(step)


def for_roles(structure: Structure, moves: Sequence[Move]) -> list[Move]:
    """Those of the moves that this conjugate model has a use for, with its own names of the sites.

    Their `sites` are among the paper's `Parameters`.
    """
    renamed = [
        dataclasses.replace(
            move,
            sites=tuple(structure.roles[role] for role in move.sites if structure.samples(role)),
        )
        for move in moves
    ]
    return [move for move in renamed if move.sites]
