"""What the report shows of each part, each category and each mistake."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.colors import to_hex
from matplotlib.patches import Ellipse
from PIL import Image

from sharedparts.features.arrays import Pixels, resized
from sharedparts.model import Corpus
from sharedparts.plots.canvas import NothingToDrawError, distinct_colours
from sharedparts.plots.chain_view import ChainView, Floats
from sharedparts.plots.evidence import NUM_ALIKE, dot_areas, witnesses
from sharedparts.plots.framing import Dims, Plane
from sharedparts.plots.part_points import points_of
from sharedparts.plots.parts import heaviest_parts
from sharedparts.plots.patches import patch_strips, typical_features
from sharedparts.plots.pixels import MissingPhotoError, has_photos, photo_of
from sharedparts.plots.text import image_noun
from sharedparts.recognition.explanation import explained

# These bound the size of the file.
MOST_PARTS, MOST_CATEGORIES, MOST_MISTAKES = 300, 48, 48
_PATCHES_A_PART, _PARTS_A_CATEGORY, _PATCHES_A_USE = 12, 12, 5
_PHOTO_SIDE = 300
_MOST_USERS, _MOST_TYPES, _DOTS_A_PART = 12, 6, 200


class Backdrop(NamedTuple):
    """A photo as a data URI, with the corner and the size that it has among the positions."""

    source: str
    corner: Floats
    size: Floats


class Use(NamedTuple):
    """A part within one category or one explanation. `amount` is its weight or its nats."""

    anchor: str
    part: int
    colour: str
    amount: float
    patches: list[str]
    place: Ellipse | None = None
    dots: Sequence[Floats] = ()  # x, y and radius.


class PartPanel(NamedTuple):
    anchor: str
    part: int
    owner: int | None  # The category, if parts are not shared.
    patches: list[str]
    place: Ellipse | None
    overlap: float
    num_users: int
    users: list[tuple[int, float]]
    types: list[tuple[object, float]]  # Like `dots`, only for a table of points.
    dots: Sequence[Floats]


class CategoryPanel(NamedTuple):
    backdrop: Backdrop | None
    uses: list[Use]


class MistakePanel(NamedTuple):
    name: str
    truth: int
    rivals: list[int]
    margin: float
    backdrop: Backdrop | None
    uses: list[Use]


def uses_part(state: ChainView) -> np.ndarray:
    """Category × part: whether the weight is at least a quarter of an equal share."""
    return state.weights >= 0.25 / (state.structure.num_parts + sum(state.structure.clutter))


class Explorer:
    """One chain of a run. Without `photos` there are no patches or backdrops.

    Attributes:
        frame: The corner and the size of the box that holds the parts, if they have places.
    """

    def __init__(self, state: ChainView, mistakes: Corpus | None, photos: bool, dims: Dims) -> None:
        self._state, self._photos = state, photos and has_photos(state.corpus)
        self.plane: Plane | None = None
        self.frame: list[float] = []
        with suppress(NothingToDrawError):
            self.plane = Plane(state.corpus, dims)
            low, high = self.plane.box(state.drawn_positions, 0.12)
            self.frame = [*low, *(high - low)]
        self.parts = self._parts()
        self.categories = self._categories()
        self.anchors = {panel.anchor for panel in self.parts}
        count = 0 if mistakes is None else min(len(mistakes), MOST_MISTAKES)
        self.mistakes = [self._mistake(mistakes[number]) for number in range(count) if mistakes]

    def _parts(self) -> list[PartPanel]:
        state, used, unshared = self._state, uses_part(self._state), self._state.structure.unshared
        totals = state.weights if unshared else state.weights.mean(axis=0, keepdims=True)
        heaviest = np.sort(np.argsort(-totals, axis=None)[:MOST_PARTS])
        chosen = np.column_stack(np.unravel_index(heaviest, totals.shape)).tolist()
        weights = [self._weights_in(bank) if unshared else state.weights for bank, _ in chosen]
        pairs = zip((part for _, part in chosen), weights, strict=True)
        patches = self._typical(list(pairs), _PATCHES_A_PART)
        panels = []
        for (bank, part), table, strip in zip(chosen, weights, patches, strict=True):
            column = table[:, part]
            users = [(o, column[o]) for o in np.argsort(-column)[:_MOST_USERS] if column[o] > 0]
            place = self._place(part, int(column.argmax()))
            facts = state.stability(bank)[part], int((used[:, part] & (column > 0)).sum()), users
            owner = bank if unshared else None
            shown = self._types_and_dots(part, table)
            anchor = self._anchor(part, bank)
            panels.append(PartPanel(anchor, part, owner, strip, place, *facts, *shown))
        return panels

    def _types_and_dots(self, part: int, weights: Floats) -> tuple[list[Any], list[Floats]]:
        state = self._state
        if not state.corpus.columns or state.structure.appearance != "word":
            return [], []
        features = points_of(state, part, weights)
        dots = self._dots(
            state.corpus.positions[features[:: len(features) // _DOTS_A_PART + 1]], 0.6
        )
        return state.commonest_types(part, int(weights[:, part].argmax()), _MOST_TYPES), [*dots]

    def _dots(self, positions: Floats, radii: Floats | float) -> Floats:
        """Rows of x, y, and a radius in hundredths of the drawing's width."""
        points = self.plane.of(positions) if self.plane else np.zeros((len(positions), 2))
        return np.c_[points, np.broadcast_to(radii, len(points))]

    def _categories(self) -> list[CategoryPanel]:
        state = self._state
        shown = [heaviest_parts(row, _PARTS_A_CATEGORY) for row in state.weights[:MOST_CATEGORIES]]
        pairs = [(part, self._weights_in(o)) for o, parts in enumerate(shown) for part in parts]
        patches, panels = iter(self._typical(pairs, _PATCHES_A_USE)), []
        for o, parts in enumerate(shown):
            colours, image = distinct_colours(parts), state.example_of(o)
            uses = [
                Use(
                    self._anchor(part, o),
                    part,
                    to_hex(tuple(colours[part])),
                    state.weights[o, part],
                    next(patches),
                    self._place(part, o),
                )
                for part in parts
            ]
            backdrop = None
            if self._photos and image is not None:
                backdrop = _backdrop(state.corpus, image, state.references[image])
            panels.append(CategoryPanel(backdrop, uses))
        return panels

    def _mistake(self, image: Corpus) -> MistakePanel:
        state, why = self._state, explained(self._state.results, image)
        speaking, backdrop = witnesses(state, image, why), None
        patches: list[list[str]] = [[] for _ in speaking]
        with suppress(MissingPhotoError):  # A test corpus may have outlived its photos.
            if self._photos and has_photos(image):
                backdrop = _backdrop(image, 0, np.zeros(2))
                own = patch_strips(image, [[each.feature] for each in speaking], 1)
                alike = patch_strips(state.corpus, [each.alike for each in speaking], NUM_ALIKE)
                patches = [list(map(_jpeg, pair)) for pair in zip(own, alike, strict=True)]
        radii = 50 * np.sqrt(dot_areas(why.evidence) / max(image.num_features, 200))
        dots, colours = (
            self._dots(image.positions, radii),
            distinct_colours(x.part for x in speaking),
        )
        uses = [
            Use(
                self._anchor(part, why.rivals[0, 0]),
                part,
                to_hex(tuple(colours[part])),
                nats,
                strips,
                dots=[*dots[(why.parts == part) & (why.evidence > 0) & bool(self.plane)]],
            )
            for (part, nats, _, _), strips in zip(speaking, patches, strict=True)
        ]
        name = (
            Path(image.names[0]).name
            if has_photos(image)
            else f"{image_noun(image)} {image.names[0]}"
        )
        verdict = int(image.category_index[0]), why.rivals[0].tolist(), why.margins[0]
        return MistakePanel(name, *verdict, backdrop, uses)

    def _typical(self, pairs: list[tuple[int, Floats]], count: int) -> list[list[str]]:
        """For each part and table of weights, its patches in strips that can wrap."""
        if not self._photos:
            return [[] for _ in pairs]
        rows = [typical_features(self._state, *pair)[:count] for pair in pairs]
        strips = patch_strips(self._state.corpus, rows, count)
        return [
            [_jpeg(half) for half in np.hsplit(strip, -(-count // 6))[: -(-len(row) // 6)]]
            for strip, row in zip(strips, rows, strict=True)
        ]

    def _weights_in(self, category: int) -> Floats:
        weights = self._state.weights
        return weights * (np.arange(len(weights)) == category)[:, None]

    def _place(self, part: int, category: int) -> Ellipse | None:
        parts = self._state.parameters.of_category(category)
        if parts.part_mean is None or self.plane is None:
            return None
        return self.plane.ellipse(
            parts.part_mean[part] + self._state.shift_of(category), parts.part_cov[part]
        )

    def _anchor(self, part: int, category: int) -> str:
        return f"part-{category}-{part}" if self._state.structure.unshared else f"part-{part}"


def _backdrop(corpus: Corpus, image: int, reference: Floats) -> Backdrop:
    photo = photo_of(corpus, image)
    pixels = resized(photo.pixels, min(_PHOTO_SIDE / max(photo.pixels.shape), 1))
    return Backdrop(_jpeg(pixels), -photo.corner - reference, 2 * photo.corner)


def _jpeg(pixels: Pixels) -> str:
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, "JPEG", quality=75, optimize=True)
    return "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()
