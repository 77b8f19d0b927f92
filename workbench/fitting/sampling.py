"""The main steps of a fit, which are extracting the features and running the chains."""

import dataclasses
import secrets
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from sharedparts.features import Vocabulary
from sharedparts.features.listing import PhotoList
from sharedparts.features.masks import with_masks
from sharedparts.features.progress import progress_bar, status_line
from sharedparts.fitting.assembly import assemble
from sharedparts.fitting.checkpoints import Checkpoint
from sharedparts.fitting.limits import check_memory, check_scales
from sharedparts.fitting.part_count import parts_for
from sharedparts.inference.chains import Chains
from sharedparts.inference.history import History, Plan
from sharedparts.inference.posterior.alignment import match_parts
from sharedparts.inference.posterior.modes import INDEPENDENT, independent_chains, is_refined
from sharedparts.inference.reading.reader import refuse_params
from sharedparts.inference.registry import resolved
from sharedparts.inputs.data import Reader, Source
from sharedparts.model import Corpus
from sharedparts.model.call import NAMED_MODELS, Draw
from sharedparts.model.corpus import OBJECT, UNLABELLED, as_one_category, with_marks
from sharedparts.model.defaults import Defaults
from sharedparts.model.frames import Columns
from sharedparts.model.numerics.trees import stacked, take
from sharedparts.runs.results import Background, Results, Task
from sharedparts.runs.settings import (
    Settings,
    counts_for,
    features_for,
    model_of,
    needs_descriptors,
    priors_of,
    recipe,
    with_model_chosen,
)
from sharedparts.storage.files import PathName


def training_corpus(settings: Settings, source: Source, masks: PathName | None = None) -> Corpus:
    """Return the training corpus, extracting features if the source is photos.

    Unlabelled images are all put in one category.
    """
    is_scene = Defaults.of(model_of(settings)).segments
    if is_scene and masks is None and isinstance(source, PhotoList):
        raise ValueError("This model needs the photos' masks. Give their folder too.")
    if isinstance(source, Corpus) and settings.mirror:
        raise ValueError("mirror needs photos. For a corpus, mirror them when you extract it.")
    is_table = isinstance(source, Corpus) and source.columns
    if is_table and (settings.features is not None or settings.num_words != Settings.num_words):
        raise ValueError("features and num_words describe photos. For a table, leave them out.")
    corpus = source if isinstance(source, Corpus) else _described(settings, source)
    corpus = corpus if masks is None else with_masks(corpus, masks)
    if is_scene and OBJECT in corpus.mark_values.keys() - corpus.mark_levels.keys():
        corpus = with_marks(corpus, {OBJECT: pd.Categorical(corpus.mark_values[OBJECT])})
    return corpus if corpus.categories else as_one_category(corpus, UNLABELLED)


def _described(settings: Settings, source: PhotoList) -> Corpus:
    labels, is_scene = set(source.labels or ()), Defaults.of(model_of(settings)).segments
    for label in labels:
        if isinstance(label, str) and label != label.encode(errors="replace").decode():
            raise ValueError(f"The category {label!r} is not named in UTF-8. Rename its folder.")
    if settings.num_parts:  # The features are not counted yet, so this is a lower bound.
        check_memory(
            recipe(settings),
            settings.num_parts * settings.num_words,
            len(source),
            settings.num_parts,
        )
    vocabulary = Vocabulary(
        settings.num_words,
        features_for(settings),
        random_state=settings.random_state,
        strict=settings.strict,
        progress=settings.progress,
        descriptors=needs_descriptors(settings) and ("pca" if is_scene else True),
    )
    return vocabulary.fit_transform(source, mirror=settings.mirror)


def task_for(settings: Settings, corpus: Corpus) -> Task:
    if corpus.num_features == 0:
        raise ValueError("The corpus has no features, so there is nothing to fit.")
    settings, priors = with_model_chosen(settings, corpus), priors_of(settings).for_corpus(corpus)
    check_scales(priors, corpus)
    stated = recipe(settings) | counts_for(settings, corpus)
    with status_line(settings.progress) as announce:
        announce("Reading the model")
        task = Task(
            stated,
            model_of(settings),
            corpus,
            parts_for(settings, corpus, priors, announce),
            priors,
        )
        sizes = len(corpus), task.num_parts, corpus.num_features, corpus.num_entries
        check_memory(stated, task.num_parts * corpus.num_words, *sizes)
        with (call := task.call()).reading():
            sites = call.program.of_kind("continuous", "deterministic").values()
        check_memory(stated, sum(site.value.size for site in sites), *sizes)
        structure = task.structure()
        refuse_params(call)
        _check_nothing_is_ignored(task, settings)
        task.recipe["inference"] = resolved(settings.inference, structure, bool(corpus.columns))
    if structure.scoring == "none" and structure.observes and structure.has_mixture:
        warnings.warn(
            f"This fit will not be able to score new images: {structure.obstacle}", stacklevel=3
        )
    return task


def _check_nothing_is_ignored(task: Task, settings: Settings) -> None:
    """Refuse a prior, mark or covariate that the user has named, and that the model ignores."""
    stated = [name for name, x in task.recipe["priors"].items() if x is not None]
    ignored = [name for name in stated if name.startswith("reference")]
    if ignored and settings.reference is None and task.recipe["model"] == "varying_weights":
        raise ValueError(
            f"This model has no reference positions, so it does not use the prior {ignored[0]}. "
            'Leave it out, or set reference=True or model="shared_parts".'
        )
    named = Columns.of({x: (settings.columns or {}).get(x) for x in ("marks", "covariates")})
    with (call := task.fitted_call()).reading():
        used = call.program.used_columns()
    for role, names in {"mark": named.marks, "covariate": named.covariates}.items():
        if ignored := [name for name in names if str(name) not in used]:
            raise ValueError(
                f"The model does not use the {role} {ignored[0]!r}. Take it out of columns, or "
                "choose a model that uses it, such as varying_weights."
            )


