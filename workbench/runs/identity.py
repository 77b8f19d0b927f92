"""Checking that a model function is the one that a run was fitted with.

A run file holds no code, so it stores a digest of the model's exact density instead. Any change to
the density changes the digest, but renaming a variable or reordering the arithmetic does not.
Another version of JAX or NumPyro, or another processor, may trace the same function differently.
The file therefore also stores the terms of the log density at one of the run's own draws, and these
are compared in that case.
"""

from __future__ import annotations

import hashlib
import importlib.metadata
import platform
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from sharedparts.inference.problem import Problem
from sharedparts.inference.reading.outline import Outline
from sharedparts.model.call import Draw, ModelCall
from sharedparts.model.numerics.compilation import run_rarely
from sharedparts.model.numerics.precision import in_current_precision, precision
from sharedparts.model.program import Program
from sharedparts.model.structure import Structure


@dataclass
class Signature:
    """A fingerprint of a model's density.

    Attributes:
        digest: A digest of the density, evaluated exactly at a fixed random point.
        environment: A hash of the software and the machine that made the digest.
        draw: Values of the latent sites.
        terms: The terms of the log density at that draw, component by component.
    """

    digest: str = ""
    environment: str = ""
    draw: Draw = field(default_factory=dict)
    terms: Draw = field(default_factory=dict)

    @classmethod
    def of(cls, call: ModelCall, draw: Draw | None = None) -> Signature:
        """Compute a model's signature. It needs a `draw` to be valid in another environment."""
        if draw is None:
            return cls(_digest(call), _environment(call))
        with precision(True):
            draw = {name: np.asarray(draw[name]) for name in call.program.latent}
            return cls(_digest(call), _environment(call), draw, terms_at(call.program, draw, 32))

    def matches(self, call: ModelCall) -> bool:
        if self.digest == _digest(call):
            return True
        with precision(True):
            program = call.program
            # A callback is known only by its address, which differs from process to process.
            if self.environment == _environment(call) and not program.traced.graph.calls_back:
                return False
            shapes = {name: site.value.shape for name, site in program.latent.items()}
            if shapes != {name: value.shape for name, value in self.draw.items()}:
                return False
            return are_close(self.terms, terms_at(program, self.draw, 32))


def _digest(call: ModelCall) -> str:
    if "digest" not in call.cache:
        with call.reading():
            program = call.program
            observes = program.recording.mixture is not None
            structure = Structure({}, 0, observes=observes, has_mixture=observes)
            terms = Outline(Problem(program, structure)).terms()
        facts = [(name, site.facts) for name, site in sorted(program.latent.items())]
        digest = hashlib.sha256(repr(facts).encode())
        for name, values in sorted(terms.items()):
            digest.update(name.encode() + np.ascontiguousarray(values).tobytes())
        call.cache["digest"] = digest.hexdigest()
    return call.cache["digest"]


def _environment(call: ModelCall) -> str:
    return hashlib.sha256(repr((_software(), call.float64)).encode()).hexdigest()


@cache
def _software() -> str:
    """A hash of this package's source, of the libraries' versions and of the kind of machine."""
    versions = [importlib.metadata.version(name) for name in ("jax", "jaxlib", "numpyro", "numpy")]
    sources = [file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py"))]
    return hashlib.sha256(repr((versions, sources, platform.uname())).encode()).hexdigest()


def are_close(first: Draw, second: Draw) -> bool:
    return first.keys() == second.keys() and all(
        np.shape(x) == np.shape(second[name]) and np.allclose(x, second[name], 1e-6, equal_nan=True)
        for name, x in first.items()
    )


def terms_at(program: Program, draw: Draw, num_features: int) -> Draw:
    chosen = np.linspace(0, program.corpus.num_features - 1, num_features).astype(int)
    return jax.device_get(_terms(program, in_current_precision(draw), chosen))


@run_rarely
def _terms(program: Program, draw: Draw, chosen: jax.Array) -> Draw:
    """Each site's log density, and for `observe`'s sites the log joints of the chosen features."""
    values_of = program.at(draw)
    scales = {
        name: 1.0 if x.scale is None else values_of(x.scale) for name, x in program.sites.items()
    }
    found = {name: values_of(site.log_prob) * scales[name] for name, site in program.priors.items()}
    if features := program.of_kind("feature", "altered"):
        mixture = values_of(program.mixture)
        appearances, positions, images = (x[chosen] for x in mixture.features(program.corpus))
        found["<words>"] = jax.vmap(mixture.appearance_log_joints())(appearances, images)
        found["<places>"] = jax.vmap(mixture.log_joints())(appearances, positions, images)
        found["<scale>"] = sum(jnp.sum(scales[name]) for name in features)
    return found
