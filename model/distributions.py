"""Faster versions of two standard distributions, for corpora with a million features."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jaxtyping import Array, Float, Int
from numpyro.distributions import constraints

from sharedparts.model.numerics.plane import Gaussian, Symmetric, Vector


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


class PlanarNormal(dist.Distribution):
    """`MultivariateNormal` in two dimensions, with the algebra written out."""

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]
    support = constraints.real_vector
    pytree_data_fields = ("loc", "covariance_matrix")

    def __init__(
        self, loc: Float[Array, "*#batch 2"], covariance_matrix: Float[Array, "*#batch 2 2"]
    ) -> None:
        self.loc, self.covariance_matrix = jnp.asarray(loc), jnp.asarray(covariance_matrix)
        batch_shape = jnp.broadcast_shapes(self.loc.shape[:-1], self.covariance_matrix.shape[:-2])
        super().__init__(batch_shape=batch_shape, event_shape=(2,))

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        gaussian = Gaussian.of(Vector.of(self.loc), Symmetric.of(self.covariance_matrix))
        return gaussian.log_density(Vector.of(value))

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        noise = Vector.of(jax.random.normal(key, self.shape(sample_shape)))
        return self.loc + Symmetric.of(self.covariance_matrix).root_times(noise).array()
