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
