import io
from types import SimpleNamespace

import matplotlib
import numpy as np
import pandas as pd
import pytest
from altered_runs import ODD_NAMES, altered, with_photos_gone
from matplotlib.figure import Figure
from PIL import Image
from scipy.stats import multivariate_normal

from sharedparts import plots
from sharedparts.plots.canvas import colour_of, offscreen
from sharedparts.plots.chain_view import ChainView
from sharedparts.plots.patches import typical_features
from sharedparts.toys.pictures import SIDE

PLACES = ("part_mean", "part_cov", "reference", "reference_mean", "reference_cov")


@pytest.fixture(autouse=True)
def no_windows():
    with offscreen():
        yield


def ellipses(ax):
    return {int(patch.get_gid().split()[1]): patch for patch in ax.patches}


def points(ax, name):
    [found] = [collection for collection in ax.collections if collection.get_gid() == name]
    return found


def texts(labels):
    return [label.get_text() for label in labels]


def evaluation_of(labels):
    counts = 5 * np.eye(len(labels), dtype=int)
    counts[0, 1] = 3
    return SimpleNamespace(
        balanced_accuracy=0.9,
        confusion=pd.DataFrame(counts, labels, labels),
        roc={label: ([0, 0.01 * n, 1], [0, 0.8, 1]) for n, label in enumerate(labels)},
        detection_auc={label: 0.9 - 0.01 * n for n, label in enumerate(labels)},
    )


def comparison_of(names):
    table = pd.DataFrame(index=pd.Index(names, tupleize_cols=False))
    table.attrs["curves"] = [
        {"name": name, "seconds": seconds, "held_out_log_likelihood": -n - 1 / (1 + seconds)}
        for n, name in enumerate(names)
        for seconds in (0, 1, 4)
    ]
    return table


@pytest.mark.parametrize("chain", [0, 1])
def test_ellipses_lie_two_standard_deviations_out(toy_run, chain):
    [ax] = plots.category_parts(toy_run, "robot", chain=chain)
    assert len(ax.patches) > 3
    assert ax.yaxis_inverted()
    circle = np.column_stack([np.cos(np.arange(7)), np.sin(np.arange(7))])
    for part, ellipse in ellipses(ax).items():
        mean, cov = (toy_run.estimates_[site][chain, part] for site in ("part_mean", "part_cov"))
        gaps = ellipse.get_patch_transform().transform(circle) - mean
        np.testing.assert_allclose((gaps @ np.linalg.inv(cov) * gaps).sum(axis=1), 4, rtol=1e-3)


def test_the_heaviest_parts_are_drawn_and_the_heavier_are_bolder(toy_run):
    [ax] = plots.category_parts(toy_run, ["ferry"], most_parts=4)
    weights = toy_run.estimates_["part_weights"][toy_run.diagnosis_.best_chain, 1]
    drawn = ellipses(ax)
    assert list(drawn) == np.argsort(-weights)[:4].tolist()
    opacities = np.array([ellipse.get_facecolor()[3] for ellipse in drawn.values()])
    np.testing.assert_allclose(opacities / opacities[0], weights[list(drawn)] / weights.max(), 1e-5)


def test_the_photo_behind_the_parts_is_moved_by_its_reference(toy_run):
    [ax] = plots.category_parts(toy_run, "car", chain=0)
    x, y = toy_run.estimates_["reference"][0, 0]
    expected = -0.5 - x, 0.5 - x, 0.5 - y, -0.5 - y
    np.testing.assert_allclose(ax.images[0].get_extent(), expected, atol=1e-6)


def test_features_have_the_colour_of_their_most_probable_part(toy_run):
    image, sites = toy_run.corpus_[9], {name: x[1] for name, x in toy_run.estimates_.items()}
    offsets = image.positions - sites["reference"][9]
    joint = [
        np.log(weight * words[image.words]) + multivariate_normal(mean, cov).logpdf(offsets)
        for weight, words, mean, cov in zip(
            sites["part_weights"][image.category_index[0]],
            *(sites[name] for name in ("word_probs", "part_mean", "part_cov")),
            strict=True,
        )
    ]
    colours = points(plots.photo_parts(toy_run, 9, chain=1), "features").get_facecolors()
    np.testing.assert_allclose(colours[:, :3], colour_of(np.argmax(joint, axis=0)))


