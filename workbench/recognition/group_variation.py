"""A posterior predictive check of how much the images of one category differ from each other."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from sharedparts.model import Corpus
from sharedparts.model.call import Draw
from sharedparts.model.corpus import has_types, nouns_of
from sharedparts.recognition.replication import replicated, spaced_draws
from sharedparts.runs.results import Results

FEWEST_IMAGES = 3
# There are as many replicates as this budget of features × parts allows, within these limits.
_BUDGET, _FEWEST_REPLICATES, _MOST_REPLICATES = 3e8, 30, 100
_FALSE_ALARMS = 0.01  # For all the statistics together.
_NUM_HALVINGS = 4


def variation(results: Results, categories: list[int], chain: int) -> pd.DataFrame:
    """Return one row per statistic and category, with `observed`, `low`, `high` and `misfit`."""
    structure, train = results.structure, results.task.corpus
    sites = ["position"] * structure.has_positions
    sites += ["word"] * (structure.appearance == "word" and has_types(train))
    work = train.num_features * structure.num_parts
    draws = spaced_draws(
        results, chain, int(np.clip(_BUDGET / work, _FEWEST_REPLICATES, _MOST_REPLICATES))
    )
    shared = {name: x for name, x in draws.items() if name not in structure.image_sites}
    corpus, replicates = replicated(results, categories, shared, *sites)
    sizes = np.bincount(corpus.category_index, corpus.lengths > 0, corpus.num_categories)
    checked = [category for category in categories if sizes[category] >= FEWEST_IMAGES]
    table = pd.DataFrame(columns=["statistic", "category", "observed", "low", "high", "misfit"])
    if not (checked and sites):
        return table
    observed = {"position": corpus.positions, "word": corpus.words}
    actual = _statistics(corpus, {site: observed[site] for site in sites})
    made = [_statistics(corpus, each) for each in replicates]
    rows = []
    for name, values in actual.items():
        others = np.array([each[name] for each in made])
        low, high = np.quantile(others, [0.05, 0.95], axis=0)
        roots, is_outside = np.cbrt(others), (values < others.min(0)) | (values > others.max(0))
        scores = is_outside * abs(np.cbrt(values) - roots.mean(0)) / (roots.std(0) + 1e-30)
        rows += [
            (name, corpus.categories[x], values[x], low[x], high[x], scores[x]) for x in checked
        ]
    table = pd.DataFrame(rows, columns=table.columns)
    limit = stats.t(len(made) - 1).isf(_FALSE_ALARMS / 2 / len(table))
    return table.assign(misfit=table["misfit"] > limit)


def variation_of(results: Results) -> list[dict[str, Any]]:
    """Return the rows of `variation` for every category and the best chain. They are cached."""
    if results.variation is None and results.task.model is not None:
        categories = list(range(results.task.corpus.num_categories))
        results.variation = variation(results, categories, results.best_chain).to_dict("records")
    return results.variation or []


def _statistics(corpus: Corpus, data: Draw) -> dict[str, np.ndarray]:
    """Return each statistic's value in every category, by its name."""
    found, nouns, images = {}, nouns_of(corpus), corpus.image_index
    if "position" in data:
        means = pd.DataFrame(np.asarray(data["position"], float)).groupby(images).mean()
        spreads = means.groupby(corpus.category_index[means.index]).std()
        spreads = spreads.reindex(range(corpus.num_categories)).to_numpy()
        for axis, values in zip(corpus.axis_names, spreads.T, strict=True):
            found[f"Sd of each {nouns.image}'s mean {axis}"] = values
        found["Dispersion of the counts by region"] = _dispersions(
            corpus, _regions(corpus, data["position"])
        )
    if "word" in data:
        name = corpus.columns.word if corpus.columns else "word"
        found[f"Dispersion of the counts by {name}"] = _dispersions(corpus, data["word"])
    return found


def _regions(corpus: Corpus, positions: np.ndarray) -> np.ndarray:
    """Number regions that hold equal shares of a category, by halving along the axes in turn."""
    regions, categories = np.zeros(len(positions), int), corpus.category_index[corpus.image_index]
    for step in range(_NUM_HALVINGS):
        values = pd.Series(positions[:, step % corpus.num_axes])
        medians = values.groupby(regions * corpus.num_categories + categories).transform("median")
        regions = 2 * regions + (values > medians).to_numpy()
    return regions


def _dispersions(corpus: Corpus, kinds: np.ndarray) -> np.ndarray:
    """Return each category's chi-squared statistic of images × kinds, per degree of freedom."""
    size, count = int(kinds.max()) + 1, corpus.num_categories
    cells, counts = np.unique(
        corpus.image_index.astype(np.int64) * size + kinds, return_counts=True
    )
    images, kinds = np.divmod(cells, size)
    categories = corpus.category_index[images].astype(np.int64)
    columns, column = np.unique(categories * size + kinds, return_inverse=True)
    ratios = counts**2 / corpus.lengths[images] / np.bincount(column, counts)[column]
    squares = np.bincount(categories, counts, count) * (np.bincount(categories, ratios, count) - 1)
    num_rows = np.bincount(corpus.category_index, corpus.lengths > 0, count)
    num_columns = np.bincount(columns // size, minlength=count)
    return np.maximum(squares, 0) / np.maximum((num_rows - 1) * (num_columns - 1), 1)
