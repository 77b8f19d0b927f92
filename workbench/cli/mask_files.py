"""The files that `segment` writes."""

import os
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image

from sharedparts.estimator import SharedParts, reader_of
from sharedparts.inputs.data import names_of
from sharedparts.plots.canvas import colour_of
from sharedparts.storage.files import replacing


def write_masks(run: SharedParts, photos: list[Path], folder: Path) -> list[Path]:
    """Segment the photos, and write each mask as a palette PNG.

    Photos that share a file name keep their folders' names too, as is allowed for training masks.
    """
    source = reader_of(run).open(photos, labelled=False)
    names = [Path(name).absolute() for name in names_of(source)]
    counts, root = Counter(x.stem for x in names), os.path.commonpath([x.parent for x in names])
    inner = [name.relative_to(root) if counts[name.stem] > 1 else Path(name.name) for name in names]
    paths = [folder / name.with_suffix(".png") for name in inner]
    if len({*paths}) < len({*names}):
        raise ValueError(
            "The masks of two photos would both be written to "
            f"{Counter(paths).most_common(1)[0][0]}. Rename one of the photos."
        )
    if lost := {path.resolve() for path in paths} & {name.resolve() for name in names}:
        raise ValueError(
            f"{min(lost)} is one of the photos, and a mask would overwrite it. Choose another "
            "folder."
        )
    written, palette = [], np.uint8(255 * colour_of(np.arange(256))).tobytes()
    for path, mask in zip(paths, run.segment(source), strict=True):
        if mask is not None:
            (image := Image.fromarray(mask)).putpalette(palette)
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as temporary:
                image.save(temporary, "PNG")
            written.append(path)
    return written