def test_a_new_photo_is_drawn_in_its_own_pixels(toy_run, toys, tmp_path):
    with Image.open(toys / "test" / "rover" / "rover_000.png") as toy:
        pixels = np.asarray(toy)
        rows, columns = np.nonzero((pixels != pixels[0, 0]).any(axis=-1))
        wide = Image.new("RGB", (250, 160), toy.getpixel((0, 0)))
        wide.paste(toy, (145 - int(columns.mean()), 80 - int(rows.mean())))
    wide.resize((1000, 640)).save(tmp_path / "wide.png")
    ax = plots.photo_parts(toy_run, tmp_path / "wide.png")
    assert (ax.get_xlim(), ax.get_ylim()) == ((-0.5, 999.5), (639.5, -0.5))
    np.testing.assert_allclose(points(ax, "features").get_offsets().mean(0), (580, 320), atol=30)
    np.testing.assert_allclose(points(ax, "reference").get_offsets()[0], (580, 320), atol=50)
    assert ax.get_title() == f"predicted {toy_run.predict([tmp_path / 'wide.png'])[0]}\nwide.png"


def test_a_mirrored_training_image_shows_the_mirrored_photo(toy_run):
    names = toy_run.corpus_.names
    twins = altered(toy_run, names=(names[0], names[0], *names[2:]))
    first, second = (plots.photo_parts(twins, image).images[0].get_array() for image in (0, 1))
    np.testing.assert_allclose(first[:, ::-1], second)


def test_patches_are_cut_around_typical_features_of_different_photos(toy_run):
    corpus, state = toy_run.corpus_, ChainView(toy_run, 0)
    part = int(state.weights[0].argmax())
    features = typical_features(state, part, state.weights)[:5]
    assert len(set(corpus.image_index[features])) == 5
    assert np.mean(toy_run.assignments_[0, features] == part) >= 0.6

    ax = plots.part_patches(toy_run, [part], num_patches=5, patch_size=48 / SIDE, chain=0)
    for column, feature in enumerate(features):
        x, y = corpus.positions[feature] * SIDE + SIDE / 2
        with Image.open(corpus.names[corpus.image_index[feature]]) as photo:
            box = x - 24, y - 24, x + 24, y + 24
            expected = photo.transform((48, 48), Image.Transform.EXTENT, box, Image.BILINEAR)
        shown = ax.images[0].get_array()[:48, 51 * column : 51 * column + 48]
        assert np.abs(shown - np.asarray(expected, float))[11:-11, 11:-11].mean() < 2


def test_the_sharing_matrix_is_labelled_rightly_and_puts_like_beside_like(toy_run):
    profiles = np.random.default_rng(0).dirichlet(np.full(toy_run.num_parts_, 0.3), 3)
    weights = profiles[[0, 1, 2, 0, 1, 2]] + np.arange(6)[:, None] * 1e-3
    ax = plots.sharing_matrix(altered(toy_run, sites={"part_weights": weights[None]}), chain=0)
    rows = [toy_run.corpus_.categories.index(name) for name in texts(ax.get_yticklabels())]
    columns = [int(number) for number in texts(ax.get_xticklabels())]
    np.testing.assert_allclose(ax.images[0].get_array(), weights[rows][:, columns])
    assert np.abs(np.subtract(rows[::2], rows[1::2])).tolist() == [3, 3, 3]
    lowest = sorted(ax.child_axes[0].lines, key=lambda link: max(link.get_xdata()))[:3]
    assert sorted(min(link.get_ydata()) for link in lowest) == [0, 2, 4]


