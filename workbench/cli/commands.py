"""The `sharedparts` command. Each command imports what it needs, so that --help is quick."""

import atexit
import gc
import os
import signal
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import platformdirs
import typer
from typer import Argument, Option

import sharedparts
from sharedparts.cli import options
from sharedparts.cli.options import note, print_json, say
from sharedparts.storage.files import check_writable, reserved

app = typer.Typer(
    help="Model categories of photos, or of groups of points, as mixtures of shared parts.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


@app.command()
def demo(
    output: Annotated[Path, Option("--output", "-o", help="The folder to write.")] = Path("demo"),
    seed: options.Seed = 0,
    force: options.Force = False,
) -> None:
    """Draw a toy data set, fit and evaluate the model, and write plots and a report."""
    from sharedparts.cli.demo import run_demo

    run_demo(output, seed, force)


@app.command()
def extract(
    data: Annotated[Path, Argument(help="A folder of photos, a CSV, or annotations.")],
    output: Annotated[Path, Option("--output", "-o", help="The corpus file to write.")],
    vocabulary: Annotated[
        Path | None, Option(help="Reuse the vocabulary of this corpus or run file.")
    ] = None,
    words: options.Words = None,
    features: options.Features = None,
    seed: options.Seed = 0,
    mirror: options.Mirror = False,
    strict: options.Strict = False,
    descriptors: Annotated[
        bool,
        Option(
            "--descriptors",
            help="Store continuous descriptors instead of words, for the model descriptor-parts.",
        ),
    ] = False,
    images: options.Images = None,
    column: options.Column = None,
    force: options.Force = False,
) -> None:
    """Turn photos or a table of points into a corpus file, which many fits can reuse."""
    from sharedparts.features import Vocabulary
    from sharedparts.features.annotations.annotated import annotated_photos
    from sharedparts.inputs.data import Reader

    check_writable(output, "corpus", force, [data, vocabulary])
    if column:
        table = Reader(strict, False, columns=options.columns(column)).open(data, labelled=None)
        assert isinstance(table, sharedparts.model.Corpus)
        sharedparts.save_corpus(table, output, overwrite=force)
        return say(f"Wrote {output}: {table}")
    if vocabulary is None:
        chosen = options.given(num_words=words, features=features, descriptors=descriptors)
        describe = Vocabulary(**chosen, random_state=seed, strict=strict).fit_transform
    else:
        earlier = sharedparts.load_corpus(vocabulary)
        if earlier.vocabulary is None:
            raise ValueError(
                f"{vocabulary} was not made from photos, so it has no vocabulary. Give "
                "--vocabulary a corpus or run that was."
            )
        options.check_vocabulary(earlier, words, features)
        if descriptors and not earlier.vocabulary.descriptors:
            raise ValueError(f"{vocabulary} was made with words. Leave --descriptors out.")
        earlier.vocabulary.strict = strict
        describe = earlier.vocabulary.transform
    boxes = options.announced(annotated_photos(data, images, strict=strict))
    corpus = describe(boxes or data, mirror=mirror)
    sharedparts.save_corpus(corpus, output, overwrite=force)
    say(f"Wrote {output}: {corpus}")


@app.command()
def fit(
    data: options.Data,
    output: Annotated[Path, Option("--output", "-o", help="The run file to write.")],
    parts: options.Parts = None,
    words: options.Words = None,
    features: options.Features = None,
    model: options.Model = None,
    inference: Annotated[
        str,
        Option(
            help="The algorithm: gibbs-em, collapsed, blocked, nuts or svi. auto chooses "
            "blocked, or gibbs-em for the paper's model on photos."
        ),
    ] = "auto",
    reference: options.Reference = None,
    prior: options.Prior = None,
    background: Annotated[
        Path | None, Option(help="Photos with no object, to learn a background model from.")
    ] = None,
    chains: options.Chains = None,
    warmup: options.Warmup = None,
    draws: options.Draws = None,
    search_rounds: options.SearchRounds = None,
    seed: options.Seed = 0,
    mirror: options.Mirror = False,
    resume: Annotated[
        bool, Option("--resume", help="Continue an interrupted fit from OUTPUT.checkpoint.")
    ] = False,
    strict: options.Strict = False,
    images: options.Images = None,
    column: options.Column = None,
    masks: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="A folder of masks for scene-parts. Each is a PNG that is named like its photo "
            "and holds an object index per pixel.",
        ),
    ] = None,
    share_parts: Annotated[
        bool, Option("--share-parts", help="Let the objects of scene-parts share their parts.")
    ] = False,
    force: options.Force = False,
) -> None:
    """Fit the model, save the run, and report whether it converged. Labels are optional."""
    from sharedparts.estimator import results_of
    from sharedparts.fitting.notices import warnings_kept

    check_writable(output, "run", force, [data, background])
    checkpoint = check_writable(f"{output}.checkpoint", "checkpoint")
    run = options.estimator(
        parts, words, features, model, reference, prior, chains, warmup, draws, seed, strict
    )
    run.inference, run.mirror, run.columns = inference, mirror, options.columns(column)
    run.search_rounds = search_rounds
    run.model_kwargs = {"shared": True} if share_parts else None
    with warnings_kept() as of_reading:
        source = options.opened(run, data, images, labelled=None)
    options.check_vocabulary(source, words, features)
    with reserved(output.expanduser()):
        try:
            run.fit(
                source, background=background, masks=masks, checkpoint=checkpoint, resume=resume
            )
            results_of(run).warnings[:0] = of_reading
            run.save(output, overwrite=force)
        except (Exception, KeyboardInterrupt):
            if checkpoint.exists():
                note(
                    f"The chains so far are in {checkpoint}. To go on, repeat the command and add "
                    "--resume."
                )
            raise
        checkpoint.unlink(missing_ok=True)
    say(f"Wrote {output}: {run.num_parts_} parts for {run.corpus_}, by {run.inference_}")
    print(run.diagnosis_)


