"""One image, with its features coloured by part."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes

from sharedparts.files import PathName
from sharedparts.model import Corpus
from sharedparts.model.scoring.likelihood import score_states
from sharedparts.plots.canvas import colour_of, picture_frame, single_axes
from sharedparts.plots.chain_view import ChainState, Floats, checked_number
from sharedparts.plots.pixels import has_photos, photo_of
from sharedparts.plots.text import literal, shortened
from sharedparts.recognition.scores import category_scores

if TYPE_CHECKING:
    from sharedparts.estimator import SharedParts


def photo_parts(
    run: SharedParts,
    image: int | PathName | Corpus = 0,
    *,
    chain: int = 0,
    photos: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """An image's features in the colours of their most probable parts, and a cross at its r.

    Args:
        run: A fitted run.
        image: The number of a training image, or a new photo: its path, or a corpus of one image.
            A new photo is drawn as the category that it is predicted to be.
        chain: The chain whose last point estimate is used.
        photos: Whether to draw over the photo, in its pixels. Otherwise, and for a corpus that
            was not made from photos, the axes are in the corpus's units.
        ax: Where to draw.
    """
    state = ChainState(run, chain)
    if isinstance(image, int | np.integer):
        corpus, number = state.corpus, checked_number("training image", image, len(state.corpus))
        category, reference = corpus.category_index[number], state.references[number]
        heading = shortened(corpus.categories[category])
    else:
        corpus, number = _one_new_image(run, image), 0
        category, reference = _recognised(run, state, corpus)
        heading = f"predicted {shortened(state.corpus.categories[category], 24)}"
    features = slice(*corpus.offsets[number : number + 2])
    points = corpus.positions[features]
    parts = state.log_joint(category, corpus.words[features], points - reference).argmax(axis=1)
    photo = photo_of(corpus, number) if photos and has_photos(corpus) else None

    ax = single_axes(ax, 4, 4.2)
    if photo is None:
        low, high = state.corpus.positions.min(axis=0), state.corpus.positions.max(axis=0)
        # r is a shift, so in a corpus with an origin of its own it may lie far from any feature.
        reference = reference + run.priors_.origin
        shown, margin = np.vstack([low, high, points]), 0.05 * ((high - low).max() or 1)
        picture_frame(ax, shown.min(axis=0) - margin, shown.max(axis=0) + margin)
    else:
        points, reference = photo.to_pixels(points), photo.to_pixels(reference)
        photo.show_faded(ax, (-0.5, -0.5), photo.size - 0.5)
        picture_frame(ax, (-0.5, -0.5), photo.size - 0.5)
    dot = np.clip(5000 / max(len(points), 400), 2, 12)
    ax.scatter(points[:, 0], points[:, 1], s=dot, c=colour_of(parts), linewidths=0, gid="features")
    if "reference" in state.sites:
        cross: dict[str, Any] = {"marker": "P", "c": "black", "edgecolors": "white", "s": 150}
        ax.scatter(*reference, gid="reference", **cross)
    name = corpus.names[number]
    name = Path(name).name if has_photos(corpus) else f"image {name}"
    literal(ax.set_title(f"{heading}\n{shortened(name)}", size="small"))
    return ax


def _one_new_image(run: SharedParts, image: PathName | Corpus) -> Corpus:
    corpus = run._corpus(run._open(image, labelled=False))
    if len(corpus) != 1:
        raise ValueError(f"Give one image, not {len(corpus)}.")
    return corpus


def _recognised(run: SharedParts, state: ChainState, corpus: Corpus) -> tuple[int, Floats]:
    """The predicted category, and the best r under it for this chain."""
    category = int(category_scores(run._results, corpus).argmax())
    if "reference" not in state.sites:
        return category, np.zeros(2)
    sites = {name: site[None] for name, site in state.sites.items()}
    return category, score_states(corpus, sites, np.array([[category]]))[1][0, 0, 0]
