"""What the report shows of each part and each category."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np
from matplotlib.colors import to_hex
from matplotlib.patches import Ellipse

from sharedparts.model.corpus import OBJECT
from sharedparts.plots.canvas import NothingToDrawError, distinct_colours
from sharedparts.plots.chain_view import ChainView
from sharedparts.plots.framing import Dims, Floats, Plane
from sharedparts.plots.part_points import points_of
from sharedparts.plots.parts import apart, heaviest_parts
from sharedparts.plots.patches import typical_features
from sharedparts.plots.pixels import has_photos
from sharedparts.report.album import Album, Backdrop, Strip, backdrop_of
from sharedparts.report.drawing import Drawing, bounds_of

# These bound the size of the file.
MOST_PARTS, MOST_CATEGORIES = 300, 48
_PATCHES_PER_PART, _PATCHES_PER_STRIP, _PARTS_PER_CATEGORY, _PATCHES_PER_USE = 12, 6, 12, 4
_MOST_TYPES, _DOTS_PER_PART = 6, 200


@dataclass
class Part:
    """A part, which any section of the page may name.

    Attributes:
        key: What stands for it in the page's address.
        number: Its number, as in the plots.
        owner: Its category, if parts are not shared.
        weights: Its share of each category's features.
        weight: The mean of those shares, or if it has an owner, its share of that one's features.
        users: The categories that use it, the heaviest user first.
        overlap: Its least overlap between two chains. It is NaN if no chains were compared.
        is_unstable: Whether chains were compared, and it does not recur in all of them.
        has_panel: Whether it is among the `MOST_PARTS`. Only then are the other fields filled in.
        thumbnail: Four of its patches.
        strips: Its typical patches.
        ellipses: Where it lies in its heaviest user.
        drawing: A view of those ellipses.
        points: For a table, a sample of the positions that it explains best in that category.
        num_points: The number from which they were sampled.
        types: For a table, its commonest types. For a scene, its commonest object.
    """

    key: str
    number: int
    owner: int | None
    weights: Floats
    weight: float
    users: list[int]
    overlap: float
    is_unstable: bool
    has_panel: bool = False
    thumbnail: Strip | None = None
    strips: list[Strip] = field(default_factory=list)
    ellipses: list[Ellipse] = field(default_factory=list)
    drawing: Drawing | None = None
    points: Floats | None = None
    num_points: int = 0
    types: list[tuple[object, float]] = field(default_factory=list)

    @property
    def main_user(self) -> int:
        return int(self.weights.argmax())


class Use(NamedTuple):
    """One of a category's heaviest parts. It has no number if that would hide another."""

    part: Part
    colour: str
    strip: Strip | None
    ellipses: list[Ellipse]
    is_numbered: bool = False


class Category(NamedTuple):
    """A category, with its heaviest parts, and all those that it uses."""

    uses: list[Use]
    drawing: Drawing | None
    used: list[Part]


def least_use(state: ChainView) -> float:
    """The least fraction of a category's features that a part needs in order to count as used."""
    return max(0.01, round(0.25 / (state.structure.num_parts + sum(state.structure.clutter)), 3))


def uses_part(state: ChainView) -> np.ndarray:
    """Whether each category uses each part."""
    return state.weights >= least_use(state)


