"""Results follow names and indices, however a table is ordered, typed or saved."""

import itertools

import arviz_stats
import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.model_selection import GroupKFold, cross_val_score

from sharedparts import SharedParts
from sharedparts.estimator import results_of
from sharedparts.inputs.data import Reader
from sharedparts.model import Corpus, Priors, frames

pytestmark = pytest.mark.slow

COLUMNS = {"image": "plot", "word": "kind", "label": "soil", "marks": "ill", "covariates": "age"}
LEVELS = ["low", "medium", "high"]
FORMATS = ["frame", "polars", "pyarrow", "dict", ".csv", ".csv.gz", ".tsv", ".parquet", ".xlsx"]


def random_table(seed, first=1):
    """Twelve plots on three soils. The values have few bits, so that float32 holds them."""
    rng, plot = np.random.default_rng(seed), np.repeat(np.arange(12), 20)
    west = rng.random(240) < np.array([0.1, 0.5, 0.9])[plot % 3]
    table = pd.DataFrame(
        {"plot": plot + first, "soil": np.array(LEVELS)[plot % 3], "age": plot % 4}
    )
    table["kind"] = np.where(rng.random(240) < 0.2, 10, np.where(west, 1, 2))
    table[["x", "y"]] = (16 * rng.normal(np.c_[70 - 50 * west, 50 + 0 * west], 5)).round() / 16
    return table.assign(ill=rng.random(240) < 0.2 + 0.6 * west)


def disguised(table, seed, folder):
    """Return the table in another form, and its rows in their new order, with their new index."""
    rng, form = np.random.default_rng(seed), FORMATS[seed % len(FORMATS)]
    rows = table.sample(frac=1, random_state=rng).reset_index(drop=True)
    types = {"plot": ["int32", "float64", "str", "Int64"], "kind": ["int8", "float64", "str"]}
    types |= {"soil": ["object", "category", "string"], "x": ["float32", "Float64"]}
    types |= {"age": ["uint8", "float64"], "ill": ["bool", "boolean", "int64"]}
    other = rows.astype({name: rng.choice(options) for name, options in types.items()})
    other = other[rng.permutation(list(other))].rename(columns=str.upper if seed % 2 else str)
    if form == "frame":
        index = rng.integers(100, size=len(rows))
        return other.set_axis(index).astype({"Y" if seed % 2 else "y": ">f8"}), rows.set_axis(index)
    if not form.startswith("."):
        converters = {
            "polars": pl.from_pandas,
            "pyarrow": pa.table,
            "dict": lambda x: x.to_dict("list"),
        }
        return converters[form](other), rows
    path, options = (
        folder / f"{seed}{form}",
        {"sep": "\t", "decimal": ","} if form == ".tsv" else {},
    )
    writer = {".parquet": other.to_parquet, ".xlsx": other.to_excel}.get(form, other.to_csv)
    writer(path, index=False, **options)
    return path, rows


def fit(table, seed=0):
    settings = {"num_chains": 2, "num_warmup": 100, "num_samples": 300, "progress": False}
    return SharedParts(2, columns=COLUMNS, random_state=seed, **settings).fit(table)


@pytest.fixture(scope="module")
def run():
    table = random_table(0)
    return fit(table.assign(soil=pd.Categorical(table["soil"], LEVELS, ordered=True)))


def keyed_results(run, data, rows):
    """Each result, keyed by its group or by its point's values."""
    by_group = run.predict_proba(data, as_frame=True).assign(label=run.predict(data))
    by_group[["a", "b", "c"]] = run.log_likelihood(data)
    explained, imputed = run.explain(data), run.impute(data, "ill")
    for each in (explained, imputed):
        pd.testing.assert_index_equal(each.index, rows.index, exact=False, check_names=False)
    by_point = rows.assign(**explained[["part", "evidence"]], p=imputed[1])
    return by_group.sort_index(), by_point.sort_values(["plot", "x", "y"], ignore_index=True)