@pytest.mark.slow
def test_checks_pass_the_data_that_was_fitted_and_fail_other_data(fitted):
    def shares(run):
        labels = [check(run)[0].get_xlabel() for check in (plots.word_check, plots.position_check)]
        return [int(word[:-1]) for word in " ".join(labels).split() if word.endswith("%")]

    words, half, most = shares(fitted)
    assert words >= 75
    assert 35 <= half <= 65
    assert 80 <= most <= 98
    corpus = fitted.corpus_
    words, half, most = shares(
        altered(fitted, words=corpus.words // 4, positions=corpus.positions * 3)
    )
    assert words <= 40
    assert most <= 40


def test_traces_run_through_warm_up(toy_run):
    whole, after, occupied = plots.traces(toy_run)
    tree = toy_run.posterior_
    for ax, name in ((whole, "log_joint"), (occupied, "occupied_parts")):
        expected = np.hstack([tree["warmup_sample_stats"][name], tree["sample_stats"][name]])
        np.testing.assert_array_equal([line.get_ydata() for line in ax.lines], expected)
    assert after.lines[0].get_xdata()[0] == toy_run.num_warmup + 1


def test_a_tree_with_no_warm_up_or_occupancy_has_two_panels(toy_run):
    tree = toy_run.posterior_.drop_nodes("warmup_sample_stats").copy()
    tree["sample_stats"] = tree["sample_stats"].to_dataset()[["log_joint"]].rename(log_joint="lp")
    whole, _ = plots.traces(tree)
    np.testing.assert_array_equal(whole.lines[1].get_ydata(), tree["sample_stats"]["lp"][1])


def test_the_confusion_matrix_has_the_truth_in_rows():
    ax = plots.confusion_matrix(evaluation_of(["a", "b"]))
    counts = {text.get_position(): text.get_text() for text in ax.texts}
    assert counts == {(0, 0): "5", (1, 0): "3", (1, 1): "5"}
    np.testing.assert_allclose(ax.images[0].get_array(), [[5 / 8, 3 / 8], [0, 1]])


def test_roc_curves_are_all_drawn_and_the_worst_are_named():
    ax = plots.roc_curves(evaluation_of([f"c{n}" for n in range(25)]))
    legend = ax.get_legend()
    assert len(ax.lines) == 1 + 25
    assert texts(legend.get_texts())[:2] == ["0.660  c24", "0.670  c23"]
    [worst] = [line for line in ax.lines if line.get_xdata()[1] == 0.24]
    np.testing.assert_array_equal(worst.get_color(), legend.legend_handles[0].get_color())


def test_held_out_curves_follow_the_rows_that_are_left():
    ax = plots.held_out_against_time(comparison_of([8, "b", ("c", 1)]).iloc[[0, 2]])
    assert texts(ax.get_legend().get_texts()) == ["8", "('c', 1)"]
    np.testing.assert_allclose(ax.lines[1].get_xydata(), [(0, -3), (1, -2.5), (4, -2.2)])
    assert np.isfinite(ax.transData.transform((0, -3))).all()
    assert ax.get_xlim()[0] <= 0


def test_names_stay_text(toy_run):
    names = [name for name in ODD_NAMES if name != "猫"] + ["x$^2$"]  # No font may have that one.
    run = altered(toy_run, categories=tuple(names))
    for drawn in (
        plots.category_parts(run, most_parts=1, photos=False),
        plots.sharing_matrix(run),
        plots.confusion_matrix(evaluation_of(names)),
        plots.roc_curves(evaluation_of(names)),
        plots.held_out_against_time(comparison_of(names)),
    ):
        svg = io.StringIO()
        with matplotlib.rc_context({"svg.fonttype": "none"}):
            np.ravel(drawn)[0].figure.savefig(svg, format="svg")
        for shown in ("$5 to $\\bad{", "_hidden", "&lt;/script&gt;", "γάτα", "a\\x07b", "x$^2$"):
            assert f"{shown}</text>" in svg.getvalue()


def test_a_script_that_the_default_font_lacks_takes_another_font():
    bold_alpha = "\N{MATHEMATICAL BOLD CAPITAL ALPHA}"  # Matplotlib ships it in other fonts.
    ax = plots.confusion_matrix(evaluation_of([bold_alpha, "b"]))
    assert [len(label.get_fontfamily()) for label in ax.get_yticklabels()] == [2, 1]
    ax.figure.savefig(io.BytesIO())  # A missing glyph would warn.


def test_given_axes_are_used_and_settings_are_left_alone(toy_run):
    before = dict(dict.items(matplotlib.rcParams))
    figure = Figure()
    axes = figure.subplots(2, 3)
    assert list(plots.category_parts(toy_run, axes=axes)) == list(axes.flat)
    for plot in (plots.photo_parts, plots.part_patches, plots.sharing_matrix):
        ax = figure.add_subplot()
        assert plot(toy_run, ax=ax) is ax
        assert ax.images
    assert dict(dict.items(matplotlib.rcParams)) == before


def test_a_moved_photo_is_named(toy_run, tmp_path):
    run = with_photos_gone(toy_run, tmp_path)
    for plot in (plots.photo_parts, plots.part_patches):
        with pytest.raises(FileNotFoundError, match=r"\d\.png has moved"):
            plot(run)
    with pytest.warns(UserWarning, match="has moved.*drawn without it"):
        [ax] = plots.category_parts(run, "car")
    assert ax.patches
    assert not ax.images
    assert not plots.photo_parts(run, photos=False).images

    Image.new("RGB", (50, 60)).save(tmp_path / "0.png")
    with pytest.raises(FileNotFoundError, match="has changed since the fit"):
        plots.photo_parts(run)


def test_a_hand_made_corpus_is_drawn_in_its_own_units(fitted):
    ax = plots.photo_parts(fitted, 2)
    np.testing.assert_allclose(points(ax, "features").get_offsets(), fitted.corpus_[2].positions)
    assert [ax.get_title() for ax in plots.category_parts(fitted)] == fitted.classes_.tolist()
    with pytest.raises(ValueError, match="not made from photos"):
        plots.part_patches(fitted)


def test_unshared_parts_come_from_the_categorys_own_bank(toy_run):
    sites = {
        name: np.stack([toy_run.estimates_[name]] * 6, axis=1)
        for name in ("word_probs", "part_mean", "part_cov")
    }
    sites["part_mean"][:, 2] += 0.01
    run = altered(toy_run, sites=sites)
    for part, ellipse in ellipses(plots.category_parts(run, "robot", chain=0)[0]).items():
        np.testing.assert_allclose(ellipse.center, sites["part_mean"][0, 2, part])
    labels = texts(plots.part_patches(run, category="robot").get_yticklabels())
    assert {label.split()[0] for label in labels} == {"robot"}
    with pytest.raises(ValueError, match="Pass category"):
        plots.part_patches(run)
    with pytest.raises(ValueError, match="none is shared"):
        plots.sharing_matrix(run)


def test_without_positions_a_word_decides_the_part(toy_run):
    run = altered(toy_run, without=PLACES)
    [features] = plots.photo_parts(run, chain=0).collections
    joint = run.estimates_["part_weights"][0, 0, :, None] * run.estimates_["word_probs"][0]
    parts = joint.argmax(axis=0)[run.corpus_[0].words]
    np.testing.assert_allclose(features.get_facecolors()[:, :3], colour_of(parts))
    for plot in (plots.category_parts, plots.position_check):
        with pytest.raises(ValueError, match="no positions"):
            plot(run)


@pytest.mark.parametrize(
    ("plot", "arguments", "message"),
    [
        (plots.category_parts, {"categories": "yak"}, "no category 'yak'"),
        (plots.category_parts, {"chain": 2}, "no chain 2. They are numbered 0 to 1"),
        (plots.category_parts, {"axes": Figure().subplots()}, "6 panels, but was given 1"),
        (plots.photo_parts, {"image": 999}, "no training image 999"),
        (plots.part_patches, {"parts": [999]}, "no part 999"),
        (plots.part_patches, {"parts": []}, "at least one part"),
    ],
)
def test_mistakes_are_explained(toy_run, plot, arguments, message):
    with pytest.raises(ValueError, match=message):
        plot(toy_run, **arguments)


def test_missing_results_are_explained():
    with pytest.raises(ValueError, match="negatives="):
        plots.roc_curves(SimpleNamespace(roc={}))
    with pytest.raises(ValueError, match="no curves"):
        plots.held_out_against_time(pd.DataFrame())


def test_stability_is_the_alignments_figure_for_each_part(toy_run):
    alignment = toy_run.posterior_["alignment"].to_dataset()
    ax = plots.part_stability(toy_run)
    numbers = [int(label.get_text()) for label in ax.get_xticklabels()]
    assert sorted(numbers) == np.flatnonzero(~alignment["minor"].values).tolist()
    np.testing.assert_allclose(
        [bar.get_height() for bar in ax.patches], alignment["agreement"][numbers]
    )
    for ellipse in plots.category_parts(toy_run, photos=False)[0].patches:
        recurs = alignment["agreed"][int(ellipse.get_gid().split()[1])]
        assert (ellipse.get_linestyle() == "-") == recurs
    with pytest.raises(ValueError, match="One chain"):
        plots.part_stability(toy_run.posterior_.isel(chain=[0]))


def test_the_number_of_parts_has_a_bar_for_each_chain(fitted):
    ax = plots.parts_in_use(fitted)
    assert [(round(bar.get_center()[0]), bar.get_height()) for bar in ax.patches] == [(4, 1)] * 2
    assert "may hold more" in ax.get_title()
