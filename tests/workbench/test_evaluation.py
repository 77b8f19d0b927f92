import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax
from sklearn import metrics

from sharedparts import evaluate
from sharedparts.comparison.evaluation import calibration_error
from sharedparts.estimator import results_of
from sharedparts.recognition.background import likelihood_ratios
from sharedparts.recognition.temperature import fit_temperature


def test_figures_agree_with_scikit_learn(fitted, planted):
    test = planted[1][5:].subsample(features_per_image=3)  # Unbalanced, and hard.
    result, predicted = evaluate(fitted, test), fitted.predict(test)
    assert result.accuracy < 1
    assert result.balanced_accuracy == pytest.approx(
        metrics.balanced_accuracy_score(test.labels, predicted)
    )
    np.testing.assert_array_equal(
        result.confusion, metrics.confusion_matrix(test.labels, predicted)
    )
    assert result.detection_auc == {}


@pytest.mark.slow
def test_objects_are_told_from_background(toy_run, toys):
    result = evaluate(toy_run, toys / "test", negatives=toys / "background" / "test")
    assert list(result.detection_auc) == toy_run.classes_.tolist()
    assert np.mean(list(result.detection_auc.values())) > 0.9


def test_without_a_background_the_average_training_image_stands_in(fitted, planted):
    train, image = planted[0], planted[1][0]
    counts = np.bincount(train.words) + 1
    normal = stats.multivariate_normal(
        train.positions.mean(0), np.cov(train.positions.T, bias=True)
    )
    average = (
        np.log(counts / counts.sum())[image.words].sum() + normal.logpdf(image.positions).sum()
    )
    ratios = likelihood_ratios(results_of(fitted), image)
    np.testing.assert_allclose(ratios, fitted.log_likelihood(image) - average, atol=1e-3)


def test_calibration_error_of_a_worked_example():
    confidence, correct = np.array([0.95, 0.95, 0.55, 0.55]), np.array([True, False, True, True])
    assert calibration_error(confidence, correct) == pytest.approx(0.5 * 0.45 + 0.5 * 0.45)


def test_a_known_temperature_is_recovered():
    rng = np.random.default_rng(0)
    logits, lengths = rng.normal(0, 2, (3000, 4)), rng.integers(100, 900, 3000)
    truth = rng.multinomial(1, softmax(logits, axis=1)).argmax(axis=1)
    scores = logits * 2.5 * np.sqrt(lengths)[:, None]
    assert fit_temperature(scores, truth, lengths) == pytest.approx(2.5, rel=0.1)


def test_calibration_corrects_repeated_evidence(quick, planted):
    """Each image repeats three features ten times, so raw probabilities count them tenfold."""
    train, test = (
        corpus.with_observations(corpus.words[copies], corpus.positions[copies] + noise)
        for corpus in planted
        for copies in [np.arange(corpus.num_features) // 10 * 10]
        for noise in [np.random.default_rng(0).normal(0, 0.2, corpus.positions.shape)]
    )
    run = quick().fit(train)
    raw, calibrated = (run.predict_proba(test, calibrated=choice) for choice in (False, True))
    assert metrics.log_loss(test.labels, calibrated) < 0.6 * metrics.log_loss(test.labels, raw)