class Explorer:
    """One chain of a run.

    Attributes:
        album: The training patches that the page needs, or None if it has no photos.
        plane: The two axes that are drawn, or None if positions cannot be drawn.
        frame: The low and the high corner of nearly all the training positions, in that plane.
        every_part: All parts. If they are not shared, one category's follow another's.
        parts: Those that have a panel.
        categories: The first `MOST_CATEGORIES`.
        backdrops: A training photo of each of those categories, by its number.
    """

    def __init__(self, state: ChainView, photos: bool, dims: Dims) -> None:
        self.state, self.least_use = state, least_use(state)
        self._outlines = cache(state.outlines)
        self.album = Album(state.corpus) if photos and has_photos(state.corpus) else None
        self.plane: Plane | None = None
        with suppress(NothingToDrawError):
            self.plane = Plane(state.corpus, dims)
            self.frame = self.plane.box(state.drawn_positions, 0.05)
        shown = range(min(state.corpus.num_categories, MOST_CATEGORIES))
        self.backdrops: dict[int, Backdrop] = {
            category: backdrop_of(state.corpus, image, state.references[image])
            for category in shown
            if self.album and (image := state.example_of(category)) is not None
        }
        self.every_part = list(self._every_part())
        for part in sorted(self.every_part, key=lambda part: -part.weight)[:MOST_PARTS]:
            self._fill_in(part)
        self.parts = [part for part in self.every_part if part.has_panel]
        self.categories = [self._category(category) for category in shown]

    @property
    def types(self) -> list[object]:
        """The types that are among some part's commonest."""
        return sorted({name for part in self.parts for name, _ in part.types}, key=str)

    @property
    def clutter_share(self) -> float:
        """The share of the training features that belong to no part."""
        return float(np.mean(self.state.training.parts < 0))

    def part(self, number: int, category: int) -> Part:
        structure = self.state.structure
        return self.every_part[number + structure.unshared * category * structure.num_parts]

    def _every_part(self) -> Iterable[Part]:
        state, used, unshared = self.state, uses_part(self.state), self.state.structure.unshared
        for bank in range(len(used) if unshared else 1):
            overlaps, recurs = state.stability(bank), state.recurs(bank)
            for number, weights in enumerate((self._of(bank) if unshared else state.weights).T):
                key, owner = (f"{bank}-{number}", bank) if unshared else (str(number), None)
                users = [int(x) for x in np.argsort(-weights) if used[x, number] and weights[x]]
                facts = weights.sum() if unshared else weights.mean(), users, overlaps[number]
                yield Part(key, number, owner, weights, *facts, not recurs[number])

    def _fill_in(self, part: Part) -> None:
        state, corpus = self.state, self.state.corpus
        weights = state.weights if part.owner is None else self._of(part.owner)
        part.has_panel, part.ellipses = True, self._ellipses(part.number, part.main_user)
        part.drawing = self._drawing(part.main_user, part.ellipses)
        if self.album:
            features = typical_features(state, part.number, weights)[:_PATCHES_PER_PART]
            starts = range(0, len(features), _PATCHES_PER_STRIP)
            part.strips = [self.album.strip(features[x : x + _PATCHES_PER_STRIP]) for x in starts]
            part.thumbnail = self.album.strip(features[:4], is_square=True)
        if corpus.columns and state.structure.appearance == "word":
            sample = points_of(state, part.number, self._of(part.main_user))
            part.num_points = len(sample)
            part.points = corpus.positions[sample[:: len(sample) // _DOTS_PER_PART + 1]]
            part.types = state.commonest_types(part.number, part.main_user, _MOST_TYPES)
        elif OBJECT in state.structure.marks and OBJECT in corpus.mark_levels:
            codes = corpus.mark_values[OBJECT][state.training.parts == part.number]
            if (counts := np.bincount(codes[~np.isnan(codes)].astype(int))).any():
                part.types = [
                    (corpus.mark_levels[OBJECT][counts.argmax()], counts.max() / counts.sum())
                ]

    def _category(self, category: int) -> Category:
        weights, uses = self.state.weights[category], []
        colours = distinct_colours(numbers := heaviest_parts(weights, _PARTS_PER_CATEGORY))
        for number in numbers:
            strip = None
            if self.album:
                features = typical_features(self.state, number, self._of(category))
                strip = self.album.strip(features[:_PATCHES_PER_USE])
            part, colour = self.part(number, category), to_hex(tuple(colours[number]))
            uses.append(Use(part, colour, strip, self._ellipses(number, category)))
        used = [
            self.part(x, category) for x in np.argsort(-weights) if weights[x] >= self.least_use
        ]
        if drawing := self._drawing(category, [x for use in uses for x in use.ellipses]):
            centres = np.array([use.ellipses[0].center for use in uses])
            numbered = apart(centres / np.ptp(drawing.box, axis=0))
            uses = [use._replace(is_numbered=n in numbered) for n, use in enumerate(uses)]
        return Category(uses, drawing, used)

    def _drawing(self, category: int, ellipses: list[Ellipse]) -> Drawing | None:
        """All the drawings of a table have one range. Others widen to hold their ellipses."""
        if self.plane is None or not ellipses:
            return None
        frame = self.backdrops[category].box if category in self.backdrops else self.frame
        return Drawing(
            self.plane, [frame, *map(bounds_of, [] if self.plane.is_table else ellipses)]
        )

    def _of(self, category: int) -> Floats:
        """The weights, with zeros for every other category."""
        weights = self.state.weights
        return weights * (np.arange(len(weights)) == category)[:, None]

    def _ellipses(self, number: int, category: int) -> list[Ellipse]:
        if self.state.parameters.part_mean is None or self.plane is None:
            return []
        means, covs = self._outlines(category)
        return [*map(self.plane.ellipse, means[:, number], covs[:, number])]
