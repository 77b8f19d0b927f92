"""The options that several commands share, and their checks."""

import json
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import sharedparts
from sharedparts.storage.files import check_writable, write_figure

if TYPE_CHECKING:
    from sharedparts.estimator import SharedParts
    from sharedparts.inputs.data import Source

Data = Annotated[
    Path,
    Argument(help="A table, a folder with one subfolder per category, annotations, or a corpus."),
]
Run = Annotated[Path, Argument(help="A run file that fit or refine wrote.")]
Paths = Annotated[
    list[Path], Argument(help="Photos, folders to search recursively, or tables of points.")
]
Parts = Annotated[
    int | None,
    Option(help="The number of parts.", show_default="chosen from the data"),
]
Words = Annotated[int | None, Option(help="The number of visual words.", show_default="600")]
Features = Annotated[
    str | None,
    Option(
        help="The feature type: dense-sift, keypoint-sift, affine-sift, colour or dinov2.",
        show_default="dense-sift, or dinov2 for descriptors",
    ),
]
Model = Annotated[
    str | None,
    Option(
        help="The model: shared-parts, varying-weights, descriptor-parts, scene-parts, "
        "unshared-parts, author-topic or lda.",
        show_default="varying-weights for a table, and otherwise shared-parts",
    ),
]
Reference = Annotated[
    bool | None,
    Option(
        help="Give each image a latent reference position, which shifts all its parts. Use "
        "--no-reference for images that are already aligned.",
        show_default="on for shared-parts, off for varying-weights",
    ),
]
Prior = Annotated[
    list[str] | None,
    Option(
        metavar="NAME=VALUE",
        help="Set a field of Priors, such as alpha=0.5 or beta=learn. Repeat for more.",
    ),
]
Column = Annotated[
    list[str] | None,
    Option(
        metavar="ROLE=NAME",
        help="Read DATA as a table of points, and name the column that has a role, such as "
        "image=group, word=type or position=x,y. The other roles are label, covariates and "
        "marks. Repeat for each role. Leave word out for points without types.",
    ),
]
Chains = Annotated[
    int | None, Option(help="The number of chains.", show_default="2, or 4 for a table")
]
Warmup = Annotated[
    int | None,
    Option(
        help="The number of iterations before the first draw.",
        show_default="100, or more for a table",
    ),
]
SearchRounds = Annotated[
    int | None,
    Option(
        help="The most rounds of each chain's search for the best mode. 0 turns it off.",
        show_default="suits the data",
    ),
]
Draws = Annotated[
    int | None,
    Option(help="The number of draws per chain.", show_default="100, or more for a table"),
]
Seed = Annotated[int, Option(help="The random seed.")]
Mirror = Annotated[bool, Option("--mirror", help="Also use each photo's left-right reflection.")]
Strict = Annotated[
    bool,
    Option("--strict", help="Stop with an error at an unusable photo, instead of skipping it."),
]
Abstain = Annotated[
    float,
    Option(
        metavar="RATE",
        help="Give no label to the photos that look least like any category. RATE is the "
        "approximate fraction of photos of known categories to reject, such as 0.05.",
    ),
]
Images = Annotated[
    Path | None,
    Option(
        metavar="DIR",
        help="The folder of the photos, if the paths in the annotations do not lead to them.",
    ),
]
Force = Annotated[
    bool, Option("--force", help="Replace a file even if it is not an earlier output of this kind.")
]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Hide the progress bars and summary counts.")]
Json = Annotated[bool, Option("--json", help="Print the results as JSON.")]
Negatives = Annotated[Path | None, Option(help="Photos with no object, to test detection on.")]


_ROLES_OF_SEVERAL = "image", "position", "covariates", "marks"


def given(**values: object) -> dict[str, Any]:
    """The options that the user set, so that the rest keep the library's defaults."""
    return {name: value for name, value in values.items() if value is not None}


