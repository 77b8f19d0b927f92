"""Data parallelism: dividing a corpus's features among the devices of a JAX mesh.

A *shard* is the set of features on one device, and it always consists of whole images. Only three
computations read the features: assigning them to parts, summing their statistics, and summing their
log densities. Each is written for one `Shard`, and `Shards.map` runs it on every device. Without a
mesh, the whole corpus is the only shard.
"""

from __future__ import annotations

import dataclasses
import itertools
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike

from sharedparts.model.corpus import Corpus
from sharedparts.model.provenance import Provenance

FEATURE_FIELDS = "words", "positions", "descriptors", "mark_values", "image_index"


class Shard(NamedTuple):
    """One device's share of the corpus, with functions that combine results across devices.

    Attributes:
        corpus: This device's features. A feature whose image index is out of range is padding, and
            must not be counted.
        first: The index in the whole corpus at which this device's arrays start.
        total: A function that sums a pytree of arrays over all devices.
        joined: A function that gathers one whole number per local feature into an array with one
            entry per feature of the whole corpus. Its argument `below` is a bound on the numbers.
    """

    corpus: Corpus
    first: ArrayLike = 0
    total: Callable[[Any], Any] = lambda sums: sums
    joined: Callable[..., Array] = lambda values, below: values

    def own(self, values: Array) -> Array:
        """Return this shard's slice of an array with one entry per feature of the whole corpus."""
        return jax.lax.dynamic_slice_in_dim(values, self.first, self.corpus.num_features)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Shards:
    """A corpus's features, on one device or divided among several.

    Attributes:
        corpus: The features. On a mesh it has only the `FEATURE_FIELDS`. Every device holds a slice
            of the same length, which consists of its own images' features and padding.
        mesh: The devices, or None for a single device.
        bounds: Device d is responsible for features `bounds[d]:bounds[d + 1]` of the whole corpus.
        checksums: For each process, a checksum of the features that it was given.
    """

    corpus: Corpus
    mesh: Mesh | None = field(default=None, metadata={"static": True})
    bounds: tuple[int, ...] = field(default=(), metadata={"static": True})
    checksums: tuple[int, ...] = field(default=(), metadata={"static": True})

    @property
    def num_features(self) -> int:
        return self.bounds[-1] if self.bounds else self.corpus.num_features

    def map(self, function: Callable[..., Any], *local: Any, stays_local: bool = False) -> Any:
        """Call `function(shard, *local)` on every device.

        Args:
            function: The computation for one shard. Unless `stays_local` is set, it must return the
                same value on every device, by using `shard.total` or `shard.joined`.
            *local: Results of an earlier call with `stays_local`.
            stays_local: Whether each device keeps its own result.

        Returns:
            The function's result.
        """
        if self.mesh is None:
            return function(Shard(self.corpus), *local)
        axes, (starts, _) = self.mesh.axis_names, _slices(self.bounds)

        def joined(values: Array, below: int) -> Array:
            # Sending 32-bit numbers between processes would take a quarter of a sweep.
            narrow = values.astype(np.min_scalar_type(below - 1))
            spans = np.array([*itertools.pairwise(self.bounds)]) - np.c_[starts]
            pieces = zip(jax.lax.all_gather(narrow, axes), spans, strict=True)
            whole = jnp.concatenate([piece[low:high] for piece, (low, high) in pieces])
            return whole.astype(values.dtype)

        def on_device(corpus: Corpus, *local: Any) -> Any:
            first = jnp.asarray(starts)[jax.lax.axis_index(axes)]
            return function(Shard(corpus, first, lambda x: jax.lax.psum(x, axes), joined), *local)

        divided = PartitionSpec(axes)
        results = divided if stays_local else PartitionSpec()
        return jax.shard_map(
            on_device, mesh=self.mesh, in_specs=divided, out_specs=results, check_vma=False
        )(self.corpus, *local)


def divided(corpus: Corpus, mesh: Mesh) -> tuple[Shards, dict[str, Any]]:
    """Place each device's features on it. All processes of the mesh must call this together.

    Args:
        corpus: The whole corpus, or one that lists all images but has only this process's features.
        mesh: The devices.

    Returns:
        The shards, and a dictionary of the whole corpus's values for those fields in which this
        process's corpus differs from it. The dictionary is empty if every process has the whole
        corpus.
    """
    # Rebuild the mesh without explicit axis types, so that the rest of a sweep can ignore it.
    mesh, corpus = Mesh(mesh.devices, mesh.axis_names), jax.device_get(corpus)
    processes = [device.process_index for device in mesh.devices.flat]
    gathered = process_allgather if len({*processes}) > 1 else lambda x: np.asarray(x)[None]
    features = {name: getattr(corpus, name) for name in FEATURE_FIELDS}
    if len({*gathered(_checksum(_shared_facts(corpus))).tolist()}) > 1:
        raise ValueError(
            "The processes were given different images, labels, covariates or numbers of words. "
            "Each must list all images in one order, even those whose features it leaves out."
        )
    checksums, lengths = gathered(_checksum(features)), gathered(corpus.lengths)
    if len({*checksums.tolist()}) == 1:
        bounds, skipped, whole = [0, *_cuts(corpus.offsets, mesh.size)], 0, {}
    else:
        bounds = _bounds_by_process(lengths, processes)
        skipped = bounds[processes.index(jax.process_index())]
        whole = _pooled_scales(corpus, gathered)
        whole["offsets"] = np.r_[0, lengths.sum(axis=0).cumsum()].astype(np.int32)
    starts, length = _slices(bounds)

    def placed(values: np.ndarray, padding: int | None = None) -> Array:
        def stretch(index: Any) -> np.ndarray:
            device = (index[0].start or 0) // length
            before, (low, high) = bounds[device] - starts[device], bounds[device : device + 2]
            found = np.empty(
                (length, *values.shape[1:]), jax.dtypes.canonicalize_dtype(values.dtype)
            )
            found[:] = values[0] if padding is None else padding
            found[before : before + high - low] = values[low - skipped : high - skipped]
            return found

        shape = mesh.size * length, *values.shape[1:]
        sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        return jax.make_array_from_callback(shape, sharding, stretch)

    images = placed(features.pop("image_index"), corpus.num_images)
    bare = dataclasses.replace(jax.tree.map(lambda _: None, corpus), provenance=Provenance())
    bare = dataclasses.replace(bare, image_index=images, **jax.tree.map(placed, features))
    return Shards(bare, mesh, tuple(bounds), tuple(checksums.tolist())), whole


