"""The `SharedParts` estimator, which fits the model to photos or a corpus and makes predictions."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal, overload

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray
from scipy.special import logsumexp
from sklearn import get_config
from sklearn.exceptions import NotFittedError

from sharedparts.densities.answers import density_at, share_of
from sharedparts.densities.population import Region
from sharedparts.features import FeatureType, Vocabulary
from sharedparts.features.annotations.annotated import AnnotatedPhotos
from sharedparts.features.listing import PhotoData
from sharedparts.fitting import sampling
from sharedparts.fitting.blurring import warn_of_blurred_parts
from sharedparts.fitting.checkpoints import Checkpoint
from sharedparts.fitting.lengths import sample_until_converged
from sharedparts.fitting.new_categories import with_new_categories
from sharedparts.fitting.notices import warnings_kept
from sharedparts.fitting.refinement import refined
from sharedparts.inference import Diagnosis
from sharedparts.inference.posterior.arviz_labels import mend_arviz
from sharedparts.inference.posterior.datatree import draw_numbers, named_dataset
from sharedparts.inference.posterior.export import with_groups
from sharedparts.inference.reading.summary import with_deterministic
from sharedparts.inputs.data import Data, Reader, Source, for_use, names_of
from sharedparts.inputs.leaks import check_groups_are_whole
from sharedparts.model import Corpus, Priors
from sharedparts.model.call import NAMED_MODELS, Draw, Model
from sharedparts.model.corpus import OBJECT, UNLABELLED
from sharedparts.model.frames import joined_by_name
from sharedparts.model.numerics.precision import precision
from sharedparts.model.scoring.replicates import pooled
from sharedparts.model.scoring.stock import Method
from sharedparts.model.structure import Structure
from sharedparts.model.validation import check_settings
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
    score_errors,
    score_replicates,
    undecided,
)
from sharedparts.recognition.segmentation import Mask, check_segments, segmented
from sharedparts.recognition.temperature import probabilities, temperature_of
from sharedparts.runs import settings
from sharedparts.runs.conventions import Conventions
from sharedparts.runs.results import Background, Results
from sharedparts.storage.files import PathName, check_writable, reserved
from sharedparts.storage.runfile import as_sampled, read_run, write_run


class SharedParts(Conventions):
    """The shared-parts model, as a scikit-learn classifier and transformer.

    The model describes each image as a set of features, each with an appearance and a position. A
    category is a mixture of parts, and all categories draw on the same parts. Equation numbers
    refer to Sudderth, Torralba, Freeman and Willsky (2005). A fitted estimator is called a run.

    The methods accept these forms of data:

    - a folder with one subfolder per category;
    - a table of paths and labels;
    - annotations, which give boxes within photos;
    - a `Corpus`, or the path of a corpus file;
    - a list of photos, as paths, arrays or Pillow images;
    - a table of points, which `columns` describes.

    A table is a pandas, polars or pyarrow frame, or a CSV, xlsx or Parquet file.

    Results have one row per photo, in the order given. A photo that cannot be used gets None or
    NaN.

    Args:
        num_parts: The number P of parts. For a table of points, None chooses the number with the
            most evidence, less a price per part. For other data it takes one per 200
            features, up to 256, and at least two per category, or 16 for a model of continuous
            descriptors. For "scene_parts" this is the number of parts per object.
        num_words: The number of visual words in the vocabulary that is learned from photos.
        features: How features are extracted from photos. See `sharedparts.features.Vocabulary`.
        model: "shared_parts", "varying_weights", "descriptor_parts", "scene_parts",
            "unshared_parts", "author_topic", "lda", or your own NumPyro function of a corpus. Your
            function is also passed `num_parts`, `priors` and `reference`, if it accepts them.
            "auto" takes "varying_weights" for a table of points, and the paper's "shared_parts"
            for other data or under a collapsed sampler. `model_` records the choice.
        priors: A `Priors`, or a dict of its fields. Fields that are left out get defaults that
            suit the data.
        reference: Whether each image has a latent reference position, which shifts all its parts.
            None takes the model's own default: true for "shared_parts", and false for
            "varying_weights".
        inference: A name from `sharedparts.inference.algorithms()`. "auto" takes the exact
            "blocked", or "gibbs-em" for the paper's model on other data than a table of points.
            `inference_` records the choice.
        num_chains: The number of chains, which run in parallel, one per core. None takes four
            for a table of points, and two for other data.
        num_warmup: The number of iterations before the first draw. None takes 500 sweeps for a
            table of points, and 100 for other data.
        num_samples: The number of draws per chain. For a table of points, None samples until the
            diagnosis passes, within a budget of work, and keeps up to 500 evenly spaced draws. For
            other data it takes 100.
        random_state: The random seed. None takes a fresh one.
        search_rounds: The most rounds of each chain's search for the best mode. None suits the size
            of the problem, and 0 turns the search off.
        mirror: Whether to train on each photo's left-right reflection too.
        average_estimates: Whether to score images with each chain's point estimate Θ̂ averaged over
            its draws, rather than with its last one. Averaging helps with a large vocabulary, and
            assumes that there is no label switching within a chain.
        max_draws_mb: The size limit for stored draws, in megabytes. Beyond it the draws are thinned
            to every second, every fourth, and so on.
        strict: Whether an unusable photo raises an error, rather than being skipped with a warning.
        progress: Whether to show progress bars on standard error.
        model_kwargs: Further keyword arguments for the model. Values may be numbers, arrays or
            text.
        columns: The keywords of `Corpus.from_frame`, such as `{"image": "group", "word": "type"}`.
            If they are given, a table is read as one of points, and results have one row per
            group, in order of first appearance.

    Example::

        run = SharedParts(num_parts=32).fit("photos/train")
        print(run.diagnosis_)
        labels = run.predict("photos/test")
        run.save("run.nc")
    """

    _fitted: Results | None = None

    def fit(
        self,
        X: Data,
        y: Iterable[Hashable] | None = None,
        *,
        images: PathName | None = None,
        background: Data | None = None,
        masks: PathName | None = None,
        checkpoint: PathName | None = None,
        resume: bool = False,
    ) -> SharedParts:
        """Learn the parts, and how much each category uses each of them.

        Args:
            X: Photos, a table of points or a corpus. Without labels, all the images are treated
                as one category.
            y: One label per image, which replaces any labels in the data. For a table of points
                it may be one per row, or a dict or Series by group.
            images: The folder of the photos, for annotations whose own paths do not lead to them.
            background: Photos or a corpus that show no object. For annotations, None takes the
                regions outside all boxes.
            masks: A folder of index PNGs that are named like the photos, with 255 for unlabelled
                pixels. They supply the mark "object", which the model "scene_parts" observes.
            checkpoint: A file in which unfinished chains are saved, periodically and on Ctrl-C.
                Without `resume`, an existing file of that name is kept under a numbered name.
            resume: Whether to continue from the checkpoint.

        Returns:
            This estimator, fitted.

        Example::

            run = SharedParts().fit(["a.jpg", "b.jpg", "c.jpg"], ["cat", "dog", "cat"])
        """
        settings.check(self)
        if resume and checkpoint is None:
            raise ValueError(
                "resume needs the path of a checkpoint. Pass it as checkpoint=, or leave resume "
                "out."
            )
        path = None if checkpoint is None else check_writable(checkpoint, "checkpoint")
        reader = reader_of(dataclasses.replace(self))  # Use a copy, to ignore any earlier fit.
        with nullcontext() if path is None else reserved(path), warnings_kept() as notices:
            source = for_use(reader.open_with(X, y, images), training=True)
            if isinstance(source, AnnotatedPhotos):
                background = source.background() if background is None else background
            others = None if background is None else reader.open(background, labelled=False)
            task = sampling.task_for(self, sampling.training_corpus(self, source, masks))
            if masks is not None and OBJECT not in task.structure().marks:
                raise ValueError(
                    "This model does not use masks. Choose the model scene_parts, or leave masks "
                    "out."
                )
            clutter = None if others is None else sampling.clutter_for(task, reader, others)
            saver = None if path is None else Checkpoint(path, task)
            history = None if saver is None else saver.earlier_history(resume)
            self._fitted = sample_until_converged(task, self.progress, history, saver)
            self._fitted.clutter, self._fitted.warnings = clutter, notices
            warn_of_blurred_parts(self._fitted)
        return self

    def extend(self, num_samples: int) -> SharedParts:
        """Take more draws from each chain, as if the fit had never stopped.

        Args:
            num_samples: The number of additional draws per chain.

        Returns:
            This estimator, with the longer chains.

        Raises:
            ValueError: If a setting that affects the draws has changed since the fit.
        """
        check_settings(1, whole=True, num_samples=num_samples)
        fitted, now = self._results.task.recipe, settings.recipe(self)
        chosen = {name for name in ("num_chains", "num_warmup", "num_samples") if now[name] is None}
        chosen |= {name for name in ("model", "inference") if now[name] == "auto"}
        if changed := [name for name in now if name not in chosen and fitted[name] != now[name]]:
            raise ValueError(
                f"{changed[0]} has changed since the fit, so the chains cannot be extended. Call "
                "fit to start again, or restore the earlier value."
            )
        self._fitted = sampling.extended(self._results, num_samples, self.progress)
        self.num_samples = self._fitted.task.recipe["num_samples"]
        return self

    def refine(self, *, time_budget: float | None = None) -> SharedParts:
        """Sample the best chain's mode thoroughly, so that its posterior can be reported.

        Every chain restarts from the best-fitting one, under an exact sampler. After a warm-up in
        which the chains move apart, they sample until R-hat and the effective sample size pass
        their checks, or until the budget runs out. If the chains end up in different modes, they
        restart from the best one again.

        Args:
            time_budget: The approximate time limit, in seconds. None limits the work instead, so
                that the draws never depend on the clock. A first round of at most 1,500 sweeps is
                always completed.

        Returns:
            A new run, whose verdict is at best "converged within one mode". The original run is
            unchanged. It usually predicts better, because its chains pool several modes.

        Example::

            refined = run.refine(time_budget=120)
            print(refined.diagnosis_)
        """
        check_settings(0, time_budget=time_budget or 0)
        results = refined(self._results, time_budget, self.progress)
        names = "inference", "num_chains", "num_warmup", "num_samples"
        run = dataclasses.replace(self, **{name: results.task.recipe[name] for name in names})
        run._fitted = results
        return run

    def add_categories(self, data: Data) -> SharedParts:
        """Learn new categories from a few images each, keeping the fitted parts fixed.

        Args:
            data: Labelled images of the new categories.

        Returns:
            A new run that knows both the old and the new categories. This run is unchanged.
        """
        run = dataclasses.replace(self)
        mirror = self._results.task.recipe["mirror"]
        source = for_use(self._open(data, labelled=True), training=True)
        new = reader_of(self).in_words_of(self.corpus_, source, mirror)
        run._fitted = with_new_categories(self._results, new)
        return run

    def predict(self, X: Data, *, abstain: float = 0) -> NDArray[Any]:
        """Predict the most probable category of each image.

        Args:
            X: Photos, a table of points or a corpus. Any labels are ignored.
            abstain: The approximate fraction of images of known categories to leave unlabelled. The
                images that look least like any category are the ones left out, so a far larger
                fraction of the images of unknown categories is usually rejected.

        Returns:
            One label per image. The label is None if the photo cannot be used, if it gives no
            evidence for any category, or if the run abstains.

        Example::

            labels = run.predict("photos/new", abstain=0.05)
        """
        check_tells_categories_apart(self._results)
        limit, source = limit_for(self._results, abstain), self._open(X, labelled=False)
        corpus = self._corpus(source)
        scores = label_scores(self._results, corpus, only_best=not abstain)
        scores[undecided(scores, corpus)] = np.nan
        if abstain:
            scores[familiarity(self._results, corpus, scores) < limit] = np.nan
        scores = _rows(source, corpus, scores[:, self._class_order])
        labels, skipped = self.classes_[scores.argmax(axis=1)], np.isnan(scores).any(axis=1)
        return np.where(skipped, np.array(None), labels) if skipped.any() else labels

    def predict_proba(
        self, X: Data, *, calibrated: bool = True, as_frame: bool = False
    ) -> Scores | pd.DataFrame:
        """Compute p(category | image), with all categories equally probable a priori.

        Args:
            X: Photos, a table of points or a corpus. Any labels are ignored.
            calibrated: Whether to apply temperature scaling, with a temperature that is fitted on
                the training images. The raw probabilities are nearly all 0 or 1.
            as_frame: Whether to return a DataFrame with named rows and columns.

        Returns:
            The probabilities, with one row per image and one column per category in `classes_`.
        """
        source = self._open(X, labelled=False)
        corpus = self._corpus(source)
        scores = category_scores(self._results, corpus)[:, self._class_order]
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
        """Compute log p(image | category) for every image and category, by eq. (13).

        Args:
            data: Photos, a table of points or a corpus. Any labels are ignored.
            method: "integral" integrates over the image's own latent sites, such as its reference
                position. "plug-in" uses the paper's point estimate of them.
            return_error: Whether to return the standard errors too. They are zero where
                the calculation is exact.

        Returns:
            An array with one row per image and one column per category in `classes_`. With
            `return_error`, a pair of such arrays, holding the log likelihoods and their standard
            errors.
        """
        source = self._open(data, labelled=False)
        corpus = self._corpus(source)
        replicates = score_replicates(self._results, corpus, method)
        scores = _rows(source, corpus, pooled(replicates)[:, self._class_order])
        if not return_error:
            return scores
        errors = score_errors(self._results, corpus, replicates, method)
        return scores, _rows(source, corpus, errors[:, self._class_order])

    def score(
        self,
        X: Data,
        y: Iterable[Hashable] | None = None,
        sample_weight: Scores | None = None,
    ) -> float:
        """Measure how well the run predicts the given images. Higher is better.

        Args:
            X: Photos, a table of points or a corpus.
            y: One label per image, which replaces any labels in the data. For a table of points
                it may be one per row, or a dict or Series by group.
            sample_weight: One weight per image. None weights them equally.

        Returns:
            The fraction of images that are labelled correctly. For a run that was fitted without
            labels, the mean of `score_samples`.

        Raises:
            ValueError: If a group of a table has the name of a training group, but other rows.
        """
        is_labelled = self.corpus_.categories != (UNLABELLED,)
        has_y = is_labelled and y is not None
        given = reader_of(self).open_with(X, y, None) if has_y else self._open(X, is_labelled)
        source, weights = for_use(given, training=False), sample_weight
        if isinstance(source, Corpus) and source.columns is not None:
            check_groups_are_whole(self.corpus_, self._corpus(source))
            weights = joined_by_name(weights, names_of(source), "sample_weight", is_table=True)
        elif weights is not None and len(weights) == len(given):
            weights = np.asarray(weights)[np.isin(names_of(given), names_of(source))]
        values = self._hits(source) if is_labelled else self.score_samples(source)
        return float(np.ma.average(np.ma.masked_invalid(values), weights=weights))

    def score_samples(self, X: Data) -> Scores:
        """Compute each image's log likelihood per feature, averaging over the categories.

        All categories are taken to be equally probable a priori.

        Args:
            X: Photos, a table of points or a corpus. Any labels are ignored.

        Returns:
            One value per image, in nats per feature, or NaN if it has no features.
        """
        source = self._open(X, labelled=False)
        corpus = self._corpus(source)
        totals = logsumexp(category_scores(self._results, corpus), 1, 1 / len(self.classes_))
        return _rows(source, corpus, totals / np.where(corpus.lengths, corpus.lengths, np.nan))

    def transform(self, X: Data) -> Any:
        """Describe each image by the fraction of its features that belong to each part.

        Features are assigned to parts as in `explain`, and those assigned to clutter are left out.

        Args:
            X: Photos, a table of points or a corpus. Any labels are ignored.

        Returns:
            The fractions, with one row per image and one column per part. If each category has its
            own parts, the columns are grouped by category.
        """
        source = self._open(X, labelled=False)
        corpus = self._corpus(source)
        shares = _rows(source, corpus, part_shares(self._results, corpus))
        chosen = getattr(self, "_sklearn_output_config", {})
        if corpus.columns and chosen.get("transform", get_config()["transform_output"]) == "pandas":
            # scikit-learn would use the table's own index, which counts points and not groups.
            return pd.DataFrame(shares, pd.Index(corpus.names, name=str(corpus.columns.image)))
        return shares

    def get_feature_names_out(self, input_features: object = None) -> NDArray[Any]:
        """Name the columns of `transform`, as scikit-learn's `set_output` requires.

        Args:
            input_features: Ignored. It is accepted for compatibility with scikit-learn.

        Returns:
            One name per column, such as "part 0".
        """
        owners = (
            [f"{x} " for x in self.corpus_.categories] if self._results.structure.unshared else [""]
        )
        return np.array([f"{x}part {n}" for x in owners for n in range(self.num_parts_)], object)

    def explain(
        self, data: Data, *, chain: int | None = None, between: Sequence[Hashable] | None = None
    ) -> pd.DataFrame:
        """Show how much each feature of an image contributes to the image's label.

        An image's margin is its log likelihood under one label minus that under another. This
        method divides the margin among the features.

        Args:
            data: Photos, a table of points or a corpus. Any labels are ignored.
            chain: The chain whose parts are used. None takes the best-fitting chain.
            between: Two labels, to weigh the evidence for the first against the second. None
                compares the predicted label with the runner-up. If there is only one category, None
                compares it with a one-part model of all the training features.

        Returns:
            A table with one row per feature. `x` and `y` are in the pixels of the upright photo.
            For a table of points it has that table's index and order, the positions keep their own
            axes, and `word` is each point's type.
            `evidence` is the feature's contribution to the margin, in nats. `part` is its
            most probable part under the first label, numbered as in the plots, with −1 for clutter.
            With `between`, `rival_part` is its most probable part under the second label.

            The table's `attrs` holds `chain`, and the dicts `label`, `runner_up`, `margin` and
            `rest`, each keyed by image. `rest` is the contribution of the image's own latent sites,
            so an image's evidence and its `rest` add up to its margin.

        Example::

            table = run.explain(["photo.jpg"])
            print(table.groupby("part")["evidence"].sum())
        """

        def describe(corpus: Corpus) -> pd.DataFrame:
            why = explained(self._results, corpus, chain, between)
            return explanation_frame(why, corpus, self.corpus_.categories)

        return reader_of(self).per_point(data, describe)

    def share(
        self,
        region: Region | Mapping[Any, Region],
        *,
        word: Any = None,
        cluster: Hashable | None = None,
    ) -> xr.DataArray:
        """Estimate the share of a group's points that lies in a region, in each category.

        The share is averaged over the category's groups, each of which counts once. Its uncertainty
        treats the group as the unit of replication, by a Bayesian bootstrap. All chains are pooled.
        It is the integral of `density`, unless the observed points show that the parts miss the
        region. It then follows the groups' observed shares.
        Every call uses the same draws and bootstrap weights, so results can be combined.

        Args:
            region: A function from an array of positions (point × axis) to one Boolean per point,
                or a dict of such functions.
            word: A type or a list of types. The share is then that of the points which both lie in
                the region and have one of these types.
            cluster: One of the columns that name the groups. Groups with the same value in it, such
                as one subject under two conditions, are not taken to be independent. None takes the
                one such column that is not the label, if there is exactly one.

        Returns:
            At most 1,000 draws, with the dimensions chain, draw, category and, for a dict, region.

        Example::

            share = run.share(lambda x: x[:, 0] > 70)
            contrast = share.sel(category="forward") - share.sel(category="defender")
            print(contrast.quantile([0.05, 0.95]))
        """
        return share_of(self._results, region, word, cluster)

    def density(
        self, positions: Any, *, word: Any = None, cluster: Hashable | None = None
    ) -> xr.DataArray:
        """Estimate each category's density of points at some positions.

        Args:
            positions: An array with one row per point, or a DataFrame with the position's columns.
            word: A type or a list of types. The density then integrates to the share of these.
            cluster: As in `share`.

        Returns:
            Draws that match those of `share`, per unit of the table's area or volume, with the
            dimensions chain, draw, category and point.
        """
        return density_at(self._results, positions, word, cluster)

    def impute(self, data: Data, mark: str, *, feature_weight: float = 1) -> pd.DataFrame:
        """Predict a mark, which is an extra variable observed per feature, from the other data.

        The prediction is conditional on everything else about the feature's image except its label.
        A feature that has the mark is predicted as if its own value were missing.

        Args:
            data: A table of points, photos or a corpus. It need not have the mark at all.
            mark: The name of a mark that the model observes.
            feature_weight: The weight of each feature in inferring its image's own latent sites. A
                value below 1 tempers the likelihood, which suits dense features that overlap.

        Returns:
            A table with one row per feature. For a table of points it has that table's index and
            order. A categorical mark has one column of probabilities per level, and any other mark
            has the single column "mean", which for an angle is the mean direction.
        """
        describe = partial(imputation_frame, self._results, mark, feature_weight)
        return reader_of(self).per_point(data, describe)

    def segment(self, photos: Data, *, feature_weight: float | None = None) -> list[Mask | None]:
        """Label every pixel with the most probable object of its nearest feature.

        Args:
            photos: Photos, or a corpus that was made from photos.
            feature_weight: As in `impute`. None takes a value below 1 that suits dense features.

        Returns:
            One height × width array per photo, in which objects have the same indices as in the
            training masks. A photo that cannot be used gets None.
        """
        check_segments(self._results)
        corpus = self._corpus(source := self._open(photos, labelled=False))
        masks = segmented(self._results, corpus, feature_weight)
        found = dict(zip(corpus.names, masks, strict=True))
        return [*masks] if len(corpus) == len(source) else [*map(found.get, names_of(source))]

    def reference_positions(self, data: Data) -> Scores:
        """Estimate each image's reference position r, which locates the object in it.

        The estimate is the most probable r under the first chain and the most probable category.

        Args:
            data: Photos, a table of points or a corpus. Any labels are ignored.

        Returns:
            One row per image, holding its shift from the average training image along each axis.
        """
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
        """Find objects of the run's categories in cluttered photos.

        Args:
            photos: A photo, a folder, or a list of them.
            scales: The smallest and largest object size to search for, where 1 is the training size
                in pixels. None takes the range of the training boxes, or 1 after a fit to cropped
                photos.
            threshold: The lowest score to report. None derives one threshold per category from the
                training data, and `-inf` lists every candidate.

        Returns:
            A table with one row per box, best first within each photo. Its columns are `image`,
            `label`, `score`, and `x`, `y`, `width` and `height` in the pixels of the upright photo.

        Example::

            boxes = run.detect("street.jpg", scales=(0.5, 2))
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
        """Export the posterior for ArviZ, optionally with further groups.

        See also `sharedparts.inference.to_arviz`.

        Args:
            relabel: Whether the parts are renumbered to match across draws and chains. False keeps
                the sampler's own numbering.
            log_likelihood: Whether to add the log likelihood of the training data.
            posterior_predictive: Whether to add draws from the posterior predictive distribution.
            prior_predictive: Whether to add draws from the prior predictive distribution.
            log_prior: Whether to add the log prior density of the draws. It is not available after
                `add_categories`.

        Returns:
            A copy of `posterior_` with the requested groups.
        """
        wanted, results = (log_likelihood, posterior_predictive, prior_predictive), self._results
        tree, structure = self.posterior_.copy(), results.structure
        if log_prior and results.history is None:
            raise ValueError(
                "A run with added categories has no log prior. Leave log_prior out, or fit a new "
                "run to this run's corpus_."
            )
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

    def save(self, path: PathName, *, overwrite: bool = False) -> None:
        """Write the run to one NetCDF file, which both `load` and ArviZ can open.

        Args:
            path: The file to write.
            overwrite: Whether to replace a file that is not an earlier run file.
        """
        check_writable(path, "run", overwrite)
        results = self._results
        try:
            if results.task.model and results.task.recipe["model"] not in NAMED_MODELS:
                sampling.background_of(results)
            # Compute these now, because they need the model function, which a loaded run may lack.
            # Skip them for models whose scoring is slow to compile.
            if results.task.model and _is_quick_to_score(results.structure):
                temperature_of(results)
                known_familiarities(results)
                agreement_of(results)
        finally:  # Save even if that failed: those values can be recomputed, and the draws cannot.
            write_run(results, path, overwrite)

    def __sklearn_is_fitted__(self) -> bool:
        return self._fitted is not None

    @property
    def classes_(self) -> NDArray[Any]:
        """The categories, sorted, which is the order of the columns of scores."""
        return np.asarray(self.corpus_.categories)[self._class_order]

    @property
    def corpus_(self) -> Corpus:
        """The training corpus."""
        return self._results.task.corpus

    @property
    def vocabulary_(self) -> Vocabulary | None:
        """The vocabulary that turned the photos into words, or None if there were no photos."""
        return self.corpus_.vocabulary

    @property
    def num_parts_(self) -> int:
        """The number of parts, not counting any clutter component."""
        return self._results.structure.num_parts or self._results.task.num_parts

    @property
    def model_(self) -> str | Model:
        """The name of the built-in model that was used, or else your own function."""
        task = self._results.task
        name = task.recipe["model"]
        return name if name in NAMED_MODELS else task.model or name

    @property
    def inference_(self) -> str:
        """The name of the inference algorithm that was used."""
        return self._results.task.recipe["inference"]

    @property
    def priors_(self) -> Priors:
        """The priors that were used, with every default filled in."""
        return self._results.task.priors

    @property
    def posterior_(self) -> xr.DataTree:
        """The draws as an ArviZ tree, with the parts relabelled and the origin fixed."""
        mend_arviz()
        return self._results.posterior

    @property
    def assignments_(self) -> NDArray[np.int32] | None:
        """The part of each training feature in each chain's last state, chain × feature."""
        return self._results.assignments

    @property
    def estimates_(self) -> Draw:
        """The point estimates Θ̂ that score new images, as a dict of arrays by site name.

        The leading axis runs over stored sampler states. It starts with each chain's last state, in
        the order of `assignments_`. Categories are in the order of `corpus_.categories`.
        """
        return self._results.estimates

    @property
    def background_(self) -> Background | None:
        """The background model's `corpus` and `estimates`, or None if there is no background.

        The background model is fitted on first use.
        """
        return sampling.background_of(self._results)

    @property
    def diagnosis_(self) -> Diagnosis:
        """The convergence diagnostics, and how much the predictions differ between chains."""
        return diagnosis_of(self._results)

    @property
    def _results(self) -> Results:
        if self._fitted is None:
            raise NotFittedError("This SharedParts has not been fitted. Call fit first.")
        return self._fitted

    @property
    def _class_order(self) -> NDArray[np.intp]:
        """The index in `corpus_.categories` of each of the `classes_`."""
        return np.argsort(self.corpus_.categories)

    def _hits(self, source: Source) -> Scores:
        """Return 1 for each image that is labelled correctly, and 0 for any other."""
        labels, known = np.asarray(source.labels, object), self.corpus_.categories
        if isinstance(labels[0], str) != isinstance(known[0], str):
            raise ValueError(
                f"The label {labels[0]!r} cannot be compared with the run's, such as {known[0]!r}: "
                "one is text and the other a number. Give labels of the same type as classes_."
            )
        if unknown := sorted({*labels} - {*known}):
            warnings.warn(
                f"The run lacks the labels {unknown}, which therefore count as wrong.", stacklevel=3
            )
        return 1.0 * (self.predict(source) == labels)

    def _open(self, data: Data, labelled: bool | None) -> Source:
        return reader_of(self).open(data, labelled=labelled)

    def _corpus(self, source: Source) -> Corpus:
        return reader_of(self).in_words_of(self.corpus_, source)


