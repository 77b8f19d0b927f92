import pytest

from sharedparts import SharedParts
from sharedparts.model import simulate


@pytest.fixture(scope="session")
def planted():
    """Training and test corpora of one shape for all tests, so that they share compiled code."""
    return simulate(images_per_category=16, features_per_image=30)[0].split(0.5)


@pytest.fixture(scope="session")
def quick():
    """Makes an estimator that suits `planted`."""

    def make(**settings):
        defaults = {"num_parts": 4, "num_warmup": 40, "num_samples": 40, "progress": False}
        return SharedParts(**defaults | settings)

    return make


@pytest.fixture(scope="session")
def fitted(quick, planted):
    """Tests must not change it."""
    return quick().fit(planted[0])
