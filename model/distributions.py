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


class StickBreaking(dist.transforms.StickBreakingTransform):
    """NumPyro's map onto the simplex, computed so that small weights keep their precision.

    NumPyro's subtracts from 1, and so loses a weight that is below the rounding error. Here a
    weight is lost only below the root of the smallest float, beyond which a curvature overflows.
    """

    @staticmethod
    def logarithms(x: Array) -> Array:
        """Return the logarithms of the weights, whose sum is also the log Jacobian."""
        x, edge = x - jnp.log(jnp.arange(x.shape[-1], 0, -1)), jnp.zeros((*x.shape[:-1], 1))
        left = jnp.concatenate([edge, jax.nn.log_sigmoid(-x).cumsum(axis=-1)], axis=-1)
        return left + jnp.concatenate([jax.nn.log_sigmoid(x), edge], axis=-1)

    @staticmethod
    def floored(weights: Array) -> Array:
        return jnp.maximum(weights, jnp.finfo(weights.dtype).tiny ** 0.5)

    def __call__(self, x: Any) -> Array:
        return self.floored(jnp.exp(self.logarithms(x)))

    def _inverse(self, y: Any) -> Array:
        y = self.floored(jnp.asarray(y))
        rest = jax.lax.cumsum(y[..., 1:], axis=y.ndim - 1, reverse=True)
        return jnp.log(y[..., :-1] / rest * jnp.arange(rest.shape[-1], 0, -1))

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        return self.logarithms(x).sum(axis=-1)


class Wrapping(dist.transforms.ParameterFreeTransform):
    """The map from the real line around the circle, on which a sampler can cross from π to −π."""

    codomain = dist.constraints.circular

    def __call__(self, x: ArrayLike) -> Array:
        return jnp.remainder(x + jnp.pi, 2 * jnp.pi) - jnp.pi

    def _inverse(self, y: ArrayLike) -> Array:
        return jnp.asarray(y)

    def log_abs_det_jacobian(self, x: ArrayLike, y: ArrayLike, intermediates: None = None) -> Array:
        return jnp.zeros_like(x)
