"""`observe` against SciPy, for each way in which its arguments can be given."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.infer import Predictive
from numpyro.infer.util import log_density
from scipy import stats

from sharedparts.model import Corpus, observe, per_category
from sharedparts.model.position_families import AnyFamily

RNG = np.random.default_rng(0)
CORPUS = Corpus.from_arrays(
    [[0, 3], [2], [1, 1, 3]], [RNG.normal(size=(n, 2)) for n in (2, 1, 3)], ["b", "a", "b"]
)
WEIGHTS, WORDS = RNG.uniform(1, 3, (2, 4)), RNG.dirichlet(np.ones(4), (2, 4))
MEANS, COV = RNG.normal(size=(2, 4, 2)), np.array([[1.0, 0.4], [0.4, 0.7]])
CATEGORY = CORPUS.category_index


def box(half_width):
    return dist.Uniform(jnp.full(2, -half_width), half_width).to_event(1)


def by_scipy(place):
    """`place` gives a position's density from it, its category and its part."""
    features = zip(CORPUS.words, CORPUS.positions, CATEGORY[CORPUS.image_index], strict=True)
    shares = WEIGHTS / WEIGHTS.sum(axis=1, keepdims=True)
    return sum(
        np.log(sum(shares[o, j] * WORDS[o, j, w] * place(x, o, j) for j in range(4)))
        for w, x, o in features
    )


PLACES = {
    "none": (lambda _: None, lambda x, o, j: 1),
    "normal": (
        lambda means: dist.MultivariateNormal(means, COV),
        lambda x, o, j: stats.multivariate_normal(MEANS[o, j], COV).pdf(x),
    ),
    "diagonal": (
        lambda means: dist.Normal(means, jnp.array([0.5, 2])).to_event(1),
        lambda x, o, j: stats.norm(MEANS[o, j], [0.5, 2]).pdf(x).prod(),
    ),
    "student": (
        lambda means: dist.MultivariateStudentT(3.0, means, np.linalg.cholesky(COV)),
        lambda x, o, j: stats.multivariate_t(MEANS[o, j], COV, df=3).pdf(x),
    ),
    "gumbel": (
        lambda means: dist.Gumbel(means, 1.5).to_event(1),
        lambda x, o, j: stats.gumbel_r(MEANS[o, j], 1.5).pdf(x).prod(),
    ),
    "clutter": (
        lambda means: [dist.MultivariateNormal(means[:, :3], COV), box(0.6)],
        lambda x, o, j: (
            stats.multivariate_normal(MEANS[o, j], COV).pdf(x)
            if j < 3
            else (np.abs(x) < 0.6).all() / 1.2**2
        ),
    ),
}


@pytest.mark.parametrize("rows", ["image", "category"])
@pytest.mark.parametrize("name", PLACES)
def test_the_density_is_scipys(name, rows):
    ours, theirs = PLACES[name]
    chosen, wrap = (CATEGORY, lambda x: x) if rows == "image" else (slice(None), per_category)

    def model():
        place = ours(MEANS[chosen])
        words = dist.Categorical(WORDS[chosen])
        observe(CORPUS, wrap(WEIGHTS[chosen]), wrap(words), place and wrap(place))

    found = jax.jit(lambda: log_density(model, (), {}, {})[0])()
    assert found == pytest.approx(by_scipy(theirs), rel=1e-5)


def test_new_features_follow_the_weights_words_and_places():
    def model(corpus):
        words = dist.Categorical(jnp.eye(4)[:2])
        observe(corpus, jnp.array([3, 1]), words, [dist.MultivariateNormal(5.0, COV), box(1.0)])

    made = Predictive(model, num_samples=1000)(jax.random.key(0), CORPUS.without_observations())
    words, positions = made["word"].ravel(), made["position"].reshape(-1, 2)
    assert stats.binomtest(int((words == 0).sum()), len(words), 0.75).pvalue > 1e-3
    white = np.linalg.solve(np.linalg.cholesky(COV), (positions[words == 0] - 5).T)
    assert stats.kstest(white.ravel(), "norm").pvalue > 1e-3
    assert stats.kstest(positions[words == 1].ravel(), "uniform", (-1, 2)).pvalue > 1e-3


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"weights": WEIGHTS}, r"batch shape \(2, 4\).*per_category"),
        ({"weights": np.ones(3)}, "4 parts, but its weights have 3"),
        ({"appearance": dist.Categorical(np.full((4, 5), 0.2))}, "5 words, but the corpus 4"),
        ({"appearance": WORDS[0]}, "must be a NumPyro distribution"),
        ({"appearance": dist.Normal(np.zeros(4))}, "whole numbers"),
        ({"place": dist.Normal(MEANS[0])}, "to_event"),
    ],
)
def test_an_argument_of_the_wrong_shape_is_named(changed, message):
    arguments = {"weights": WEIGHTS[0], "appearance": dist.Categorical(WORDS[0])}
    with pytest.raises(ValueError, match=message):
        observe(CORPUS, **arguments | changed)


@pytest.mark.parametrize("dof", [0.3, 5.0, 15.9, 16.0, 300.0, 2e7])
def test_student_t_densities_are_accurate_for_any_degrees_of_freedom(dof):
    def density(place):
        def model():
            observe(CORPUS, jnp.ones(1), dist.Categorical(WORDS[0, :1]), place)

        return log_density(model, (), {}, {})[0] - np.log(WORDS[0, 0, CORPUS.words]).sum()

    joint = dist.MultivariateStudentT(dof, jnp.zeros((1, 2)), np.linalg.cholesky(COV))
    expected = stats.multivariate_t(np.zeros(2), COV, dof).logpdf(CORPUS.positions).sum()
    assert density(joint) == pytest.approx(expected, abs=1e-4)
    axes = dist.StudentT(dof, jnp.zeros((1, 2)), 0.7).to_event(1)
    expected = stats.t(dof, 0, 0.7).logpdf(CORPUS.positions).sum()
    assert density(axes) == pytest.approx(expected, abs=1e-4)
    assert AnyFamily.of(axes, "all", 1).is_elementwise  # Otherwise a sweep is far slower.