def estimator(
    parts: int | None,
    words: int | None,
    features: str | None,
    model: str | None,
    reference: bool | None,
    prior: list[str] | None,
    chains: int | None,
    warmup: int | None,
    draws: int | None,
    seed: int,
    strict: bool,
) -> "SharedParts":
    return sharedparts.SharedParts(
        **given(num_parts=parts, num_words=words, features=features, model=model),
        **given(num_chains=chains, num_warmup=warmup, num_samples=draws),
        priors=dict(map(_parsed_prior, prior or [])),
        reference=reference,
        random_state=seed,
        strict=strict,
    )


def columns(stated: list[str] | None) -> dict[str, list[str]] | None:
    """The keywords of `Corpus.from_frame`. A role that takes several columns may be repeated."""
    found: dict[str, list[str]] = {}
    for text in stated or ():
        role, _, names = (part.strip() for part in text.partition("="))
        if not names:
            raise ValueError(f"Cannot read --column {text}. Write ROLE=NAME, such as image=group.")
        several = names.split(",") if role in _ROLES_OF_SEVERAL else [names]
        found.setdefault(role, []).extend(name.strip() for name in several)
    return found or None


def _parsed_prior(text: str) -> tuple[str, object]:
    name, _, value = (part.strip() for part in text.partition("="))
    name = name.replace("-", "_")
    if value == "learn" and name in ("alpha", "beta"):
        from numpyro.distributions import LogNormal

        return name, LogNormal(0.0, 2.0)
    for parse in (float, json.loads):
        try:
            return name, parse(value)
        except ValueError:
            continue
    raise ValueError(
        f"Cannot read --prior {text}. Write NAME=VALUE, such as alpha=0.5, beta=learn or "
        "'origin=[0, 0]'."
    )


def opened(run: "SharedParts", data: Path, images: Path | None, labelled: bool | None) -> "Source":
    from sharedparts.estimator import reader_of

    return announced(reader_of(run).open(data, labelled=labelled, images=images))


def announced(source: Any) -> Any:
    """Print a summary of the annotations that were read, before any long work starts."""
    from sharedparts.features.annotations.annotated import AnnotatedPhotos

    if isinstance(source, AnnotatedPhotos):
        note(source.summary())
    return source


def loaded(path: Path, strict: bool) -> "SharedParts":
    run = sharedparts.load(path)
    run.strict = strict
    return run


def check_vocabulary(source: object, words: int | None, features: str | None) -> None:
    """Reject options that ask for a vocabulary other than the one a corpus already has."""
    if not isinstance(source, sharedparts.model.Corpus):
        return
    made_by = source.vocabulary and source.vocabulary.settings()["features"]["type"]
    for option, asked, found in ("words", words, source.num_words), ("features", features, made_by):
        if asked not in (None, found):
            raise ValueError(f"The corpus was made with --{option} {found}. Leave --{option} out.")


def check_folder(folder: Path | None) -> None:
    """Create a folder to write in, before any long work."""
    if folder is not None:
        folder.expanduser().mkdir(exist_ok=True)
        check_writable(folder / ".picture", "plot")


def save_picture(draw: Callable[[], Any], path: Path, force: bool) -> None:
    """Call a plotting function off the screen, and write its figure."""
    import numpy as np

    from sharedparts.plots.canvas import offscreen

    with offscreen():
        write_figure(np.ravel(draw())[0].figure, path, "plot", force, dpi=130, bbox_inches="tight")


def say(*cells: object) -> None:
    """Print a line of results, escaping any characters that would control the terminal."""
    from sharedparts.features.names import printable

    print(*map(printable, cells), sep="\t")


def note(message: str) -> None:
    """Print lines to standard error, escaped as in `say`."""
    from sharedparts.features.names import printable

    print(*map(printable, message.split("\n")), sep="\n", file=sys.stderr)


def print_json(value: object) -> None:
    def finite(value: object) -> object:
        if isinstance(value, dict):
            return {key: finite(entry) for key, entry in value.items()}
        if isinstance(value, list):
            return list(map(finite, value))
        return None if isinstance(value, float) and not math.isfinite(value) else value

    print(json.dumps(finite(value), indent=2))