@app.command()
def refine(
    run: options.Run,
    output: Annotated[Path, Option("--output", "-o", help="The run file to write.")],
    time_budget: Annotated[
        float | None,
        Option(help="The approximate time limit, in seconds.", show_default="a limit on work"),
    ] = None,
    quiet: options.Quiet = False,
    force: options.Force = False,
) -> None:
    """Restart every chain from the best one, and sample its mode until the chains converge."""
    check_writable(output, "run", force, [run])
    fitted = sharedparts.load(run)
    fitted.progress = not quiet
    with reserved(output.expanduser()):
        refined = fitted.refine(time_budget=time_budget)
        refined.save(output, overwrite=force)
    say(f"Wrote {output}: {refined.num_samples} draws per chain, by {refined.inference_}")
    print(refined.diagnosis_)


@app.command()
def predict(
    run: options.Run,
    paths: options.Paths,
    abstain: options.Abstain = 0,
    explain: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Draw the evidence for each photo's label, and save it in this folder.",
        ),
    ] = None,
    top: Annotated[
        int | None, Option(min=1, help="Show this many labels per photo, best first.")
    ] = None,
    csv: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Write the results to this CSV file. Give - to print the CSV instead.",
        ),
    ] = None,
    json: options.Json = False,
    quiet: options.Quiet = False,
    strict: options.Strict = False,
    force: options.Force = False,
) -> None:
    """Predict the category of each photo, or of each group of a table."""
    from sharedparts.cli import labelling
    from sharedparts.inputs.data import Reader
    from sharedparts.storage.runfile import read_run

    options.check_folder(explain)
    if csv is not None and csv != Path("-"):
        check_writable(csv, labelling.KIND, force, [run, *paths])
    results = read_run(run, None, None, draws=False)
    reader = Reader(strict, not quiet, train=results.task.corpus)
    corpus, rows = labelling.labelled_rows(
        results, reader, paths[0] if len(paths) == 1 else paths, abstain, top
    )
    if csv is not None:
        labelling.write_csv(rows, top or 1, csv, force)
    if json:
        print_json(rows)
    elif csv is None:
        for row in rows:
            say(*labelling.cells(row, top or 1, "(none of these)", "{:.2f}"))
    if abstain and not quiet:
        note(f"Abstained on {sum(row['label'] is None for row in rows)} of {len(rows)}.")
    if explain is not None:
        from sharedparts.plots.evidence import save_explanations

        save_explanations(sharedparts.load(run), corpus, explain, force)


@app.command()
def evaluate(
    run: options.Run,
    data: options.Data,
    negatives: options.Negatives = None,
    abstain: options.Abstain = 0,
    json: options.Json = False,
    strict: options.Strict = False,
    images: options.Images = None,
) -> None:
    """Measure accuracy and calibration. With negatives or annotations, also measure detection."""
    fitted = options.loaded(run, strict)
    source = options.opened(fitted, data, images, labelled=True)
    result = sharedparts.evaluate(fitted, source, negatives, abstain=abstain)
    if not json:
        return print(result)
    curves = {
        label: {"false_positive_rate": false.tolist(), "true_positive_rate": true.tolist()}
        for label, (false, true) in result.roc.items()
    }
    searched = {
        label: {name: values.tolist() for name, values in curve._asdict().items()}
        for label, curve in result.precision_recall.items()
    }
    tables = {"confusion": result.confusion.to_dict("index"), "precision_recall": searched}
    print_json(
        {name: x for name, x in vars(result).items() if name != "_plural"}
        | tables
        | {"roc": curves}
    )


