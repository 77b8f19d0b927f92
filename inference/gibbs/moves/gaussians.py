"""Draw (μ, Λ) and (ζ, Φ) from their normal-inverse-Wishart conditionals, given z and r."""

from jaxtyping import PRNGKeyArray

from sharedparts.inference.conditionals import gaussian_data, sampled_references, with_gaussians
from sharedparts.inference.problem import Problem
from sharedparts.inference.sweep import Move, State
from sharedparts.model.numerics import streams
from sharedparts.model.numerics.variates import log_gammas


def _update(key: PRNGKeyArray, problem: Problem, state: State) -> tuple[State, float]:
    gamma_key, *keys = streams.split(key, 3)
    belief = sampled_references(problem, state.draw)
    data = gaussian_data(problem, state.statistics.image_parts, belief)
    posteriors = {owner: prior.given(seen) for owner, (prior, seen) in data.items()}
    # One call for all gamma variates, because each call takes long to compile.
    gammas = log_gammas(
        gamma_key, {owner: each.gamma_shapes() for owner, each in posteriors.items()}
    )
    gaussians = {
        owner: posterior.draw(gammas[owner], streams.normal(subkey, (3, *posterior.dof.shape)))
        for (owner, posterior), subkey in zip(posteriors.items(), keys, strict=False)
    }
    return state._replace(draw=with_gaussians(problem, state.draw, gaussians)), 1.0


draw_gaussians = Move(
    "normal-inverse-Wishart draw",
    ("part_mean", "part_cov", "reference_mean", "reference_cov"),
    _update,
)
