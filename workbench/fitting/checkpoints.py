"""Saving unfinished chains, and resuming them if the data and settings are unchanged."""

import hashlib
import itertools
import json
import time
import warnings
from pathlib import Path

import numpy as np

from sharedparts.inference.chains import Chains
from sharedparts.inference.history import History
from sharedparts.model.numerics.trees import take
from sharedparts.runs.results import Task
from sharedparts.storage.netcdf import opened, write_groups
from sharedparts.storage.runfile import (
    history_groups,
    read_history,
    read_signature,
    signature_groups,
)

_SHORTEST_INTERVAL = 30.0
_MOST_OVERHEAD = 0.03


class Checkpoint:
    def __init__(self, path: Path, task: Task) -> None:
        self.path, self._task = path, task
        # The length of the round that was under way, once an earlier history has been read.
        self.planned_samples: int = task.recipe["num_samples"]
        self._due = time.monotonic() + _SHORTEST_INTERVAL

    def earlier_history(self, resume: bool) -> History | None:
        if not self.path.exists():
            if resume:
                message = (
                    f"There is no checkpoint {self.path}, so the fit starts from the beginning."
                )
                warnings.warn(message, stacklevel=2)
            return None
        if not resume:
            self._set_aside()
            return None
        with opened(self.path, "checkpoint") as tree:
            saved = json.loads(tree.attrs["settings"])
            for name, value in self._task.recipe.items():
                may_have_grown = name == "num_samples" and self._task.recipe["most_draws"]
                if saved.get(name) != value and not may_have_grown:
                    raise self._mismatch(
                        f"other settings: {name} was {saved.get(name)}, not {value}"
                    )
            if tree.attrs["data"] != self._fingerprint():
                raise self._mismatch("other data, or other features or words")
            if (signature := read_signature(tree)) and not signature.matches(self._task.call()):
                raise self._mismatch(
                    "another model: the function has changed, though its name has not"
                )
            self.planned_samples = int(tree.attrs["planned_samples"])
            return read_history(tree, {})

    def write_if_due(self, chains: Chains) -> None:
        if time.monotonic() >= self._due:
            self.write_or_warn(chains)

    def write_or_warn(self, chains: Chains) -> bool:
        """Write the checkpoint, and return whether that succeeded.

        A failure gives only a warning, because it should not end the fit.
        """
        try:
            self._write(chains)
        except OSError as error:
            self._due = time.monotonic() + 10 * _SHORTEST_INTERVAL
            warnings.warn(f"The checkpoint {self.path} could not be written: {error}", stacklevel=2)
            return False
        return True

    def _write(self, chains: Chains) -> None:
        began, history = time.monotonic(), chains.resumable()
        attrs = {"settings": json.dumps(self._task.recipe), "data": self._fingerprint()}
        attrs["planned_samples"] = str(chains.plan.num_samples)
        groups = history_groups(history, history.draws())
        if self._task.known_signature():
            groups |= signature_groups(self._task.signature_at(take(chains.current_draws(), 0)))
        write_groups(self.path, "checkpoint", groups, attrs)
        now = time.monotonic()
        self._due = now + max(_SHORTEST_INTERVAL, (now - began) / _MOST_OVERHEAD)

    def _set_aside(self) -> None:
        names = (self.path.with_name(f"{self.path.name}.{number}") for number in itertools.count(1))
        kept = self.path.rename(next(name for name in names if not name.exists()))
        warnings.warn(
            f"This fit does not resume, so the earlier checkpoint is kept as {kept}. To continue "
            f"from that checkpoint instead, stop this fit, rename the file to {self.path.name} "
            "and resume.",
            stacklevel=2,
        )

    def _fingerprint(self) -> str:
        corpus = self._task.corpus
        # A table's columns count too, since a table has other default priors than the same arrays.
        facts = [corpus.categories, corpus.num_words, *(corpus.columns or ())]
        digest = hashlib.sha256(json.dumps(facts).encode())
        arrays: tuple[np.ndarray, ...] = (
            corpus.words,
            corpus.positions,
            corpus.offsets,
            corpus.category_index,
        )
        arrays = tuple(x for x in (*arrays, corpus.descriptors) if x is not None)
        named = sorted(corpus.covariates.items()) + sorted(corpus.mark_values.items())
        for array in (*arrays, *(rows for _, rows in named)):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    def _mismatch(self, cause: str) -> ValueError:
        return ValueError(
            f"The checkpoint {self.path} was made from {cause}. Repeat the earlier fit exactly, "
            "or start again without resuming."
        )
