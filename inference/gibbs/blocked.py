"""The blocked Gibbs sampler, which alternates between all assignments and the sites."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from sharedparts.inference.gibbs.given_assignments import exact_moves
from sharedparts.inference.gibbs.kernel import GibbsKernel
from sharedparts.inference.gibbs.moves.assign_in_parallel import (
    assign_in_parallel,
    assign_overrelaxed,
)
from sharedparts.inference.gibbs.moves.urns import assign_by_urn
from sharedparts.inference.problem import Problem, read_problem
from sharedparts.inference.reading import UnsupportedModelError
from sharedparts.inference.shards import FEATURE_FIELDS, check_alike, divided, without_features
from sharedparts.inference.sweep import Move
from sharedparts.model.call import Model, ModelCall
from sharedparts.model.program import Program
from sharedparts.model.structure import Structure


class BlockedGibbs(GibbsKernel):
    """An exact Gibbs sampler for any model that is written with `observe`.

    Each sweep draws the parts of all features in parallel given the sites, and then updates the
    sites given those assignments. A site that is conjugate given the assignments is drawn from its
    full conditional. Other continuous sites are updated by slice sampling or Hamiltonian Monte
    Carlo. `describe_moves` reports which update each site received.

    Args:
        model: `shared_parts`, a related model, or your own.
        mesh: A JAX mesh of devices, perhaps in several processes, among which to divide the images
            under `MCMC`. Each device holds only its own images' features. Give each process either
            the whole corpus, or a corpus that lists all images but has only that process's
            features.
        moves: Your own `Move` objects, which are made at the end of each sweep.
        search_rounds: The most rounds of each chain's search for the best mode. None suits the size
            of the problem, and 0 turns the search off.

    Example:
        Sample a model with four parts::

            mcmc = MCMC(BlockedGibbs(shared_parts), num_warmup=200, num_samples=200)
            mcmc.run(jax.random.key(0), corpus, num_parts=4)
            assignments = mcmc.last_state.assignments
    """

    _not_compared = *GibbsKernel._not_compared, "_checksums", "_of_whole_corpus"

    def __init__(
        self,
        model: Model,
        *,
        mesh: Mesh | None = None,
        moves: Sequence[Move] = (),
        search_rounds: int | None = None,
    ) -> None:
        super().__init__(model, search_rounds=search_rounds)
        self.mesh, self.own_moves = mesh, tuple(moves)
        self._checksums: tuple[int, ...] = ()
        self._of_whole_corpus: dict[str, Any] = {}
        if not all(isinstance(move, Move) for move in self.own_moves):
            raise TypeError(
                "moves takes a list of sharedparts.inference.Move(name, sites, update)."
            )
        if with_mode := [move.name for move in self.own_moves if move.mode]:
            raise ValueError(
                f"The move {with_mode[0]!r} has a mode, which only built-in moves can use. Leave "
                "mode out."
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
        """List the moves of one sweep.

        Args:
            structure: The model's structure.

        Returns:
            The moves of any discrete sites, of the assignments and of the other sites, in that
            order, followed by the user's own moves.
        """
        # A move of the user's might sum the assignments out, or integrate a site out.
        given_z = exact_moves(structure, may_overrelax=not self.own_moves)
        replaced = self._replaced()
        # A site that another step integrates out must be redrawn afterwards, so its built-in move
        # is kept even if the user asked to replace it.
        urn = None if structure.urn in replaced else structure.urn
        replaced -= {
            x.sites[0]
            for step in structure.steps
            if step.kind in ("tables", "slice", "hmc")
            for x in step.integrated
        }
        # Discrete sites are drawn with the assignments summed out, so the assignments must be
        # redrawn immediately after them.
        discrete = [move for move in given_z if structure.sites[move.sites[0]].kind == "discrete"]
        reflects = any(x.overrelaxed for x in structure.steps) and not (discrete or self.own_moves)
        given_weights = assign_overrelaxed if reflects else assign_in_parallel
        usual = [
            *discrete,
            assign_by_urn(urn, reflects) if urn else given_weights,
            *(move for move in given_z if move not in discrete),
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
        # The search for a starting point may need the whole corpus, so attach it if this process
        # has it. It stays in host memory unless the search uses it.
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
        # The sharded features in the state may belong to another corpus, so this step must run
        # without the mesh.
        if self._of_whole_corpus:
            raise ValueError(
                "A run whose processes hold different features cannot use jit_model_args, nor go "
                "on with other features. Start a new run."
            )
        alone = BlockedGibbs(self.model, moves=self.own_moves)
        after = alone.sample(state._replace(shards=None), model_args, model_kwargs)
        return after._replace(shards=state.shards)

    def _reads_features(self, program: Program) -> bool:
        """Return whether anything but the likelihood may read the features.

        A prior that is centred on their mean position does so, and any move of the user's might.
        """
        sites = program.of_kind("continuous", "discrete", "observed", "deterministic")
        nodes = [program.recording.mixture, *map(sites.get, sorted(sites))]
        return bool(self.own_moves) or any(program.depends_on(nodes, x) for x in FEATURE_FIELDS)

    def _replaced(self) -> set[str]:
        """Return the sites whose built-in moves the user has asked to replace."""
        return {site for move in self.own_moves if move.replaces for site in move.sites}
