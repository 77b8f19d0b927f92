"""Default fits to tables: chains that agree, a length that suffices, and an honest verdict."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import plate, sample
from planted_tables import as_table

from sharedparts import SharedParts, load
from sharedparts.fitting import checkpoints, lengths
from sharedparts.inference import diagnose, parts_in_use
from sharedparts.model import Corpus, observe

pytestmark = pytest.mark.slow


def stands(centres, typed=True):
    """300 points in equal round stands, each of its own type if `typed`."""
    stand = np.arange(300) % len(centres)
    positions = np.random.default_rng(1).normal(np.array(centres)[stand], 5)
    return as_table(positions, stand * typed, group_size=30)


def fit(corpus, *args, **settings):
    return SharedParts(*args, **{"reference": False, "progress": False} | settings).fit(corpus)


@pytest.mark.every_jax
def test_the_defaults_choose_the_parts_converge_and_last_through_a_file(tmp_path):
    run = fit(stands([(10, 10), (90, 30)]))
    assert (run.num_parts_, run.inference_, run.num_samples) == (2, "blocked", None)
    run.save(tmp_path / "run.nc")
    for each in run, load(tmp_path / "run.nc").set_params(progress=False).extend(8):
        diagnosis = diagnose(each.posterior_)
        assert (diagnosis.verdict, diagnosis.searches_at_best) == ("converged", 4)
        assert "4 of 4 independent searches" in diagnosis.message
    unsearched = fit(run.corpus_, 2, search_rounds=0, num_samples=20)
    assert diagnose(unsearched.posterior_).searches_at_best is None
    assert unsearched.posterior_["posterior"].sizes["draw"] == 20


@pytest.mark.parametrize("stretch", [0, 0.003])
def test_two_modes_that_are_about_as_good_are_never_plainly_converged(stretch):
    """Two parts can halve a square of four stands in two ways, which a stretch sets a nat apart."""
    cloud = np.random.default_rng(0).normal(30, 5, (75, 2))
    turns = [np.linalg.matrix_power([[0, 1], [-1, 0]], n) for n in range(4)]
    positions = np.stack([cloud @ turn for turn in turns], axis=1).reshape(300, 2)
    positions[:, 0] += stretch * 30 * np.sign(positions[:, 0])
    corpus = as_table(positions, np.zeros(300, int), group_size=30)
    found = [diagnose(fit(corpus, 2, random_state=x, num_chains=2).posterior_) for x in range(4)]
    assert {each.verdict for each in found} <= {"not converged", "converged within one mode"}
    hidden = [each for each in found if each.verdict != "not converged"]
    assert hidden
    assert all(0 <= min(x.unvisited_modes) < 3 and "no chain" in x.message for x in hidden)


def test_the_chains_grow_until_they_pass_and_a_checkpoint_resumes_in_any_round(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(
        lengths, "needs_more_draws", lambda tree: tree["sample_stats"].sizes["draw"] < 2000
    )
    corpus, path = stands([(10, 10), (90, 30)]), tmp_path / "checkpoint"
    whole = fit(corpus, 2, num_chains=2).posterior_
    assert (whole["sample_stats"].sizes["draw"], whole["posterior"].sizes["draw"]) == (4000, 500)

    def stop(self, chains):
        if chains.history.iteration > 2500:
            raise KeyboardInterrupt

    run = SharedParts(2, reference=False, num_chains=2, progress=False)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints.Checkpoint, "write_if_due", stop)
        with pytest.raises(KeyboardInterrupt):
            run.fit(corpus, checkpoint=path)
    resumed = run.fit(corpus, checkpoint=path, resume=True).posterior_
    assert all(resumed[group].equals(whole[group]) for group in ("posterior", "search"))
    monkeypatch.setattr(lengths, "_BUDGET", 1e6)  # That is 1,666 sweeps of this table.
    assert fit(corpus, 2, num_chains=2).posterior_["sample_stats"].sizes["draw"] == 1000


def test_spare_parts_are_not_counted():
    corpus = stands([(10, 10), (90, 10), (50, 50), (10, 90)])
    assert parts_in_use(fit(corpus, 16, priors={"alpha": 0.01}, num_samples=200))[4] > 0.5


def types(corpus, num_parts, concentration):
    with plate("category", corpus.num_categories):
        weights = sample("weights", dist.Dirichlet(jnp.ones(num_parts)))
    with plate("part", num_parts):
        words = sample("words", dist.Dirichlet(concentration))
    return weights[corpus.category_index], dist.Categorical(words)


def seeded(corpus, num_parts, reference):
    with plate("part", num_parts):
        mean = sample("mean", dist.Normal(jnp.full(2, 50.0), 30).to_event(1))
    prior = 0.5 + 10 * jnp.eye(num_parts)
    observe(corpus, *types(corpus, num_parts, prior), dist.Normal(mean, 5.0).to_event(1))


def ordered(corpus, num_parts, reference):
    steps = dist.Normal(jnp.array([30.0, 3, 3]), jnp.array([30.0, 1, 1])).to_event(1)
    east = sample("east", dist.TransformedDistribution(steps, dist.transforms.OrderedTransform()))
    with plate("part", num_parts):
        north = sample("north", dist.Normal(50.0, 30))
    place = dist.Normal(jnp.stack([east, north], -1), 5.0).to_event(1)
    observe(corpus, *types(corpus, num_parts, jnp.full(5, 0.5)), place)


def test_seeded_parts_get_their_own_types():
    corpus = stands([(10, 10), (90, 10), (50, 50), (10, 90), (90, 90)])
    words = fit(corpus, 5, model=seeded, num_samples=50).posterior_["posterior"]["words"]
    assert (words.mean("draw").argmax("word").values == np.arange(5)).all()


def test_ordered_parts_are_in_their_order():
    run = fit(stands([(35, 10), (50, 90), (65, 50)]), 3, model=ordered, num_samples=50)
    east = run.posterior_["posterior"]["east"].mean("draw")
    np.testing.assert_allclose(east, [[35, 50, 65]] * 4, atol=2.5)


@pytest.mark.rotating
@pytest.mark.filterwarnings("ignore:.*prior may dominate")
@pytest.mark.parametrize("num_parts", [10, 20])
def test_football_gives_one_answer_under_two_seeds(real_data, num_parts):
    """The paper's model. With 20 parts, it needs a broader prior than the default."""
    frame = pd.read_csv(real_data / "football" / "train.csv", usecols=range(5))
    corpus = Corpus.from_frame(frame, image="group", word="type", label="category")
    broad = {"part_cov_scale": np.diag(0.02 * corpus.axis_spreads**2), "part_mean_strength": 0.001}
    settings = {"model": "shared_parts", "priors": broad if num_parts == 20 else None}
    trees = [fit(corpus, num_parts, random_state=seed, **settings).posterior_ for seed in (0, 1)]
    assert [diagnose(tree).verdict for tree in trees] == ["converged"] * 2
    first, second = (
        tree["posterior"]["part_mean"].mean(["chain", "draw"]).values for tree in trees
    )
    assert np.linalg.norm(first[:, None] - second, axis=-1).min(axis=1).max() < 0.5
