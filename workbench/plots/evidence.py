"""Plots of the parts that support an image's label, and of the training patches they resemble."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from numpy.typing import NDArray

from sharedparts.estimator import SharedParts
from sharedparts.model import Corpus
from sharedparts.plots.canvas import (
    AxesArray,
    GivenAxes,
    distinct_colours,
    grid_axes,
    offscreen,
)
from sharedparts.plots.chain_view import ChainView, Floats
from sharedparts.plots.framing import Dims, Plane
from sharedparts.plots.one_image import one_new_image
from sharedparts.plots.patches import patch_strips
from sharedparts.plots.pixels import has_photos, photo_of, picture_paths
from sharedparts.plots.text import image_noun, literal, name_ticks, shortened
from sharedparts.recognition.background import per_image
from sharedparts.recognition.explanation import Explanation, explained
from sharedparts.storage.files import PathName, check_all_writable, write_figure

NUM_ALIKE = 5
_MOST_WITNESSES = 5
_PICTURE = "picture of evidence"


class PartEvidence(NamedTuple):
    """A part that gives evidence for a label.

    Attributes:
        part: The part's number.
        nats: The total evidence of the part's features, in nats.
        feature: The part's feature with the most evidence in the image.
        alike: The most similar training features of that part and label, each from a different
            photo.
    """

    part: int
    nats: float
    feature: int
    alike: list[int]


def explanation(
    run: SharedParts,
    image: PathName | Corpus,
    *,
    chain: int | None = None,
    between: Sequence[Hashable] | None = None,
    dims: Dims = None,
    axes: GivenAxes = None,
) -> AxesArray:
    """Draw the evidence from `SharedParts.explain` over a photo, beside the parts that give most.

    In the first panel, a dot's area is its feature's evidence for the label, and a cross marks
    evidence against. In the second, each row shows one part's strongest patch in this photo,
    followed by the most similar patches in the label's training photos.

    Args:
        run: A fitted estimator.
        image: A photo's path, or a corpus of one image.
        chain: The chain whose parts are shown. None takes the best-fitting chain.
        between: Two labels to compare, as in `SharedParts.explain`.
        dims: The two position axes to draw, by name or number, if there are more than two.
        axes: Two Matplotlib axes. None makes a new figure.

    Returns:
        A flat array of the axes that were drawn on, one per panel.
    """
    state, one = ChainView(run, chain), one_new_image(run, image)
    return _drawn(state, one, explained(state.results, one, chain, between), axes, dims)


def save_explanations(
    run: SharedParts, corpus: Corpus, folder: PathName, overwrite: bool
) -> list[Path]:
    """Write each image's explanation as `NAME.explained.png`, and return the paths."""
    state, paths = ChainView(run), picture_paths(list(corpus.names), folder, "explained")
    check_all_writable(paths, _PICTURE, overwrite)
    for number, path in enumerate(paths):
        with offscreen():
            panels = _drawn(state, corpus[number], explained(state.results, corpus[number]), None)
            write_figure(panels[0].figure, path, _PICTURE, overwrite, dpi=110)
    return paths


def evidence_by_part(state: ChainView, image: Corpus, why: Explanation) -> list[PartEvidence]:
    """List the parts that give most evidence in one image, strongest first, leaving out clutter."""
    train, found = state.corpus, []
    nats = np.bincount(why.parts + 1, why.evidence, state.structure.num_parts + 1)[1:]
    of_label = train.category_index[train.image_index] == why.rivals[0, 0]
    for part in [part for part in np.argsort(-nats)[:_MOST_WITNESSES].tolist() if nats[part] > 0]:
        feature = int(np.where(why.parts == part, why.evidence, -np.inf).argmax())
        peers = np.flatnonzero(of_label & (state.training.parts == part))
        if state.structure.appearance == "word":
            same_word = train.words[peers] == image.words[feature]
            peers = peers[np.lexsort((-state.training.fits[peers], ~same_word))]
        else:
            gaps = train.descriptors[peers] - image.descriptors[feature]
            peers = peers[np.argsort(np.linalg.norm(gaps, axis=1))]
        alike = peers[np.sort(np.unique(train.image_index[peers], return_index=True)[1])]
        found.append(PartEvidence(part, float(nats[part]), feature, alike[:NUM_ALIKE].tolist()))
    return found


