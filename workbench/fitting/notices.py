"""Keeping the warnings of a fit, so that its report can repeat them."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def warnings_kept() -> Iterator[list[str]]:
    """Collect the text of every `UserWarning`, and still pass it at once to the user's filters."""
    kept: list[str] = []
    filters, show = list(warnings.filters), warnings.showwarning

    def keep(message: Any, category: Any, file: str, line: int, *_: Any) -> None:
        if issubclass(category, UserWarning):
            if str(message) in kept:
                return
            kept.append(str(message))
        with warnings.catch_warnings():
            warnings.filters, warnings.showwarning = filters, show
            warnings.warn_explicit(message, category, file, line)

    with warnings.catch_warnings(action="always", category=UserWarning):
        warnings.showwarning = keep  # type: ignore[assignment]
        yield kept