@app.command()
def compare(
    data: options.Data,
    test: Annotated[
        Path | None, Option(help="Held-out data.", show_default="a quarter of DATA")
    ] = None,
    inference: Annotated[
        list[str] | None, Option(help="An algorithm to run. Repeat for more.", show_default="all")
    ] = None,
    folds: Annotated[
        int | None, Option(help="Cross-validate in this many folds, in place of --test.")
    ] = None,
    time_budget: Annotated[
        float, Option(help="The limit on sampling time, in seconds per algorithm and fold.")
    ] = 60,
    plot: Annotated[
        Path | None,
        Option(help="Plot held-out likelihood against time in this .png, .pdf or .svg file."),
    ] = None,
    parts: Annotated[int, Option(help="The number of parts.")] = 32,
    words: options.Words = None,
    features: options.Features = None,
    model: options.Model = None,
    reference: options.Reference = None,
    prior: options.Prior = None,
    chains: options.Chains = None,
    warmup: options.Warmup = None,
    draws: options.Draws = None,
    seed: options.Seed = 0,
    json: options.Json = False,
    strict: options.Strict = False,
    images: options.Images = None,
    column: options.Column = None,
    force: options.Force = False,
) -> None:
    """Compare inference algorithms by their speed and their results on held-out data."""
    from dataclasses import replace

    from sharedparts.runs.settings import COLLAPSED_SAMPLERS

    if plot and check_writable(plot, "plot", force).suffix.lower() not in (".png", ".pdf", ".svg"):
        raise ValueError(f"Cannot draw {plot}. Name a .png, .pdf or .svg file.")
    base = options.estimator(
        parts, words, features, model, reference, prior, chains, warmup, draws, seed, strict
    )
    base.columns = options.columns(column)
    source = options.opened(base, data, images, labelled=True)
    options.check_vocabulary(source, words, features)
    names = ",".join(inference or sharedparts.inference.algorithms()).split(",")
    if model is None and {*names} & {*COLLAPSED_SAMPLERS}:  # All must fit the same model.
        base.model = "shared_parts"
    estimators = {name: replace(base, inference=name) for name in names}
    held_out = None if test is None else options.opened(base, test, images, labelled=True)
    table = sharedparts.compare(estimators, source, held_out, time_budget=time_budget, folds=folds)
    if json:
        print_json(table.rename_axis("algorithm").reset_index().to_dict("records"))
    else:
        print(table.rename_axis(None).T.to_string(float_format="{:.4g}".format))
    if plot is not None:
        options.save_picture(lambda: sharedparts.plots.held_out_against_time(table), plot, force)


@app.command()
def detect(
    run: options.Run,
    paths: options.Paths,
    scales: Annotated[
        tuple[float, float] | None,
        Option(
            metavar="MIN MAX",
            help="The smallest and largest object size to search for, where 1 is the training "
            "size in pixels.",
            show_default="the range of the training boxes, or 1 for cropped photos",
        ),
    ] = None,
    threshold: Annotated[
        float | None,
        Option(
            help="The lowest score to report. Give -inf to list every candidate.",
            show_default="set per category from the training data",
        ),
    ] = None,
    draw: Annotated[
        Path | None, Option(help="Draw the boxes on the photos, and save them in this folder.")
    ] = None,
    coco: Annotated[Path | None, Option(help="Write COCO results to this file.")] = None,
    json: options.Json = False,
    strict: options.Strict = False,
    truth: Annotated[
        Path | None,
        Option(
            help="COCO annotations from which --coco takes its image and category ids.",
            show_default="the first of PATHS, if it is a JSON file",
        ),
    ] = None,
    images: options.Images = None,
    force: options.Force = False,
) -> None:
    """Find objects in cluttered photos. PATHS may also be a file of annotations."""
    from sharedparts import boxes
    from sharedparts.features.annotations.annotated import scenes_in
    from sharedparts.features.annotations.coco import coco_ids

    if coco is None and truth is not None:
        raise ValueError(
            "--truth is used only to supply the ids that --coco writes. Add --coco FILE, or "
            "leave --truth out."
        )
    if coco is not None:
        check_writable(coco, "list of boxes", force, [run, truth, *paths])
        truth = truth or (paths[0] if paths[0].suffix.lower() == ".json" else None)
    options.check_folder(draw)
    fitted = options.loaded(run, strict)
    scenes = scenes_in(paths, images)
    if truth is not None:  # A mismatch is better found before the search.
        coco_ids(truth.expanduser(), scenes.paths, fitted.classes_.tolist())
    table = fitted.detect(scenes, scales=scales, threshold=threshold)
    rows = table.to_dict("records")
    for row in rows:
        row["box"] = [row.pop(side) for side in ("x", "y", "width", "height")]
    if json:
        print_json(rows)
    else:
        for row in rows:
            box = (f"{value:.0f}" for value in row["box"])
            say(row["image"], row["label"], f"{row['score']:.1f}", *box)
    note(f"Found {len(rows)} objects in {len(table.attrs['images'])} photos.")
    if draw is not None:
        boxes.save_drawings(table, draw, overwrite=force)
    if coco is not None:
        boxes.write_coco(table, fitted.classes_, coco, truth=truth, overwrite=force)


