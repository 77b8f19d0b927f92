"""The DINOv2 vision transformer in JAX, with weights named as in its published files."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from numpy.typing import NDArray

Weights = dict[str, NDArray[np.float32] | Array]


@partial(jax.jit, static_argnames=("num_heads", "epsilon"))
def encode(
    layers: Weights,
    final: Weights,
    tokens: Float[Array, "tokens width"],
    present: Bool[Array, " tokens"],
    *,
    num_heads: int,
    epsilon: float,
) -> Float[Array, "tokens width"]:
    """Run the encoder. `layers` are stacked on a first axis; tokens not `present` are padding."""

    def norm(weights: Weights, name: str, x: Array) -> Array:
        standard = jax.nn.standardize(x - x.mean(axis=-1, keepdims=True), epsilon=epsilon)
        return standard * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def linear(weights: Weights, name: str, x: Array) -> Array:
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def attend(layer: Weights, x: Array) -> Array:
        query, key, value = (
            linear(layer, f"attention.attention.{name}", x).reshape(len(x), num_heads, -1)
            for name in ("query", "key", "value")
        )
        logits = jnp.einsum("qhd,khd->hqk", query, key) / query.shape[-1] ** 0.5
        attention = jax.nn.softmax(jnp.where(present, logits, -jnp.inf))
        mixed = jnp.einsum("hqk,khd->qhd", attention, value).reshape(x.shape)
        return linear(layer, "attention.output.dense", mixed)

    def block(x: Array, layer: Weights) -> tuple[Array, None]:
        x += layer["layer_scale1.lambda1"] * attend(layer, norm(layer, "norm1", x))
        hidden = jax.nn.gelu(linear(layer, "mlp.fc1", norm(layer, "norm2", x)), approximate=False)
        return x + layer["layer_scale2.lambda1"] * linear(layer, "mlp.fc2", hidden), None

    return norm(final, "layernorm", jax.lax.scan(block, tokens, layers)[0])
