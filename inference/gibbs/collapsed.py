"""The exact collapsed Gibbs sampler, which treats reference positions as sampled variables."""

from sharedparts.inference.gibbs.given_assignments import exact_moves
from sharedparts.inference.gibbs.kernel import GibbsKernel
from sharedparts.inference.gibbs.moves.assign_collapsed import assign_collapsed
from sharedparts.inference.sweep import Move
from sharedparts.model.structure import Structure


class CollapsedGibbs(GibbsKernel):
    """An exact collapsed Gibbs sampler for the paper's conjugate model.

    Each sweep draws the part of each feature in turn, with the part weights θ, the word
    probabilities φ and the parts' means μ and covariances Λ integrated out. It then draws the
    parameters and the reference positions from their full conditionals. For a model that is not
    conjugate, use `BlockedGibbs`.

    Args:
        model: `shared_parts`, a related model, or a copy with other hyperparameters.
        search_rounds: The most rounds of each chain's search for the best mode. None suits the size
            of the problem, and 0 turns the search off.

    Example:
        Sample a model with four parts::

            mcmc = MCMC(CollapsedGibbs(shared_parts), num_warmup=200, num_samples=200)
            mcmc.run(jax.random.key(0), corpus, num_parts=4)
    """

    def moves(self, structure: Structure) -> list[Move]:
        return [assign_collapsed, *exact_moves(structure)]
