"""The one description of a model that every other module is handed."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import jax


class Site(NamedTuple):
    """A site that is not observed. `dims` names its axes, such as "category" and "part"."""

    kind: Literal["continuous", "discrete", "deterministic"]
    dims: tuple[str, ...]


class Origin(NamedTuple):
    """The sites μ, ζ and r that trade off: a shift added to the first is taken from the others.

    `free` says that this changes neither the likelihood nor the density of any image's sites.
    """

    parts: str
    categories: str | None
    images: str | None
    free: bool


class Mirror(NamedTuple):
    """Toggling the site `flip` of every image, and reflecting these sites in x, changes nothing."""

    flip: str
    points: tuple[str, ...]
    matrices: tuple[str, ...]

    @property
    def sites(self) -> tuple[str, ...]:
        return self.flip, *self.points, *self.matrices


class Step(NamedTuple):
    """How a Gibbs sweep updates some sites, given the assignments.

    Attributes:
        kind: The update. The first five are draws from a closed-form conditional, and "none" says
            that no update is known.
        terms: The terms of the log density that change with the sites.
        block: How many consecutive entries of a normal site are drawn jointly. For a shift of the
            origin, zero says that its conditional is not normal.
        plate: The plate, if any, whose rows are independent given the other sites.
        integrated: The closed-form steps of sites that are integrated out for this one.
        ridge: Whether the sites feed one parameter of the likelihood, and so may trade off.
        powers: How each site grows with the first, in a joint rescaling.
    """

    kind: Literal[
        "dirichlet",
        "beta",
        "normal-inverse-wishart",
        "inverse-wishart",
        "normal",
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

    @property
    def integrated_phrase(self) -> str:
        """The end of the move's name."""
        names = " and ".join(step.sites[0] for step in self.integrated)
        return names and f", with {names} integrated out"


@jax.tree_util.register_static
@dataclass(frozen=True)
class Structure:
    """What a model is, apart from its numbers. `inference.reading` makes one from the function.

    Attributes:
        num_parts: The size of the plate "part".
        clutter: How many further parts stand before and after those.
        unshared: Whether each category has parts of its own.
        weights_by_image: Whether θ belongs to the image, as in LDA.
        observes: Whether the model calls `observe`, so that its likelihood can be read from it.
        appearance: Which of the corpus's words and descriptors it observes, as the site's name.
        marks: The corpus's marks that it observes, in order.
        scope: What `handlers.scope` puts before that name and `position`.
        has_mixture: Whether its likelihood is a known mixture, so that features can be assigned.
        tempered: Whether `handlers.scale` weighs the features. That changes the fit, so that no
            Gibbs sampler is right for it, but not the density of a new image.
        roles: The site that plays each of the paper's parameters, such as "part_cov". Empty for an
            edit around `observe`. A role whose site is not in `sites` is held fixed.
        edit: Where the model first departs from the paper's conjugate form. None if it does not.
        scoring: How a new image is scored: by eq. (14), by the training images of LDA, by
            integrating the model's own image sites out, or not at all, for the reason `obstacle`.
        uses_category: Whether that score depends on the category.
        images_move: Whether an image's own sites move its parts, as r does.
        relabels: Whether renumbering the parts leaves the density as it is.
        steps: The updates that follow the assignments in a sweep, in order.
    """

    sites: dict[str, Site]
    num_parts: int
    clutter: tuple[int, int] = (0, 0)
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
        return self.edit is None

    @property
    def has_parameters(self) -> bool:
        """Whether its draws can be shown as the paper's `Parameters`."""
        return self.observes or bool(self.roles)

    @property
    def has_estimates(self) -> bool:
        """Whether the sites' conditionals given z are known, from which Θ̂ is made."""
        return self.conjugate or (self.observes and self.has_mixture and not self.tempered)

    @property
    def latent(self) -> list[str]:
        return [name for name, site in self.sites.items() if site.kind != "deterministic"]

    @property
    def image_sites(self) -> list[str]:
        return [name for name in self.latent if "image" in self.sites[name].dims]

    @property
    def dims(self) -> dict[str, tuple[str, ...]]:
        return {name: site.dims for name, site in self.sites.items()}

    @property
    def part_span(self) -> slice:
        """The parts that are not clutter, among all that `observe` was given."""
        return slice(self.clutter[0], self.clutter[0] + self.num_parts)

    @property
    def frame_sites(self) -> set[str]:
        """Those that change when the origin and the reflection are fixed."""
        moved = *(self.origin or ())[:3], *(self.mirror.sites if self.mirror else ())
        return {name for name in moved if isinstance(name, str)}

    def samples(self, role: str) -> bool:
        """Whether the model has this one of the paper's parameters, and does not hold it fixed."""
        return self.roles.get(role) in self.sites

    def to_json(self) -> str:
        """Without the steps, which are the sampler's business."""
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
