"""How well a run recognises and detects labelled images."""

import warnings
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn import metrics

from sharedparts.detection.precision_recall import Curve, curves
from sharedparts.detection.targets import why_not_searchable
from sharedparts.estimator import SharedParts, reader_of, results_of
from sharedparts.features.annotations.annotated import AnnotatedPhotos
from sharedparts.features.listing import PhotoList
from sharedparts.features.names import printable
from sharedparts.inputs.data import Data, check_known_labels, for_use
from sharedparts.model import Corpus
from sharedparts.model.corpus import nouns_of
from sharedparts.recognition.abstention import familiarity, limit_for
from sharedparts.recognition.background import likelihood_ratios
from sharedparts.recognition.scores import (
    Scores,
    category_scores,
    check_tells_categories_apart,
    label_scores,
)
from sharedparts.recognition.temperature import probabilities
from sharedparts.storage.files import PathName

_NUM_BINS = 10


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The results of `evaluate`. Print it for a summary.

    Negatives are test images that show no object.

    Attributes:
        balanced_accuracy: The mean recall over the categories that have test images.
        accuracy: The fraction of all images that are labelled correctly.
        calibration_error: The expected calibration error, which is the mean gap between confidence
            and accuracy over ten bins of equal width.
        confusion: The confusion matrix, with one row per true category and one column per
            prediction.
        detection_auc: For each category, the area under its ROC curve against the negatives.
        roc: For each category, the false and true positive rates of that curve.
        num_images: The number of images that were scored.
        num_skipped: The number of photos, including negatives, that could not be used.
        abstained: With `abstain`, the fraction of the images that `predict` would leave unlabelled.
        negatives_caught: With `abstain`, the fraction of the negatives that it would leave
            unlabelled.
        average_precision: For annotated photos, the average precision of `detect` per category, at
            an intersection over union of 0.5.
        precision_recall: For annotated photos, each category's recall and precision after each
            detected box, in order of decreasing score.
    """

    balanced_accuracy: float
    accuracy: float
    calibration_error: float
    confusion: pd.DataFrame
    detection_auc: dict[Any, float]
    roc: dict[Any, tuple[Scores, Scores]]
    num_images: int
    num_skipped: int
    abstained: float | None = None
    negatives_caught: float | None = None
    average_precision: dict[Any, float] = field(default_factory=dict)
    precision_recall: dict[Any, Curve] = field(default_factory=dict)
    _plural: str = field(default="images", repr=False)

    def __str__(self) -> str:
        counts = self.confusion.to_numpy()
        mistakes = counts * (1 - np.eye(len(counts), dtype=int))
        table = pd.DataFrame({self._plural: counts.sum(axis=1)}, self.confusion.index.rename(None))
        table["recall"] = counts.diagonal() / table[self._plural]
        lines = [
            f"Balanced accuracy  {self.balanced_accuracy:.3f} on {self.num_images} {self._plural}"
            + f" ({self.num_skipped} skipped)" * bool(self.num_skipped),
            f"Calibration error  {self.calibration_error:.3f}",
        ]
        if self.abstained is not None:
            lines.append(f"Abstained on       {self.abstained:.1%} of these {self._plural}")
        if self.negatives_caught is not None:
            lines[-1] += f", and {self.negatives_caught:.1%} of the negatives"
        if self.detection_auc:
            table["detection AUC"] = pd.Series(self.detection_auc)
            lines.append(f"Mean detection AUC {table['detection AUC'].mean():.3f}")
        if self.average_precision:
            table["average precision"] = pd.Series(self.average_precision)
            lines.append(f"Mean AP at IoU 0.5 {table['average precision'].mean():.3f}")
        table.index = table.index.map(printable)
        table["most often taken for"] = [
            f"{table.index[row.argmax()]} ({row.max()})" if row.any() else "" for row in mistakes
        ]
        rows = table[table[self._plural] > 0].to_string(float_format="{:.3f}".format)
        return "\n".join([*lines, "", rows])


class Mislabelled(NamedTuple):
    """The images that got a wrong label, the most confident mistake first, and those labels."""

    corpus: Corpus
    predicted: np.ndarray


def evaluate(
    run: SharedParts,
    data: Data,
    negatives: Data | None = None,
    *,
    abstain: float = 0,
    images: PathName | None = None,
) -> Evaluation:
    """Measure a run's accuracy, calibration and detection on labelled test images.

    Args:
        run: A fitted estimator.
        data: Labelled photos, a table of points or a corpus. For annotations, each box is
            classified, and each whole photo is also searched with `detect`.
        negatives: Images that show no object. If given, each category is also tested against them.
        abstain: As in `SharedParts.predict`. It affects only `abstained` and `negatives_caught`,
            and the other results still count every image.
        images: The folder of the photos, for annotations whose own paths do not lead to them.

    Returns:
        The results, as an `Evaluation`.

    Example::

        result = sharedparts.evaluate(run, "photos/test", negatives="photos/empty")
        print(result)
    """
    return evaluated(run, data, negatives, images, abstain)[0]


def evaluated(
    run: SharedParts,
    data: Data,
    negatives: Data | None,
    images: PathName | None,
    abstain: float = 0,
) -> tuple[Evaluation, Mislabelled]:
    """Return the results of `evaluate`, together with the images that were labelled wrongly."""
    results, reader, categories = results_of(run), reader_of(run), run.corpus_.categories
    check_tells_categories_apart(results)
    limit = limit_for(results, abstain)

    def unfamiliar(corpus: Corpus, scores: Scores) -> float | None:
        return float(np.mean(familiarity(results, corpus, scores) < limit)) if abstain else None

    source = for_use(reader.open(data, labelled=True, images=images), training=False)
    check_known_labels(source, categories)
    clutter = None if negatives is None else reader.open(negatives, labelled=False)
    corpus = reader.in_words_of(run.corpus_, source).with_categories(categories)
    scores, truth = label_scores(results, corpus), corpus.category_index
    predicted, num_skipped = scores.argmax(axis=1), len(source) - len(corpus)
    counts = np.zeros((len(categories), len(categories)), int)
    np.add.at(counts, (truth, predicted), 1)

    roc, caught = {}, None
    if clutter is not None:
        empty = reader.in_words_of(run.corpus_, clutter)
        num_skipped += len(clutter) - len(empty)
        present = likelihood_ratios(results, corpus, scores)
        of_empty = category_scores(results, empty)
        absent, caught = likelihood_ratios(results, empty, of_empty), unfamiliar(empty, of_empty)
        for index in np.unique(truth):
            ratios = np.concatenate([present[truth == index, index], absent[:, index]])
            is_object = np.arange(len(ratios)) < len(ratios) - len(absent)
            roc[categories[index]] = metrics.roc_curve(is_object, ratios)[:2]
    confidence = probabilities(results, corpus, scores, calibrated=True).max(axis=1)
    surest = np.argsort(-confidence, kind="stable")
    searched = _searched(run, source) if isinstance(source, AnnotatedPhotos) else {}
    figures = Evaluation(
        balanced_accuracy=balanced_accuracy(truth, predicted),
        accuracy=float(np.mean(predicted == truth)),
        calibration_error=calibration_error(confidence, predicted == truth),
        confusion=pd.DataFrame(
            counts, pd.Index(categories, name="true"), pd.Index(categories, name="predicted")
        ),
        detection_auc={label: float(metrics.auc(*curve)) for label, curve in roc.items()},
        roc=roc,
        num_images=len(corpus),
        num_skipped=num_skipped,
        abstained=unfamiliar(corpus, scores),
        negatives_caught=caught,
        average_precision={label: curve.average_precision() for label, curve in searched.items()},
        precision_recall=searched,
        _plural=f"{nouns_of(corpus).image}s",
    )
    wrong = surest[(predicted != truth)[surest]]
    return figures, Mislabelled(corpus[wrong], predicted[wrong])


def _searched(run: SharedParts, photos: AnnotatedPhotos) -> dict[Any, Curve]:
    if reason := why_not_searchable(results_of(run)):
        warnings.warn(f"There is no average precision. {reason}", stacklevel=2)
        return {}
    return curves(run.detect(PhotoList(list(photos.sizes)), threshold=-np.inf), photos.boxes)


def balanced_accuracy(truth: NDArray[Any], predicted: NDArray[Any]) -> float:
    return float(pd.Series(predicted == truth).groupby(truth).mean().mean())


def calibration_error(confidence: Scores, correct: NDArray[np.bool_]) -> float:
    bins = np.minimum((confidence * _NUM_BINS).astype(int), _NUM_BINS - 1)
    return float(np.abs(np.bincount(bins, confidence - correct)).sum() / len(confidence))
