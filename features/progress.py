"""Progress bars and status lines on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

_SECONDS_BETWEEN_LOG_LINES = 60


def progress_bar(title: str | None, total: int, unit: str, done: int = 0) -> tqdm:
    """Return a progress bar, which is disabled if there is no title.

    A log file cannot redraw a bar, so the bar is written to one only occasionally.
    """
    redraws = sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)
    pause = 0.1 if redraws else _SECONDS_BETWEEN_LOG_LINES
    pauses = {"mininterval": pause, "maxinterval": max(pause, 10)}
    return tqdm(desc=title, total=total, initial=done, unit=unit, disable=title is None, **pauses)


@contextmanager
def status_line(shown: bool) -> Iterator[Callable[[str], object]]:
    """Yield a function that shows the current stage of a wait, on a line that is later erased."""
    with tqdm(bar_format="{desc}", leave=False, disable=not shown) as line:
        yield lambda stage: line.set_description_str(f"{stage}...")
