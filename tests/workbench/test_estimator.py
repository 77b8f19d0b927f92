import dataclasses
import pickle

import jax
import numpy as np
import pytest
from numpyro.infer import MCMC, NUTS
from scipy.special import softmax
from sklearn.exceptions import NotFittedError

from sharedparts import SharedParts, evaluate, load
from sharedparts.estimator import results_of
from sharedparts.inference import CollapsedGibbsEM, register
from sharedparts.model import Corpus, Priors, shared_parts, simulate


def test_new_images_are_recognised(fitted, planted):
    test = planted[1]
    assert np.mean(fitted.predict(test) == test.labels) > 0.75
    scores = fitted.log_likelihood(test)
    raw = fitted.predict_proba(test, calibrated=False)
    np.testing.assert_allclose(raw, softmax(scores, axis=1))
    assert (fitted.classes_[fitted.predict_proba(test).argmax(1)] == fitted.predict(test)).all()


def test_one_seed_gives_one_result(fitted, quick, planted):
    assert quick().fit(planted[0]).posterior_.identical(fitted.posterior_)
    assert not quick(random_state=1).fit(planted[0]).posterior_.equals(fitted.posterior_)


@pytest.mark.slow
def test_the_estimator_and_mcmc_give_the_same_draws(fitted, planted):
    kernel = CollapsedGibbsEM(shared_parts)
    options = {"num_chains": 2, "chain_method": "sequential", "progress_bar": False}
    mcmc = MCMC(kernel, num_warmup=40, num_samples=40, **options)
    mcmc.run(jax.random.key(0), planted[0], num_parts=4, priors=fitted.priors_)
    ours = results_of(fitted).history.draws()
    for name, theirs in mcmc.get_samples(group_by_chain=True).items():
        np.testing.assert_allclose(ours[name], theirs, rtol=1e-3, atol=1e-4)


def test_other_seeds_and_prior_values_do_not_compile(fitted, quick, planted, caplog):
    with jax.log_compiles():
        run = quick(random_state=5, priors=Priors(alpha=0.3, part_cov_scale=0.2)).fit(planted[0])
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1.0)
    assert "Compiling" in caplog.text
    assert run.priors_.alpha == 0.3


@pytest.mark.filterwarnings("ignore:Monte Carlo error could")
def test_images_of_other_lengths_do_not_compile(fitted, planted, caplog):
    fitted.log_likelihood(planted[1])
    with jax.log_compiles():
        for length in (3, 11, 17):
            assert len(fitted.predict(planted[1].subsample(features_per_image=length))) == 24
    assert "Compiling" not in caplog.text


def test_traces_cover_the_warm_up(fitted):
    for group in ("warmup_sample_stats", "sample_stats"):
        assert fitted.posterior_[group]["log_joint"].shape == (2, 40)
        assert (fitted.posterior_[group]["occupied_parts"] <= 4).all()


def test_assignments_estimates_and_draws_number_the_parts_alike(fitted):
    corpus, estimates = fitted.corpus_, fitted.estimates_
    for chain, parts in enumerate(fitted.assignments_):
        places = corpus.positions - estimates["reference"][chain][corpus.image_index]
        centres = [places[parts == part].mean(axis=0) for part in range(4)]
        np.testing.assert_allclose(centres, estimates["part_mean"][chain], atol=0.01)
        drawn = fitted.posterior_["posterior"]["part_mean"][chain].mean("draw")
        np.testing.assert_allclose(centres, drawn, atol=0.1)


def test_stored_draws_are_thinned_to_a_bound(fitted, quick, planted):
    whole = fitted.posterior_["posterior"].to_dataset()
    bound = sum(site.nbytes for site in whole.values()) / 3
    run = quick(max_draws_mb=bound / 2**20).fit(planted[0])
    assert run.posterior_["posterior"]["draw"].values.tolist() == list(range(3, 40, 4))
    assert run.posterior_["sample_stats"]["log_joint"].shape == (2, 40)
    kept = run.posterior_["posterior"]["reference"]
    np.testing.assert_allclose(kept, whole["reference"][:, 3::4], atol=1e-6)


def test_a_pickled_run_predicts_the_same(fitted, planted):
    copy = pickle.loads(pickle.dumps(fitted))
    np.testing.assert_array_equal(
        copy.log_likelihood(planted[1]), fitted.log_likelihood(planted[1])
    )


def test_extending_with_changed_priors_is_refused(quick, planted):
    run = quick().fit(planted[0])
    run.priors = Priors(alpha=9.0)
    with pytest.raises(ValueError, match="priors has changed"):
        run.extend(10)


@pytest.mark.parametrize(("unit", "origin"), [(200.0, 120.0), (30.0, 5e6)])
@pytest.mark.slow
def test_units_and_origin_do_not_matter(fitted, quick, planted, unit, origin):
    train, test = (c.with_observations(c.words, c.positions * unit + origin) for c in planted)
    run, own = quick().fit(train), (np.arange(len(test)), test.category_index)
    # A density in other units differs by the Jacobian.
    moved = run.log_likelihood(test)[own].sum() / test.num_features + 2 * np.log(unit)
    plain = fitted.log_likelihood(planted[1])[own].sum() / test.num_features
    assert moved == pytest.approx(plain, abs=0.02)


