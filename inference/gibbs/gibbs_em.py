"""The paper's sampler (secs. 3.1 and 3.2)."""

from typing import Literal

from jaxtyping import PRNGKeyArray

from sharedparts.inference.conditionals import sampled_references
from sharedparts.inference.gibbs.given_assignments import move_for
from sharedparts.inference.gibbs.kernel import GibbsKernel, GibbsState
from sharedparts.inference.gibbs.moves.assign_with_em import assign_with_em, em_iteration
from sharedparts.inference.problem import Problem
from sharedparts.inference.sweep import Move
from sharedparts.model.call import Draw, Model
from sharedparts.model.numerics.compilation import run_rarely
from sharedparts.model.structure import Structure

_references = run_rarely(sampled_references)


class CollapsedGibbsEM(GibbsKernel):
    """Gibbs sampling of each z with θ and φ collapsed, while EM tracks the Gaussians' mode.

    It approximates the posterior. Each stored draw takes r from the E-step's Gaussian and the
    parameters from their conditionals given z and r. The chain does not use those draws,
    except that of θ when there are so many parts that features choose from shortlists.

    Args:
        model: `shared_parts`, a related model, or a copy with other hyperparameters.
        schedule: Run an EM iteration after each "image", or after each "feature" as the paper
            does, which is slower.
    """

    approximate = True

    def __init__(self, model: Model, *, schedule: Literal["image", "feature"] = "image") -> None:
        if schedule not in ("image", "feature"):
            raise ValueError(f"schedule must be 'image' or 'feature', not {schedule!r}.")
        super().__init__(model)
        self.schedule = schedule

    def start(self, key: PRNGKeyArray, problem: Problem, given: Draw) -> GibbsState:
        state = super().start(key, problem, given)
        return state._replace(belief=_references(problem, state.draw))

    def moves(self, structure: Structure) -> list[Move]:
        reference = structure.roles.get("reference", "")
        given_z = [em_iteration(reference)] if structure.samples("reference") else []
        given_z += [move_for(step) for step in structure.steps if reference not in step.sites]
        return [assign_with_em(per_feature=self.schedule == "feature"), *given_z]
