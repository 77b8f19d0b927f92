"""The pictures that the `maps` command writes."""

import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from sharedparts import plots
from sharedparts.cli.options import save_picture
from sharedparts.estimator import SharedParts
from sharedparts.storage.files import check_all_writable

_MOST_PAIRED = 6


def write_maps(
    run: SharedParts,
    folder: Path,
    between: tuple[str, str] | None,
    words: list[str] | None,
    at: list[str] | None,
    force: bool,
    **options: Any,
) -> list[Path]:
    """Write the categories' densities, and the difference of one pair of them or of every pair."""
    corpus = run.corpus_
    pairs = list(itertools.combinations(corpus.categories, 2))
    if between:
        pairs = [tuple(_named(between, corpus.categories))]
    elif corpus.num_categories > _MOST_PAIRED:
        raise ValueError(
            f"There are {corpus.num_categories} categories, which make too many pairs. Pick two "
            "with --between."
        )
    options["word"] = words and _named(words, corpus.word_names or range(corpus.num_words))
    options["at"] = dict(map(_parsed_slice, at or ()))
    shown = list(pairs[0]) if between else None
    drawings: dict[str, Callable[[], Any]] = {
        "density": partial(plots.density, run, shown, **options)
    }
    for a, b in pairs:
        name = "-minus-".join(quote(str(label), safe=" ") for label in (a, b))
        drawings[name] = partial(plots.difference, run, a, b, **options)
    paths = [folder / f"{name}.png" for name in drawings]
    check_all_writable(paths, "plot", force)
    for draw, path in zip(drawings.values(), paths, strict=True):
        save_picture(draw, path, force)
    return paths


def _named(texts: Any, known: Any) -> list[Any]:
    """Find the labels or types that these texts stand for, since they may be numbers."""
    by_text = {str(name): name for name in known}
    return [by_text.get(text, text) for text in texts]


def _parsed_slice(text: str) -> tuple[str, float]:
    name, _, value = text.rpartition("=")
    try:
        return name.strip(), float(value)
    except ValueError:
        raise ValueError(f"Cannot read --at {text}. Write AXIS=VALUE, such as z=-6.") from None
