"""Showing the names of categories and files in plots exactly as the user typed them.

By default, Matplotlib reads `$` as mathematics, leaves `_x` out of a legend, and draws boxes for
scripts that its font lacks.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from matplotlib import font_manager, rcParams
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.text import Text

from sharedparts.features.names import printable
from sharedparts.model import Corpus

_LONGEST = 32


def shortened(name: object, longest: int = _LONGEST) -> str:
    """Shorten a long name by removing its middle, since names tend to differ at their ends."""
    text = printable(name)
    return text if len(text) <= longest else f"{text[: longest // 2]}…{text[1 - longest // 2 :]}"


def image_noun(corpus: Corpus, otherwise: str = "image") -> str:
    """What to call one of the corpus's images: for a table of points, its column's heading."""
    return shortened(" and ".join(map(str, corpus.columns.group))) if corpus.columns else otherwise


def literal(text: Text) -> Text:
    """Make the artist show its string as it is, in a font that can, if one is installed."""
    text.set_parse_math(False)
    text.set_usetex(False)
    default = str(font_manager.findfont(font_manager.FontProperties()))
    lacking = {
        character for character in text.get_text() if ord(character) not in _characters(default)
    }
    fallbacks = {family for character in lacking - {"\n"} if (family := _family_with(character))}
    text.set_fontfamily([*rcParams["font.family"], *sorted(fallbacks)])
    return text


def name_ticks(axis: Axis, names: Sequence[object], longest: int = _LONGEST, **style: Any) -> None:
    """Put one tick per name, at 0, 1, 2 and so on."""
    axis.set_ticks(range(len(names)), [shortened(name, longest) for name in names], **style)
    for label in axis.get_ticklabels():
        literal(label)


def name_legend(ax: Axes, handles: Sequence[Artist], labels: Iterable[str], **style: Any) -> None:
    legend = ax.legend(handles, ["?"] * len(handles), frameon=False, **style)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
        literal(text)


@cache
def _characters(font_file: str) -> frozenset[int]:
    try:
        return frozenset(font_manager.get_font(font_file).get_charmap())
    except (OSError, RuntimeError):  # Matplotlib's font cache may list files that no longer exist.
        return frozenset()


@cache
def _family_with(character: str) -> str | None:
    for font in sorted(font_manager.fontManager.ttflist, key=lambda font: font.name):
        # "Last Resort" has a placeholder for every character.
        plain = (font.style, font.weight) == ("normal", 400) and "Last Resort" not in font.name
        if plain and ord(character) in _characters(font.fname):
            return font.name
    return None