def results_of(run: SharedParts) -> Results:
    """Return the run's fitted state, for use by the package's other modules."""
    return run._results


def reader_of(run: SharedParts) -> Reader:
    """Return the reader with which the run opens data, for use by the package's other modules."""
    own = None if isinstance(run.features, str) or run._fitted else run.features
    return Reader(run.strict, run.progress, own, run.columns, run.corpus_ if run._fitted else None)


def load(
    path: PathName, *, model: Model | None = None, features: FeatureType | None = None
) -> SharedParts:
    """Read a run that `SharedParts.save` wrote.

    A run file holds no code, so your own model or feature function must be passed again.

    Args:
        path: The run file.
        model: Your own NumPyro model, if the run was fitted with one.
        features: Your own feature function, if the run was fitted with one.

    Returns:
        The fitted estimator.

    Example::

        run = sharedparts.load("run.nc")
        labels = run.predict("photos/new")
    """
    results = read_run(path, model, features)
    task = results.task
    stated = {name: x for name, x in task.recipe.items() if name != "most_draws"}
    run = SharedParts(**stated)
    run.priors = settings.priors_from_data(task.recipe["priors"])
    run.model, run.model_kwargs = model or run.model, settings.stated_arguments(task.recipe) or None
    if task.corpus.vocabulary is not None:
        run.features = task.corpus.vocabulary.features
        run.num_words = task.corpus.num_words or run.num_words
    if model and "reference" not in settings.model_arguments(model, task.recipe, 1, task.priors):
        run.reference = task.recipe["reference"] = None  # Older files state it for every model.
    run.columns = task.corpus.columns and task.corpus.columns._asdict()
    run._fitted = results
    return run


def _is_quick_to_score(structure: Structure) -> bool:
    """Whether new images are scored by eq. (14), or are descriptors with nothing to integrate."""
    kinds = {structure.sites[name].kind for name in structure.image_sites}
    is_a_sum = structure.scoring == "model" and "continuous" not in kinds
    return structure.scoring in ("stock", "lda") or (is_a_sum and structure.appearance != "word")


def _rows(source: Source, corpus: Corpus, values: Scores) -> Scores:
    """Return one row per requested image, with NaN for each photo that was skipped."""
    if len(corpus) == len(source):
        return values
    found = dict(zip(corpus.names, values, strict=True))
    return np.array([found.get(name, values[0] * np.nan) for name in names_of(source)])
