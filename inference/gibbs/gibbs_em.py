"""The paper's sampler (secs. 3.1 and 3.2)."""

from typing import Literal

from jaxtyping import PRNGKeyArray

from sharedparts.inference.adapter import GibbsKernel
from sharedparts.inference.conjugate.conditionals import draw_parameters, draw_point
from sharedparts.inference.conjugate.problem import Problem
from sharedparts.inference.conjugate.statistics import recount, sampled_references, summarise
from sharedparts.inference.gibbs.collapsed_sweep import Tracker, sweep
from sharedparts.inference.gibbs.em import Cache, PerFeatureEM, PerImageEM, direct_iteration
from sharedparts.inference.gibbs.state import GibbsState
from sharedparts.model.call import Draw, Model
from sharedparts.model.numerics import streams

_SCHEDULES = {"image": PerImageEM, "feature": PerFeatureEM}


class CollapsedGibbsEM(GibbsKernel):
    """Gibbs sampling of each z with θ and φ collapsed, while EM tracks the Gaussians' mode.

    It approximates the posterior. Each stored draw takes r from the E-step's Gaussian and the
    parameters from their conditionals given z and r. The chain does not use those draws.

    Args:
        model: `shared_parts`, a related model, or a copy with other hyperparameters.
        schedule: Run an EM iteration after each "image", or after each "feature" as the paper
            does, which is slower.
    """

    approximate = True

    def __init__(self, model: Model, *, schedule: Literal["image", "feature"] = "image") -> None:
        if schedule not in _SCHEDULES:
            raise ValueError(f"schedule must be 'image' or 'feature', not {schedule!r}.")
        super().__init__(model)
        self.schedule = schedule

    def start(self, key: PRNGKeyArray, problem: Problem, given: Draw) -> GibbsState:
        state = super().start(key, problem, given)
        return state._replace(belief=sampled_references(problem, state.draw))

    def step(self, problem: Problem, state: GibbsState) -> GibbsState:
        return step(problem, state, self.schedule)


def step(problem: Problem, state: GibbsState, schedule: str) -> GibbsState:
    """Sweep with incremental EM, refresh every belief once, and draw the sites."""
    key, sweep_key, reference_key, draw_key = streams.split(state.rng_key, 4)
    belief, draw = state.belief, state.draw
    assert belief is not None
    statistics = recount(problem, state.assignments, draw)
    tracker, cache = Tracker(), None
    if problem.parts is not None:
        tracker = _SCHEDULES[schedule](problem, statistics.image_parts, problem.image_bank)
        cache = Cache.build(problem, statistics.image_parts, belief)
    uniforms = streams.uniform(sweep_key, state.assignments.shape)
    assignments, statistics, cache = sweep(
        uniforms, problem, draw, state.assignments, statistics, tracker, cache
    )
    if problem.references is not None:
        assert cache is not None
        belief = direct_iteration(problem, statistics.image_parts, cache.belief)
        draw = draw | {"reference": draw_point(reference_key, belief).array()}
    draw = draw_parameters(draw_key, problem, statistics, draw)
    summary = summarise(problem, statistics, draw)
    return GibbsState(draw, assignments, belief, **summary, rng_key=key)
