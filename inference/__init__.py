"""Samplers and baselines for the models, and their output for ArviZ."""

from sharedparts.inference.blocked import BlockedGibbs
from sharedparts.inference.collapsed import CollapsedGibbs
from sharedparts.inference.diagnosis import Diagnosis, diagnose
from sharedparts.inference.estimates import sample_assignments
from sharedparts.inference.export import to_arviz
from sharedparts.inference.gibbs_em import CollapsedGibbsEM
from sharedparts.inference.nuts import TunedNUTS
from sharedparts.inference.problem import UnsupportedModelError
from sharedparts.inference.registry import algorithms, register
from sharedparts.inference.warm_start import starting_point

__all__ = [
    "BlockedGibbs",
    "CollapsedGibbs",
    "CollapsedGibbsEM",
    "Diagnosis",
    "TunedNUTS",
    "UnsupportedModelError",
    "algorithms",
    "diagnose",
    "register",
    "sample_assignments",
    "starting_point",
    "to_arviz",
]
