"""Saving and loading a corpus and its vocabulary, as groups of a NetCDF file."""

import dataclasses
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xarray as xr

from sharedparts.features import FeatureType, Vocabulary
from sharedparts.features.in_memory import path_and_box
from sharedparts.model import Corpus
from sharedparts.model.corpus import SCALES, as_table, with_provenance
from sharedparts.model.frames import Columns
from sharedparts.storage.files import PathName
from sharedparts.storage.netcdf import Groups, opened, write_groups
from sharedparts.storage.schema import as_arrays, as_dataset

_COVARIATE, _MARK, _SCALE = "covariate.", "mark.", "scale."


def save_corpus(corpus: Corpus, path: PathName, *, overwrite: bool = False) -> None:
    """Write a corpus and its vocabulary to a NetCDF file, to avoid extracting features again.

    Args:
        corpus: The corpus to save.
        path: The file to write.
        overwrite: Whether to replace a file that is not an earlier corpus file.

    Example::

        sharedparts.save_corpus(Vocabulary().fit_transform("photos/train"), "train.nc")
    """
    write_groups(path, "corpus", corpus_groups(corpus, path), overwrite=overwrite)


def load_corpus(path: PathName, *, features: FeatureType | None = None) -> Corpus:
    """Read a corpus file, or the training corpus of a run file.

    Args:
        path: A file that `save_corpus` or `SharedParts.save` wrote.
        features: Your own feature function, if the corpus was made with one. A file holds no code.

    Returns:
        The corpus, with its vocabulary if it has one.
    """
    with opened(path, "corpus", "run", only=("corpus", "vocabulary")) as tree:
        return read_corpus(tree["corpus"], read_vocabulary(tree, features), path)


def corpus_groups(corpus: Corpus, path: PathName) -> Groups:
    groups = {"corpus": corpus_dataset(corpus, path)}
    if (vocabulary := corpus.vocabulary) is None:
        return groups
    if not isinstance(vocabulary, Vocabulary):
        raise ValueError(f"Only a Vocabulary can be saved with a corpus, not {vocabulary!r:.60}.")
    centres = {"centres": (("word", "component"), vocabulary.centres_)}
    settings = {"settings": json.dumps(vocabulary.settings())}
    return groups | {"vocabulary": xr.Dataset(centres, attrs=settings)}


def corpus_dataset(corpus: Corpus, path: PathName) -> xr.Dataset:
    if corpus.positions is None:
        raise ValueError("A corpus without observations cannot be saved.")
    variables = {
        "position": (("feature", "axis"), np.asarray(corpus.positions)),
        "length": ("image", np.asarray(corpus.lengths)),
        "category_index": ("image", np.asarray(corpus.category_index)),
    }
    if corpus.words is not None:
        variables["word"] = ("feature", np.asarray(corpus.words))
    if corpus.descriptors is not None:
        variables["descriptor"] = (("feature", "entry"), np.asarray(corpus.descriptors))
    if corpus.image_sizes is not None:
        variables["image_size"] = (("image", "side"), np.asarray(corpus.image_sizes))
    # JSON keeps any file name intact, and keeps the label 7 apart from the label "7".
    texts = {"categories": json.dumps(corpus.categories), "names": json.dumps(corpus.names)}
    # The photos' folder is saved relative to the file. A path by way of the root would give away
    # the whole absolute path, so it is left out.
    with suppress(ValueError):  # No path leads from one drive to another.
        if corpus.folder and Path(os.path.commonpath([corpus.folder, _beside(path)])).name:
            texts["folders"] = json.dumps([os.path.relpath(corpus.folder, _beside(path))])
    texts |= {
        name: json.dumps(getattr(corpus, name)) for name in ("word_names", "levels", "columns")
    }
    named = {_COVARIATE + name: rows for name, rows in corpus.covariates.items()}
    named |= {_MARK + name: values for name, values in corpus.mark_values.items()}
    # Categories that were added to a run do not change the scales with which it was fitted.
    named |= dict(zip(*_scales(corpus)[:2], strict=True))
    attrs = texts | {"num_words": corpus.num_words}
    return xr.Dataset(variables, attrs=attrs).assign(as_dataset(named))


def read_vocabulary(tree: xr.DataTree, features: FeatureType | None) -> Vocabulary | None:
    if "vocabulary" not in tree.children:
        return None
    group = tree["vocabulary"]
    settings = json.loads(group.attrs["settings"])
    return Vocabulary.restore(settings, group.dataset["centres"].values, features)


def read_corpus(
    group: xr.DataTree | xr.DataArray, vocabulary: Vocabulary | None, path: PathName
) -> Corpus:
    arrays, categories = as_arrays(group), json.loads(group.attrs["categories"])
    ends = arrays["length"].cumsum()[:-1]
    corpus = Corpus.from_arrays(
        np.split(arrays["word"], ends) if "word" in arrays else None,
        np.split(arrays["position"], ends),
        [categories[index] for index in arrays["category_index"]] if categories else None,
        int(group.attrs["num_words"]),
        categories=categories,
        names=json.loads(group.attrs["names"]),
        image_sizes=arrays.get("image_size"),
        vocabulary=vocabulary,
        descriptors=np.split(arrays["descriptor"], ends) if "descriptor" in arrays else None,
        covariates=_under(_COVARIATE, arrays),
    )
    word_names, levels, columns = (
        json.loads(group.attrs.get(name, "[]")) for name in ("word_names", "levels", "columns")
    )
    levels = tuple((name, tuple(each)) for name, each in levels)
    corpus = dataclasses.replace(corpus, mark_values=_under(_MARK, arrays), levels=levels)
    columns = Columns.of(dict(zip(Columns._fields, columns, strict=True))) if columns else None
    corpus = as_table(corpus, word_names, columns)
    names, computed, layout = _scales(corpus)
    saved = layout.unflatten(
        arrays.get(name, x)[()] for name, x in zip(names, computed, strict=True)
    )
    corpus = dataclasses.replace(corpus, **saved)
    if vocabulary is None or not (relative := [x for x in corpus.names if not os.path.isabs(x)]):
        return corpus
    stated = json.loads(group.attrs.get("folders", "[]"))
    folders = [os.path.normpath(_beside(path) / each) for each in (*stated, Path.cwd(), ".")]
    first = path_and_box(relative[0])[0]
    found = (folder for folder in folders if os.path.isfile(os.path.join(folder, first)))
    return with_provenance(corpus, folder=next(found, folders[0]))


def _scales(corpus: Corpus) -> tuple[list[str], list[np.ndarray], Any]:
    """Flatten the corpus's `SCALES` into names, arrays and the layout that restores them."""
    pairs, layout = jax.tree.flatten_with_path({name: getattr(corpus, name) for name in SCALES})
    names = [_SCALE + jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in pairs]
    return names, [np.asarray(x) for _, x in pairs], layout


def _under(prefix: str, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}


def _beside(path: PathName) -> Path:
    return Path(path).expanduser().resolve().parent
