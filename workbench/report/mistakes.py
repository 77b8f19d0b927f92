"""What the report shows of a wrongly labelled image: the evidence for each of its two labels."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.patches import Ellipse

from sharedparts.model import Corpus
from sharedparts.plots.evidence import dot_areas, evidence_by_part
from sharedparts.plots.framing import Floats, Plane
from sharedparts.plots.pixels import MissingPhotoError, has_photos
from sharedparts.plots.text import image_noun
from sharedparts.recognition.explanation import explained
from sharedparts.report.album import Album, Backdrop, Strip, backdrop_of
from sharedparts.report.drawing import WIDTH, Drawing
from sharedparts.report.explorer import Explorer, Part

MOST_MISTAKES = 48
_PARTS_PER_SIDE, _MOST_LESSER, _NUM_ALIKE = 4, 16, 3


class Row(NamedTuple):
    """A part's evidence, its strongest patch here, and the nearest among the training photos.

    The ellipse holds the part's evidence in the mistake's drawing.
    """

    part: Part
    nats: float
    strips: list[Strip]
    ellipse: Ellipse | None = None


class Side(NamedTuple):
    """The features that speak for one label.

    Attributes:
        category: That label's number.
        nats: Their total evidence.
        rows: The parts, under that label, that hold the most of it.
        others: The evidence of all other parts.
        lesser: The heaviest of those.
        dots: The features in the mistake's drawing, with areas in proportion to their evidence.
    """

    category: int
    nats: float
    rows: list[Row]
    others: float
    lesser: list[Row]
    dots: dict[float, str]


class Mistake(NamedTuple):
    """The `margin` is the predicted side's nats, minus the true side's, plus the `rest`."""

    name: str
    predicted: Side
    truth: Side
    rest: float
    margin: float
    drawing: Drawing | None
    backdrop: Backdrop | None


def mistake_of(explorer: Explorer, image: Corpus, predicted: int) -> Mistake:
    """Nats are rounded to tenths in such a way that the printed figures add up."""
    state, pair = explorer.state, (predicted, int(image.category_index[0]))
    why = explained(state.results, image, between=[state.corpus.categories[x] for x in pair])
    album, backdrop, drawing = Album(image), None, None
    with suppress(MissingPhotoError):  # A test corpus may have outlived its photos.
        backdrop = backdrop_of(image, 0) if explorer.album and has_photos(image) else None
    if plane := explorer.plane:
        frames = [explorer.frame, *plane.of(image.positions)]
        drawing = Drawing(plane, [backdrop.box] if backdrop else frames)
    diameters = 0.6 * WIDTH * np.sqrt(dot_areas(why.evidence) / max(image.num_features, 300))

    def side(category: int, parts: np.ndarray, evidence: np.ndarray) -> Side:
        own = why._replace(
            parts=parts, evidence=evidence.clip(min=0), rivals=np.array([[category]])
        )
        rows = []
        for number, nats, feature, alike in evidence_by_part(state, image, own)[:_PARTS_PER_SIDE]:
            if not round(nats, 1):
                break
            strips = []
            if backdrop and explorer.album:
                strips = [album.strip([feature]), explorer.album.strip(alike[:_NUM_ALIKE])]
            ellipse = (
                _around(plane, image.positions, own.evidence * (parts == number)) if plane else None
            )
            rows.append(Row(explorer.part(number, category), round(nats, 1), strips, ellipse))
        sums = np.bincount(parts + 1, own.evidence, state.structure.num_parts + 1)[1:].round(1)
        shown = [row.part.number for row in rows]
        rest = [x for x in np.argsort(-sums) if sums[x] and x not in shown][:_MOST_LESSER]
        lesser = [Row(explorer.part(x, category), sums[x], []) for x in rest]
        total, is_for = round(own.evidence.sum(), 1), evidence > 0
        others = max(total - sum(row.nats for row in rows), 0)
        dots = drawing.dots(image.positions[is_for], diameters[is_for]) if drawing else {}
        return Side(category, others + sum(row.nats for row in rows), rows, others, lesser, dots)

    assert why.rival_parts is not None
    sides = side(pair[0], why.parts, why.evidence), side(pair[1], why.rival_parts, -why.evidence)
    album.cut()
    name = (
        Path(image.names[0]).name if has_photos(image) else f"{image_noun(image)} {image.names[0]}"
    )
    margin = round(why.margins[0], 1)
    return Mistake(name, *sides, margin - sides[0].nats + sides[1].nats, margin, drawing, backdrop)


def _around(plane: Plane, positions: Floats, weights: Floats) -> Ellipse:
    mean = np.average(positions, axis=0, weights=weights)
    cov = np.cov(positions.T, aweights=weights, bias=True)
    return plane.ellipse(mean, cov + np.diag(positions.var(axis=0)) / 200)
