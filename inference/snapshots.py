"""The assignments and the point estimate Θ̂ that go with any kernel's state."""

from functools import partial
from typing import Any

import jax

from sharedparts.inference import UnsupportedModelError, sample_assignments
from sharedparts.inference.conjugate.problem import Problem, read_problem
from sharedparts.inference.gibbs.estimates import estimate
from sharedparts.inference.gibbs.state import GibbsState
from sharedparts.inference.reading.released import changed_likelihood, check_model
from sharedparts.model.call import Draw, ModelCall
from sharedparts.model.models import MODELS


def conjugate_problem(call: ModelCall) -> Problem | None:
    """What the conjugate updates need, unless the model has been edited beyond them."""
    try:
        if call.model not in MODELS.values():
            check_model(call)
    except UnsupportedModelError:
        return None
    return read_problem(call)


class Snapshots:
    """Without conjugate priors a draw stands in for Θ̂. Another likelihood has no assignments."""

    def __init__(self, kernel: Any, call: ModelCall) -> None:
        self._kernel, self._call = kernel, call
        self._problem = conjugate_problem(call)
        self._assignable = self._problem is not None or changed_likelihood(call) is None
        self._by_image = "image" in call.plates().get("part_weights", {}).values()

    def __call__(self, state: Any) -> tuple[Any, Draw]:
        if isinstance(state, GibbsState):
            point = estimate(self._problem, state.assignments, state.draw, state.belief)
            return state.assignments, point
        draw = _sites(self._kernel, self._call, state)
        if not self._assignable:
            return None, draw
        assignments = sample_assignments(
            state.rng_key, draw, self._call.corpus, by_image=self._by_image
        )
        if self._problem is None:
            return assignments, draw
        return assignments, estimate(self._problem, assignments, draw)


@partial(jax.jit, static_argnums=0)
def _sites(kernel: Any, call: ModelCall, state: Any) -> Draw:
    return kernel.postprocess_fn(call.args, call.kwargs)(getattr(state, kernel.sample_field))
