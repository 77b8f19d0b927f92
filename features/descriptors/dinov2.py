"""Patch tokens of the pretrained DINOv2 network (Oquab et al., 2023) as descriptors."""

import functools
import hashlib
import json
import os
import threading
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import jax
import numpy as np
from numpy.typing import NDArray

from sharedparts.features.arrays import Described, Descriptors, Pixels, Tiling
from sharedparts.features.descriptors.transformer import Weights, encode
from sharedparts.model.validation import check_settings

FILES = ("config.json", "model.safetensors")
# A vocabulary is valid only for the weights that it was learned with, so the default network's
# revision and SHA-256s are fixed.
PINNED = {
    "facebook/dinov2-small": (
        "ed25f3a31f01632728cabb09d1542f84ab7b0056",
        "1809f83e3bdb1609a501a610ad4a742f4fd8ae44d72ca4aa0df52d1f2ac8628d",
        "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
    )
}
PATCH = 14
# The ImageNet statistics that the network was trained with.
MEAN = 255 * np.array([0.485, 0.456, 0.406], np.float32)
DEVIATION = 255 * np.array([0.229, 0.224, 0.225], np.float32)

_loading = threading.Lock()  # Photos are described in threads, and one copy serves them all.


@dataclass(frozen=True)
class Dinov2:
    """Descriptors from the pretrained DINOv2 network. Its name as a setting is `"dinov2"`.

    Each patch of 14 × 14 pixels gives one descriptor of unit length. This feature type needs the
    optional extra `sharedparts[dinov2]`.

    Attributes:
        source: A model's name on the Hugging Face hub, or a folder that holds its `config.json` and
            `model.safetensors`.
        context: The weight with which the whole image's class token is added to each patch token.
            It makes words far more informative when there are few photos, but less local. With 0,
            only the patch token is used.
        area: The number of pixels to which a photo is resized before it is described.
        max_enlargement: The largest factor by which that resizing may lengthen a photo's sides.
    """

    source: str = "facebook/dinov2-small"
    context: float = 1.0
    area: int = 224**2
    max_enlargement: float = 4.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "source", os.fspath(self.source))
        check_settings(0, context=self.context)
        check_settings(1, area=self.area, max_enlargement=self.max_enlargement)

    @property
    def tiling(self) -> Tiling:
        """The tile size and margin with which a large image is processed.

        The cost of attention is quadratic in the number of patches, so each tile is about the size
        of one training photo.
        """
        return Tiling(core=16 * PATCH, margin=3 * PATCH)

    def __call__(self, image: Pixels) -> Described:
        """Extract the features of one image.

        Args:
            image: A uint8 RGB or grey array. It is not resized.

        Returns:
            The points (n × 2, x and y in pixels) and their descriptors (one row per point).
        """
        with _loading:
            network = _load(self.source)
        # Whole patches only, from the middle of the image.
        (rows, spare_y), (columns, spare_x) = (divmod(side, PATCH) for side in image.shape[:2])
        top, left = spare_y // 2, spare_x // 2
        if rows * columns == 0:
            return np.empty((0, 2)), np.empty((0, network.config["hidden_size"]), np.float32)
        pixels = np.atleast_3d(image)[top : top + rows * PATCH, left : left + columns * PATCH]
        tokens = _unit(_tokens(network, (pixels - MEAN) / DEVIATION))
        cells = np.stack(np.meshgrid(range(columns), range(rows)), axis=-1).reshape(-1, 2)
        points = cells * PATCH + (PATCH - 1) / 2 + (left, top)
        return points, _unit(tokens[1:] + float(self.context) * tokens[0])


class _Network(NamedTuple):
    config: dict[str, Any]
    embeddings: Weights
    layers: Weights
    final: Weights


