"""The exact blocked sampler: every z at once given the sites, then the sites given z."""

from collections.abc import Sequence

from jax.sharding import Mesh

from sharedparts.inference.gibbs.given_assignments import exact_moves
from sharedparts.inference.gibbs.kernel import GibbsKernel
from sharedparts.inference.gibbs.moves.assign_in_parallel import assign_in_parallel
from sharedparts.inference.reading import UnsupportedModelError
from sharedparts.inference.sweep import Move
from sharedparts.model.call import Model
from sharedparts.model.structure import Structure


class BlockedGibbs(GibbsKernel):
    """Exact Gibbs sampling of any model that is written with `observe`.

    Sites that are conjugate given the assignments are drawn from their conditionals, and the others
    by slice sampling or Hamiltonian Monte Carlo. `describe_moves` says which got which.

    Args:
        model: `shared_parts`, a related model, or your own.
        mesh: Devices, perhaps of several processes, among which to share out the images.
        moves: Moves of your own, to end each sweep with.
    """

    def __init__(
        self, model: Model, *, mesh: Mesh | None = None, moves: Sequence[Move] = ()
    ) -> None:
        super().__init__(model)
        self.mesh, self.own_moves = mesh, tuple(moves)
        if not all(isinstance(move, Move) for move in self.own_moves):
            raise TypeError(
                "moves takes a list of sharedparts.inference.Move(name, sites, update)."
            )

    def check(self, structure: Structure) -> None:
        if not structure.has_estimates:
            raise self.refusal(structure)
        for move in self.own_moves:
            if unknown := {*move.sites} - {*structure.latent, "assignments"}:
                raise ValueError(
                    f"The move {move.name!r} names {min(unknown)!r}, which is not a latent site."
                )
        if "assignments" in self._replaced():
            raise ValueError("To replace the move of the assignments, write a sampler of your own.")
        for step in structure.steps:
            if step.kind == "none" and not self._replaced().issuperset(step.sites):
                raise UnsupportedModelError(
                    f"BlockedGibbs cannot sample site {step.sites[0]!r}. A discrete site must have "
                    "one value for each image, from a finite set, that affects only that image. "
                    "Sum it out in the model, or pass a Move of your own that replaces its moves."
                )

    def moves(self, structure: Structure) -> list[Move]:
        given_z, replaced = exact_moves(structure), self._replaced()
        # A site that a step integrates out must be drawn afresh, whatever else moves it.
        replaced -= {
            x.sites[0]
            for step in structure.steps
            if step.kind in ("slice", "hmc")
            for x in step.integrated
        }
        # A site that is drawn with z summed out must be followed at once by a new z.
        discrete = [move for move in given_z if structure.sites[move.sites[0]].kind == "discrete"]
        usual = [
            *discrete,
            assign_in_parallel(self.mesh),
            *(m for m in given_z if m not in discrete),
        ]
        return [*(move for move in usual if not replaced.issuperset(move.sites)), *self.own_moves]

    def _replaced(self) -> set[str]:
        return {site for move in self.own_moves if move.replaces for site in move.sites}
