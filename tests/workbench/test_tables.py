"""Tables of points, from a DataFrame or a CSV to predictions and plots."""

import datetime
import warnings
from functools import partial

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from matplotlib.patches import Ellipse
from real_tables import columns_of, frames_of
from scipy.stats import chi2_contingency

from sharedparts import SharedParts, load, load_corpus, plots, save_corpus, write_report
from sharedparts.estimator import results_of
from sharedparts.features.points import read_points
from sharedparts.fitting.sampling import task_for
from sharedparts.inference.problem import read_problem
from sharedparts.inference.reading import read_structure
from sharedparts.inputs.data import Reader
from sharedparts.model import Corpus, Priors, observe, shared_parts, simulate
from sharedparts.model.call import ModelCall
from sharedparts.model.frames import Columns
from sharedparts.plots.canvas import new_figure, offscreen
from sharedparts.recognition.group_variation import variation
from sharedparts.runs import settings

COLUMNS = {"image": "plot", "word": "kind", "position": ["east", "north"], "label": "soil"}
KINDS = np.array([f"$kind_{letter} é" for letter in "mlkjihgfedcb"])


def table_of(corpus):
    """In metres, with the last category 30 further east."""
    frame = corpus.to_frame()
    return pd.DataFrame(
        {
            "plot": "p" + frame["image"],
            "kind": KINDS[frame["word"]],
            "east": 500 + 10 * frame["x"] + 30 * (frame["label"] == "category 2"),
            "north": 10 * frame["y"],
            "soil": frame["label"],
        }
    )


@pytest.fixture(scope="module")
def tables(planted):
    return [*map(table_of, planted)]


@pytest.fixture(scope="module")
def run(quick, tables):
    return quick(columns=COLUMNS, model="shared_parts").fit(tables[0])


def test_shuffled_rows_give_the_same_groups_labels_covariates_and_marks(tables):
    frame = tables[0].assign(slope=tables[0]["plot"].str[1:].astype(int) / 2)
    frame["health"] = np.where(
        frame["north"] > 0, "well", np.where(frame["east"] > 500, "ill", None)
    )
    shuffled = frame.sample(frac=1, random_state=0)
    corpus = Corpus.from_frame(shuffled, **COLUMNS, covariates="slope", marks=["health"])
    assert corpus.names == tuple(shuffled["plot"].unique())
    assert corpus.word_names == tuple(sorted(KINDS))
    assert corpus.mark_levels == {"health": ("ill", "well")}
    back = corpus.to_frame().sort_values("east", ignore_index=True)
    pd.testing.assert_frame_equal(
        back, frame.sort_values("east", ignore_index=True), check_dtype=False
    )

    by_name = frame.groupby("plot")["slope"].first()
    joined = corpus.with_covariates(again=by_name, plain=by_name.to_dict())
    for name in ("again", "plain"):
        np.testing.assert_array_equal(joined.covariates[name], corpus.covariates["slope"])
    with pytest.raises(ValueError, match="index of the covariate 'again' lacks 'p"):
        corpus.with_covariates(again=by_name.reset_index(drop=True))


@pytest.mark.parametrize(
    ("change", "keywords", "message"),
    [
        ({}, {"covariates": "east"}, "several values of the covariate 'east'"),
        ({}, {"label": "kind", "word": "soil"}, "several labels"),
        ({"north": "far"}, {}, "'far' in the column 'north'"),
        ({"north": np.nan}, {}, "its 'north' is missing"),
        ({"kind": None}, {}, "its 'kind' is missing"),
        ({}, {"marks": "height"}, r"lacks the columns \['height'\]"),
        ({}, {"word": ["kind", "soil"]}, "must name one column"),
        ({"day": datetime.date(2020, 1, 1)}, {"marks": "day"}, "holds times"),
        (
            {"m": lambda x: x["east"].astype(str).where(x.index > 0, "n.d.")},
            {"marks": "m"},
            "text 'n.d.'",
        ),
    ],
)
def test_a_faulty_frame_is_refused_by_its_column(tables, change, keywords, message):
    with pytest.raises(ValueError, match=message):
        Corpus.from_frame(tables[0].assign(**change), **COLUMNS | keywords)


def test_nothing_in_a_frame_is_passed_over_silently():
    frame = pd.DataFrame({"image": 0, "word": [101, 205, 9001], "x": 0.0, "y": [1, 2, 3]})
    assert Corpus.from_frame(frame).word_names == (101, 205, 9001)
    assert Corpus.from_frame(frame, num_words=9002).words.tolist() == [101, 205, 9001]
    with pytest.warns(UserWarning, match=r"columns \['z'\] are not used"):
        Corpus.from_frame(frame.assign(z=1), word="word")


