"""Shares and densities, against SciPy and against the groups' own shares."""

import dataclasses
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from sharedparts import SharedParts, load, plots
from sharedparts.cli.commands import main
from sharedparts.densities.answers import share_of
from sharedparts.densities.bootstrap import bootstrap_weights
from sharedparts.estimator import results_of
from sharedparts.model import Corpus, Priors
from sharedparts.plots.canvas import new_figure, offscreen
from sharedparts.recognition.model_verdict import relative_width

COLUMNS = {"image": ["subject", "task"], "word": "kind", "label": "task"}
QUICK = {"num_chains": 2, "num_warmup": 60, "num_samples": 150, "progress": False}


def fixations(seed=0, tasks=("read", "rest"), gain=0.1):
    """Subjects differ far more than tasks do. The left part lies near x = 20."""
    rng, subject = np.random.default_rng(seed), np.repeat(np.arange(20), 30 * len(tasks))
    task = np.tile(np.repeat(np.arange(len(tasks)), 30), 20)
    left = rng.random(len(task)) < 0.9 * rng.beta(2, 2, 20)[subject] + gain * (task == 0)
    frame = pd.DataFrame({"subject": subject, "task": np.array(tasks)[task]})
    frame["kind"] = np.where(rng.random(len(task)) < np.where(left, 0.8, 0.3), "long", "short")
    return frame.assign(x=rng.normal(np.where(left, 20, 70), 5), y=rng.normal(50, 10, len(task)))


def is_left(positions):
    return positions[:, 0] < 45


@pytest.fixture(scope="module")
def run():
    return SharedParts(2, columns=COLUMNS, search_rounds=0, **QUICK).fit(fixations())


def test_a_table_gets_weights_per_group(run):
    assert (run.model_, run.inference_) == ("varying_weights", "blocked")
    assert "reference" not in run.posterior_["posterior"]
    assert run.corpus_.names[:2] == ("0|read", "0|rest")
    assert run.corpus_.to_frame()["task"].tolist() == fixations()["task"].tolist()
    assert 0.8 < relative_width(results_of(run)) < 1.3


def test_a_share_agrees_with_the_groups_own_and_pairs_the_subjects(run):
    frame = fixations()
    own = (frame["x"] < 45).groupby([frame["subject"], frame["task"]]).mean().unstack()
    share = run.share(is_left)
    assert share.dims == ("chain", "draw", "category")
    np.testing.assert_allclose(share.mean(["chain", "draw"]), own.mean(), atol=0.01)
    np.testing.assert_allclose(share.std(["chain", "draw"]), own.sem(), rtol=0.2)
    paired = share.sel(category="read") - share.sel(category="rest")
    assert paired.std() == pytest.approx((own["read"] - own["rest"]).sem(), rel=0.2)
    assert paired.std() < 0.5 * np.hypot(*own.sem())
    both = run.share({"left": is_left, "right": lambda x: ~is_left(x)})
    np.testing.assert_allclose(both.sum("region"), 1, atol=1e-5)
    np.testing.assert_allclose(both.sel(region="left"), share)


def test_densities_equal_scipys_and_integrate_to_the_shares(run):
    x, y = np.meshgrid(np.arange(-10, 100, 2.5) + 1.25, np.arange(0, 100, 5.0) + 2.5)
    points, area = np.c_[x.ravel(), y.ravel()], 12.5
    density, share = run.density(points), run.share(is_left).values
    np.testing.assert_allclose(density.sum("point") * area, 1, atol=1e-3)
    np.testing.assert_allclose(density[..., is_left(points)].sum("point") * area, share, atol=2e-3)
    sites = run.posterior_["posterior"].to_dataset().isel(chain=1, draw=7)
    left, right = (
        stats.multivariate_normal(sites["part_mean"][j], sites["part_cov"][j]).pdf(points)
        for j in np.argsort(sites["part_mean"].values[:, 0])
    )
    expected = share[1, 7, :, None] * left + (1 - share[1, 7, :, None]) * right
    np.testing.assert_allclose(density[1, 7], expected, rtol=0.01, atol=1e-7)
    by_type = sum(run.density(points, word=kind) for kind in ("long", "short"))
    np.testing.assert_allclose(by_type, density, rtol=1e-3, atol=1e-9)


def test_a_share_follows_the_points_where_the_parts_miss_them(run):
    """A tenth of the points move to a narrow stripe, of which the fitted parts know nothing."""
    results, corpus = results_of(run), run.corpus_
    positions = corpus.positions.copy()
    positions[::10, 1] = 50
    task = dataclasses.replace(
        results.task, corpus=dataclasses.replace(corpus, positions=positions)
    )
    moved = dataclasses.replace(results, task=task, cache={})
    share = share_of(moved, lambda x: np.abs(x[:, 1] - 50) < 0.1, None, None)
    np.testing.assert_allclose(share.mean(["chain", "draw"]), 0.107, atol=0.01)


@pytest.mark.parametrize("num_groups", [5, 8, 40])
def test_intervals_of_the_bootstrap_cover_as_students_do(num_groups):
    corpus = Corpus.from_arrays([[0]] * num_groups, [[(0, 0)]] * num_groups, [0] * num_groups)
    values = np.random.default_rng(0).normal(size=(num_groups, 4000))
    low, high = np.quantile(bootstrap_weights(corpus, None, 1000, 0) @ values, [0.05, 0.95], axis=0)
    assert np.mean((low < 0) & (high > 0)) == pytest.approx(0.9, abs=0.025)


