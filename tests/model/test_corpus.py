import jax
import numpy as np
import pandas as pd
import pytest

import sharedparts
from sharedparts.model import Corpus, simulate

WORDS = [[0, 2, 1], [], [3], [1, 1]]
POSITIONS = [[(0, 0), (1, 0), (2, 5)], [], [(0, 1)], [(4, 4), (3, 2)]]
LABELS, NAMES = ["cat", "bus", "cat", "ant"], ["a", "b", "c", "d"]


def make(**changes):
    arguments = {"words": WORDS, "positions": POSITIONS, "labels": LABELS, "names": NAMES}
    return Corpus.from_arrays(**arguments | changes)


def images_of(corpus):
    rows = np.column_stack([corpus.words, corpus.positions])
    pieces = [piece.tolist() for piece in np.split(rows, corpus.offsets[1:-1])]
    return list(zip(corpus.names, corpus.labels, pieces, strict=True))


def test_ragged_images_are_stored_flat():
    corpus = make()
    assert corpus.words.tolist() == [0, 2, 1, 3, 1, 1]
    assert corpus.image_index.tolist() == [0, 0, 0, 2, 3, 3]
    assert corpus.lengths.tolist() == [3, 0, 1, 2]
    assert (corpus.categories, corpus.num_words) == (("ant", "bus", "cat"), 4)
    assert corpus.labels.tolist() == LABELS
    assert jax.jit(lambda corpus: corpus.words.sum() + corpus.num_words)(corpus) == 12


@pytest.mark.parametrize(
    ("index", "chosen"),
    [(-1, [3]), (slice(1, 3), [1, 2]), ([3, 0, 3], [3, 0, 3]), (np.arange(4) != 2, [0, 1, 3])],
)
def test_indexing_keeps_images_whole_and_keeps_the_categories(index, chosen):
    corpus = make()
    assert images_of(corpus[index]) == [images_of(corpus)[image] for image in chosen]
    assert corpus[index].categories == corpus.categories


def test_frames_round_trip_and_may_interleave_images():
    corpus = make()[[0, 2, 3]]
    frame = corpus.to_frame().iloc[[0, 3, 4, 1, 5, 2]]
    assert images_of(Corpus.from_frame(frame)) == images_of(corpus)


def test_split_is_a_seeded_partition_within_each_category():
    corpus, _ = simulate(images_per_category=8)
    train, test = corpus.split(0.25, seed=1)
    assert sorted(images_of(train) + images_of(test)) == sorted(images_of(corpus))
    assert np.bincount(test.category_index).tolist() == [2, 2, 2]
    assert corpus.split(0.25, seed=1)[1].names == test.names != corpus.split(0.25, seed=2)[1].names
    train, test = make().split(0.9)
    assert (set(train.labels), list(test.labels)) == (set(LABELS), ["cat"])


def test_subsample_takes_features_from_their_own_images():
    corpus, _ = simulate()
    small = corpus.subsample(images_per_category=2, features_per_image=5)
    assert np.bincount(small.category_index).tolist() == [2, 2, 2]
    assert set(small.lengths) == {5}
    whole = {name: rows for name, _, rows in images_of(corpus)}
    assert all(row in whole[name] for name, _, rows in images_of(small) for row in rows)


def test_categories_are_matched_by_name():
    corpus = make().with_categories(["cat", "dog", "bus", "ant"])
    assert corpus.category_index.tolist() == [0, 2, 0, 3]
    with pytest.raises(ValueError, match="Image b: unknown label 'bus'"):
        corpus.with_categories(["cat", "ant"])


def test_observations_can_be_taken_out_and_put_back():
    corpus = make()
    blank = corpus.without_observations()
    assert (blank.words, blank.positions, blank.num_features) == (None, None, 6)
    assert images_of(blank.with_observations(corpus.words, corpus.positions)) == images_of(corpus)


def third(entries, entry):
    return [*entries[:2], entry, entries[3]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_words": 3}, "Image c: feature 0 has a word out of the range 0 to 2"),
        ({"words": third(WORDS, [-1])}, "Image c: .*out of the range"),
        ({"words": third(WORDS, [0.5])}, "Image c: .*not a whole number"),
        ({"words": third(WORDS, ["wheel"])}, "Image c: .*must be numbers"),
        ({"words": third(WORDS, [[1]])}, "Image c: .*flat list"),
        ({"words": third(WORDS, [1, 2])}, "Image c: lengths differ"),
        ({"positions": third(POSITIONS, [(np.nan, 0)])}, "Image c: .*NaN or infinite position"),
        ({"positions": third(POSITIONS, [(0, np.inf)])}, "Image c: .*NaN or infinite position"),
        ({"positions": third(POSITIONS, [(0, 1, 2)])}, r"Image c: .*shape \(n, 2\)"),
        ({"positions": POSITIONS[:3]}, "image 3 is incomplete"),
        ({"labels": LABELS[:2]}, "image 2 is incomplete"),
        ({"labels": third(LABELS, None)}, "Image c: its label must be text or a number"),
        ({"labels": third(LABELS, np.nan)}, "Image c: its label must be text or a number"),
        ({"labels": third(LABELS, 7)}, "Image c: .*mixes text with numbers"),
        ({"categories": ["cat", "ant"]}, "Image b: unknown label 'bus'"),
        ({"categories": ["cat", "cat", "ant", "bus"]}, "a name twice"),
        ({"words": [], "positions": [], "labels": [], "names": []}, "at least one image"),
    ],
)
def test_a_bad_corpus_is_refused_with_the_image_and_the_cause(changes, message):
    with pytest.raises(ValueError, match=message):
        make(**changes)


def test_a_bad_frame_is_refused():
    frame = pd.DataFrame({"image": ["a", "a"], "word": 0, "x": 0, "y": 1, "label": ["u", "v"]})
    with pytest.raises(ValueError, match="group a has several labels"):
        Corpus.from_frame(frame)
    with pytest.raises(ValueError, match=r"lacks the columns \['y'\]"):
        Corpus.from_frame(frame.drop(columns="y"))
    with pytest.raises(ValueError, match="row 1: its 'image' is missing"):
        Corpus.from_frame(frame.assign(image=["a", None]))


def test_covariates_follow_their_images(tmp_path):
    corpus = simulate()[0]
    corpus = corpus.with_covariates(number=np.arange(30), **{"a/b": np.eye(30)[:, :2]})
    sharedparts.save_corpus(corpus.split()[1].subsample(features_per_image=3), tmp_path / "c.nc")
    kept = sharedparts.load_corpus(tmp_path / "c.nc")
    assert kept.covariates["number"].tolist() == list(map(int, kept.names))
    assert kept.covariates["a/b"].shape == (len(kept), 2)
    with pytest.raises(ValueError, match="a row for each of the 30 images"):
        corpus.with_covariates(age=[1, 2])
    with pytest.raises(ValueError, match="Image 0: its 'age' is NaN"):
        corpus.with_covariates(age=np.full(30, np.nan))