def test_the_default_priors_follow_each_axis(tables):
    frames = tables[0], tables[0].assign(north=tables[0]["north"] / 1000)
    scales = [Priors().for_corpus(Corpus.from_frame(x, **COLUMNS)).part_cov_scale for x in frames]
    np.testing.assert_allclose(scales[1], scales[0] * [1, 1e-6])


def test_a_tables_defaults_yield_to_what_is_stated_and_last_through_a_file(run, tmp_path):
    run.save(tmp_path / "run.nc")
    loaded = load(tmp_path / "run.nc").set_params(progress=False).extend(4)
    assert loaded.posterior_["posterior"].sizes["chain"] == 4
    assert run.priors_.part_cov_dof == loaded.priors_.part_cov_dof == 2.5
    assert loaded.priors.part_cov_dof is None
    assert Priors(part_cov_dof=6).for_corpus(run.corpus_).part_cov_dof == 6
    assert settings.counts_for(SharedParts(num_chains=2), run.corpus_)["num_chains"] == 2


def test_a_table_gets_the_same_priors_however_it_is_passed(tables):
    frame = tables[0].rename(columns={COLUMNS["image"]: "image", COLUMNS["label"]: "label"})
    frame = frame.assign(word=pd.factorize(frame[COLUMNS["word"]])[0], x=frame.east, y=frame.north)
    frame = frame[["image", "label", "word", "x", "y"]]
    calls = [ModelCall(shared_parts, (Corpus.from_frame(frame), 3, Priors(beta=0.3)), {})]
    for corpus in Corpus.from_frame(frame), Corpus.from_frame(frame, word="word"):
        for priors in {"beta": 0.3}, Priors(beta=0.3):
            estimator = SharedParts(3, model="shared_parts", priors=priors, progress=False)
            calls.append(task_for(estimator, corpus).call())
    under_mcmc, *others = (read_problem(x, read_structure(x)).priors for x in calls)
    for priors in others:
        jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-6), priors, under_mcmc)
    np.testing.assert_allclose(
        under_mcmc.parts.centre.array()[0, 0], frame[["x", "y"]].mean(), 1e-6
    )
    assert (under_mcmc.alpha[0, 0], under_mcmc.parts.dof[0, 0]) == (0.5, 2.5)


def test_new_data_is_matched_by_name(run, tables):
    test = tables[1]
    assert run.score(test) > 0.9
    some = test[test["kind"] > sorted(KINDS)[2]]
    padded = some.assign(kind=pd.Categorical(some["kind"], KINDS))
    np.testing.assert_array_equal(run.log_likelihood(some), run.log_likelihood(padded))
    swapped = Corpus.from_frame(some, **COLUMNS | {"position": ["north", "east"]})
    np.testing.assert_array_equal(run.log_likelihood(some), run.log_likelihood(swapped))

    strange = test.assign(kind=test["kind"].where(test.index.isin(some.index), "yew"))
    with pytest.warns(UserWarning, match=r"not seen in training: \['yew'\]"):
        np.testing.assert_array_equal(run.log_likelihood(strange), run.log_likelihood(some))
    coded = some.assign(kind=some["kind"].astype("category").cat.codes)
    for codes in coded, Corpus.from_frame(coded, 12, **COLUMNS):
        with pytest.raises(ValueError, match="not their codes"):
            run.predict(codes)


def test_names_last_through_files_arviz_and_explanations(run, tables, tmp_path):
    run.save(tmp_path / "run.nc")
    loaded = load(tmp_path / "run.nc")
    tables[1].drop(columns="soil").to_csv(tmp_path / "test.csv")
    np.testing.assert_allclose(
        loaded.log_likelihood(tmp_path / "test.csv"), run.log_likelihood(tables[1])
    )
    posterior = loaded.posterior_["posterior"]
    assert posterior["word"].values.tolist() == sorted(KINDS)
    assert posterior["axis"].values.tolist() == ["east", "north"]
    why = loaded.explain(tables[1])
    assert (why["word"].tolist(), why["east"].tolist()) == tuple(
        tables[1][name].tolist() for name in ("kind", "east")
    )
    marked = Corpus.from_frame(tables[0], **COLUMNS, marks=["north", "soil"])
    save_corpus(marked, tmp_path / "corpus.nc")
    assert load_corpus(tmp_path / "corpus.nc").to_frame().equals(marked.to_frame())


