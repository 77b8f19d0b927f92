"""Marks, against SciPy: their density, the scores of new images, and imputation."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import plate, sample
from numpyro.infer import Predictive
from numpyro.infer.util import log_density
from scipy import special, stats

from sharedparts import SharedParts, load
from sharedparts.inference import UnsupportedModelError, describe_moves
from sharedparts.model import Corpus, observe

COLUMNS = {"label": "label", "marks": ["seconds", "foot", "touches"]}


def marked(corpus, num_parts, shifts=False):
    with plate("category", corpus.num_categories):
        weights = sample("weights", dist.Dirichlet(jnp.ones(num_parts)))
    with plate("part", num_parts):
        words = sample("words", dist.Dirichlet(jnp.ones(corpus.num_words)))
        mean = sample("mean", dist.Normal(jnp.zeros(2), 2).to_event(1))
        delay = sample("delay", dist.Normal(0, 2))
        spread = sample("spread", dist.LogNormal(-1, 1))
        feet = sample("feet", dist.Dirichlet(jnp.ones(len(corpus.mark_levels["foot"]))))
        rate = sample("rate", dist.LogNormal(1, 1))
    if shifts:
        with plate("image", corpus.num_images):
            delay = delay + sample("pace", dist.Normal(0, 0.7))[:, None]
    marks = {
        "seconds": dist.LogNormal(delay, spread),
        "foot": dist.Categorical(feet),
        "touches": dist.Poisson(rate),
    }
    place = dist.Normal(mean, 1).to_event(1)
    observe(corpus, weights[corpus.category_index], dist.Categorical(words), place, marks=marks)


def events(seed, num_groups, length):
    """Two parts that differ mostly in their marks, of which a third are missing."""
    rng, group = np.random.default_rng(seed), np.repeat(np.arange(num_groups), length)
    part = rng.random(len(group)) < np.where(group % 2, 0.7, 0.3)
    frame = pd.DataFrame({"image": group, "word": rng.choice(["a", "b"], len(group))})
    frame[["x", "y"]], frame["label"] = rng.normal(part[:, None] / 2, 1, (len(group), 2)), group % 2
    frame["seconds"] = np.exp(rng.normal(2 * part - 1, 0.5))
    frame["foot"] = np.where(rng.random(len(group)) < np.where(part, 0.9, 0.2), "right", "left")
    frame["touches"] = rng.poisson(1 + 3 * part)
    for name in COLUMNS["marks"]:
        frame[name] = frame[name].mask(rng.random(len(group)) < 1 / 3)
    return frame


TRAIN, TEST = events(0, 20, 40), events(1, 6, 5)


def log_joints(sites, frame, pace=0.0):
    """log p(z, word, position, marks), as category × feature × part."""
    s = {name: np.asarray(x, float) for name, x in sites.items()}
    found = np.log(s["words"].T[(frame["word"] == "b").astype(int)])
    found += stats.norm(s["mean"]).logpdf(frame[["x", "y"]].to_numpy()[:, None]).sum(axis=-1)
    of_marks = {
        "seconds": stats.lognorm(s["spread"], scale=np.exp(s["delay"] + pace)).logpdf(
            frame[["seconds"]]
        ),
        "foot": np.log(s["feet"].T[(frame["foot"] == "right").astype(int)]),
        "touches": stats.poisson(s["rate"]).logpmf(frame[["touches"]]),
    }
    found += sum(np.where(frame[[name]].isna(), 0, x) for name, x in of_marks.items())
    return np.log(s["weights"])[:, None] + found


def states_of(run):
    return [jax.tree.map(lambda x, n=n: x[n], run.estimates_) for n in range(4)]


def imputed(sites, group, row, mark, paces=(0.0,)):
    """By Bayes's rule over the category and a grid of the group's pace, without the row's value."""
    group = group.assign(**{mark: group[mark].mask(group.index == row)})
    logs = np.array([log_joints(sites, group, pace) for pace in paces])
    totals = (
        special.logsumexp(logs, axis=-1).sum(axis=-1) + stats.norm(0, 0.7).logpdf(paces)[:, None]
    )
    parts = special.softmax(totals)[..., None] * special.softmax(
        logs[:, :, group.index.get_loc(row)], -1
    )
    if mark == "foot":
        return parts.sum(axis=(0, 1)) @ sites["feet"]
    means = np.exp(np.array(paces)[:, None, None] + sites["delay"] + sites["spread"] ** 2 / 2)
    return [np.sum(parts * means)]


@pytest.fixture(scope="module")
def run():
    return SharedParts(2, model=marked, columns=COLUMNS, num_chains=2, progress=False).fit(TRAIN)


pytestmark = pytest.mark.slow


