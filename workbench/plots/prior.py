"""A prior predictive check: what the model expects before it has seen the positions."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from sharedparts.estimator import SharedParts, reader_of, results_of
from sharedparts.fitting import sampling
from sharedparts.inputs.data import Data
from sharedparts.plots.canvas import AxesArray, NothingToDrawError, colour_of, grid_axes
from sharedparts.plots.framing import Dims, Plane
from sharedparts.recognition.replication import simulated
from sharedparts.runs import settings

_MOST_DOTS = 3000


def prior_check(
    run: SharedParts,
    data: Data | None = None,
    *,
    num_draws: int = 5,
    dims: Dims = None,
    axes: Any = None,
) -> AxesArray:
    """Draw the observed points beside data sets simulated from the prior, coloured by word.

    This is a prior predictive check. A dashed box marks where the observed points lie. A reasonable
    prior gives data sets that look like real ones or are more spread out, and does not rule out
    what you expect to see.

    Args:
        run: An estimator, which need not have been fitted.
        data: The data that it will be fitted to. None takes a fitted run's training corpus.
        num_draws: The number of data sets to simulate.
        dims: The two position axes to draw, by name or number, if there are more than two.
        axes: One Matplotlib axes for the observed points, and one per simulated data set. None
            makes a new figure.

    Returns:
        A flat array of the axes that were drawn on, one per panel.

    Example::

        plots.prior_check(SharedParts(num_parts=8), "photos/train")
    """
    if data is None:
        task = results_of(run).task
    else:
        settings.check(run := dataclasses.replace(run, progress=False))
        source = reader_of(run).open(data, labelled=None)
        task = sampling.task_for(run, sampling.training_corpus(run, source))
    call, structure, plane = task.call(), task.structure(), Plane(task.corpus, dims)
    if not structure.has_positions:
        raise NothingToDrawError("This run's model has no positions, so there are none to draw.")
    corpus = call.corpus.subsample(features_per_image=_MOST_DOTS // len(call.corpus) + 1)
    sites = [structure.scope + name for name in ("position", "word")]
    with call.reading():
        made = simulated(call, corpus, {}, sites, num_draws)
    positions = [corpus.positions, *made[sites[0]]]
    words = [corpus.words, *made[sites[1]]] if sites[1] in made else [0] * len(positions)
    panels, (low, high) = grid_axes(axes, len(positions), 3.2, 2.9), plane.box(corpus.positions, 0)
    for number, (ax, points, their_words) in enumerate(zip(panels, positions, words, strict=True)):
        with plane.framing(ax, plane.box(np.vstack([points, corpus.positions]), 0.05)):
            ax.scatter(*plane.of(points).T, 3, color=colour_of(their_words), lw=0, rasterized=True)
            ax.fill_between([low[0], high[0]], low[1], high[1], fc="none", ec="0.2", ls="--")
        ax.set_aspect("auto")  # The draws differ too much in shape to share a grid otherwise.
        ax.set_title(f"Prior draw {number}" if number else "Observed", size="medium")
    return panels
