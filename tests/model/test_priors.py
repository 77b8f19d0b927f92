import numpy as np
import numpyro.distributions as dist
import pytest

from sharedparts.model import Priors, simulate


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("alpha", 0),
        ("alpha", [[1.0]]),
        ("alpha", dist.Normal()),
        ("beta", [1, -1]),
        ("beta", "small"),
        ("part_cov_dof", 1),
        ("part_cov_scale", [[1, 2], [2, 1]]),
        ("part_cov_scale", [[1, 0.5], [0, 1]]),
        ("reference_cov_scale", np.ones((2, 3))),
        ("part_mean_strength", np.nan),
        ("origin", [[0, 0]]),
    ],
)
def test_a_bad_prior_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"prior's {name} must be"):
        Priors(**{name: value})


@pytest.mark.parametrize(("name", "value"), [("origin", [0, 0, 0]), ("part_cov_scale", np.eye(3))])
def test_a_prior_must_have_the_axes_of_the_positions(name, value):
    with pytest.raises(ValueError, match=f"prior's {name} must have 2 axes"):
        Priors(**{name: value}).for_corpus(simulate()[0])


def test_only_unstated_scales_follow_the_units_of_the_corpus():
    corpus, _ = simulate()
    in_pixels = corpus.with_observations(corpus.words, corpus.positions * 100)
    small, large = (Priors(part_cov_scale=2).for_corpus(each) for each in (corpus, in_pixels))
    np.testing.assert_allclose(large.reference_cov_scale, small.reference_cov_scale * 100**2)
    np.testing.assert_array_equal(large.part_cov_scale, 2 * np.eye(2))