def test_parts_that_differ_by_their_marks_are_found_and_matched(run):
    means = run.posterior_["posterior"].to_dataset().mean("draw")
    np.testing.assert_allclose(np.sort(means["delay"]), [[-1, 1]] * 2, atol=0.15)
    np.testing.assert_allclose(means["delay"][0], means["delay"][1], atol=0.1)
    np.testing.assert_allclose(np.sort(means["rate"]), [[1, 4]] * 2, atol=0.4)
    moves = describe_moves(run.posterior_).set_index("sites")["move"]
    assert (moves["delay"], moves["feet"]) == ("normal draw", "overrelaxed Dirichlet draw")
    with pytest.raises(UnsupportedModelError, match="'seconds' is a mark"):
        SharedParts(2, model=marked, columns=COLUMNS, inference="collapsed").fit(TRAIN)


def test_the_density_and_the_scores_are_scipys(run, tmp_path):
    sites, corpus = states_of(run)[0], run.corpus_
    trace = log_density(marked, (corpus, 2), {}, sites)[1]
    observed = [x for x in trace.values() if x["type"] == "sample" and x["is_observed"]]
    own = log_joints(sites, TRAIN)[TRAIN["label"], TRAIN.index]
    found = sum(x["fn"].log_prob(x["value"]) for x in observed)
    np.testing.assert_allclose(found, special.logsumexp(own, axis=-1), atol=1e-4)

    by_state = [
        special.logsumexp(log_joints(x, TEST), -1).reshape(2, 6, 5).sum(-1) for x in states_of(run)
    ]
    run.save(tmp_path / "run.nc")
    scores = load(tmp_path / "run.nc", model=marked).log_likelihood(TEST)
    np.testing.assert_allclose(scores, special.logsumexp(by_state, 0, 1 / 4).T, atol=1e-3)


@pytest.mark.parametrize("mark", ["seconds", "foot"])
def test_imputation_is_bayess_rule_without_the_features_own_value(run, mark):
    shuffled = TEST.sample(frac=1, random_state=0)
    found = run.impute(shuffled, mark)
    assert list(found) == (["left", "right"] if mark == "foot" else ["mean"])
    for row, image in TEST["image"].items():
        group = TEST[TEST["image"] == image]
        expected = np.mean([imputed(sites, group, row, mark) for sites in states_of(run)], axis=0)
        np.testing.assert_allclose(found.loc[row], expected, rtol=1e-3)
    assert len(run.impute(TEST.drop(columns=mark), mark)) == len(TEST)


@pytest.mark.rotating
def test_imputation_averages_over_an_images_own_sites():
    options = {"model_kwargs": {"shifts": True}, "columns": COLUMNS, "progress": False}
    run = SharedParts(2, model=marked, **options).fit(TRAIN)
    slow = events(2, 2, 20).assign(seconds=lambda x: x["seconds"] * np.where(x["image"], 3, 0.4))
    rows, paces = slow.index[slow["seconds"].isna()], np.linspace(-3, 3, 121)
    expected = [
        np.mean(
            [
                imputed(x, slow[slow["image"] == row // 20], row, "seconds", paces)
                for x in states_of(run)
            ]
        )
        for row in rows
    ]
    # The pace has a posterior standard deviation of 0.15, and is averaged over 80 draws.
    np.testing.assert_allclose(run.impute(slow, "seconds")["mean"][rows], expected, rtol=0.1)


def test_marks_are_simulated_given_the_part(run):
    sites = jax.tree.map(lambda x: np.stack([x] * 20), states_of(run)[0])
    made = Predictive(marked, sites)(jax.random.key(0), run.corpus_.without_observations(), 2)
    simulated = np.column_stack([np.ravel(made[name]) for name in COLUMNS["marks"]])
    real = np.column_stack([run.corpus_.mark_values[name] for name in COLUMNS["marks"]])
    for statistic in (pd.DataFrame.mean, pd.DataFrame.corr):
        np.testing.assert_allclose(
            *(statistic(pd.DataFrame(x)) for x in (simulated, real)), atol=0.15
        )


def test_a_value_outside_its_support_and_a_wrong_distribution_are_refused():
    with pytest.raises(ValueError, match="site 'seconds' is -inf"):
        SharedParts(2, model=marked, columns=COLUMNS).fit(
            TRAIN.assign(seconds=TRAIN["seconds"] - 1)
        )
    corpus, words = Corpus.from_frame(TRAIN, **COLUMNS), dist.Categorical(np.ones(2) / 2)
    for marks, message in (
        ({"foot": dist.Normal()}, "2 levels"),
        ({"age": dist.Normal()}, "corpus has"),
    ):
        with pytest.raises(ValueError, match=message):
            observe(corpus, np.ones(2), words, marks=marks)