def test_categories_are_matched_by_name(fitted, planted):
    test = planted[1]
    shuffled = test[::-1].with_categories(test.categories[::-1])
    assert evaluate(fitted, shuffled).confusion.equals(evaluate(fitted, test).confusion)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"inference": "collapsed", "reference": False},
        {"inference": "blocked", "model": "unshared_parts"},
        {"inference": "nuts"},
        {"inference": "svi"},
        {"model": "author_topic", "num_chains": 1},
        {"model": "lda"},
    ],
    ids=str,
)
def test_every_algorithm_and_model_fits_saves_and_extends(quick, planted, settings, tmp_path):
    train, test = planted
    quick(**settings, num_samples=20).fit(train).save(tmp_path / "run.nc")
    run, whole = load(tmp_path / "run.nc").extend(20), quick(**settings).fit(train)
    assert run.posterior_.identical(whole.posterior_)
    assert run.assignments_.shape == (run.num_chains, train.num_features)
    assert evaluate(run, test).balanced_accuracy > 0.6
    assert np.isfinite(run.diagnosis_.r_hat)


@pytest.mark.slow
def test_lda_has_a_background_model_too(quick, planted):
    train, test = planted
    clutter = train.with_observations(train.words % 2, train.positions)
    run = quick(model="lda").fit(train, background=clutter)
    negatives = test.with_observations(test.words % 2, test.positions)
    assert min(evaluate(run, test, negatives).detection_auc.values()) > 0.9


@pytest.mark.slow
def test_a_registered_kernel_runs(quick, planted):
    register("shallow", lambda model: NUTS(model, max_tree_depth=3))
    run = quick(inference="shallow", model="author_topic", num_chains=1).fit(planted[0])
    assert run.posterior_.attrs["algorithm"] == "NUTS"
    assert run.posterior_["sample_stats"]["diverging"].shape == (1, 40)
    assert np.isfinite(run.log_likelihood(planted[1])).all()


@pytest.mark.slow
def test_degenerate_corpora_give_finite_results(quick):
    corpus = Corpus.from_arrays([[0, 1], [1], []], [[(3, 3)] * 2, [(3, 3)], []], ["a", "b", "b"])
    run = quick(num_parts=7, num_warmup=0, num_samples=25).fit(corpus)
    assert np.isfinite(run.log_likelihood(corpus)).all()
    np.testing.assert_allclose(run.predict_proba(corpus).sum(axis=1), 1)
    assert all(np.isfinite(site).all() for site in run.posterior_["posterior"].values())
    assert run.diagnosis_.message


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_parts": 0}, "num_parts must be a whole number"),
        ({"num_chains": 1.5}, "num_chains must be a whole number"),
        ({"random_state": -1}, "random_state"),
        ({"inference": "gibs"}, "Unknown inference 'gibs'. Choose from gibbs-em"),
        ({"model": "hdp"}, "Unknown model 'hdp'"),
        ({"priors": {"alfa": 1}}, "Unknown prior 'alfa'"),
        ({"num_parts": 10**9}, "GB of memory"),
        ({"mirror": True}, "mirror needs photos"),
    ],
)
def test_bad_settings_are_refused(planted, settings, message):
    with pytest.raises(ValueError, match=message):
        SharedParts(**settings).fit(planted[0])


def test_mistaken_data_is_refused(fitted, planted, toys):
    test = planted[1]
    with pytest.raises(NotFittedError, match="Call fit first"):
        SharedParts().predict(test)
    with pytest.raises(ValueError, match="not made from photos"):
        fitted.predict(toys / "test")
    with pytest.raises(ValueError, match="another vocabulary"):
        fitted.predict(dataclasses.replace(test, words=test.words + 5, num_words=17))
    with pytest.raises(ValueError, match="'0' has the unknown label 'yak'"):
        evaluate(fitted, Corpus.from_arrays([[0]], [[(0, 0)]], ["yak"]))
    with pytest.raises(ValueError, match="no labels"):
        fitted.score(Corpus.from_arrays([[0]], [[(0, 0)]]))


def test_a_skipped_photo_keeps_its_row_and_gets_no_label(toy_run, toys, tmp_path):
    first, last = (sorted((toys / "test").glob("*/*.png"))[index] for index in (0, -1))
    (broken := tmp_path / "broken.png").write_bytes(first.read_bytes()[:200])
    with pytest.warns(UserWarning, match="Skipped 1 of 3"):
        labels = toy_run.predict([first, broken, last])
    assert labels.tolist() == [toy_run.predict(first)[0], None, toy_run.predict(last)[0]]


def test_to_arviz_can_undo_the_relabelling(fitted):
    sampled = fitted.to_arviz(relabel=False)["posterior"]["word_probs"]
    np.testing.assert_array_equal(sampled, results_of(fitted).history.draws()["word_probs"])


def test_reference_positions_beat_the_centroid_when_a_side_is_cropped_away(fitted, planted):
    test = planted[1]
    whole, truth = simulate(images_per_category=16, features_per_image=30)
    shifts = truth["reference"][[whole.names.index(name) for name in test.names]]
    rng, words, positions = np.random.default_rng(0), [], []
    for index in range(len(test)):
        image = test[index]
        along = rng.choice([-1, 1]) * image.positions[:, rng.integers(2)]
        kept = along < np.quantile(along, 0.7)
        words.append(image.words[kept])
        positions.append(image.positions[kept])
    cropped = Corpus.from_arrays(words, positions, test.labels, test.num_words)

    def error(found):
        return np.sqrt((found - shifts).var(axis=0).mean())

    # 21 features with sd 0.2 locate an image to 0.044 at best.
    assert error(fitted.reference_positions(cropped)) < 2 * 0.044
    assert error(np.array([each.mean(axis=0) for each in positions])) > 4 * 0.044
