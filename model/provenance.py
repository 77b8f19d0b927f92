"""`Provenance`, the record of where a corpus's arrays came from."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sharedparts.model.frames import Columns


@dataclass(frozen=True)
class Provenance:
    """What is known about a corpus besides the numbers that a model observes.

    `Corpus` has a property that documents each field. JAX treats the record as static, so the
    fields are hashable.
    """

    names: tuple[str, ...] = ()
    folder: str = ""
    vocabulary: Any = None
    image_sizes: tuple[tuple[float, ...], ...] | None = None
    columns: Columns | None = None
    word_names: tuple[Any, ...] = ()

    @cached_property
    def sizes_as_array(self) -> NDArray[Any] | None:
        return None if self.image_sizes is None else np.reshape(self.image_sizes, (-1, 2))