def test_bad_questions_are_refused(run):
    for ask, message in [
        (lambda: run.share(lambda x: x > 3), "one Boolean per point"),
        (lambda: run.share(lambda x: x["x"] > 3), "have no names"),
        (lambda: run.share((0, 3)), "must be a function"),
        (lambda: run.share(is_left, word="brief"), "no type 'brief'"),
        (lambda: run.share(is_left, cluster="x"), "columns that name the groups"),
        (lambda: run.density([[1, 2, 3]]), "one row per point"),
        (lambda: plots.difference(run, "read", "read"), "two different"),
    ]:
        with pytest.raises(ValueError, match=message):
            ask()


def test_a_named_column_that_the_model_ignores_is_refused():
    frame = fixations().assign(pupil=1.0, age=lambda x: x["subject"] + 20)
    for role, name in ("marks", "pupil"), ("covariates", "age"):
        estimator = SharedParts(2, model="shared_parts", columns=COLUMNS | {role: name})
        with pytest.raises(ValueError, match=f"does not use the {role[:-1]} '{name}'"):
            estimator.fit(frame[[*fixations(), name]])


def test_the_default_prior_neither_widens_tight_parts_nor_collapses_on_ties():
    def added_sd(x, count):
        corpus = Corpus.from_frame(fixations().assign(x=x), **COLUMNS)
        priors = Priors().for_corpus(corpus)
        return np.sqrt((priors.part_cov_scale[0, 0] + priors.part_mean_strength * 25**2) / count)

    centres, noise = (
        np.where(fixations()["x"] < 45, 20, 70),
        np.random.default_rng(0).normal(size=1200),
    )
    for sd in 0.01, 0.1, 5:
        assert added_sd(centres + sd * noise, 600) < 0.15 * sd
    rounded = np.round(centres + 1.5 * noise)
    assert added_sd(rounded, np.unique(rounded, return_counts=True)[1].max()) >= 0.39
    assert added_sd(centres, 600) > 0.1


def test_maps_show_the_difference_over_what_is_drawn(run):
    with offscreen():
        ax = new_figure(4, 3).subplots()
        ax.plot([0, 100], [0, 100])
        limits = ax.axis()
        plots.difference(run, "read", "rest", ax=ax)
        panels = plots.density(run, word="long")
    assert ax.axis() == limits
    pixels = ax.images[0].get_array()
    left, right = (half[..., 3:] * half[..., :3] for half in np.array_split(pixels, 2, axis=1))
    assert left[..., 0].sum() > left[..., 2].sum()
    assert right[..., 0].sum() < right[..., 2].sum()
    assert [x.get_title() for x in panels] == ["read, long", "rest, long"]


@pytest.mark.slow
def test_shifted_groups_untyped_points_and_three_axes(tmp_path, monkeypatch):
    rng, frame = np.random.default_rng(0), fixations().drop(columns="kind")
    frame["z"] = rng.normal(0, 1, len(frame)) + np.where(frame["subject"] % 2, -6, 6)
    columns = COLUMNS | {"word": None, "position": [*"xyz"]}
    run = SharedParts(2, model="shared_parts", columns=columns, **QUICK).fit(frame)
    # Each group's own shift puts it on one side, so the middle is empty.
    middle = run.density([(20, 50, 0), (20, 50, 6)]).mean(["chain", "draw", "category"])
    assert middle[0] < 0.01 * middle[1]
    assert run.share(lambda x: x[:, 2] > 0).mean() == pytest.approx(0.5, abs=0.02)
    assert "do not report them" in " ".join(run.diagnosis_.message.split())
    with pytest.raises(ValueError, match="Pick a margin"):
        plots.density(run)
    run.save(tmp_path / "run.nc")
    for options in ["--dims", "x", "z"], ["--at", "z=6"]:
        monkeypatch.setattr(
            sys, "argv", ["", "maps", f"{tmp_path}/run.nc", "-o", f"{tmp_path}/maps", *options]
        )
        with pytest.raises(SystemExit, match="0"):
            main()
    assert {x.name for x in tmp_path.glob("maps/*.png")} == {"density.png", "read-minus-rest.png"}


@pytest.mark.slow
def test_marks_covariates_and_added_categories(tmp_path):
    def described(frame):
        left, noise = frame["x"] < 45, np.random.default_rng(0).normal(size=len(frame))
        age = 40 + 30 * left.groupby(frame["subject"]).transform("mean")
        return frame.assign(
            age=age,
            pupil=np.exp(left + noise / 5),
            blink=left,
            eye=left.map({True: "l", False: "r"}),
        )

    columns = COLUMNS | {"marks": ["pupil", "blink", "eye"], "covariates": "age"}
    run = SharedParts(2, columns=columns, **QUICK).fit(frame := described(fixations()))
    sites = run.posterior_["posterior"].to_dataset().mean(["chain", "draw"])
    sites = sites.sortby(sites["part_mean"].sel(axis="x"))
    np.testing.assert_allclose(sites["mark_pupil_mean"], [1, 0], atol=0.05)
    np.testing.assert_allclose(sites["mark_eye_probs"].sel(mark_eye="l"), [1, 0], atol=0.01)
    assert sites["effect"].sel(covariate="age")[0] == -sites["effect"][1, 0] > 0.3
    assert ((run.impute(frame, "blink")[1] > 0.5) == frame["blink"]).all()

    new = described(fixations(1, ["search"], gain=0.3))
    grown = run.add_categories(new)
    grown.save(tmp_path / "run.nc")
    scores = load(tmp_path / "run.nc").log_likelihood(frame)
    np.testing.assert_allclose(scores[:, :2], run.log_likelihood(frame), atol=0.3)
    share = grown.share(is_left).sel(category="search").mean()
    assert share == pytest.approx((new["x"] < 45).mean(), abs=0.02)
