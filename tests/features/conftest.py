import cv2
import numpy as np
import pytest
from PIL import Image


def _draw(seed=0, width=120, height=90):
    """Overlapping coloured blobs, with edges everywhere."""
    coarse = np.random.default_rng(seed).random((height // 8 + 2, width // 8 + 2, 3))
    smooth = cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)
    return (255 / (1 + np.exp(12 * (0.5 - smooth)))).astype(np.uint8)


@pytest.fixture
def draw():
    return _draw


@pytest.fixture
def folder(tmp_path):
    """Two categories of two photos: bus/0.png, bus/1.png, cat/2.png and cat/3.png."""
    root = tmp_path / "photos"
    for seed, category in enumerate(["bus", "bus", "cat", "cat"]):
        (root / category).mkdir(parents=True, exist_ok=True)
        Image.fromarray(_draw(seed)).save(root / category / f"{seed}.png")
    return root