def process_allgather(values: Any) -> np.ndarray:
    """Stack every process's values. Only a run on a mesh needs this experimental module."""
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(values)


def check_alike(problem: Any, shards: Shards) -> None:
    """Raise a `ValueError` if processes that hold different features have different models."""
    if len({*shards.checksums}) > 1 and np.ptp(process_allgather(_checksum(problem))):
        raise ValueError(
            "The processes were given different priors or other arguments of the model. Do not "
            "work those out from the features, since each process has only its own."
        )


def without_features(corpus: Corpus) -> Corpus:
    """Return the corpus with its `FEATURE_FIELDS` emptied, for a program that reads none."""
    features = {name: getattr(corpus, name) for name in FEATURE_FIELDS}
    return dataclasses.replace(corpus, **jax.tree.map(lambda x: x[:0], features))


def _slices(bounds: Any) -> tuple[list[int], int]:
    """Return the start of each device's slice of the features, and the slices' common length.

    A slice starts early if it would otherwise run past the end of the corpus.
    """
    length = int(np.diff(bounds).max())
    return [min(low, bounds[-1] - length) for low in bounds[:-1]], length


def _cuts(offsets: np.ndarray, count: int) -> list[int]:
    """Split the images into `count` runs with similar numbers of features, and return the ends."""
    targets = np.linspace(0, offsets[-1], count + 1)[1:]
    return [int(offsets[np.abs(offsets - target).argmin()]) for target in targets]


def _bounds_by_process(lengths: np.ndarray, processes: list[int]) -> list[int]:
    """Return `Shards.bounds` when each process divides its own features among its devices."""
    bounds, last_image = [0], -1
    for process, devices in itertools.groupby(processes):
        images = np.flatnonzero(lengths[process])
        if not len(images) or images[0] <= last_image:
            raise ValueError(
                "Give every process the same corpus, or else give each the features of one run of "
                "consecutive images, in the order of the mesh's devices, and no other features."
            )
        cuts = _cuts(np.r_[0, lengths[process].cumsum()], len([*devices]))
        bounds, last_image = bounds + [bounds[-1] + cut for cut in cuts], images[-1]
    return bounds


def _pooled_scales(corpus: Corpus, gathered: Callable[[Any], np.ndarray]) -> dict[str, Any]:
    """Pool over all processes the spreads of the features, which set the default priors."""

    def of_all(values: Any) -> np.ndarray:
        """Gather values from all processes as bytes, since JAX would round them to float32."""
        return gathered(np.atleast_1d(np.asarray(values, float)).view(np.uint8)).view(float)

    counts, axes = of_all(corpus.num_features)[:, 0], corpus.positions.T
    means, variances = of_all([x.mean() for x in axes]), of_all([x.var() for x in axes])
    centre = np.average(means, 0, counts)
    variance = np.average(variances + (means - centre) ** 2, 0, counts)
    found = {"spread": np.sqrt(variance.mean() or 1.0), "centre": centre}
    if corpus.axis_spreads is not None:
        found["axis_spreads"] = np.sqrt(np.where(variance > 0, variance, 1))
        found["least_scatter"] = of_all(corpus.least_scatter).min(axis=0)
    # The first process's marks stand for all, since they only set weak priors.
    found["mark_summaries"] = jax.tree.map(lambda x: of_all(x)[0, 0], corpus.mark_summaries)
    if corpus.descriptor_scale is not None:
        squares = of_all(corpus.descriptor_scale)[:, 0] ** 2
        found["descriptor_scale"] = np.sqrt(np.average(squares, weights=counts))
    return found


def _shared_facts(corpus: Corpus) -> Any:
    """Return the labels, covariates and sizes on which all processes must agree."""
    sizes = corpus.categories, corpus.num_words, corpus.word_names, corpus.levels, corpus.num_axes
    return corpus.category_index, corpus.covariates, np.frombuffer(repr(sizes).encode(), np.uint8)


def _checksum(arrays: Any) -> np.uint32:
    found = 0
    for array in jax.tree.leaves(arrays):
        found = zlib.crc32(np.ascontiguousarray(array).data, found)
    return np.uint32(found)
