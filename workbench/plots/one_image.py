"""One image, with its features coloured by part."""

from __future__ import annotations

import dataclasses
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from sharedparts.estimator import SharedParts, reader_of
from sharedparts.model import Corpus
from sharedparts.model.corpus import UNLABELLED
from sharedparts.model.numerics.precision import precision
from sharedparts.plots.canvas import distinct_colours, single_axes
from sharedparts.plots.chain_view import ChainView
from sharedparts.plots.framing import Dims, Plane
from sharedparts.plots.pixels import has_photos, photo_of
from sharedparts.plots.text import image_noun, literal, shortened
from sharedparts.recognition.scores import category_scores, check_tells_categories_apart
from sharedparts.runs.results import checked_number
from sharedparts.storage.files import PathName


def photo_parts(
    run: SharedParts,
    image: int | PathName | Corpus = 0,
    *,
    chain: int | None = None,
    photos: bool = True,
    dims: Dims = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw one image's features, coloured by their most probable parts.

    A cross marks the image's reference position r. Clutter is grey, and so are any parts beyond the
    21 that have the most features.

    Args:
        run: A fitted estimator.
        image: The number of a training image, the path of a new photo, or a corpus of one image. A
            new image is drawn under its predicted category.
        chain: The chain whose last point estimate is drawn. None takes the best-fitting chain.
        photos: Whether to draw over the photo, in its pixels. Otherwise, and for a corpus that was
            not made from photos, the axes are in the corpus's units.
        dims: The two position axes to draw, by name or number, if there are more than two.
        ax: The Matplotlib axes to draw on. None makes a new figure.

    Returns:
        The axes that were drawn on.
    """
    state = ChainView(run, chain)
    plane = Plane(state.corpus, dims)
    if isinstance(image, int | np.integer):
        corpus, number = state.corpus, checked_number("training image", image, len(state.corpus))
        category, reference = corpus.category_index[number], state.references[number]
        heading, one = shortened(corpus.categories[category]), corpus[number]
        one = dataclasses.replace(one, image_index=one.image_index + number)
        parts = state.assigned(state.mixture, one).parts
    else:
        corpus = one = one_new_image(run, image)
        if state.corpus.num_categories > 1:
            check_tells_categories_apart(state.results)
        number, category = 0, int(category_scores(state.results, one).argmax())
        with precision(state.results.float64):
            mixture, reference = state.results.scorer().placed(one, category, state.chain)
        label = state.corpus.categories[category]
        heading = (
            f"new {image_noun(corpus, 'photo')}"
            if label == UNLABELLED
            else f"predicted {shortened(label, 24)}"
        )
        parts = state.assigned(mixture, one).parts
    points = one.positions
    photo = photo_of(corpus, number) if photos and has_photos(corpus) else None

    ax = single_axes(ax, 4, 4.2)
    if photo is None:
        # r is a shift, so in a corpus with an origin of its own it may lie far from any feature.
        points, reference = plane.of(points), plane.of(reference + run.priors_.origin)
        box = plane.box(np.vstack([state.corpus.positions, one.positions]), 0.08)
    else:
        points, reference = photo.to_pixels(points), photo.to_pixels(reference)
        box = np.array([(-0.5, -0.5), photo.size - 0.5])
    dot = np.clip(5000 / max(len(points), 1), 2, 24)
    palette = distinct_colours(
        part for part, _ in Counter(parts[parts >= 0].tolist()).most_common()
    )
    colours = np.reshape([palette.get(part, (0.6,) * 3) for part in parts.tolist()], (-1, 3))
    with plane.framing(ax, box):
        if photo is not None:
            photo.show_faded(ax, *box)
        ax.scatter(points[:, 0], points[:, 1], s=dot, c=colours, linewidths=0, gid="features")
        if state.structure.images_move:
            cross: dict[str, Any] = {"marker": "P", "c": "black", "edgecolors": "white", "s": 150}
            ax.scatter(*reference, gid="reference", **cross)
        ax.set_xlabel(state.caption.capitalize(), size="small", color="0.35")
    name = corpus.names[number]
    name = Path(name).name if has_photos(corpus) else f"{image_noun(corpus)} {name}"
    title = f"{heading}\n{shortened(name)}".removeprefix(f"{UNLABELLED}\n")
    literal(ax.set_title(title, size="small"))
    return ax


def one_new_image(run: SharedParts, image: PathName | Corpus) -> Corpus:
    reader = reader_of(run)
    corpus = reader.in_words_of(run.corpus_, reader.open(image, labelled=False))
    if len(corpus) != 1:
        raise ValueError(f"This plot shows a single image. Give one image, not {len(corpus)}.")
    return corpus
