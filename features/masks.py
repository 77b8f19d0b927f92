"""Index masks, which say what object each pixel of a photo shows."""

import os
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from operator import eq
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from sharedparts.features.decoding import open_image
from sharedparts.features.extraction import is_reflection
from sharedparts.features.listing import PathName, existing, photos_under
from sharedparts.features.table_files import text_of
from sharedparts.model.corpus import OBJECT, Corpus, with_marks

UNLABELLED_INDEX = 255
INDEX = "mask index"  # A second mark, which remembers each object's index in the masks.


def with_masks(corpus: Corpus, folder: PathName) -> Corpus:
    """The corpus of some photos, with the mark "object" read from their masks."""
    if corpus.image_sizes is None:
        raise ValueError(
            "Masks need photos, and this corpus was not made from any. Pass the photos "
            "themselves, or leave masks out."
        )
    folder, indices = existing(folder), np.full(corpus.num_features, np.nan)
    photos = [os.path.join(corpus.folder, name) for name in corpus.names]
    masks, names = masks_for(photos, folder), _class_names(folder)
    values, colours = set[int](), dict[tuple[int, ...], tuple[int, Path]]()
    for image, photo in enumerate(photos):
        if photo in masks:
            mask = read_mask(masks[photo], photo, corpus.image_sizes[image])
            pixels = np.asarray(mask).astype(int)
            _check_indices(masks[photo], pixels, names)
            values.update(used := np.unique(pixels).tolist())
            _check_palette(masks[photo], mask, used, colours)
            span = slice(*corpus.offsets[image : image + 2])
            pixels = pixels[:, ::-1] if is_reflection(corpus, image) else pixels
            indices[span] = _at(pixels, corpus.positions[span])
    if values == {0, UNLABELLED_INDEX} and len(names) != 1:  # White is then the second object.
        indices[indices == UNLABELLED_INDEX] = 1
    indices[indices == UNLABELLED_INDEX] = np.nan
    if not (present := np.unique(indices[~np.isnan(indices)]).astype(int).tolist()):
        raise ValueError(
            f"The masks in {folder} label no feature: every feature lies on a pixel with the "
            "value 255, which means unlabelled. Check that each pixel's value is its object's "
            "index."
        )
    objects = pd.Categorical(indices, present)
    objects = objects.rename_categories([names[x] for x in present]) if names else objects
    return with_marks(corpus, {OBJECT: objects, INDEX: indices})


def masks_for(photos: Sequence[str], folder: Path) -> dict[str, Path]:
    """Find each photo's mask, which is the picture with the same name.

    If several have that name, the one whose folder names best match the photo's is taken.
    """
    if not folder.is_dir():
        raise ValueError(f"masks must be a folder of masks, and {folder} is a file.")
    files = [Path(x) for x in photos_under(folder, False).values()]
    resolved = {Path(x).resolve() for x in photos}
    files = [x for x in files if x.suffix.lower() == ".png" or x.resolve() not in resolved]
    if both := {x.resolve() for x in files} & resolved:
        raise ValueError(
            f"{min(both)} is among the photos and among the masks. Give the folder that holds only "
            "the photos."
        )
    by_name = defaultdict(list)
    pairs: dict[str, Path] = {}
    for photo in dict.fromkeys(photos):
        by_name[_ending(Path(photo))[0]].append(photo)
    for mask in files:
        common = {
            photo: len([*takewhile(bool, map(eq, _ending(mask), _ending(Path(photo))))])
            for photo in by_name[_ending(mask)[0]]
        }
        if len(best := [x for x in common if common[x] == max(common.values())]) > 1:
            raise ValueError(
                f"The mask {mask} could be that of {best[0]} or of {best[1]}. Rename one, or put "
                "the masks in subfolders that are named like the photos'."
            )
        if best and pairs.setdefault(best[0], mask) != mask:
            raise ValueError(f"{best[0]} has two masks: {pairs[best[0]]} and {mask}. Remove one.")
    if not pairs:
        raise ValueError(
            f"No picture in {folder} is named like a photo. Give each mask its photo's name, such "
            f"as {Path(photos[0]).stem}.png."
        )
    if unused := sorted({*files} - {*pairs.values()}):
        warnings.warn(
            f"{len(unused)} masks belong to no photo, such as {unused[0]}. They are ignored. To "
            "use a mask, give it its photo's name.",
            stacklevel=2,
        )
    return pairs


