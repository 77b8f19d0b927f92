import numpy as np
import pytest
from scipy.special import logsumexp

from sharedparts import load
from sharedparts.recognition.agreement import measured_agreement


@pytest.mark.parametrize("num_chains", [2, 4])
def test_both_figures_match_new_fits_whose_scores_are_known(num_chains):
    rng = np.random.default_rng(0)
    truth = rng.normal(0, 10, (3000, 1, 5))
    first, second = truth + rng.normal(0, 3, (2, 3000, num_chains, 5))
    found = measured_agreement(first)
    of_chains = np.mean(first[:, 0].argmax(-1) == second[:, 0].argmax(-1))
    of_fits = np.mean(logsumexp(first, 1).argmax(-1) == logsumexp(second, 1).argmax(-1))
    assert of_chains < of_fits < 0.9
    assert (found.chains, found.fits) == pytest.approx((of_chains, of_fits), abs=0.035)


def test_a_run_states_its_agreement_and_keeps_it(fitted, planted, tmp_path):
    assert fitted.diagnosis_.prediction_agreement >= 0.95
    assert f"from {len(planted[0])} training images" in " ".join(str(fitted.diagnosis_).split())
    fitted.save(tmp_path / "run.nc")
    assert load(tmp_path / "run.nc").diagnosis_ == fitted.diagnosis_
