"""`Structure`: the description of a model that samplers, scorers and summaries work from."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import jax
import numpy as np


class Site(NamedTuple):
    """A site that is not observed. `dims` names its axes, such as "category" and "part"."""

    kind: Literal["continuous", "discrete", "deterministic"]
    dims: tuple[str, ...]


class Origin(NamedTuple):
    """The sites μ, ζ and r, which are identified only up to a shift of the origin.

    A shift that is added to μ can be subtracted from ζ and r.

    Attributes:
        parts: The site that holds the parts' means μ.
        categories: The site that holds the categories' mean reference positions ζ, if any.
        images: The site that holds the images' reference positions r, if any.
        free: Whether a shift changes neither the likelihood nor the density of any image's sites.
    """

    parts: str
    categories: str | None
    images: str | None
    free: bool

    @property
    def sites(self) -> tuple[str, ...]:
        """Those of the three sites that the model has."""
        return tuple(name for name in (self.parts, self.categories, self.images) if name)


class Mirror(NamedTuple):
    """A reflection symmetry: toggling each image's flip and mirroring the parts changes nothing.

    Attributes:
        flip: The binary site that says whether each image is reflected.
        points: The vector sites to reflect in x.
        matrices: The matrix sites to reflect in x.
    """

    flip: str
    points: tuple[str, ...]
    matrices: tuple[str, ...]

    @property
    def sites(self) -> tuple[str, ...]:
        return self.flip, *self.points, *self.matrices


class Step(NamedTuple):
    """One update in a Gibbs sweep, which is conditional on the features' assignments to parts.

    Attributes:
        kind: The type of update. The first six are draws from a closed-form conditional, and
            "none" means that no update is known.
        sites: The sites that it updates.
        terms: The terms of the log density that depend on those sites.
        block: The number of consecutive entries of a normal site that are drawn jointly. For a
            shift of the origin, zero means that the conditional is not normal.
        plate: The plate, if any, whose rows are independent given the other sites.
        integrated: The closed-form steps of the sites that are integrated out during this update.
        ridge: Whether the sites enter the same parameter of the likelihood, so that the posterior
            may have a ridge.
        powers: For a joint rescaling, the power of the common factor that multiplies each site.
        overrelaxed: Whether the blocked sampler reflects the old values, instead of redrawing.
        is_urn: Whether the site holds each image's own Dirichlet weights, which the blocked sampler
            integrates out while it draws the assignments.
    """

    kind: Literal[
        "dirichlet",
        "beta",
        "normal-inverse-wishart",
        "inverse-wishart",
        "normal",
        "tables",
        "hmc",
        "slice",
        "marginal slice",
        "non-centred slice",
        "rescaling",
        "origin",
        "category shift",
        "discrete",
        "none",
    ]
    sites: tuple[str, ...]
    terms: tuple[str, ...]
    block: int = 0
    plate: str | None = None
    integrated: tuple[Step, ...] = ()
    ridge: bool = False
    powers: tuple[int, ...] = ()
    overrelaxed: bool = False
    is_urn: bool = False

    @property
    def integrated_phrase(self) -> str:
        """The suffix of the move's name that lists the sites which are integrated out."""
        names = " and ".join(step.sites[0] for step in self.integrated)
        return names and f", with {names} integrated out"


