"""The Gibbs/EM sampler of Sudderth et al. (2005), sections 3.1 and 3.2."""

from typing import Literal

from jaxtyping import PRNGKeyArray

from sharedparts.inference.conditionals import sampled_references
from sharedparts.inference.gibbs.given_assignments import exact_moves
from sharedparts.inference.gibbs.kernel import GibbsKernel, GibbsState
from sharedparts.inference.gibbs.moves.assign_with_em import assign_with_em, em_iteration
from sharedparts.inference.problem import Problem
from sharedparts.inference.sweep import Move
from sharedparts.model.call import Draw, Model
from sharedparts.model.numerics.compilation import run_rarely
from sharedparts.model.structure import Structure

_references = run_rarely(sampled_references)


class CollapsedGibbsEM(GibbsKernel):
    """The paper's approximate sampler, which combines collapsed Gibbs sampling with EM.

    Each sweep draws the part z of each feature in turn, with the part weights θ and the word
    probabilities φ integrated out. Meanwhile EM keeps the Gaussians' means and covariances at their
    posterior mode, treating the reference positions r as missing data. The chain therefore only
    approximates the posterior.

    Each stored draw takes r from the E-step's Gaussian, and the parameters from their conditionals
    given z and r. These draws are not fed back into the chain. The exception is θ in a model with
    so many parts that each feature chooses from a shortlist of them, which is made from θ.

    Args:
        model: `shared_parts`, a related model, or a copy with other hyperparameters.
        schedule: When to run an EM iteration: after each "image", or after each "feature". The
            paper does the latter, which is slower.
        search_rounds: The most rounds of each chain's search for the best mode. None suits the size
            of the problem, and 0 turns the search off.

    Example:
        Follow the paper's schedule::

            kernel = CollapsedGibbsEM(shared_parts, schedule="feature")
            mcmc = MCMC(kernel, num_warmup=200, num_samples=200)
            mcmc.run(jax.random.key(0), corpus, num_parts=4)
    """

    approximate = True

    def __init__(
        self,
        model: Model,
        *,
        schedule: Literal["image", "feature"] = "image",
        search_rounds: int | None = None,
    ) -> None:
        if schedule not in ("image", "feature"):
            raise ValueError(f"schedule must be 'image' or 'feature', not {schedule!r}.")
        super().__init__(model, search_rounds=search_rounds)
        self.schedule = schedule

    def start(self, key: PRNGKeyArray, problem: Problem, given: Draw) -> GibbsState:
        state = super().start(key, problem, given)
        return state._replace(reference_posterior=_references(problem, state.draw))

    def moves(self, structure: Structure) -> list[Move]:
        reference = structure.roles.get("reference", "")
        given_z = [em_iteration(reference)] if structure.samples("reference") else []
        given_z += [move for move in exact_moves(structure) if reference not in move.sites]
        return [assign_with_em(per_feature=self.schedule == "feature"), *given_z]