def check_one_run(run, seed, folder):
    table = random_table(1 + seed, first=100)
    expected, found = (
        keyed_results(run, table, table),
        keyed_results(run, *disguised(table, seed, folder)),
    )
    for pair in zip(found, expected, strict=True):
        pd.testing.assert_frame_equal(*pair, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:Monte Carlo error could")
@pytest.mark.parametrize("seed", range(len(FORMATS)))
def test_one_run_gives_the_same_results_for_any_form_of_a_table(run, seed, tmp_path):
    check_one_run(run, seed, tmp_path)


def rows_in_the_corpus_order(reader, data, describe):
    found = describe(reader.in_words_of(reader.train, reader.open(data, labelled=False)))
    return found.reset_index(drop=True)


@pytest.mark.filterwarnings("ignore:Monte Carlo error could")
@pytest.mark.parametrize(
    "fault",
    [
        (Reader, "per_point", rows_in_the_corpus_order),
        (frames, "name_of", str),
    ],
    ids=["rows by position", "100.0 is not 100"],
)
def test_that_check_fails_if_a_fault_is_put_back(run, tmp_path, monkeypatch, fault):
    monkeypatch.setattr(*fault)
    with pytest.raises(AssertionError, match="are different"):
        [check_one_run(run, seed, tmp_path) for seed in range(len(FORMATS))]


@pytest.mark.parametrize("seed", [4, 7, 8])
def test_a_refit_agrees_within_monte_carlo_error(run, seed, tmp_path):
    other = fit(disguised(random_table(0), seed, tmp_path)[0], seed)

    def of_western_part(run, site):
        sites = run.posterior_["posterior"].to_dataset()
        part = sites["part_mean"].sel(axis="x").mean(["chain", "draw"]).argmin("part")
        return sites.assign_coords(word=sites["word"].astype(str))[site].sel(part=part, drop=True)

    pairs = [
        [of_western_part(x, site) for x in (run, other)]
        for site in ("part_weights", "group_weights", "word_probs")
    ]
    for first, second in [*pairs, [x.share(lambda x: x[:, 0] < 45) for x in (run, other)]]:
        gaps = first.mean(["chain", "draw"]) - second.mean(["chain", "draw"])
        errors = np.hypot(arviz_stats.mcse(first), arviz_stats.mcse(second))
        assert gaps.size == first[0, 0].size
        assert (abs(gaps) < 4.5 * errors).all()


def test_sites_keep_an_ordered_label_and_scores_follow_sorted_classes(run):
    assert run.posterior_["posterior"]["category"].values.tolist() == LEVELS
    assert run.classes_.tolist() == sorted(LEVELS)
    test = random_table(1, first=100)
    best = run.classes_[run.log_likelihood(test).argmax(axis=1)]
    assert np.mean(best == test.groupby("plot")["soil"].first()) > 0.8


def test_arviz_labels_every_pair_of_sites_rightly(run):
    means = run.posterior_["posterior"].to_dataset().mean(["chain", "draw"])
    for names in itertools.permutations(["part_weights", "word_probs", "group_weights"], 2):
        table = arviz_stats.summary(run.posterior_, list(names), kind="stats", round_to="none")
        expected = np.concatenate([means[name].values.ravel() for name in names])
        np.testing.assert_allclose(table["mean"], expected, rtol=1e-4)
        assert "group_weights" not in names or "group_weights[12, 1]" in table.index


def test_the_terms_for_loo_are_in_the_order_of_the_names(run):
    terms = run.to_arviz(log_likelihood=True)["log_likelihood"]["features"]
    assert terms["image"].values.tolist() == sorted(run.corpus_.names) != list(run.corpus_.names)


def test_labels_and_priors_are_matched_by_name():
    table = random_table(0).sample(frac=1, random_state=0)
    reader, truth = Reader(False, False, columns=COLUMNS), table.groupby("plot")["soil"].first()
    for y in (
        table["soil"],
        table["soil"].to_numpy(),
        table["soil"].sort_index(),
        truth,
        truth.to_dict(),
    ):
        corpus = reader.open_with(table, y, None)
        assert corpus.labels.tolist() == truth[[*map(int, corpus.names)]].tolist()
    beta = Priors(beta=pd.Series({10: 3.0, 2: 2.0, 1: 1.0})).for_corpus(corpus).beta
    assert beta.tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="lacks '10'"):
        Priors(beta={1: 1.0, 2: 1.0}).for_corpus(corpus)


@pytest.mark.filterwarnings("ignore:Monte Carlo error could")
def test_the_other_rows_of_a_training_group_are_not_scored(run):
    table = random_table(0)
    assert run.score(table) > 0.8
    with pytest.raises(ValueError, match="GroupKFold"):
        run.score(table[::2])
    assert len(run.predict(table[::2])) == 12


@pytest.mark.filterwarnings("ignore:Monte Carlo error could")
def test_cross_validation_by_group_takes_a_label_per_row():
    table, columns = (
        random_table(0)[["plot", "kind", "x", "y", "soil"]],
        {"image": "plot", "word": "kind"},
    )
    estimator = SharedParts(2, columns=columns, num_chains=1, num_samples=20, progress=False)
    scores = cross_val_score(
        estimator, table.drop(columns="soil"), table["soil"], groups=table["plot"], cv=GroupKFold(2)
    )
    assert scores.mean() > 0.7


def test_several_files_are_read_in_turn(run, tmp_path):
    table = random_table(1, first=100)
    for name, rows in {"a.csv": table[:120], "b.csv": table[120:]}.items():
        rows.to_csv(tmp_path / name, index=False)
    found = run.log_likelihood([tmp_path / "a.csv", tmp_path / "b.csv"])
    np.testing.assert_array_equal(found, run.log_likelihood(table))
    np.testing.assert_array_equal(found[:2], run.log_likelihood(table[:40]))
    with pytest.raises(ValueError, match="in several of these files"):
        run.predict([tmp_path / "a.csv"] * 2)


def test_a_row_of_an_unseen_type_keeps_its_place(run):
    table = random_table(1, first=100)
    with pytest.warns(UserWarning, match="not seen in training"):
        found = run.impute(table.assign(kind=table["kind"].where(table.index != 5, 77)), "ill")
    assert found.index[found[1].isna()].tolist() == [5]


def test_renaming_leaves_the_traced_program_unchanged(run):
    table = random_table(0).rename(columns={"x": "east"})
    table = table.assign(kind="k" + table["kind"].astype(str), soil=table["soil"].str.upper())
    renamed = Corpus.from_frame(table, **COLUMNS, position=["east", "y"])
    programs = [results_of(run).task.on(x).call().program for x in (run.corpus_, renamed)]
    assert jax.tree.structure(programs[0]) == jax.tree.structure(programs[1])
