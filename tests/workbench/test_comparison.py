import numpy as np
import pytest
from scipy import stats

from sharedparts import SharedParts, compare
from sharedparts.comparison import per_feature
from sharedparts.model import Priors


def test_the_table_ranks_priors_by_held_out_likelihood(fitted, quick, planted):
    train, test = planted
    estimators = {"default": quick(), "blurred": quick(priors=Priors(beta=1000.0))}
    table = compare(estimators, train, test)
    own = fitted.log_likelihood(test)[np.arange(len(test)), test.category_index]
    default, blurred = table.loc["default"], table.loc["blurred"]
    assert default["held_out_log_likelihood"] == pytest.approx(own.sum() / test.num_features)
    assert default["difference"] == 0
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
    with pytest.raises(ValueError, match="different words cannot be compared"):
        compare({n: SharedParts(num_words=n) for n in (50, 60)}, toys / "train")


@pytest.mark.slow
def test_models_without_positions_are_ranked_apart(quick, planted):
    table = compare({name: quick(model=name) for name in ("shared_parts", "lda")}, *planted)
    assert table["observed"].tolist() == ["words and positions", "words"]
    assert (table["difference"] == 0).all()
