"""Pictures of what a run has learned. Each takes Matplotlib axes, or makes them, and returns them.

None changes Matplotlib's settings or backend. See docs/plots.md.
"""

from sharedparts.plot_checks import position_check, word_check
from sharedparts.plot_parts import category_parts
from sharedparts.plot_patches import part_patches
from sharedparts.plot_photos import photo_parts
from sharedparts.plot_scores import confusion_matrix, held_out_against_time, roc_curves
from sharedparts.plot_sharing import sharing_matrix
from sharedparts.plot_traces import traces

__all__ = [
    "category_parts",
    "confusion_matrix",
    "held_out_against_time",
    "part_patches",
    "photo_parts",
    "position_check",
    "roc_curves",
    "sharing_matrix",
    "traces",
    "word_check",
]
