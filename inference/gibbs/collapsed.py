"""The exact collapsed sampler, with r as a sampled variable."""

from sharedparts.inference.gibbs.given_assignments import exact_moves
from sharedparts.inference.gibbs.kernel import GibbsKernel
from sharedparts.inference.gibbs.moves.assign_collapsed import assign_collapsed
from sharedparts.inference.sweep import Move
from sharedparts.model.structure import Structure


class CollapsedGibbs(GibbsKernel):
    """Exact Gibbs sampling of each z with θ, φ, μ and Λ integrated out."""

    def moves(self, structure: Structure) -> list[Move]:
        return [assign_collapsed, *exact_moves(structure)]
