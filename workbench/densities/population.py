"""A category's density, as the mean over its groups of each group's own density.

In one posterior draw, that density is a mixture of the parts' position distributions. A part's
*mass* in it is the part's responsibility for a group's points, per point, averaged over the groups
with bootstrap weights. The model's own weights would not do. They are shrunk towards each other,
and so understate how much the groups differ.

A *unit* is a set of groups in which the parts lie alike. It is a category, or a single group if the
model moves or stretches each group's parts.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Float, Int
from scipy import stats

from sharedparts.densities.bootstrap import bootstrap_weights
from sharedparts.inference.posterior.datatree import draw_numbers, sites_in
from sharedparts.inference.problem import Problem
from sharedparts.model import Corpus
from sharedparts.model.call import Draw
from sharedparts.model.mixture import Mixture, spans
from sharedparts.model.numerics import matrices, streams
from sharedparts.model.numerics.precision import in_current_precision, precision
from sharedparts.model.numerics.trees import take
from sharedparts.model.position_families import Elliptical, PositionFamily, has_statistics
from sharedparts.model.program import at_each_draw
from sharedparts.model.rows import Rows
from sharedparts.runs.results import Results

Region = Callable[[np.ndarray], Any]

_MOST_DRAWS = 1000
# A share is integrated with about as many points as the largest category has, within these limits.
# Quasi-random points then add almost nothing to its uncertainty. Other families than the Gaussian
# get random points, and more of them.
_FEWEST_POINTS, _MOST_POINTS, _MORE_IF_RANDOM = 2**11, 2**15, 8
_POINTS_PER_BATCH, _TILE = 2**21, 512


class Units(NamedTuple):
    """One image that stands for each unit, and the unit's category. They are sorted by category."""

    images: Int[np.ndarray, " unit"]
    categories: Int[np.ndarray, " unit"]


