"""Samplers for the shared-parts models, with diagnostics and export to ArviZ.

`BlockedGibbs`, `CollapsedGibbs`, `CollapsedGibbsEM` and `TunedNUTS` are kernels for
`numpyro.infer.MCMC`. `to_arviz` converts a finished run for ArviZ, and `diagnose` checks its
convergence. `Move` adds an update of your own to `BlockedGibbs`, and `register` makes a sampler of
your own available by name.
"""

from sharedparts.inference.gibbs.blocked import BlockedGibbs
from sharedparts.inference.gibbs.collapsed import CollapsedGibbs
from sharedparts.inference.gibbs.estimates import sample_assignments
from sharedparts.inference.gibbs.gibbs_em import CollapsedGibbsEM
from sharedparts.inference.gradient.nuts import TunedNUTS
from sharedparts.inference.gradient.preliminary_run import starting_point
from sharedparts.inference.posterior.diagnosis import Diagnosis, diagnose
from sharedparts.inference.posterior.export import describe_moves, to_arviz
from sharedparts.inference.posterior.overview import parts_in_use
from sharedparts.inference.reading import UnsupportedModelError
from sharedparts.inference.registry import algorithms, register
from sharedparts.inference.sweep import Move

__all__ = [
    "BlockedGibbs",
    "CollapsedGibbs",
    "CollapsedGibbsEM",
    "Diagnosis",
    "Move",
    "TunedNUTS",
    "UnsupportedModelError",
    "algorithms",
    "describe_moves",
    "diagnose",
    "parts_in_use",
    "register",
    "sample_assignments",
    "starting_point",
    "to_arviz",
]
