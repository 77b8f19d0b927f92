"""The estimator: photos or a corpus in, a posterior and predictions out."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Hashable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any, Literal, overload

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray
from scipy.special import logsumexp
from sklearn import get_config
from sklearn.exceptions import NotFittedError

from sharedparts import settings
from sharedparts.conventions import Conventions, with_x_for_data
from sharedparts.data import Data, Reader, Source, names_of
from sharedparts.features import FeatureType, Vocabulary
from sharedparts.features.annotations.annotated import AnnotatedPhotos
from sharedparts.features.arrays import check_settings
from sharedparts.features.listing import PhotoData, is_test_split
from sharedparts.files import PathName, check_writable, reserved
from sharedparts.fitting import sampling
from sharedparts.fitting.blurring import warn_of_blurred_parts
from sharedparts.fitting.checkpoints import Checkpoint
from sharedparts.fitting.new_categories import with_new_categories
from sharedparts.fitting.refinement import refined
from sharedparts.inference import Diagnosis
from sharedparts.inference.posterior.datatree import draw_numbers, named_dataset
from sharedparts.inference.posterior.export import with_groups
from sharedparts.inference.reading.summary import with_deterministic
from sharedparts.model import Corpus, Priors, descriptor_parts
from sharedparts.model.call import NAMED_MODELS, Draw, Model
from sharedparts.model.corpus import OBJECT, UNLABELLED
from sharedparts.model.numerics.precision import precision
from sharedparts.model.scoring.likelihood import Method
from sharedparts.model.scoring.replicates import pooled, standard_error
from sharedparts.recognition.abstention import familiarity, known_familiarities, limit_for
from sharedparts.recognition.agreement import agreement_of, diagnosis_of
from sharedparts.recognition.explanation import explained, explanation_frame, part_shares
from sharedparts.recognition.mark_predictions import imputation_frame
from sharedparts.recognition.scores import (
    Scores,
    best_references,
    category_scores,
    check_tells_categories_apart,
    label_scores,
    score_replicates,
    undecided,
)
from sharedparts.recognition.segmentation import Mask, check_segments, segmented
from sharedparts.recognition.temperature import probabilities, temperature_of
from sharedparts.results import Background, Results
from sharedparts.storage.runfile import as_sampled, read_run, write_run


@with_x_for_data
class SharedParts(Conventions):
    """The shared-parts model, fitted to photos or to a corpus.

    It is a scikit-learn classifier and transformer. Data is a folder with one subfolder a category,
    a CSV or DataFrame of paths and labels, annotations, a corpus (object or file), or a list of
    photos: paths, arrays or Pillow images. Results have a row for each photo in that order, and a
    photo that cannot be used gets None or NaN. The keyword `X` may be used for `data`.

    Args:
        num_parts: The number P of parts. None takes one for every 200 features, up to 256, and
            at least two a category. A model of descriptors gets 16. For "scene_parts" it is the
            number per object.
        num_words: The size of the vocabulary that is learned from photos.
        features: How photos are described. See `sharedparts.features.Vocabulary`.
        model: "shared_parts", "descriptor_parts", "scene_parts", "unshared_parts", "author_topic",
            "lda", or a NumPyro function of a corpus. That is also given `num_parts`, `priors` and
            `reference`, if it takes them.
        priors: A `Priors`, or a dict of its fields. For a table of points, fields that a dict
            leaves out get weaker defaults than those of `Priors`.
        reference: Whether each image has a reference position. False is the aligned model.
        inference: A name from `sharedparts.inference.algorithms()`. "auto" takes "gibbs-em" if that
            can sample the model, and otherwise "blocked". `inference_` says which.
        num_chains: Chains run side by side, one per core. Unless this is stated, a table of points
            gets four.
        num_warmup: Iterations before the first draw.
        num_samples: Draws from each chain.
        random_state: The seed. None takes a fresh one.
        mirror: Whether to train on each photo's left-right reflection too.
        average_estimates: Whether to score by each chain's mean Θ̂ over its draws, rather than by
            its last. That helps when words are many, and assumes that parts keep their numbers.
        max_draws_mb: Past this size, only every second, fourth, ... draw is stored.
        strict: Whether an unusable photo is an error, rather than skipped with a warning.
        progress: Whether to show progress bars on standard error.
        model_kwargs: Further arguments of the model: numbers, arrays or text.
        columns: The keywords of `Corpus.from_frame`, such as `{"image": "group", "word": "type"}`.
            With them, a DataFrame or a CSV is a table of points, with one result per group.
    """

    _fitted: Results | None = None

    def fit(
        self,
        data: Data,
        y: Iterable[Hashable] | None = None,
        *,
        images: PathName | None = None,
        background: Data | None = None,
        masks: PathName | None = None,
        checkpoint: PathName | None = None,
        resume: bool = False,
    ) -> SharedParts:
        """Learn the parts and categories.

        Args:
            data: Photos or a corpus. Without labels, parts are learned for all of them together.
            y: A label for each image, in place of any that the data has.
            images: The folder of the photos, if the data is annotations that do not lead to them.
            background: Photos or a corpus with no object. For annotations, None takes what lies
                outside all boxes.
            masks: A folder of index PNGs that are named like the photos, with 255 for unlabelled
                pixels. They fill the mark "object", which the model "scene_parts" observes.
            checkpoint: A file in which to save unfinished chains, now and then and on Ctrl-C.
                Without `resume`, an earlier file of that name is kept under a numbered one.
            resume: Whether to go on from the checkpoint.
        """
        settings.check(self)
        if resume and checkpoint is None:
            raise ValueError("resume needs the path of a checkpoint.")
        path = None if checkpoint is None else check_writable(checkpoint)
        reader = reader_of(dataclasses.replace(self))  # An earlier fit has no say.
        with nullcontext() if path is None else reserved(path):
            source = reader.open_with(data, y, images)
            if isinstance(source, AnnotatedPhotos):
                _warn_of_test_splits(source)
                background = source.background() if background is None else background
            others = None if background is None else reader.open(background, labelled=False)
            task = sampling.task_for(self, sampling.training_corpus(self, source, masks))
            if masks is not None and OBJECT not in task.structure().marks:
                raise ValueError("This model does not use masks. Choose the model scene_parts.")
            clutter = None if others is None else sampling.clutter_for(task, reader, others)
            saver = None if path is None else Checkpoint(path, task)
            history = None if saver is None else saver.earlier_history(resume)
            self._fitted = sampling.sample(task, self.progress, history, saver)
        self._fitted.clutter = clutter
        warn_of_blurred_parts(self._fitted)
        return self

    def extend(self, num_samples: int) -> SharedParts:
        """Take more draws from each chain, as if the fit had never stopped."""
        check_settings(1, whole=True, num_samples=num_samples)
        fitted, now = self._results.task.recipe, settings.recipe(self)
        if self.inference == "auto":
            now["inference"] = fitted["inference"]
        now["num_chains"] = settings.chains_for(self, self.corpus_)
        if changed := [name for name in fitted if fitted[name] != now[name]]:
            raise ValueError(f"{changed[0]} has changed since the fit. Call fit, not extend.")
        self._fitted = sampling.extended(self._results, num_samples, self.progress)
        self.num_samples = self._fitted.task.recipe["num_samples"]
        return self

    def refine(self, *, time_budget: float = 600) -> SharedParts:
        """Sample the best chain's mode until its posterior can be reported.

        Every chain restarts from the one that fits best, under an exact sampler. After a warm-up in
        which they separate, they sample until R-hat and the effective sample size pass, or until
        the budget ends. If they part into different modes, they restart from the best again.

        Args:
            time_budget: Roughly the most seconds to take. A first round of at most 1,500 sweeps
                is always completed. The draws depend on the clock only if the budget runs out.

        Returns:
            A new run, whose verdict is at best "converged within one mode". This one is unchanged,
            and usually predicts better, since its chains pool several modes.
        """
        check_settings(0, time_budget=time_budget)
        results = refined(self._results, time_budget, self.progress)
        names = "inference", "num_chains", "num_warmup", "num_samples", "max_draws_mb"
        run = dataclasses.replace(self, **{name: results.task.recipe[name] for name in names})
        run._fitted = results
        return run

    def add_categories(self, data: Data) -> SharedParts:
        """A new run that knows more categories, learned from a few images with the same parts."""
        run = dataclasses.replace(self)
        mirror = self._results.task.recipe["mirror"]
        new = reader_of(self).in_words_of(self.corpus_, self._open(data, True), mirror)
        run._fitted = with_new_categories(self._results, new)
        return run

    def predict(self, data: Data, *, abstain: float = 0) -> NDArray[Any]:
        """The most likely category of each image, or None if it has no evidence for any.

        With `abstain`, the least familiar images get None: about that share of those that do show
        a known category, and usually far more of the others.
        """
        check_tells_categories_apart(self._results)
        limit, source = limit_for(self._results, abstain), self._open(data, labelled=False)
        corpus = self._corpus(source)
        scores = label_scores(self._results, corpus)
        scores[undecided(scores, corpus)] = np.nan
        if abstain:
            scores[familiarity(self._results, corpus, scores) < limit] = np.nan
        scores = _rows(source, corpus, scores)
        labels, skipped = self.classes_[scores.argmax(axis=1)], np.isnan(scores).any(axis=1)
        return np.where(skipped, np.array(None), labels) if skipped.any() else labels

    def predict_proba(
        self, data: Data, *, calibrated: bool = True, as_frame: bool = False
    ) -> Scores | pd.DataFrame:
        """p(category | image), image × category. `as_frame` labels the rows and columns.

        The raw probabilities are nearly all 0 or 1. Calibration tempers them, by a factor that is
        fitted on the training images.
        """
        source = self._open(data, labelled=False)
        corpus = self._corpus(source)
        scores = category_scores(self._results, corpus)
        rows = _rows(source, corpus, probabilities(self._results, corpus, scores, calibrated))
        if not as_frame:
            return rows
        return pd.DataFrame(rows, pd.Index(names_of(source), object, name="image"), self.classes_)

    @overload
    def log_likelihood(
        self, data: Data, *, method: Method = ..., return_error: Literal[False] = ...
    ) -> Scores: ...

    @overload
    def log_likelihood(
        self, data: Data, *, method: Method = ..., return_error: Literal[True]
    ) -> tuple[Scores, Scores]: ...

    def log_likelihood(
        self, data: Data, *, method: Method = "integral", return_error: bool = False
    ) -> Scores | tuple[Scores, Scores]:
        """log p(image | category) by eq. (13).

        Args:
            data: Photos or a corpus. Their labels, if any, are not used.
            method: "integral", over the image's own sites, or the paper's "plug-in".
            return_error: Whether to return the scores' Monte Carlo standard errors too. They are
                zero where no random numbers are used.

        Returns:
            The scores, image × category, or a pair of such arrays: the scores and their errors.
        """
        source = self._open(data, labelled=False)
        corpus = self._corpus(source)
        replicates = score_replicates(self._results, corpus, method)
        scores = _rows(source, corpus, pooled(replicates))
        if not return_error:
            return scores
        return scores, _rows(source, corpus, standard_error(replicates))

    def score(
        self,
        data: Data,
        y: Iterable[Hashable] | None = None,
        sample_weight: Scores | None = None,
    ) -> float:
        """The share of right labels. For a run without labels, the mean of `score_samples`."""
        if self.corpus_.categories == (UNLABELLED,):
            values = self.score_samples(data)
        else:
            source = (
                self._open(data, True) if y is None else reader_of(self).open_with(data, y, None)
            )
            labels = np.asarray(source.labels, object)
            if isinstance(labels[0], str) != isinstance(known := self.corpus_.categories[0], str):
                raise ValueError(
                    f"The label {labels[0]!r} cannot be compared with the run's, such as "
                    f"{known!r}: one is text and the other a number."
                )
            pairs = zip(self.predict(source), labels, strict=True)
            values = np.array([float(found == label) for found, label in pairs])
        return float(np.ma.average(np.ma.masked_invalid(values), weights=sample_weight))

    def score_samples(self, data: Data) -> Scores:
        """Each image's log likelihood a feature, with all categories equally likely."""
        source = self._open(data, labelled=False)
        corpus = self._corpus(source)
        totals = logsumexp(category_scores(self._results, corpus), 1, 1 / len(self.classes_))
        return _rows(source, corpus, totals / np.maximum(corpus.lengths, 1))

    def transform(self, data: Data) -> Any:
        """Each image's shares of the parts, by `explain`'s parts, without clutter: image × part.

        If each category has its own parts, their columns follow one another.
        """
        source = self._open(data, labelled=False)
        corpus = self._corpus(source)
        shares = _rows(source, corpus, part_shares(self._results, corpus))
        chosen = getattr(self, "_sklearn_output_config", {})
        if corpus.columns and chosen.get("transform", get_config()["transform_output"]) == "pandas":
            # scikit-learn would use the table's own index, which counts points and not groups.
            return pd.DataFrame(shares, pd.Index(corpus.names, name=corpus.columns.image))
        return shares

    def get_feature_names_out(self, input_features: object = None) -> NDArray[Any]:
        """The names of `transform`'s columns, for `set_output`. `input_features` is not used."""
        owners = [f"{x} " for x in self.classes_] if self._results.structure.unshared else [""]
        return np.array([f"{x}part {n}" for x in owners for n in range(self.num_parts_)], object)

    def explain(
        self, data: Data, *, chain: int | None = None, between: Sequence[Hashable] | None = None
    ) -> pd.DataFrame:
        """Why each image gets its label, with a row for each of its features.

        Args:
            data: Photos, a table of points or a corpus.
            chain: The chain whose parts are used. None takes the best.
            between: Two labels, to weigh the evidence for the first against the second. None takes
                the predicted label and the runner-up, or with only one category, that category and
                the average training image.

        Returns:
            A table with one row per feature. `x` and `y` are in the upright photo's pixels. A table
            of points has its own axes, and each point's type as `word`. `evidence` is in nats.
            `part` is the feature's most probable part under the first label, numbered as in the
            plots, with −1 for clutter. With `between`, `rival_part` is that under the second.

            `attrs` holds `chain`, and a dict by image for each of `label`, `runner_up`, `margin`
            and `rest`. An image's evidence and its `rest`, which is due to its own sites, add up
            to its margin.
        """
        corpus = self._corpus(self._open(data, labelled=False))
        why = explained(self._results, corpus, chain, between)
        return explanation_frame(why, corpus, self.corpus_.categories)

    def impute(self, data: Data, mark: str, *, feature_weight: float = 1) -> pd.DataFrame:
        """Predict a mark of every feature, given everything else about its image except the label.

        A feature that has the mark is predicted as if its own value were missing.

        Args:
            data: A table of points, photos or a corpus. It need not have the mark at all.
            mark: The name of a mark that the model observes.
            feature_weight: How much each feature counts in learning its image's own sites. Below 1
                this tempers the model, which suits dense features that repeat each other.

        Returns:
            One row per feature, in the corpus's order. For a table of points, the index holds each
            point's row in that table. A categorical mark has a column of probabilities for each
            level, and any other has the column "mean".
        """
        return imputation_frame(self._results, reader_of(self), data, mark, feature_weight)

    def segment(self, photos: Data, *, feature_weight: float | None = None) -> list[Mask | None]:
        """Label every pixel with the most probable object of its nearest feature.

        Args:
            photos: Photos, or a corpus that was made from photos.
            feature_weight: As in `impute`. None takes a value below 1 that suits dense features.

        Returns:
            One array per photo, height × width, that holds the training masks' indices. A photo
            that cannot be used gets None.
        """
        check_segments(self._results)
        corpus = self._corpus(source := self._open(photos, labelled=False))
        masks = segmented(self._results, corpus, feature_weight)
        found = dict(zip(corpus.names, masks, strict=True))
        return [*masks] if len(corpus) == len(source) else [*map(found.get, names_of(source))]

    def reference_positions(self, data: Data) -> Scores:
        """Each image's most probable r, image × 2: its shift from the average training image."""
        source = self._open(data, labelled=False)
        corpus = self._corpus(source)
        return _rows(source, corpus, best_references(self._results, corpus))

    def detect(
        self,
        photos: PhotoData,
        *,
        scales: tuple[float, float] | None = None,
        threshold: float | None = None,
    ) -> pd.DataFrame:
        """Boxes around the objects in cluttered photos: image, label, score, x, y, width, height.

        Args:
            photos: A photo or folder, or a list of them.
            scales: The smallest and largest size to look for. 1 is the training size in pixels.
                None takes the sizes that training boxes had, and for crops 1.
            threshold: The lowest score to report. None takes one for each category from the
                training data, and `-inf` lists every candidate.
        """
        from sharedparts.detection.detector import detect

        return detect(self._results, photos, scales, threshold, self.strict, self.progress)

    def to_arviz(
        self,
        *,
        relabel: bool = True,
        log_likelihood: bool = False,
        posterior_predictive: bool = False,
        prior_predictive: bool = False,
        log_prior: bool = False,
    ) -> xr.DataTree:
        """`posterior_` with further groups, as in `sharedparts.inference.to_arviz`."""
        wanted, results = (log_likelihood, posterior_predictive, prior_predictive), self._results
        tree, structure = self.posterior_.copy(), results.structure
        if log_prior and results.history is None:
            raise ValueError("A run with added categories has no log prior. Fit its corpus_ anew.")
        with precision(results.float64):
            if any(wanted) or log_prior:
                sampled = results.history.draws() if log_prior and results.history else None
                tree = with_groups(tree, results.task.call(), structure, *wanted, sampled)
            if not relabel and "alignment" in tree.children:
                draws, numbers = as_sampled(tree, structure), draw_numbers(tree)
                if len(structure.latent) < len(structure.sites):
                    draws = with_deterministic(results.task.call(), structure, draws)
                tree["posterior"] = named_dataset(draws, structure.dims, self.corpus_, numbers)
                tree = tree.drop_nodes(["alignment", "parts"], errors="ignore")
        return tree

    def save(self, path: PathName) -> None:
        """Write the run to one NetCDF file, which `load` and ArviZ both open."""
        check_writable(path, is_run=True)
        results = self._results
        try:
            if results.task.model and results.task.recipe["model"] not in NAMED_MODELS:
                sampling.background_of(results)
            # These need the model's function, which a loaded run may lack, and are slow to compile.
            is_quick = results.structure.scoring in ("stock", "lda")
            if results.task.model and (is_quick or results.task.model is descriptor_parts):
                temperature_of(results)
                known_familiarities(results)
                agreement_of(results)
        finally:  # They can be found again, and the draws cannot.
            write_run(results, path)

    def __sklearn_is_fitted__(self) -> bool:
        return self._fitted is not None

    @property
    def classes_(self) -> NDArray[Any]:
        """The categories, in the order of the columns of scores."""
        return np.asarray(self.corpus_.categories)

    @property
    def corpus_(self) -> Corpus:
        """The training corpus."""
        return self._results.task.corpus

    @property
    def vocabulary_(self) -> Vocabulary | None:
        """What turned the photos into words, or None if the corpus was made by hand."""
        return self.corpus_.vocabulary

    @property
    def num_parts_(self) -> int:
        """The number of parts, without any of clutter."""
        return self._results.structure.num_parts or self._results.task.num_parts

    @property
    def inference_(self) -> str:
        """The algorithm that ran."""
        return self._results.task.recipe["inference"]

    @property
    def priors_(self) -> Priors:
        """The priors that were used, with nothing left unstated."""
        return self._results.task.priors

    @property
    def posterior_(self) -> xr.DataTree:
        """The draws for ArviZ, with parts relabelled and the origin fixed."""
        return self._results.posterior

    @property
    def assignments_(self) -> NDArray[np.int32] | None:
        """The part of each training feature in each chain's last state, chain × feature."""
        return self._results.assignments

    @property
    def estimates_(self) -> Draw:
        """Θ̂ by site, with a leading axis of states. The first states go with `assignments_`."""
        return self._results.estimates

    @property
    def background_(self) -> Background | None:
        """The background model's `corpus` and `estimates`. It is fitted when first asked for."""
        return sampling.background_of(self._results)

    @property
    def diagnosis_(self) -> Diagnosis:
        """The verdict on the draws, and on how far predictions depend on the chain."""
        return diagnosis_of(self._results)

    @property
    def _results(self) -> Results:
        if self._fitted is None:
            raise NotFittedError("This SharedParts has not been fitted. Call fit first.")
        return self._fitted

    def _open(self, data: Data, labelled: bool | None) -> Source:
        return reader_of(self).open(data, labelled=labelled)

    def _corpus(self, source: Source) -> Corpus:
        return reader_of(self).in_words_of(self.corpus_, source)