@dataclasses.dataclass(frozen=True)
class Population:
    """Draws of every category's density, for each of some sets of types.

    Attributes:
        results: The run.
        problem: Its model and data.
        units: The units.
        draws: The sites' values, with the chains laid end to end.
        masses: The parts' masses.
        numbers: The numbers that these draws have in each chain.
        weights: The groups' bootstrap weights.
        type_sets: The set of types that each point is in, or −1 for none.
    """

    results: Results
    problem: Problem
    units: Units
    draws: Draw
    masses: Float[np.ndarray, "draw unit types part"]
    numbers: Int[np.ndarray, " draw"]
    weights: Float[np.ndarray, "draw image"]
    type_sets: Int[np.ndarray, " feature"]

    @classmethod
    def of(
        cls,
        results: Results,
        type_sets: Sequence[Sequence[int]],
        cluster: Hashable | None,
        most_draws: int = _MOST_DRAWS,
    ) -> Population:
        """Pass over the training points once per draw. The sets of types must not overlap."""
        structure, corpus = results.structure, results.task.corpus
        if not (structure.has_mixture and structure.has_positions):
            raise ValueError(
                "This run's model has no distribution of positions. Give observe a place, and fit "
                "again."
            )
        sites, numbers = sites_in(results.posterior, structure), draw_numbers(results.posterior)
        num_chains = len(sites[structure.latent[0]])
        count = min(len(numbers), max(most_draws // num_chains, 1))
        kept = np.linspace(0, len(numbers) - 1, count).round().astype(int)
        draws = {name: np.concatenate(sites[name][:, kept]) for name in structure.latent}
        weights = bootstrap_weights(corpus, cluster, num_chains * count, _seed_of(results))
        set_of_word = np.full(max(corpus.num_words, 1), -1)
        for number, words in enumerate(type_sets):
            set_of_word[list(words)] = number
        sets = set_of_word[
            np.zeros_like(corpus.image_index) if corpus.words is None else corpus.words
        ]
        with precision(results.float64):
            problem = results.task.problem()
            units, unit_of_image = _units(problem, corpus)
            bins = np.where(sets < 0, -1, unit_of_image[corpus.image_index] * len(type_sets) + sets)
            per_point = in_current_precision(weights / np.maximum(corpus.lengths, 1))
            blank = np.zeros((len(units.images), len(type_sets)))
            work = corpus.num_features * structure.num_parts
            given = draws | {"<weights>": per_point}
            masses = at_each_draw(_masses, given, 1, problem, bins, blank, work=work)
        return cls(results, problem, units, draws, masses, numbers[kept], weights, sets)

    @property
    def has_margins(self) -> bool:
        return all(
            isinstance(x, Elliptical) for x in self.problem.program.mixture.position_families
        )

    def densities(
        self, positions: np.ndarray, axes: Sequence[int] | None = None, blur: Any = 0.0
    ) -> Float[np.ndarray, "draw category types point"]:
        """Evaluate the densities, or their margins on some axes.

        Gaussian and Student-t parts are widened by the standard deviations `blur`, so that a map
        does not miss a part that is narrower than its cells.
        """
        num_axes = self.results.task.corpus.num_axes
        shown = np.arange(num_axes) if axes is None else np.asarray(axes)
        if len(shown) < num_axes and not self.has_margins:
            raise ValueError(
                "Only Gaussian and Student-t parts have margins. Pick a slice instead."
            )
        work = len(positions) * self.masses.shape[1] * self.masses.shape[3]
        with precision(self.results.float64):
            arrays = in_current_precision((positions, np.zeros(positions.shape[1]) + blur))
            given = self.draws | {"<masses>": self.masses}
            found = at_each_draw(
                _densities, given, 1, self.problem, self.units, shown, *arrays, work=work
            )
        return self._without_empty_categories(found)

    def integrals(self, regions: Sequence[Region]) -> Float[np.ndarray, "draw category region"]:
        """Integrate the densities of the first set of types, with the same points for all."""
        corpus, families = self.results.task.corpus, self.problem.program.mixture.position_families
        largest = np.bincount(corpus.category_index, corpus.lengths).max()
        count = 2 ** int(np.ceil(np.log2(np.clip(largest, _FEWEST_POINTS, _MOST_POINTS))))
        count *= 1 if all(map(has_statistics, families)) else _MORE_IF_RANDOM
        grid = stats.qmc.Sobol(1 + corpus.num_axes, scramble=False).random(count)
        grid = grid[grid[:, 0].argsort()]
        rng, masses = np.random.default_rng(_seed_of(self.results)), self.masses[:, :, 0]
        keys = rng.integers(2**32, size=(len(masses), 2), dtype=np.uint32)
        given = self.draws | {"<masses>": masses, "<key>": keys}
        size, found = 8 * max(_POINTS_PER_BATCH // (8 * count * corpus.num_categories), 1), []
        for first in range(0, len(masses), size):
            with precision(self.results.float64):
                shared = self.problem, self.units, in_current_precision(grid)
                batch = take(given, np.s_[first : first + size])
                points, totals = at_each_draw(_points, batch, 1, *shared, work=_POINTS_PER_BATCH**2)
            inside = [_inside(region, points).mean(axis=-1) for region in regions]
            found.append(totals[..., None] * np.stack(inside, axis=-1))
        return self._without_empty_categories(np.concatenate(found))

    def counted(self, regions: Sequence[Region]) -> Float[np.ndarray, "draw category region"]:
        """Bootstrap the groups' observed shares of the first set of types, without the model."""
        corpus = self.results.task.corpus
        inside = [_inside(x, corpus.positions) & (self.type_sets == 0) for x in regions]
        counts = np.column_stack([np.bincount(corpus.image_index, x, len(corpus)) for x in inside])
        shares = counts / np.maximum(corpus.lengths, 1)[:, None]
        members = (corpus.category_index == x for x in range(corpus.num_categories))
        return np.stack([self.weights[:, own] @ shares[own] for own in members], axis=1)

    def labelled(self, values: np.ndarray, name: str, **coords: Any) -> xr.DataArray:
        """Give an array with the axes (draw, category, ...) its chains and its names."""
        values = values.reshape(-1, len(self.numbers), *values.shape[1:])
        known = {"chain": range(len(values)), "draw": self.numbers}
        coords = known | {"category": list(self.results.task.corpus.categories)} | coords
        return xr.DataArray(
            values, {dim: np.array(x) for dim, x in coords.items()}, [*coords], name
        )

    def _without_empty_categories(self, values: np.ndarray) -> np.ndarray:
        """Nothing is known of a category that has no points, so its values are NaN."""
        corpus = self.results.task.corpus
        sizes = np.bincount(corpus.category_index, corpus.lengths, corpus.num_categories)
        values[:, sizes == 0] = np.nan
        return values


def population_of(results: Results, word: Any, cluster: Hashable | None) -> Population:
    """Return the densities of the points that have one of these types. The latest are cached."""
    key = _type_numbers(results.task.corpus, word), cluster
    if results.cache.get("population", (None,))[0] != key:
        results.cache["population"] = key, Population.of(results, [key[0]], cluster)
    return results.cache["population"][1]


def _type_numbers(corpus: Corpus, word: Any) -> list[int]:
    if word is None:
        return list(range(max(corpus.num_words, 1)))
    is_untyped = corpus.columns and corpus.columns.word is None
    known = [] if is_untyped else list(corpus.word_names or range(corpus.num_words))
    wanted = [word] if isinstance(word, str) or not isinstance(word, Iterable) else list(word)
    if unknown := [x for x in wanted if x not in known]:
        raise ValueError(f"There is no type {unknown[0]!r}. The types are {known[:50]}.")
    if not wanted:
        raise ValueError("Name at least one type, or leave word out.")
    return sorted({known.index(x) for x in wanted})


def _seed_of(results: Results) -> int:
    return results.task.recipe["random_state"] or 0


def _units(problem: Problem, corpus: Corpus) -> tuple[Units, Int[np.ndarray, " image"]]:
    """Return the units, and each image's unit."""
    families = problem.program.mixture.position_families
    tables = [x for family in families for x in (family, *vars(family).values())]
    by_image = any(getattr(x, "owner", None) == "image" for x in tables)
    categories = corpus.category_index
    keys = categories.astype(int) * len(corpus) + np.arange(len(corpus)) * by_image
    _, images, unit_of_image = np.unique(keys, return_index=True, return_inverse=True)
    return Units(images, categories[images]), unit_of_image


def _sites(draw: Draw) -> Draw:
    return {name: x for name, x in draw.items() if name not in ("<weights>", "<masses>", "<key>")}


def _masses(problem: Problem, bins: Array, blank: Array, draw: Draw) -> Array:
    """Sum the weighted responsibilities by unit and set of types. A bin of −1 is left out."""
    mixture = problem.mixture(_sites(draw))
    features = mixture.features(problem.corpus)
    weights, log_joints = draw["<weights>"][features[2]], jax.vmap(mixture.log_joints())
    size = min(_TILE, len(bins))

    def add_tile(index: Array, sums: Array) -> Array:
        chosen = index * size + jnp.arange(size)
        tile, own_bins, own_weights = take((features, bins, weights), chosen)
        own_weights = jnp.where((chosen < len(bins)) & (own_bins >= 0), own_weights, 0)
        return sums.at[own_bins].add(jax.nn.softmax(log_joints(*tile)) * own_weights[:, None])

    sums = jnp.zeros((blank.size, mixture.num_parts))
    return jax.lax.fori_loop(0, -(-len(bins) // size), add_tile, sums).reshape(*blank.shape, -1)


def _densities(
    problem: Problem, units: Units, axes: Array, positions: Array, blur: Array, draw: Draw
) -> Float[Array, "category types point"]:
    def on_axes(family: PositionFamily) -> PositionFamily:
        if not isinstance(family, Elliptical):
            return family
        cov = family.cov.values[..., axes[:, None], axes] + jnp.diag(blur**2)
        loc = Rows(family.loc.values[..., axes], family.loc.owner)
        return Elliptical(loc, Rows(cov, family.cov.owner), family.dof)

    densities = [on_axes(x).density() for x in problem.mixture(_sites(draw)).position_families]

    def of_parts(position: Array, image: Array, category: Array) -> Array:
        return jnp.exp(jnp.concatenate([f(position, image, category, None) for f in densities]))

    def at(position: Array) -> Array:
        by_unit = jax.vmap(partial(of_parts, position))(*map(jnp.asarray, units))
        found = jnp.einsum("up,utp->ut", by_unit, draw["<masses>"], precision="highest")
        return jax.ops.segment_sum(found, units.categories, problem.corpus.num_categories)

    batch_size = max(2**17 // draw["<masses>"].size, 1)
    return jnp.moveaxis(jax.lax.map(at, positions, batch_size=batch_size), 0, -1)


def _points(
    problem: Problem, units: Units, grid: Float[Array, "point 1+axis"], draw: Draw
) -> tuple[Float[Array, "category point axis"], Float[Array, " category"]]:
    """Return points that follow each category's density, and that density's integral.

    The grid is shifted at random. Its first coordinate chooses a unit and a part, and the others
    become the offset from a Gaussian part's mean.
    """
    mixture, masses, key = problem.mixture(_sites(draw)), draw["<masses>"], draw["<key>"]
    num_categories, (count, size) = problem.corpus.num_categories, grid.shape
    totals = jax.ops.segment_sum(masses.sum(axis=1), units.categories, num_categories)
    shift = streams.uniform(key, (size,))
    normals = streams.normal_quantile(jnp.clip((grid[:, 1:] + shift[1:]) % 1, 1e-7, 1 - 1e-7))
    levels, keys = grid[:, 0] + shift[0] / count, streams.split(key, count)

    def of_category(category: Array) -> Array:
        running = jnp.cumsum(masses * (units.categories == category)[:, None])
        cells = jnp.searchsorted(running, levels * running[-1]).clip(max=len(running) - 1)
        unit, parts = jnp.divmod(cells, mixture.num_parts)
        return _drawn(mixture, keys, normals, units.images[unit], category, parts)

    return jax.lax.map(of_category, jnp.arange(num_categories)), totals


def _drawn(
    mixture: Mixture, keys: Array, normals: Array, images: Array, category: Array, parts: Array
) -> Float[Array, "point axis"]:
    found = jnp.zeros_like(normals)
    for family, span in spans(mixture.position_families):
        own = jnp.clip(parts - span.start, 0, family.num_parts - 1)
        if has_statistics(family):
            roots = Rows(matrices.cholesky(family.cov.values), family.cov.owner)
            mean, root = (x.cell(images, category, own) for x in (family.loc, roots))
            points = mean + jnp.sum(root * normals[:, None], axis=-1)
        else:
            points = jax.vmap(family.sample, (0, 0, None, 0))(keys, images, category, own)
        found = jnp.where((parts >= span.start)[:, None], points, found)
    return found


def _inside(region: Region, points: np.ndarray) -> np.ndarray:
    flat = points.reshape(-1, points.shape[-1]).astype(float)
    wanted = (
        "A region must be a function from an array of positions (point × axis) to one Boolean per "
        "point, such as lambda x: x[:, 0] > 50."
    )
    try:
        found = np.asarray(region(flat))
    except IndexError as error:
        raise ValueError(f"{wanted} The axes are numbered from 0, and have no names.") from error
    if found.shape != (len(flat),) or found.dtype != bool:
        raise ValueError(
            f"{wanted} For the shape {flat.shape}, this one gave {found.dtype} values of the shape "
            f"{found.shape}."
        )
    return found.reshape(points.shape[:-1])
