"""The state that all three Gibbs samplers pass from sweep to sweep."""

from typing import NamedTuple

from jaxtyping import Array, Float, Int, PRNGKeyArray

from sharedparts.inference.conjugate.statistics import Belief
from sharedparts.model.call import Draw


class GibbsState(NamedTuple):
    """Any field can be named in `extra_fields`.

    It holds no counts or sums. They are rebuilt from z at each sweep, so rounding errors cannot
    pile up, and a resumed run never sees stale priors.

    Attributes:
        draw: The model's sites.
        assignments: The part z of each feature.
        belief: Gibbs/EM's Gaussian over each reference position. None for the exact samplers.
        log_joint: log p(w, x, z, r), with the conjugate parameters integrated out.
        occupied_parts: How many parts have a feature.
    """

    draw: Draw
    assignments: Int[Array, " feature"]
    belief: Belief | None
    log_joint: Float[Array, ""]
    occupied_parts: Int[Array, ""]
    rng_key: PRNGKeyArray
