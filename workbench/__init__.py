"""The shared-parts object model of Sudderth, Torralba, Freeman and Willsky (2005)."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sharedparts import plots
    from sharedparts.comparison import compare
    from sharedparts.comparison.evaluation import Evaluation, evaluate
    from sharedparts.estimator import SharedParts, load
    from sharedparts.report.page import write_report
    from sharedparts.storage.corpusfile import load_corpus, save_corpus
    from sharedparts.toys.pictures import draw_toys

__all__ = [
    "Evaluation",
    "SharedParts",
    "compare",
    "draw_toys",
    "evaluate",
    "load",
    "load_corpus",
    "plots",
    "save_corpus",
    "write_report",
]

_HOMES = {
    "Evaluation": "comparison.evaluation",
    "SharedParts": "estimator",
    "compare": "comparison",
    "draw_toys": "toys",
    "evaluate": "comparison.evaluation",
    "load": "estimator",
    "load_corpus": "storage.corpusfile",
    "save_corpus": "storage.corpusfile",
    "write_report": "report",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command's --help need not wait for JAX."""
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("sharedparts")
    if name in ("features", "inference", "model", "plots"):
        return importlib.import_module(f"sharedparts.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"sharedparts.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'sharedparts' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, "features", "inference", "model"])
