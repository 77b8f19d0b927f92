"""Tables with a known number of parts of unequal sizes, which overlap a little."""

import numpy as np
import pandas as pd

from sharedparts.model import Corpus


def as_table(positions, kinds, group_size=50, **columns):
    """Put consecutive points in groups, which alternate between two categories."""
    groups, axes = np.arange(len(kinds)) // group_size, [*"xyz"[: positions.shape[1]]]
    frame = pd.DataFrame(positions, columns=axes).assign(image=groups, label=groups % 2, word=kinds)
    return Corpus.from_frame(frame.assign(**columns), 5, position=axes, marks=[*columns])


def planted_table(num_parts, seed, num_points=2000, num_axes=2):
    """Return the corpus and each point's part. The largest part is about 8 times the smallest."""
    rng, means = np.random.default_rng(seed), []
    while len(means) < num_parts:
        mean = rng.uniform(0, 100, num_axes)
        means += [mean] * all(np.linalg.norm(mean - other) > 15 for other in means)
    weights = np.geomspace(1, 8, num_parts) * rng.uniform(0.6, 1.4, (2, num_parts))
    weights = (weights / weights.sum(axis=1, keepdims=True))[np.arange(num_points) // 50 % 2]
    parts = rng.multinomial(1, weights).argmax(axis=1)
    kinds = rng.multinomial(1, rng.dirichlet(np.ones(5), num_parts)[parts]).argmax(axis=1)
    sds = rng.uniform(2, 6, (num_parts, num_axes))
    return as_table(rng.normal(np.array(means)[parts], sds[parts]), kinds), parts
