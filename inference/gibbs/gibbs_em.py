"""The paper's sampler (secs. 3.1 and 3.2)."""

from typing import Literal

from jaxtyping import PRNGKeyArray

from sharedparts.inference.conditionals import sampled_references
from sharedparts.inference.gibbs.given_assignments import PARAMETER_MOVES, for_roles
from sharedparts.inference.gibbs.kernel import GibbsKernel, GibbsState
from sharedparts.inference.gibbs.moves.assign_with_em import assign_with_em
from sharedparts.inference.gibbs.moves.references import refresh_beliefs
from sharedparts.inference.problem import Problem
from sharedparts.inference.sweep import Move
from sharedparts.model.call import Draw, Model
from sharedparts.model.structure import Structure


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
        return state._replace(belief=sampled_references(problem, state.draw))

    def moves(self, structure: Structure) -> list[Move]:
        given_z = for_roles(structure, [refresh_beliefs, *PARAMETER_MOVES])
        return [assign_with_em(per_feature=self.schedule == "feature"), *given_z]