def _unit(rows: Descriptors) -> Descriptors:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def _tokens(network: _Network, pixels: NDArray[np.floating]) -> Descriptors:
    """The network's output: the class token, and then the patches row by row."""
    rows, columns = pixels.shape[0] // PATCH, pixels.shape[1] // PATCH
    weights = network.embeddings
    kernel = weights["patch_embeddings.projection.weight"]
    patches = pixels.reshape(rows, PATCH, columns, PATCH, 3).transpose(0, 2, 4, 1, 3)
    tokens = patches.reshape(rows * columns, -1) @ kernel.reshape(len(kernel), -1).T
    tokens += weights["patch_embeddings.projection.bias"]

    class_embedding, embeddings = np.split(weights["position_embeddings"][0], [1])
    tokens += _bicubic(rows, columns, side=round(len(embeddings) ** 0.5)) @ embeddings
    tokens = np.concatenate([weights["cls_token"][0] + class_embedding, tokens])

    # Padding lets photos of many shapes share a few compiled functions.
    padded = np.pad(tokens, [(0, -len(tokens) % 32), (0, 0)])
    encoded = encode(
        network.layers,
        network.final,
        padded,
        np.arange(len(padded)) < len(tokens),
        num_heads=network.config["num_attention_heads"],
        epsilon=network.config["layer_norm_eps"],
    )
    return np.asarray(encoded)[: len(tokens)]


def _bicubic(rows: int, columns: int, side: int) -> NDArray[np.floating]:
    """The matrix that resizes a flattened square. OpenCV's kernel is PyTorch's; JAX's is not."""
    identity = np.eye(side, dtype=np.float32)
    down, across = (
        cv2.resize(identity, (side, length), interpolation=cv2.INTER_CUBIC)
        for length in (rows, columns)
    )
    return np.kron(down, across)


@functools.lru_cache(maxsize=1)
def _load(source: str) -> _Network:
    try:
        from huggingface_hub import hf_hub_download
        from safetensors.numpy import load_file
    except ImportError:
        raise ValueError(
            'The dinov2 features need an optional extra: pip install "sharedparts[dinov2]".'
        ) from None

    folder = Path(source).expanduser()
    revision, *hashes = PINNED.get(source, [None]) if not folder.is_dir() else [None]

    def fetched(name: str, expected: str | None) -> Path:
        if folder.is_dir():
            return folder / name
        for again in False, True:  # The hub's cache would otherwise keep a damaged file.
            file = Path(hf_hub_download(source, name, revision=revision, force_download=again))
            if expected in (None, hashlib.sha256(file.read_bytes()).hexdigest()):
                return file
        raise ValueError(f"{name} is not the published file, even when it is downloaded again")

    try:
        config_file, weights_file = (fetched(*pair) for pair in zip_longest(FILES, hashes))
        config, weights = json.loads(config_file.read_bytes()), load_file(weights_file)
    except Exception as error:  # The hub client and safetensors each have errors of their own.
        raise OSError(
            f"Cannot load DINOv2 from {source} ({error}). Check the name and the connection, or "
            f"give Dinov2(source=...) a folder that holds {' and '.join(FILES)}."
        ) from error
    kind = config.get("model_type"), config.get("patch_size"), bool(config.get("use_swiglu_ffn"))
    if kind != ("dinov2", PATCH, False):
        raise ValueError(
            f"{source} is not a small, base or large DINOv2 model without registers. No other "
            "kind is supported. Give another source, such as facebook/dinov2-small."
        )

    # A fine-tuned classifier keeps its backbone under this prefix.
    weights = {name.removeprefix("dinov2."): array for name, array in weights.items()}
    if "embeddings.cls_token" not in weights:
        raise ValueError(
            f"{source} has no DINOv2 backbone under the names that transformers uses. Give a "
            "model that was saved by the transformers library."
        )

    def under(prefix: str) -> Weights:
        chosen = (name for name in weights if name.startswith(prefix))
        return {name.removeprefix(prefix): weights[name].astype(np.float32) for name in chosen}

    layers = [under(f"encoder.layer.{index}.") for index in range(config["num_hidden_layers"])]
    stacked = jax.device_put(jax.tree.map(lambda *arrays: np.stack(arrays), *layers))
    final = {f"layernorm.{name}": array for name, array in under("layernorm.").items()}
    return _Network(config, under("embeddings."), stacked, final)
