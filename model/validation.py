"""Validation of the inputs to a corpus. Each error names the image and the cause."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

Image = tuple[NDArray[np.int32], NDArray[np.float64]]


def checked_images(
    names: Sequence[str],
    words: Sequence[ArrayLike],
    positions: Sequence[ArrayLike],
    num_words: int | None,
) -> list[Image]:
    """Validate each image's words and positions, and return them as arrays.

    The first image that has features sets the number of axes.
    """
    images = [
        _checked_image(*each, num_words) for each in zip(names, words, positions, strict=True)
    ]
    num_axes = next((points.shape[1] for _, points in images if len(points)), 2)
    for name, (_, points) in zip(names, images, strict=True):
        if len(points) and points.shape[1] != num_axes:
            raise ValueError(
                f"Image {name}: positions must have shape (n, {num_axes}), as earlier images' do, "
                f"not {points.shape}."
            )
    return [(own, points.reshape(-1, num_axes)) for own, points in images]


def checked_covariates(
    names: Sequence[str], covariates: Mapping[str, ArrayLike]
) -> dict[str, NDArray[np.number]]:
    """Validate the covariates. Integers keep their type, so that a model can index by them."""
    arrays = {key: np.asarray(rows) for key, rows in covariates.items()}
    for key, rows in arrays.items():
        if not isinstance(key, str) or rows.dtype.kind not in "biuf":
            raise ValueError(
                f"The covariate {key!r} must have a string as its name and numbers as its values, "
                f"but its name is of type {type(key).__name__} and its values are of type "
                f"{rows.dtype}. Encode text values as integer codes."
            )
        if rows.shape[:1] != (len(names),):
            raise ValueError(
                f"The covariate {key!r} has shape {rows.shape}. Give a row for each of the "
                f"{len(names)} images."
            )
        if len(faults := np.argwhere(~np.isfinite(rows))):
            raise ValueError(f"Image {names[faults[0, 0]]}: its {key!r} is NaN or infinite.")
    return {key: rows.astype(rows.dtype.newbyteorder("=")) for key, rows in arrays.items()}


def checked_descriptors(
    names: Sequence[str], lengths: Sequence[int], descriptors: Iterable[ArrayLike] | None
) -> NDArray[np.float32] | None:
    """Validate the descriptors and concatenate them into one array.

    The first image that has features sets the length of a descriptor.
    """
    if descriptors is None:
        return None
    arrays = [np.asarray(each) for each in descriptors]
    if len(arrays) != len(names):
        raise ValueError(
            f"There are {len(names)} images but descriptors for {len(arrays)}. Give one array of "
            "descriptors per image."
        )
    size = next((x.shape[-1] for x in arrays if x.size and x.ndim), max(arrays[0].shape[-1:]))
    for name, length, array in zip(names, lengths, arrays, strict=True):
        if array.dtype.kind not in "biuf" or (
            array.size + length and array.shape != (length, size)
        ):
            raise ValueError(
                f"Image {name}: descriptors must be numbers of shape ({length}, {size}), with one "
                f"row per feature, but they have the type {array.dtype} and the shape "
                f"{array.shape}."
            )
        if not (np.abs(array) < 1e15).all():
            raise ValueError(f"Image {name}: a descriptor is NaN, infinite or too large.")
    return np.concatenate([x.reshape(len(x), size) for x in arrays], dtype=np.float32)


def _checked_image(
    name: str, words: ArrayLike, positions: ArrayLike, num_words: int | None
) -> Image:
    try:
        words, positions = np.asarray(words, float), np.asarray(positions, float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"Image {name}: words and positions must be numbers ({error}).") from None
    if positions.size == 0:
        positions = positions.reshape(0, 2)
    if words.ndim != 1:
        raise ValueError(f"Image {name}: words must be a flat list, not of shape {words.shape}.")
    if positions.ndim != 2:
        raise ValueError(f"Image {name}: positions must have shape (n, 2), not {positions.shape}.")
    if len(words) != len(positions):
        raise ValueError(
            f"Image {name}: lengths differ, with {len(words)} words and {len(positions)} "
            "positions. Give one word and one position per feature."
        )

    limit = np.iinfo(np.int32).max if num_words is None else num_words
    faults = {
        "has a word that is not a whole number": words != np.round(words),
        f"has a word out of the range 0 to {limit - 1}": (words < 0) | (words >= limit),
        "has a NaN or infinite position": ~np.isfinite(positions).all(axis=1),
        "has a position too large to compute with": (np.abs(positions) > 1e40).any(axis=1),
    }
    for fault, where in faults.items():
        if where.any():
            first = where.argmax()
            raise ValueError(
                f"Image {name}: feature {first} {fault} "
                f"(word {words[first]:g} at {positions[first].tolist()})."
            )
    return words.astype(np.int32), positions


def distinct_labels(
    names: Sequence[str], labels: Sequence[Hashable], categories: Iterable[Hashable] | None
) -> tuple[Any, ...]:
    """The stated categories, or else the sorted distinct labels."""
    for name, label in zip(names, map(plain, labels), strict=True):
        if not isinstance(label, str | Real) or label != label:
            raise ValueError(f"Image {name}: its label must be text or a number, not {label!r}.")
        if isinstance(label, str) != isinstance(labels[0], str):
            raise ValueError(
                f"Image {name}: its label {label!r} mixes text with numbers, since the first "
                f"image's label is {plain(labels[0])!r}. Make the labels all text or all numbers."
            )
    if categories is None:
        return tuple(sorted(set(map(plain, labels))))
    stated = tuple(map(plain, categories))
    if len(set(stated)) < len(stated):
        raise ValueError(
            f"The categories {list(stated)} hold a name twice. List each category only once."
        )
    return stated


def label_indices(
    names: Sequence[str], labels: Sequence[Hashable], categories: Sequence[Hashable]
) -> NDArray[np.int32]:
    """Return the index of each label in `categories`."""
    index_of = {category: index for index, category in enumerate(categories)}
    for name, label in zip(names, labels, strict=True):
        if label not in index_of:
            raise ValueError(
                f"Image {name}: unknown label {plain(label)!r}. "
                f"The categories are {list(categories)}."
            )
    return np.array([index_of[label] for label in labels], np.int32)


def plain(label: Any) -> Any:
    """Convert a NumPy or JAX scalar to a Python one, which hashes, prints and saves predictably."""
    return label.item() if getattr(label, "shape", None) == () else label


def check_settings(minimum: float, *, whole: bool = False, **settings: object) -> None:
    """Raise an error for any setting that is not a finite number of at least `minimum`."""
    for name, value in settings.items():
        is_number = isinstance(value, Integral if whole else Real)
        if not (is_number and minimum <= cast(float, value) < np.inf):
            kind = "a whole number" if whole else "a number"
            raise ValueError(f"{name} must be {kind} of at least {minimum}, not {value!r}.")