@pytest.mark.slow
def test_parts_are_drawn_where_their_points_are(run, tables, tmp_path):
    with offscreen():
        panels = plots.category_parts(run)
        pitch = new_figure(3, 3).subplots()
        pitch.plot([400, 600], [-50, 50])
        limits = pitch.axis()
        plots.category_parts(run, "category 2", ax=pitch)
        titles = [x.get_title("left") for x in plots.part_patches(run).child_axes]
        assert len(plots.prior_check(SharedParts(4, columns=COLUMNS), tables[0], num_draws=2)) == 3
    centres = [np.mean([x.center for x in ax.findobj(Ellipse)], axis=0) for ax in panels]
    np.testing.assert_allclose(centres, [(500, 0), (500, 0), (530, 0)], atol=5)
    assert not panels[0].yaxis_inverted()
    assert (panels[0].get_xlabel().split()[0], panels[0].get_ylabel()) == ("east", "north")
    assert pitch.axis() == limits
    assert len(titles) == 4
    assert all("$kind_" in title for title in titles)
    write_report(run, tmp_path / "report.html", test=tables[1])
    page = (tmp_path / "report.html").read_text()
    assert all(text in page for text in ("Commonest types", ">north<", "Variation between"))


@pytest.mark.slow
def test_a_user_picks_two_of_three_axes(quick, tables):
    frame = tables[0].assign(depth=tables[0]["north"] / 1000 + np.sin(tables[0].index) / 1000)
    run = quick(columns=COLUMNS | {"position": ["east", "north", "depth"]}).fit(frame)
    with offscreen():
        with pytest.raises(ValueError, match=r"dims=\('east', 'north'\)"):
            plots.category_parts(run)
        ax = plots.category_parts(run, dims=("east", "depth"))[0]
    assert ax.get_ylabel() == "depth"
    assert max(abs(x.center[1]) for x in ax.findobj(Ellipse)) == pytest.approx(0.01, abs=0.003)


@pytest.mark.slow
def test_the_group_check_flags_only_a_model_that_lacks_the_groups_shifts(run, quick, tables):
    assert not variation(results_of(run), [0, 1, 2], 0)["misfit"].any()
    shifted = table_of(simulate(images_per_category=8, features_per_image=30, reference_sd=0.6)[0])
    aligned = quick(columns=COLUMNS, model="shared_parts", reference=False).fit(shifted)
    table = variation(results_of(aligned), [0, 1, 2], 0)
    assert (run.diagnosis_.model_fits, aligned.diagnosis_.model_fits) == (True, False)
    assert f"fails {table['misfit'].sum()} of 12 checks" in str(aligned.diagnosis_)
    assert table["misfit"].sum() >= 3
    mean_east = shifted[shifted["soil"] == "category 0"].groupby("plot")["east"].mean()
    assert table["observed"][0] == pytest.approx(mean_east.std())
    own = shifted[shifted["soil"] == "category 0"]
    test = chi2_contingency(pd.crosstab(own["plot"], own["kind"]))
    assert table["observed"][9] == pytest.approx(test.statistic / test.dof)


@pytest.mark.slow
def test_a_part_that_the_prior_blurs_is_warned_of(quick, tables):
    with pytest.warns(UserWarning, match="much wider than most of their points"):
        quick(columns=COLUMNS, priors=Priors(part_cov_scale=1e6)).fit(tables[0])