@jax.tree_util.register_static
@dataclass(frozen=True)
class Structure:
    """The form of a model, without its numerical values. `read_structure` builds it.

    Attributes:
        sites: The kind and axes of each site that is not observed.
        num_parts: The size of the plate "part".
        clutter: The numbers of extra mixture components before and after those parts.
        copies: The number of components that each part has, such as two mirrored halves. All but
            the first follow the parts, and are counted in `clutter`.
        has_positions: Whether the model observes positions.
        unshared: Whether each category has parts of its own.
        weights_by_image: Whether each image has its own weights θ, as in LDA.
        observes: Whether the model calls `observe`, from which its likelihood can be read.
        appearance: The name of the observed appearance site, "word" or "descriptor".
        marks: The names of the marks that the model observes, in order.
        scope: The prefix that `handlers.scope` adds to the names of the observed sites.
        has_mixture: Whether the likelihood is a known mixture, so that features can be assigned to
            parts.
        tempered: Whether `handlers.scale` reweights the features. This changes the posterior, so no
            Gibbs sampler is valid. It does not change the density of a new image.
        roles: The site that stands for each of the paper's parameters, such as "part_cov". It is
            empty for an edited model that calls `observe`. A site that is named here but not in
            `sites` is held fixed.
        edit: The first way in which the model departs from the paper's conjugate form, or None.
        scoring: How a new image is scored. "stock" uses eq. (14), "lda" uses the weights of the
            training images, and "model" integrates out the image's own sites. "none" means that new
            images cannot be scored.
        obstacle: The reason why new images cannot be scored, or None.
        uses_category: Whether a new image's score depends on the category.
        images_move: Whether an image's own sites move its parts, as r does.
        relabels: Whether the density is invariant to renumbering the parts.
        origin: The sites that change with a shift of the origin, if they were identified.
        mirror: The model's reflection symmetry, if it has one.
        steps: The updates that follow the assignments in a sweep, in order.
    """

    sites: dict[str, Site]
    num_parts: int
    clutter: tuple[int, int] = (0, 0)
    copies: int = 1
    has_positions: bool = True
    unshared: bool = False
    weights_by_image: bool = False
    observes: bool = True
    appearance: str = "word"
    marks: tuple[str, ...] = ()
    scope: str = ""
    has_mixture: bool = True
    tempered: bool = False
    roles: dict[str, str] = field(default_factory=dict)
    edit: str | None = None
    scoring: Literal["stock", "lda", "model", "none"] = "stock"
    obstacle: str | None = None
    uses_category: bool = True
    images_move: bool = False
    relabels: bool = False
    origin: Origin | None = None
    mirror: Mirror | None = None
    steps: tuple[Step, ...] = ()

    @property
    def conjugate(self) -> bool:
        """Whether the model has the paper's conjugate form."""
        return self.edit is None

    @property
    def has_parameters(self) -> bool:
        """Whether its draws can be shown as the paper's `Parameters`."""
        return self.observes or bool(self.roles)  # An old file may have roles without observe.

    @property
    def has_estimates(self) -> bool:
        """Whether the conditionals given the assignments are known, as the estimates Θ̂ require."""
        return self.conjugate or (self.observes and self.has_mixture and not self.tempered)

    @property
    def latent(self) -> list[str]:
        return [name for name, site in self.sites.items() if site.kind != "deterministic"]

    @property
    def image_sites(self) -> list[str]:
        return [name for name in self.latent if "image" in self.sites[name].dims]

    @property
    def urn(self) -> str | None:
        """The site of the images' own Dirichlet weights, if the `steps` have one."""
        return next((step.sites[0] for step in self.steps if step.is_urn), None)

    @property
    def dims(self) -> dict[str, tuple[str, ...]]:
        return {name: site.dims for name, site in self.sites.items()}

    @property
    def part_span(self) -> slice:
        """The slice of the mixture's components that are parts rather than clutter."""
        return slice(self.clutter[0], self.clutter[0] + self.num_parts)

    @property
    def copy_span(self) -> slice:
        """The slice of the components that belong to parts, with each part's `copies` in turn."""
        return slice(self.clutter[0], self.clutter[0] + self.copies * self.num_parts)

    def part_of(self, components: np.ndarray) -> np.ndarray:
        """Return the part that each component belongs to, or −1 for clutter."""
        span = self.copy_span
        is_part = (span.start <= components) & (components < span.stop)
        return np.where(is_part, (components - span.start) % self.num_parts, -1)

    @property
    def frame_sites(self) -> set[str]:
        """The sites whose values change when the origin and the reflection are fixed."""
        moved = [name for each in (self.origin, self.mirror) if each for name in each.sites]
        return {name for name in moved if isinstance(name, str)}

    def samples(self, role: str) -> bool:
        """Whether the model has a site for this role and does not hold it fixed."""
        return self.roles.get(role) in self.sites

    def to_json(self) -> str:
        """Serialise everything except `steps`, which only the sampler needs."""
        return json.dumps({name: x for name, x in vars(self).items() if name != "steps"})

    @classmethod
    def from_json(cls, text: str) -> Structure:
        read = cls(**json.loads(text))
        return dataclasses.replace(
            read,
            sites={name: Site(kind, tuple(dims)) for name, (kind, dims) in read.sites.items()},
            clutter=(read.clutter[0], read.clutter[1]),
            marks=tuple(read.marks),
            origin=read.origin and Origin(*read.origin),
            mirror=read.mirror and Mirror(read.mirror[0], (*read.mirror[1],), (*read.mirror[2],)),
        )

    def __hash__(self) -> int:
        return hash((tuple(sorted(self.sites)), self.edit, self.steps))
