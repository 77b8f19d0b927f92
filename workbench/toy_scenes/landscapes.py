"""Drawn landscapes with index masks, for trying the scene model."""

from pathlib import Path

import numpy as np
from PIL import Image

from sharedparts.storage.files import PathName, replacing
from sharedparts.toys.pictures import save_toy

OBJECTS = "sky", "field", "house", "tree"
_WIDTH, _HEIGHT = 200, 150


def draw_landscapes(
    folder: PathName, *, num_scenes: int = 24, seed: int = 0, overwrite: bool = False
) -> None:
    """Write `images/NAME.png`, `masks/NAME.png` and `classes.txt`.

    A house and a tree stand on a horizon whose height varies, so their heights are correlated. The
    tree stands to the right of the house. Each object has a texture of its own.

    Args:
        folder: Where to write.
        num_scenes: The number of scenes.
        seed: The random seed. The same seed gives the same scenes.
        overwrite: Whether to replace files that are not earlier drawings.
    """
    classes, names = Path(folder, "classes.txt").expanduser(), "\n".join(OBJECTS).encode() + b"\n"
    classes.parent.mkdir(parents=True, exist_ok=True)
    if not classes.is_file() or classes.read_bytes() != names:
        with replacing(classes, "list of these objects", overwrite) as temporary:
            temporary.write_bytes(names)
    y, x = np.mgrid[:_HEIGHT, :_WIDTH]
    colours = np.array([(150, 190, 235), (150, 170, 80), (190, 95, 75), (40, 115, 60)])
    for number in range(num_scenes):
        rng = np.random.default_rng([seed, number])
        horizon, house = rng.uniform(70, 125), rng.uniform(35, 95)
        tree, wave = house + rng.uniform(62, 76), rng.uniform(0.6, 0.9)
        mask = (y > horizon).astype(np.uint8)
        mask[(abs(x - house) < 26) & (y < horizon + 4) & (y > horizon - 58 + abs(x - house))] = 2
        mask[np.hypot(x - tree, 0.8 * (y - horizon + 24)) < 23] = 3
        textures = [0 * x, np.sin(wave * y), np.sin(wave * x), np.sin(wave * x) * np.sin(wave * y)]
        pixels = (
            colours[mask] + (28 * np.choose(mask, textures) + rng.normal(0, 6, x.shape))[..., None]
        )
        name = f"landscape_{number:03}.png"
        for home, values in {"images": pixels.clip(0, 255), "masks": mask}.items():
            save_toy(Image.fromarray(values.astype(np.uint8)), Path(folder, home, name), overwrite)