def clutter_for(task: Task, reader: Reader, source: Source) -> Corpus:
    """Return the background images as a corpus.

    If the model cannot be fitted to them, the error is raised here, before the long main fit.
    """
    clutter = as_one_category(reader.in_words_of(task.corpus, source), "background")
    if task.recipe["model"] not in NAMED_MODELS:
        background_task(task, clutter).structure()
    return clutter


def background_task(task: Task, clutter: Corpus) -> Task:
    """Return a task that fits the same model to the background images, as one category."""
    alone = task.on(clutter)
    # Clutter has no parts to find, so any mode describes it about as well as the best one.
    alone.recipe = task.recipe | {"num_samples": 1, "num_chains": 1, "search_rounds": 0}
    return alone


def background_of(results: Results) -> Background | None:
    """Return the background model, or None if there are no background images.

    It is fitted on first use, because `detect` needs only the background's word counts.
    """
    if results.background is None and results.clutter is not None:
        results.task.call()  # This raises if the model has changed since the fit.
        fitted = sample(background_task(results.task, results.clutter), progress=False)
        results.background = Background(results.clutter, fitted.estimates)
        results.background_parameters = fitted.parameters
    return results.background


def start(
    task: Task,
    history: History | None = None,
    time_budget: float | None = None,
    repeat: int = 0,
    announce: Callable[[str], object] = lambda message: None,
    given: Draw | None = None,
) -> Chains:
    """Set up the task's chains. Each value of `repeat` gives different random seeds."""
    stated = task.recipe
    counts = stated["num_chains"], stated["num_warmup"], stated["num_samples"]
    plan = Plan(
        *counts, stated["max_draws_mb"] * 2**20, stated["average_estimates"], stated["most_draws"]
    )
    seed = secrets.randbits(32) if stated["random_state"] is None else stated["random_state"]
    if repeat:
        seed = int(np.random.SeedSequence([seed, repeat]).generate_state(1)[0])
    history = history and history.thinned_for(plan)
    return Chains(
        stated["inference"],
        task.fitted_call(),
        task.structure(),
        plan,
        seed,
        history,
        time_budget,
        announce,
        given,
        stated["search_rounds"],
    )


def sample(
    task: Task, progress: bool, history: History | None = None, checkpoint: Checkpoint | None = None
) -> Results:
    """Run the chains to their end, from the start or from a history."""
    with status_line(progress) as announce:
        chains = start(task, history, announce=announce)
    return finish(task, chains, progress, f"Sampling by {task.recipe['inference']}", checkpoint)


def finish(
    task: Task, chains: Chains, progress: bool, title: str, checkpoint: Checkpoint | None = None
) -> Results:
    """Run started chains to their end. If summarising them fails, their draws are saved."""
    done = saved = chains.history.iteration
    total = chains.plan.num_iterations
    try:
        with progress_bar(title if progress else None, total, "sweep", done) as bar:
            for iteration in chains.rounds():
                bar.update(iteration - bar.n)
                if checkpoint:
                    checkpoint.write_if_due(chains)
        # Save now, since summarising the draws is slow and may be interrupted.
        if checkpoint and saved < total:
            checkpoint.write_or_warn(chains)
            saved = total
        with status_line(progress) as announce:
            announce("Relabelling the parts and summarising the draws")
            return assemble(task, chains)
    except (Exception, KeyboardInterrupt) as error:
        if checkpoint is None and chains.finished:
            checkpoint = Checkpoint(Path(tempfile.mkdtemp("-sharedparts"), "checkpoint"), task)
            if checkpoint.write_or_warn(chains):
                error.add_note(
                    "The draws are kept. To go on from them, repeat the fit with "
                    f"checkpoint={str(checkpoint.path)!r} and resume=True."
                )
        elif checkpoint and saved < chains.history.iteration:
            checkpoint.write_or_warn(chains)
        raise


def extended(results: Results, num_samples: int, progress: bool) -> Results:
    if results.history is None:
        raise ValueError(
            "A run with added categories cannot be extended. Fit its corpus_ anew instead."
        )
    task = results.task.with_settings(
        num_samples=results.task.recipe["num_samples"] + int(num_samples)
    )
    return continuing(results, sample(task, progress, results.history))


def continuing(earlier: Results, later: Results, refines: bool = False) -> Results:
    """Return the later results of the same chains, with what still applies of the earlier."""
    kept = ["clutter", "background", "background_parameters", "warnings"]
    if refines or is_refined(earlier.posterior):
        kept += ["agreement"]  # Chains that share a starting point cannot measure it.
        later.posterior[INDEPENDENT] = _renumbered_record(earlier, later)
    return dataclasses.replace(later, **{name: getattr(earlier, name) for name in kept})


def _renumbered_record(earlier: Results, later: Results) -> xr.Dataset:
    """The record of the independent chains, with each part under its later number."""
    record = independent_chains(earlier.posterior)
    if "agreement" not in record:
        return record
    pair = [take(x.parameters, [x.best_chain]) for x in (earlier, later)]
    orders, _ = match_parts(stacked(pair), earlier.structure.unshared)
    order = np.take_along_axis(orders[0, 0], np.argsort(orders[1, 0]), axis=-1)
    return record.isel(part=xr.DataArray(order, dims=record["agreement"].dims))
