"""The files that `segment` writes."""

import os
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image

from sharedparts.estimator import SharedParts, reader_of
from sharedparts.inputs.data import names_of
from sharedparts.plots.canvas import colour_of
from sharedparts.storage.files import check_all_writable, write_png

_KIND = "predicted mask"


def write_masks(run: SharedParts, photos: list[Path], folder: Path, force: bool) -> list[Path]:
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
    check_all_writable(paths, _KIND, force, names)
    written, palette = [], np.uint8(255 * colour_of(np.arange(256))).tobytes()
    for path, mask in zip(paths, run.segment(source), strict=True):
        if mask is not None:
            image = Image.fromarray(mask)
            image.putpalette(palette)
            write_png(image, path, _KIND, force)
            written.append(path)
    return written
