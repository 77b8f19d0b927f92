import numpy as np
import pytest
from scipy import stats

from sharedparts import SharedParts, compare
from sharedparts.comparison.splits import corpus_pairs
from sharedparts.comparison.uncertainty import gap_between, per_feature
from sharedparts.model import Priors, log_likelihood
from sharedparts.model.numerics.trees import take


def test_the_table_ranks_priors_by_held_out_likelihood(fitted, quick, planted):
    train, test = planted
    estimators = {"default": quick(), "blurred": quick(priors=Priors(beta=1000.0))}
    table = compare(estimators, train, test, num_runs=2)
    by_chain = [log_likelihood(test, take(fitted.estimates_, chain)) for chain in (0, 1)]
    own = np.mean(by_chain, axis=0)[np.arange(len(test)), test.category_index]
    default, blurred = table.loc["default"], table.loc["blurred"]
    assert default["held_out_log_likelihood"] == pytest.approx(own.sum() / test.num_features)
    assert default["difference"] == 0
    assert blurred["difference_low"] < blurred["difference"] < blurred["difference_high"] < 0
    assert blurred["difference"] < -3 * blurred["difference_se"] < 0
    assert not table["cut_short"].any()
    assert default["r_hat"] == fitted.diagnosis_.r_hat
    assert {point["name"] for point in table.attrs["curves"]} == set(estimators)
    assert not hasattr(estimators["default"], "classes_")


def test_the_paired_error_is_the_usual_one_for_equal_lengths():
    totals = np.random.default_rng(0).normal(size=20)
    expected = totals.mean() / 7, stats.sem(totals) / 7
    assert per_feature(totals, np.full(20, 7)) == pytest.approx(expected)


def test_a_run_past_its_budget_is_marked(quick, planted):
    row = compare({"none": quick()}, *planted, time_budget=0).loc["none"]
    assert row["cut_short"]
    assert row["iterations"] == 0
    assert np.isnan(row["r_hat"])
    assert np.isfinite(row["held_out_log_likelihood"])


def test_different_vocabularies_are_not_compared(toys):
    with pytest.raises(ValueError, match="different data cannot be compared"):
        compare({n: SharedParts(num_words=n) for n in (50, 60)}, toys / "train")


@pytest.mark.slow
def test_models_without_positions_are_ranked_apart(quick, planted):
    table = compare({name: quick(model=name) for name in ("shared_parts", "lda")}, *planted)
    assert table["observed"].tolist() == ["words and positions", "words"]
    assert (table["difference"] == 0).all()


@pytest.mark.slow
def test_more_chains_earn_a_row_nothing(quick, planted):
    rows = {n: quick(num_chains=n, random_state=n, average_estimates=n == 6) for n in (1, 6)}
    table = compare(rows, *planted)
    assert table["runs"].tolist() == [6, 6]
    assert (table["difference_high"] >= 0).all()
    assert table["difference"].min() > -0.002


def test_the_interval_is_welchs_when_only_runs_vary():
    rng, lengths = np.random.default_rng(0), np.full(50, 10)
    first, second = rng.normal(0, 1, 3), rng.normal(1, 3, 5)
    gap = gap_between(*([np.outer(runs, lengths)] for runs in (first, second)), lengths, rows=2)
    welch = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    assert (gap.difference_low, gap.difference_high) == pytest.approx(welch)
    assert np.isnan(gap_between([np.ones((1, 50))], [np.ones((2, 50))], lengths, 2).difference_se)


@pytest.mark.parametrize("folds", [None, 3])
def test_a_photo_and_its_reflection_are_held_out_together(planted, folds):
    twice = planted[0][np.arange(len(planted[0])).repeat(2)]
    pairs = corpus_pairs([SharedParts()], twice, None, folds)
    assert not any({*train.names} & {*test.names} for train, test in pairs)
    held_out = sorted(name for _, test in pairs for name in test.names)
    assert held_out == sorted(twice.names) if folds else len(held_out) == 12


@pytest.mark.slow
@pytest.mark.rotating
def test_cross_validation_scores_every_image_once(quick, planted):
    rows = {"default": quick(), "blurred": quick(priors=Priors(beta=1000.0))}
    table = compare(rows, planted[0], folds=2)
    held_out = compare({"default": quick()}, *planted)["held_out_log_likelihood"].item()
    assert table.loc["default", "held_out_log_likelihood"] == pytest.approx(held_out, abs=0.2)
    assert table.loc["blurred", "difference_high"] < 0
    assert table["runs"].tolist() == [8, 8]
    with pytest.raises(ValueError, match="test data or folds"):
        compare(rows, *planted, folds=2)
