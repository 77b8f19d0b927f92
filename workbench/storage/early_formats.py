"""The structure and the signature of a model, from the little that versions 1 and 2 recorded."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from sharedparts.model.call import Draw, ModelCall
from sharedparts.model.numerics.compilation import run_rarely
from sharedparts.model.numerics.precision import precision
from sharedparts.model.parameters import AXES
from sharedparts.model.program import Program
from sharedparts.model.structure import Origin, Site, Structure
from sharedparts.runs.identity import Signature, are_close, terms_at

_ORIGIN = "part_mean", "reference_mean", "reference"


def version_1_structure(tree: xr.DataTree, changed_site: str | None) -> Structure:
    """Rebuild the structure of a version 1 run, whose sites always had the paper's names."""
    posterior = tree["posterior"].to_dataset()
    sites = {str(n): Site("continuous", tuple(map(str, x.dims[2:]))) for n, x in posterior.items()}
    roles = [name for name in AXES if name in sites and {"part_weights", "word_probs"} <= {*sites}]
    if not {"part_mean", "part_cov"} <= {*roles}:
        roles = [name for name in roles if "axis" not in AXES[name]]
    structure = Structure(
        sites,
        posterior.sizes.get("part", 0),
        has_positions="part_mean" in sites or "reference" in sites,
        unshared=bool(roles) and "category" in sites["word_probs"].dims,
        weights_by_image=bool(roles) and "image" in sites["part_weights"].dims,
        observes=False,
        roles={name: name for name in roles},
        edit="its run file does not record its form",
        images_move="reference" in sites,
        relabels="alignment" in tree.children,
    )
    has_references = any(role.startswith("reference") for role in roles)
    needed = list(AXES)[: 7 if has_references else 4 if structure.has_positions else 2]
    unusual = [*{*needed} - {*roles}, *{*structure.image_sites} - {"reference", "part_weights"}]
    changed_site = changed_site or min(unusual, default=None)
    if {*_ORIGIN} <= {*roles}:
        structure = dataclasses.replace(structure, origin=Origin(*_ORIGIN, not changed_site))
    if changed_site or (structure.weights_by_image and structure.has_positions):
        site = changed_site or "part_weights"
        reason = f"site {site!r} has been edited, so eq. (14) is not its likelihood."
        return dataclasses.replace(
            structure, has_mixture=not changed_site, scoring="none", obstacle=reason
        )
    return dataclasses.replace(structure, scoring="lda" if structure.weights_by_image else "stock")


@dataclasses.dataclass
class SignatureOfSums(Signature):
    """The signature of version 2, which is the sum of each term of the density at trial values."""

    sums: dict[str, float] = dataclasses.field(default_factory=dict)

    def matches(self, call: ModelCall) -> bool:
        with precision(True):
            program, rng = call.program, np.random.default_rng(0)
            shapes = jax.eval_shape(Program.coordinates, program, {})
            shapes |= {name: site.value for name, site in program.of_kind("discrete").items()}
            noise = {name: rng.normal(0, 0.7, shapes[name].shape) for name in sorted(shapes)}
            terms = terms_at(program, jax.device_get(_values_at(program, noise)), 200)
        return are_close(self.sums, {name: np.sum(x[np.isfinite(x)]) for name, x in terms.items()})


@run_rarely
def _values_at(program: Program, noise: Draw) -> Draw:
    options = program.at()(
        {x: s.options for x, s in program.latent.items() if s.options is not None}
    )
    discrete = {
        x: each[(1000 * jnp.abs(noise[x])).astype(int) % len(each)] for x, each in options.items()
    }
    return program.values(discrete, {name: noise[name] for name in program.of_kind("continuous")})
