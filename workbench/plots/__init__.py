"""Plots of what a run has learned, and of how well it fits.

Each function draws on the Matplotlib axes that you pass, or makes its own, and returns them. No
function changes Matplotlib's settings or backend.
"""

from sharedparts.plots.chain_traces import traces
from sharedparts.plots.checks import position_check, word_check
from sharedparts.plots.evidence import explanation
from sharedparts.plots.held_out import (
    confusion_matrix,
    held_out_against_time,
    precision_recall_curves,
    roc_curves,
)
from sharedparts.plots.maps import density, difference
from sharedparts.plots.one_image import photo_parts
from sharedparts.plots.parts import category_parts
from sharedparts.plots.patches import part_patches
from sharedparts.plots.prior import prior_check
from sharedparts.plots.reliability import part_stability, parts_in_use
from sharedparts.plots.scene_plots import scene_layout, segmentation
from sharedparts.plots.sharing import sharing_matrix
from sharedparts.plots.variation import group_check

__all__ = [
    "category_parts",
    "confusion_matrix",
    "density",
    "difference",
    "explanation",
    "group_check",
    "held_out_against_time",
    "part_patches",
    "part_stability",
    "parts_in_use",
    "photo_parts",
    "position_check",
    "precision_recall_curves",
    "prior_check",
    "roc_curves",
    "scene_layout",
    "segmentation",
    "sharing_matrix",
    "traces",
    "word_check",
]