CLEAN = pd.DataFrame(
    {
        "g": ["007", "7", "é 1"],
        "t": ["None", "a,b", 'say "x"'],
        "x": [0.5, -1234.25, 3.0],
        "y": [1e-7, 2.125, 0.0],
        "m": [np.nan, 1.5, 2.0],
    }
)
NAMED = Columns("g", "t", marks=("m",))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("sep", "decimal"), [",.", ",,", ";,", ";.", "\t,", "\t.", "|."])
def test_a_csv_reads_alike_however_it_is_saved(tmp_path, encoding, sep, decimal):
    text = CLEAN.to_csv(sep=sep, decimal=decimal, index=False, lineterminator="\n")
    text = text.replace("\n", f"{sep}\r\n")
    (path := tmp_path / "points.csv").write_bytes(
        f"A title\r\n\r\n{text}{sep * 4}".encode(encoding)
    )
    found = read_points(path, NAMED).reset_index(drop=True)
    found.attrs = {}
    pd.testing.assert_frame_equal(found, CLEAN, check_dtype=False, check_column_type=False)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ('g,t,x,y\n1,a,"1,200",3\n1,a,950,4', "line 2: '1,200' .* thousands"),
        ("g;t;x;y\n1;a;1.200;3\n1;a;950;4", "line 2: '1.200' .* thousands"),
        ("g;t;x;y\n1;a;1,5;3\n1;a;1.200;4", "line 2: '1,5' .* comma.* '1.200' on line 3"),
        ("g;t;x;y\n1;a;1.200,5;3", "line 2: .* not a plain number"),
        ("g,t,x,y\n1,a,1,5,3,5", "line 2 has more cells"),
        ("g,t,x,y\n1,a,,3", "line 2: its 'x' is missing"),
        ('g,t,x,y,note\n1,a,1,2,"\n1,a,3,4,"\n', "line 2 has a cell that swallows"),
        ("g,t,x,y\n1.23457E+15,a,1,2", "spreadsheet has rounded"),
        ("g,t,x,y,m\n1,a,1,2,3\n1,a,1,2,#DIV/0!", "line 3: '#DIV/0!' in the column 'm'"),
        ("g,t,x,y,x\n1,a,1,2,3", "two columns called 'x'"),
        ("g,type,x,y\n1,a,1,2", r"lacks the columns \['t'\]"),
        ('"g","t","x","y"\n1,"a",1,2\n\n1,NA,1,2', "line 4: its 't' is missing"),
        ("g,t,x,y\n1,a,1,2\n#N/A,a,1,2", "line 3: its 'g' is missing"),
        ("g,t,x,y\n1,a,1,2\nTotal,all,1,2", "line 3 seems to hold totals"),
        ("g,t,x,y\n" + "1,a,1,2\n" * 12 + "Σ,Σ,12,24", "line 14 seems to hold totals"),
        ('g,t,x,y\n1,"a,1,2\n1,a,1,2', "never closed"),
    ],
)
def test_a_doubtful_csv_is_refused_by_its_line(tmp_path, rows, message):
    (path := tmp_path / "points.csv").write_text(rows)
    with pytest.raises(ValueError, match=message):
        Reader(False, False, columns=NAMED._asdict() | {"marks": ["m"] * (",m" in rows)}).open(
            path, labelled=None
        )


@pytest.mark.slow
@pytest.mark.rotating
@pytest.mark.parametrize("name", ["football", "peaks"])
def test_the_papers_model_of_a_real_table_is_flagged(real_data, name):
    run = SharedParts(
        10, model="shared_parts", columns=columns_of(name), num_samples=100, search_rounds=0
    )
    with warnings.catch_warnings(action="ignore"):  # Of blurred parts.
        run.set_params(progress=False, num_chains=1).fit(frames_of(name)[0])
    assert run.diagnosis_.model_fits is False
    assert "--model varying-weights" in run.diagnosis_.model_message


@pytest.mark.slow
def test_a_drawn_part_holds_its_points_when_groups_lie_on_opposite_sides(quick, tables):
    table = tables[0].assign(
        north=tables[0]["north"] + 60 * (-1) ** tables[0]["plot"].str[1:].astype(int)
    )
    run = quick(columns=COLUMNS, model="shared_parts").fit(table)
    table["part"] = run.explain(table)["part"]
    with offscreen():
        ellipses = plots.category_parts(run, "category 0")[0].findobj(Ellipse)
    assert len(ellipses) > 1
    for ellipse in ellipses:
        own = table.query(f"soil == 'category 0' and part == {ellipse.get_gid().split()[1]}")
        offsets = ellipse.get_patch_transform().inverted().transform(own[["east", "north"]])
        assert np.mean(np.hypot(*offsets.T) < 1) > 0.7


@pytest.mark.slow
def test_mirrored_halves_are_one_part(quick):
    def mirrored(corpus, num_parts):
        with numpyro.plate("part", num_parts):
            mean = numpyro.sample(
                "mean", dist.TruncatedNormal(np.full(2, 20.0), 20, low=0).to_event(1)
            )
        weights = numpyro.sample("weights", dist.Dirichlet(np.ones(num_parts)))
        halves = [dist.Normal(mean * np.array([side, 1]), 2.0).to_event(1) for side in (1, -1)]
        observe(corpus, jax.numpy.tile(weights, 2), dist.Categorical(np.ones(1)), halves)

    rng, centres = np.random.default_rng(0), np.array([(30, 10), (15, 40), (-30, 10), (-15, 40)])
    table = pd.DataFrame(rng.normal(centres[np.arange(240) % 4], 2), columns=["x", "y"])
    run = quick(num_parts=2, model=mirrored, columns={"word": None}).fit(
        table.assign(image=table.index // 20)
    )
    assert run.posterior_["alignment"]["agreed"].all()
    assert not run.posterior_["overview"]["word_entropy"].max() > 1e-5
    with offscreen():
        drawn = [x.center for x in plots.category_parts(run)[0].findobj(Ellipse)]
    np.testing.assert_allclose(sorted(drawn), sorted(centres.tolist()), atol=1)