def read_mask(path: Path, photo: str, size: Sequence[int]) -> Image.Image:
    """Read a mask, for an upright photo of this width and height.

    If the photo is stored on its side and the mask has that stored size, the mask is rotated too.
    """
    try:
        with Image.open(path) as opened:
            mask = ImageOps.exif_transpose(opened)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"The mask {path} cannot be read ({error}).") from None
    if opened.format == "JPEG":
        raise ValueError(
            f"The mask {path} is a JPEG, whose values are not exact. Export it as PNG."
        )
    if mask.mode not in ("P", "L", "1", "I", "I;16"):
        raise ValueError(
            f"The mask {path} has colours ({mask.mode}), and not indices. Save it as a palette or "
            "grey PNG, in which each pixel's value is its object's index."
        )
    if mask.size != tuple(size) and os.path.isfile(photo):
        with open_image(photo) as stored:
            orientation = stored.getexif().get(ExifTags.Base.Orientation, 1)
        mask.getexif()[ExifTags.Base.Orientation] = orientation
        mask = ImageOps.exif_transpose(mask)
    if mask.size != tuple(size):
        raise ValueError(
            f"The mask {path} has {mask.width} × {mask.height} pixels, but its photo has "
            f"{size[0]} × {size[1]}. Save the mask at its photo's size."
        )
    return mask


def _ending(path: Path) -> list[str]:
    """The file's name without its suffix, and then its folders from the innermost."""
    return [unicodedata.normalize("NFC", x) for x in reversed(path.with_suffix("").parts)]


def _class_names(folder: Path) -> list[str]:
    """The lines of the nearest classes.txt in or above the folder, if there is one."""
    folders = (folder := folder.absolute(), *folder.parents)
    if not (file := next((x for f in folders for x in f.glob("[cC]lasses.[tT][xX][tT]")), None)):
        return []
    lines = text_of(file).rstrip().splitlines()
    names = [line.strip() or str(index) for index, line in enumerate(lines)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"{file} names two objects {repeated[0]!r}. Rename one.")
    return names


def _check_indices(path: Path, pixels: NDArray[np.integer], names: list[str]) -> None:
    largest = pixels.max(initial=0, where=pixels != UNLABELLED_INDEX)
    if largest >= (count := min(len(names) or UNLABELLED_INDEX, UNLABELLED_INDEX)):
        raise ValueError(
            f"The mask {path} holds the index {largest}, but the objects are numbered 0 to "
            f"{count - 1}{' in classes.txt' * bool(names)}, and 255 means unlabelled. Correct the "
            f"mask{', or add the object to that file' * bool(names)}."
        )


def _check_palette(
    path: Path, mask: Image.Image, used: list[int], seen: dict[tuple[int, ...], tuple[int, Path]]
) -> None:
    """Refuse a mask that gives a colour another index than an earlier mask did."""
    palette = np.reshape(mask.getpalette() or [], (-1, 3))
    colours = {tuple(palette[index]): index for index in used if index < len(palette)}
    for colour, index in colours.items() if len(colours) == len(used) else ():
        earlier, other = seen.setdefault(colour, (index, path))
        if earlier != index:
            raise ValueError(
                f"One colour has the index {index} in the mask {path}, but {earlier} in {other}. "
                "Objects are known by their indices, so save all the masks with one palette."
            )


def _at(pixels: NDArray[np.integer], positions: NDArray[np.floating]) -> NDArray[np.integer]:
    size = np.array(pixels.shape[::-1])
    x, y = np.clip(np.round(positions * np.sqrt(size.prod()) + (size - 1) / 2), 0, size - 1).T
    return pixels[y.astype(int), x.astype(int)]
