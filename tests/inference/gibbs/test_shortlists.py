import jax
import numpy as np
import pytest

from sharedparts.inference import BlockedGibbs, CollapsedGibbsEM
from sharedparts.inference.conditionals import collapsed_log_joint
from sharedparts.inference.gibbs.moves.shortlists import Shortlists
from sharedparts.inference.problem import read_problem
from sharedparts.model import Priors, shared_parts, simulate
from sharedparts.model.call import ModelCall


@pytest.mark.slow
@pytest.mark.rotating
@pytest.mark.parametrize("kernel", [BlockedGibbs, CollapsedGibbsEM])
def test_many_parts_keep_their_numbers_and_their_own_priors(kernel):
    sizes = {"num_categories": 8, "images_per_category": 8, "features_per_image": 200}
    corpus, truth = simulate(num_parts=120, num_words=120, part_sd=0.02, **sizes)
    alpha = np.where(np.arange(120) % 2, 1e-9, 1.0)  # Odd parts are all but forbidden.
    args = corpus, 120, Priors(alpha=alpha, part_cov_scale=0.01)
    sampler, even = kernel(shared_parts), truth["assignments"] // 2 * 2
    given = {"assignments": even, "reference": truth["reference"]}
    state = sampler.init(jax.random.PRNGKey(0), 2, given, args, {})
    problem, step = (
        read_problem(ModelCall(shared_parts, args, {}), state.structure),
        jax.jit(sampler.step),
    )
    assert Shortlists.of(problem, state.draw) is not None
    for _ in range(5):
        state = step(problem, state)
    assert not (state.assignments % 2).any()
    assert 0.6 < (state.assignments == even).mean() < 1
    recounted = problem.statistics(state.draw, state.assignments)
    expected = float(collapsed_log_joint(problem, recounted, state.draw))
    assert float(state.log_joint) == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.rotating
def test_the_warm_up_ends_with_the_models_own_alpha():
    sizes = {"num_categories": 8, "images_per_category": 2, "features_per_image": 100}
    corpus, _ = simulate(num_parts=100, num_words=20, **sizes)
    args, sampler = (corpus, 100), CollapsedGibbsEM(shared_parts)
    given = {"assignments": np.arange(corpus.num_features) % 100}
    first = sampler.init(jax.random.PRNGKey(0), 100, given, args, {})
    problem = read_problem(ModelCall(shared_parts, args, {}), first.structure)
    step = jax.jit(sampler.step)

    def parts_after(iteration):
        return step(problem, first._replace(iteration=np.int32(iteration))).assignments

    early, last_reduced, first_settling, last = map(parts_after, [-100, -26, -25, -1])
    assert (early == last_reduced).all()
    assert (first_settling == last).all()
    assert (early != last).any()
