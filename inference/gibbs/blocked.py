"""The exact blocked sampler: every z at once given the sites, then the sites given z."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from sharedparts.inference.gibbs.given_assignments import exact_moves
from sharedparts.inference.gibbs.kernel import GibbsKernel
from sharedparts.inference.gibbs.moves.assign_in_parallel import assign_in_parallel
from sharedparts.inference.problem import Problem, read_problem
from sharedparts.inference.reading import UnsupportedModelError
from sharedparts.inference.shards import FEATURE_FIELDS, check_alike, divided, without_features
from sharedparts.inference.sweep import Move
from sharedparts.model.call import Model, ModelCall
from sharedparts.model.program import Program
from sharedparts.model.structure import Structure


class BlockedGibbs(GibbsKernel):
    """Exact Gibbs sampling of any model that is written with `observe`.

    Sites that are conjugate given the assignments are drawn from their conditionals, and the others
    by slice sampling or Hamiltonian Monte Carlo. `describe_moves` says which got which.

    Args:
        model: `shared_parts`, a related model, or your own.
        mesh: Devices, perhaps of several processes, among which `MCMC` is to divide the images.
            Each device holds only its own images' features. A process may be given the whole
            corpus, or all of its images with the features of the other processes' left out.
        moves: Moves of your own, to end each sweep with.
    """

    _of_last_run = "_structure", "_checksums", "_of_whole_corpus"

    def __init__(
        self, model: Model, *, mesh: Mesh | None = None, moves: Sequence[Move] = ()
    ) -> None:
        super().__init__(model)
        self.mesh, self.own_moves = mesh, tuple(moves)
        self._checksums: tuple[int, ...] = ()
        self._of_whole_corpus: dict[str, Any] = {}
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
            assign_in_parallel,
            *(m for m in given_z if m not in discrete),
        ]
        return [*(move for move in usual if not replaced.issuperset(move.sites)), *self.own_moves]

    def first_problem(self, call: ModelCall, structure: Structure) -> Problem:
        if self.mesh is None:
            return super().first_problem(call, structure)
        shards, self._of_whole_corpus = divided(call.corpus, self.mesh)
        self._checksums = shards.checksums
        if self._of_whole_corpus and self._reads_features(call.program):
            raise ValueError(
                "This model's own code, or a move of yours, may read the features themselves. "
                "Give every process the whole corpus."
            )
        problem = read_problem(call, structure, self.program_of(call))
        check_alike(problem, shards)
        problem = dataclasses.replace(problem, on_mesh=shards)
        # The search for a start may use the whole corpus, which stays on the host unless it does.
        return problem if self._of_whole_corpus else problem.on(call.program.corpus)

    def program_of(self, call: ModelCall) -> Program:
        if self.mesh is None or self._reads_features(program := call.program):
            return call.program
        corpus = dataclasses.replace(without_features(program.corpus), **self._of_whole_corpus)
        return dataclasses.replace(program, corpus=corpus)

    def sample(self, state: Any, model_args: tuple[Any, ...], model_kwargs: dict[str, Any]) -> Any:
        corpus = ModelCall(self.model, model_args, model_kwargs).corpus
        is_traced = isinstance(corpus.positions, jax.core.Tracer)
        is_current = state.shards and state.shards.checksums == self._checksums and not is_traced
        if self.mesh is None or is_current:
            return super().sample(state, model_args, model_kwargs)
        # The features in the state may not be those of this corpus, so they cannot be used.
        if self._of_whole_corpus:
            raise ValueError(
                "A run whose processes hold different features cannot use jit_model_args, nor go "
                "on with other features. Start a new run."
            )
        alone = BlockedGibbs(self.model, moves=self.own_moves)
        after = alone.sample(state._replace(shards=None), model_args, model_kwargs)
        return after._replace(shards=state.shards)

    def _reads_features(self, program: Program) -> bool:
        """Whether anything besides the likelihood needs the features, as their mean might."""
        sites = program.of_kind("continuous", "discrete", "observed", "deterministic")
        nodes = [program.recording.mixture, *map(sites.get, sorted(sites))]
        return bool(self.own_moves) or any(program.depends_on(nodes, x) for x in FEATURE_FIELDS)

    def _replaced(self) -> set[str]:
        return {site for move in self.own_moves if move.replaces for site in move.sites}
