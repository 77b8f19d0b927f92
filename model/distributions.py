"""Variants of NumPyro's distributions and transforms."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jaxtyping import Array, ArrayLike, Float, Int
from numpyro.distributions import constraints


class RowCategorical(dist.Distribution):
    """`Categorical(table[rows])`, without building that features × words array."""

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]
    pytree_data_fields = ("table", "rows")

    def __init__(self, table: Float[Array, "row value"], rows: Int[Array, " feature"]) -> None:
        self.table, self.rows = jnp.asarray(table), jnp.asarray(rows)
        super().__init__(batch_shape=self.rows.shape)

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        return constraints.integer_interval(0, self.table.shape[-1] - 1)

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        return jnp.log(self.table)[self.rows, value]

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        cumulative, last = jnp.cumsum(self.table, axis=-1), self.table.shape[-1] - 1
        levels = jax.random.uniform(key, sample_shape + self.batch_shape)
        levels *= cumulative[self.rows, last]

        def bisect(values: Array, step: Array) -> tuple[Array, None]:
            further = jnp.minimum(values + step, last)
            return jnp.where(cumulative[self.rows, further - 1] <= levels, further, values), None

        steps = 2 ** jnp.arange(last.bit_length())[::-1]
        return jax.lax.scan(bisect, jnp.zeros(levels.shape, int), steps)[0]


class Wrapping(dist.transforms.ParameterFreeTransform):
    """The map from the real line around the circle, on which a sampler can cross from π to −π."""

    codomain = dist.constraints.circular

    def __call__(self, x: ArrayLike) -> Array:
        return jnp.remainder(x + jnp.pi, 2 * jnp.pi) - jnp.pi

    def _inverse(self, y: ArrayLike) -> Array:
        return jnp.asarray(y)

    def log_abs_det_jacobian(self, x: ArrayLike, y: ArrayLike, intermediates: None = None) -> Array:
        return jnp.zeros_like(x)