def results_of(run: SharedParts) -> Results:
    """What the run has learned, for the package's other modules."""
    return run._results


def reader_of(run: SharedParts) -> Reader:
    """How the run opens data, likewise."""
    own = None if isinstance(run.features, str) or run._fitted else run.features
    return Reader(run.strict, run.progress, own, run.columns, run.corpus_ if run._fitted else None)


def load(
    path: PathName, *, model: Model | None = None, features: FeatureType | None = None
) -> SharedParts:
    """Read a saved run. A file holds no code, so pass your own `model` or `features` again."""
    results = read_run(path, model, features)
    task = results.task
    run = SharedParts(**task.recipe, num_words=task.corpus.num_words or SharedParts.num_words)
    run.priors = settings.stated_priors(task.recipe, task.priors)
    run.model, run.model_kwargs = model or run.model, settings.stated_arguments(task.recipe) or None
    if task.corpus.vocabulary is not None:
        run.features = task.corpus.vocabulary.features
    run.columns = task.corpus.columns and task.corpus.columns._asdict()
    run._fitted = results
    return run


def _warn_of_test_splits(photos: AnnotatedPhotos) -> None:
    for name in filter(is_test_split, photos.splits):
        warnings.warn(
            f"The training data includes the split {name!r}, with {photos.splits[name]} photos, so "
            "results on that split will be too good. To leave it out, give only the training "
            "split's folder or file.",
            stacklevel=4,
        )


def _rows(source: Source, corpus: Corpus, values: Scores) -> Scores:
    """One row for each image that was asked about, with NaN for a photo that was skipped."""
    if len(corpus) == len(source):
        return values
    found = dict(zip(corpus.names, values, strict=True))
    return np.array([found.get(name, values[0] * np.nan) for name in names_of(source)])
