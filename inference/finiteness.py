"""A check that stops a fit whose log density is not finite, and names the site at fault."""

import jax
import jax.numpy as jnp
import numpy as np

from sharedparts.model.call import Draw
from sharedparts.model.numerics.compilation import run_rarely
from sharedparts.model.program import Program

_CAUSES = {
    "-inf": "A value lies outside its support, or has no chance under any part.",
    "inf": "A density has overflowed, as a TruncatedNormal's does if its mean is far out of "
    "bounds. A tighter prior may keep its parameters in range.",
    "nan": "A parameter is out of its range, such as a negative scale, or has overflowed.",
}


def check_finite(program: Program, draw: Draw) -> None:
    """Raise a `ValueError` unless every site's log density is finite at the draw."""
    totals, lowest_weight = jax.device_get(_totals(program, draw))
    if lowest_weight < 0:
        raise ValueError(
            "The log density is not finite, because observe was given the weight "
            f"{lowest_weight:.3g}. Its weights are probabilities or multiples of them, and not "
            "their logarithms."
        )
    for name in program.sites:
        if not np.isfinite(total := totals.get(name, 0)):
            raise ValueError(
                f"The log density is not finite: that of site {name!r} is {total}. "
                f"{_CAUSES[str(total)]}"
            )


@run_rarely
def _totals(program: Program, draw: Draw) -> tuple[Draw, jax.Array]:
    """Return each site's total log density, and the smallest mixture weight."""
    values_of, mixture = program.at(draw), program.recording.mixture
    terms = values_of({name: x.log_prob for name, x in program.sites.items() if x.log_prob})
    weights = jnp.zeros(1) if mixture is None else values_of(mixture.weights.values)
    return jax.tree.map(jnp.sum, terms), weights.min()
