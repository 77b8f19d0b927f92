"""Drawn scenes with several toys among clutter, and the toys' true boxes."""

from pathlib import Path

import numpy as np
import pandas as pd

from sharedparts.storage.files import PathName
from sharedparts.toys import pictures

_ROOM = 140  # The side of the square that a toy at scale 1 has to itself, in pixels.


def draw_scenes(
    folder: PathName,
    *,
    num_scenes: int = 4,
    num_objects: int = 3,
    clutter: int = 30,
    size: tuple[int, int] = (640, 480),
    scales: tuple[float, float] = (1, 1),
    seed: int = 0,
    plain: bool = False,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Write scenes of the toys of `draw_toys`, as `scene_000.png` and so on.

    Args:
        folder: Where to write.
        num_scenes: The number of scenes.
        num_objects: The number of toys per scene, which do not overlap. 0 gives only clutter.
        clutter: The number of scraps per scene.
        size: A scene's width and height.
        scales: The range of the toys' sizes, relative to those of `draw_toys`.
        seed: The random seed. The same seed gives the same scenes.
        plain: As for `draw_toys`.
        overwrite: Whether to replace files that are not earlier drawings.

    Returns:
        The true boxes, as `detect` lists them but without scores.
    """
    room = _ROOM * scales[1]
    columns, rows = (int(side // room) for side in size)
    if num_objects > columns * rows:
        raise ValueError(
            f"A scene of {size[0]} × {size[1]} pixels has room for {columns * rows} toys at scale "
            f"{scales[1]:g}, not {num_objects}. Make the scene larger, or ask for fewer toys."
        )
    paths = [str(Path(folder, f"scene_{number:03}.png")) for number in range(num_scenes)]
    boxes: list[tuple[str | int, ...]] = []
    for number, path in enumerate(paths):
        rng = np.random.default_rng([seed, number])
        image = pictures.blank(size, rng)
        pictures.draw_clutter(image, clutter, rng)
        for slot in rng.permutation(columns * rows)[:num_objects]:
            label, scale = str(rng.choice(pictures.CATEGORIES)), rng.uniform(*scales)
            slot_size = np.divide(size, (columns, rows))
            spare = (slot_size - _ROOM * scale) * rng.uniform(-0.5, 0.5, 2)
            x, y = slot_size * np.add((slot % columns, slot // columns), 0.5) + spare
            boxes.append(
                (path, label, *pictures.draw_object(image, label, (x, y), scale, rng, plain))
            )
        pictures.save_toy(image, Path(path), overwrite)
    truth = pd.DataFrame(boxes, columns=["image", "label", "x", "y", "width", "height"])
    truth.attrs["images"] = paths
    return truth