def dot_areas(evidence: Floats) -> Floats:
    """Scale the absolute evidence to lie between 0 and 1."""
    return np.abs(evidence) / (np.abs(evidence).max(initial=0) or 1)


def _drawn(
    state: ChainView, image: Corpus, why: Explanation, axes: GivenAxes, dims: Dims = None
) -> AxesArray:
    plane = Plane(state.corpus, dims)
    panels, evidence = grid_axes(axes, 2, 4.4, 4), evidence_by_part(state, image, why)
    colours = distinct_colours(each.part for each in evidence)
    ax, points = panels[0], plane.of(image.positions)
    photo = photo_of(image, 0) if has_photos(image) else None
    box = plane.box(np.vstack([image.positions, state.corpus.positions]), 0.08)
    if photo is not None:
        points, box = photo.to_pixels(points), np.array([(-0.5, -0.5), photo.size - 0.5])
    sizes, against = dot_areas(why.evidence) * min(4e4 / max(len(points), 1), 200), why.evidence < 0
    fills = np.reshape([colours.get(part, (0.35,) * 3) for part in why.parts.tolist()], (-1, 3))
    rest = why.margins[0] - per_image(image, why.evidence)[0]
    others = why.evidence.sum() - sum(each.nats for each in evidence)
    with plane.framing(ax, box):
        if photo is not None:
            photo.show_faded(ax, *box)
        ax.scatter(*points[~against].T, sizes[~against], fills[~against], linewidths=0, gid="for")
        ax.scatter(*points[against].T, sizes[against], fills[against], marker="x", gid="against")
        caption = f"Grey: {others:+.1f} nats. Its own sites: {rest:+.1f}"
        ax.set_xlabel(caption, size="small", color="0.35")
    names = [shortened(state.corpus.categories[o], 24) for o in why.rivals[0]]
    rival = names[1] if names[1:] else f"the average {image_noun(image)}"
    literal(ax.set_title(f"{names[0]}\nover {rival}, by {why.margins[0]:.1f} nats", size="medium"))
    panels[1].set_title(state.caption.capitalize(), loc="right", size="small", color="0.35")
    _list_evidence(panels[1], state.corpus, image, evidence, colours)
    return panels


def _list_evidence(
    ax: Axes,
    train: Corpus,
    image: Corpus,
    evidence: list[PartEvidence],
    colours: dict[int, NDArray[np.float64]],
) -> None:
    name_ticks(ax.yaxis, [f"part {each.part}: {each.nats:+.1f}" for each in evidence], size="small")
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    if evidence and has_photos(image) and has_photos(train):
        own = np.vstack(patch_strips(image, [[each.feature] for each in evidence], 1))
        alike = np.vstack(patch_strips(train, [each.alike for each in evidence], NUM_ALIKE))
        for pixels, left, right in (own, 0, 1), (alike, 1.3, 1.3 + NUM_ALIKE):
            ax.imshow(pixels, extent=(left, right, len(evidence) - 0.5, -0.5), origin="upper")
        for row, each in enumerate(evidence):
            ax.add_patch(Rectangle((-0.3, row - 0.5), 0.22, 0.94, facecolor=colours[each.part]))
        ax.set_xticks([0.5, 1.3 + NUM_ALIKE / 2], ["This photo", "Training photos"], size="small")
        ax.set_xlim(-0.3, 1.3 + NUM_ALIKE)
        ax.xaxis.tick_top()
    else:
        fills = [colours[each.part] for each in evidence]
        ax.barh(range(len(evidence)), [each.nats for each in evidence], color=fills)
        ax.set(xlabel="Nats for the label", ylim=(max(len(evidence), 1) - 0.5, -0.5))