@app.command()
def segment(
    run: options.Run,
    paths: Annotated[list[Path], Argument(help="Photos, or folders to search recursively.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="The folder to write the masks in.")
    ],
    strict: options.Strict = False,
    force: options.Force = False,
) -> None:
    """Label each pixel with its object, and write DIR/NAME.png for each photo."""
    from sharedparts.cli.mask_files import write_masks

    options.check_folder(output)
    written = write_masks(options.loaded(run, strict), paths, output.expanduser(), force)
    say(f"Wrote {len(written)} masks in {output}")


@app.command()
def maps(
    run: options.Run,
    output: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="The folder to write the maps in.")
    ],
    between: Annotated[
        tuple[str, str] | None,
        Option(metavar="A B", help="The two categories to compare.", show_default="every pair"),
    ] = None,
    word: Annotated[
        list[str] | None, Option(help="Map only the points of this type. Repeat for more.")
    ] = None,
    dims: Annotated[
        tuple[str, str] | None,
        Option(metavar="X Y", help="The two axes to draw. The maps are summed over any others."),
    ] = None,
    at: Annotated[
        list[str] | None,
        Option(metavar="AXIS=VALUE", help="Slice along this axis instead, such as z=-6."),
    ] = None,
    cluster: Annotated[
        str | None, Option(help="The column of image whose groups are not independent.")
    ] = None,
    force: options.Force = False,
) -> None:
    """Map each category's density, and where two categories credibly differ."""
    from sharedparts.cli.map_files import write_maps

    options.check_folder(output)
    fitted, folder = sharedparts.load(run), output.expanduser()
    for path in write_maps(fitted, folder, between, word, at, force, dims=dims, cluster=cluster):
        say(f"Wrote {path}")


@app.command()
def report(
    run: options.Run,
    output: Annotated[Path, Option("--output", "-o", help="The HTML file to write.")],
    test: Annotated[Path | None, Option(help="Labelled data to evaluate on.")] = None,
    negatives: options.Negatives = None,
    images: options.Images = None,
    force: options.Force = False,
) -> None:
    """Write a report on a run, as one self-contained HTML page."""
    check_writable(output, "report", force, [run, test, negatives])
    sharedparts.write_report(
        sharedparts.load(run),
        output,
        test=test,
        negatives=negatives,
        images=images,
        overwrite=force,
    )
    say(f"Wrote {output}")


def _keep_compiled_code() -> None:
    """Turn on JAX's compilation cache, since a short command spends most of its time compiling.

    JAX reads these environment variables on import. Any that the user has set take precedence.
    """
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        with suppress(OSError):  # The home folder may be read-only.
            folder = platformdirs.user_cache_path("sharedparts") / "compiled"
            folder.mkdir(parents=True, exist_ok=True)
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(
                check_writable(folder / "code", "cache").parent
            )
            os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(2**29))
            os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")


def main() -> None:
    """Run a command. A user's mistake gives a short message and exit status 2."""

    def show_warning(message: Any, *_: Any, **__: Any) -> None:
        note(f"Warning: {message}")

    with suppress(AttributeError):  # File names need not be valid in the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    _keep_compiled_code()
    # Imports and tracing create millions of long-lived objects, which the garbage collector would
    # take seconds to scan.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    with warnings.catch_warnings():
        warnings.showwarning = show_warning
        warnings.filterwarnings("ignore", "Error .* persistent compilation cache")  # Only slower.
        handler = signal.signal(signal.SIGINT, _interrupt)
        try:
            app(prog_name="sharedparts")
        except (ValueError, OSError, ModuleNotFoundError, MemoryError, RuntimeError) as error:
            if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
                note("Error: Out of memory. Use fewer parts, words, chains or photos.")
            elif isinstance(error, RuntimeError):
                raise
            else:
                note(f"Error: {error}")
            sys.exit(2)
        finally:
            signal.signal(signal.SIGINT, handler)


def _interrupt(*_: object) -> None:
    """Exit without Python's clean-up, which would crash a compilation still running in a thread."""
    atexit.register(os._exit, 130)
    atexit.register(sys.stdout.flush)
    raise KeyboardInterrupt
