"""Choosing an update for each site, given the assignments.

A site gets a draw from its conditional wherever that has a closed form. The others get slice
sampling or Hamiltonian Monte Carlo, together with moves along the ridges that the model has.

A *term* is one factor of the joint density: a site's prior, which has the name of its site, or one
piece of the likelihood. The planner learns which terms depend on which sites from an `Outline`.
That evaluates the terms at random points in modular arithmetic, where a change is never confused
with rounding error.

The order of the steps follows one rule. A site that has been integrated out has a stale value, and
must be redrawn before any step is conditional on it.
"""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from sharedparts.inference.problem import Problem
from sharedparts.inference.reading.closed_forms import ClosedForms
from sharedparts.inference.reading.outline import Outline, likelihood_sources
from sharedparts.inference.reading.symmetry import find_rescalings
from sharedparts.inference.symmetries import category_shifted, origin_path
from sharedparts.model.call import Draw
from sharedparts.model.numerics.identities import Expression, random_residues
from sharedparts.model.position_families import AnyFamily
from sharedparts.model.structure import Step

# A site gets an extra move against a funnel only if it has at most this many entries. That move
# follows one random direction per sweep, which would achieve little for a larger site.
_LARGEST_FUNNEL_SITE = 3
# The order of the conjugate draws. The collapsed samplers begin a sweep by drawing the assignments
# with the Dirichlet and inverse-Wishart sites integrated out. Those sites therefore come before the
# normal ones, whose conditionals depend on them. Only the steps of Dirichlet concentrations can
# come earlier in such a sweep (see `conjugate_structure`), and they integrate their Dirichlet sites
# out.
_ORDER = "dirichlet", "beta", "normal-inverse-wishart", "inverse-wishart", "normal"
_OVERRELAXED = "dirichlet", "normal-inverse-wishart", "inverse-wishart"


class Planner:
    """Plans a Gibbs sweep, by choosing the `Step` that updates each of a model's sites."""

    def __init__(self, problem: Problem, outline: Outline) -> None:
        self.problem, self.outline, self.sites = problem, outline, problem.program.sites
        self.closed_forms = ClosedForms(problem, outline)
        self.terms = {name: {name, *outline.changed_by(name)} for name in problem.program.latent}

    def steps(self, held: Collection[str] = ()) -> Iterator[Step]:
        """Yield the steps in the order of a sweep. Sites that are in `held` are not updated.

        A sweep has six phases:

        1. Discrete sites.
        2. Hyperparameters whose Dirichlet sites are integrated out, and then those sites.
        3. The other draws from a closed-form conditional.
        4. Extra moves of small sites, against funnels.
        5. The other sites that have no closed-form conditional.
        6. Moves along the model's ridges: joint rescalings, and shifts of the origin.
        """
        program, origin = self.problem.program, self.problem.structure.origin
        discrete, continuous = (
            [name for name in program.of_kind(kind) if name not in held]
            for kind in ("discrete", "continuous")
        )
        yield from map(self._discrete_step, discrete)

        closed_forms = {x: self.closed_forms.step(x, self._terms(x)) for x in continuous}
        conjugate = [step for step in closed_forms.values() if step]
        non_conjugate = [name for name, step in closed_forms.items() if step is None]
        # A move along a ridge changes several sites, so it is left out if any site is held.
        rescalings = (
            find_rescalings(self.problem, non_conjugate) if non_conjugate and not held else []
        )
        have_own_move = set(origin.sites if origin and not held else ()).union(*rescalings)
        general = [
            self._general_step(x, conjugate) for x in self._groups(non_conjugate, have_own_move)
        ]

        # Redraw the sites that a step integrates out straight after it, while they are stale.
        redrawn: list[Step] = []
        for integrated in dict.fromkeys(step.integrated for step in general if step.integrated):
            yield from (step for step in general if step.integrated == integrated)
            yield from integrated
            redrawn += integrated
        draws = [step for step in self._joined(conjugate) if step not in redrawn]
        # On a table, the slowest directions are those between overlapping parts. An urn is stale
        # after the assignments have been drawn, so it has no value to reflect.
        if self.problem.corpus.columns and not held:
            draws = [x._replace(overrelaxed=x.kind in _OVERRELAXED and not x.is_urn) for x in draws]
        yield from sorted(draws, key=lambda step: _ORDER.index(step.kind))
        yield from self._funnel_steps(non_conjugate, conjugate)
        yield from (step for step in general if not step.integrated)
        for powers in rescalings:
            yield Step("rescaling", tuple(powers), self._terms(*powers), powers=(*powers.values(),))
        if origin and not held:
            yield from self._shifts()

    def _discrete_step(self, name: str) -> Step:
        """Plan to draw a discrete site by enumerating its values, if that is possible.

        The site must have one value per image, from a finite set, that affects only that image.
        """
        site, num_images = self.sites[name], self.problem.corpus.num_images
        can_enumerate = site.options is not None and site.value.size == num_images
        is_possible = can_enumerate and self._independent((name,), "image")
        return Step(
            "discrete" if is_possible else "none", (name,), self._terms(name), plate="image"
        )

    def _terms(self, *sites: str) -> tuple[str, ...]:
        """Return the names of the terms that depend on any of these sites."""
        return tuple(sorted(set().union(*(self.terms[name] for name in sites))))

    def _joined(self, steps: list[Step]) -> list[Step]:
        """Merge each pair of normal and inverse-Wishart steps that can be drawn jointly."""
        for cov in [step for step in steps if step.kind == "inverse-wishart"]:
            for mean in [step for step in steps if step.kind == "normal"]:
                if joint := self.closed_forms.joint_step(mean, cov):
                    steps = [joint if step == cov else step for step in steps if step != mean]
                    break
        return steps

    def _groups(self, names: list[str], have_own_move: set[str]) -> list[tuple[str, ...]]:
        """Group the sites that enter the same parameter of the likelihood, to update them jointly.

        Such sites trade off against each other. In `Normal(offset + scale * mean, sd)`, for
        example, the sites `offset`, `scale` and `mean` form one group, and `sd` forms another.

        A joint update is expensive, so two kinds of site are left out of their group. One is a site
        with a value per image that is in `have_own_move`, because a rescaling or a shift already
        moves it together with the others. The other is a scalar parameter of a position
        distribution that is neither Gaussian nor Student-t (an `AnyFamily`). The planner cannot see
        which of that distribution's parameters it feeds, but a scalar usually sets only the shape.
        """
        groups, program = [{name} for name in names], self.problem.program
        if program.recording.mixture is None:
            return [(name,) for name in names]
        of_other_families = program.sources(
            [x for x in program.mixture.position_families if isinstance(x, AnyFamily)]
        )
        alone = {x for x in of_other_families & {*names} if self.sites[x].value.size == 1}
        alone |= have_own_move & program.image_sites.keys()
        for sources in likelihood_sources(program).values():
            if feeding := {*names} & sources - alone:
                apart = [group for group in groups if not group & feeding]
                groups = [*apart, feeding.union(*(g for g in groups if g & feeding))]
        return [tuple(name for name in names if name in group) for group in groups]

    def _general_step(self, sites: tuple[str, ...], conjugate: list[Step]) -> Step:
        """Choose slice sampling for a scalar, and Hamiltonian Monte Carlo for anything larger.

        A hyperparameter mixes very slowly given its Dirichlet sites, so those are integrated out.
        """
        integrated: tuple[Step, ...] = ()
        terms = self._terms(*sites)
        involved = set(terms)
        for child in (step for step in conjugate if step.kind in ("dirichlet", "beta")):
            # The integral has a closed form only if the terms that supply the child's counts depend
            # neither on these sites nor on another child that is integrated out.
            count_terms = {*child.terms} - {*child.sites}
            if child.sites[0] in terms and not count_terms & involved:
                integrated, involved = (*integrated, child), involved | {*child.terms}
        urns = [x.sites[0] for x in integrated if x.is_urn and len(sites) == 1]
        if urns and self.closed_forms.has_table_counts(sites[0], terms, urns[0]):
            return Step("tables", sites, terms, integrated=integrated)
        if sum(self.sites[name].value.size for name in sites) == 1:
            return Step("slice", sites, terms, integrated=integrated)
        plates = (x for x in ("image", "part", "category") if self._independent(sites, x, fewest=2))
        plate = next(plates, None)
        has_ridge = len(sites) > 1 and plate is None
        return Step("hmc", sites, terms, plate=plate, integrated=integrated, ridge=has_ridge)

    def _funnel_steps(self, names: list[str], conjugate: list[Step]) -> Iterator[Step]:
        """Update each small site jointly with a large site that it governs, to avoid a funnel.

        The partner is either a conjugate normal site that shares a term with it, or a site whose
        prior's location or scale depends on it. The largest of these candidates is chosen.
        """
        for name in (x for x in names if self.sites[x].value.size <= _LARGEST_FUNNEL_SITE):
            terms = self.terms[name] - {name}
            candidates = [
                Step("marginal slice", (name, *step.sites), (), integrated=(step,))
                for step in conjugate
                if step.kind == "normal" and terms & {*step.terms}
            ]
            candidates += [
                Step("non-centred slice", (name, other), ())
                for other in names
                if name in self.problem.program.sources(self.sites[other].location_scale)
            ]
            if step := max(
                candidates, key=lambda x: self.sites[x.sites[1]].value.size, default=None
            ):
                yield step._replace(terms=self._terms(*step.sites))

    def _shifts(self) -> Iterator[Step]:
        """Yield the shift of the origin, and that of a category if its conditional is normal.

        A feature's mean position is μ + r, its part's mean plus its image's reference position.
        The first shift adds a vector c to every μ, and subtracts it from every r. The second does
        that for one category's r only, and moves each μ by c times the fraction of that part's
        features that are in the category.
        """
        problem, corpus, origin = self.problem, self.problem.corpus, self.problem.structure.origin
        assert origin is not None

        def of_origin(values: Draw) -> Draw:
            return origin_path(problem, values)(values["<shift>"])

        def of_category(values: Draw) -> Draw:
            given = values["<shift>"], values["<shares>"], values["<chosen>"]
            return category_shifted(values, origin, *given, jnp.asarray(corpus.category_index))

        yield self._shift_step("origin", of_origin)
        if origin.categories and corpus.num_categories > 1 and not problem.structure.unshared:
            step = self._shift_step("category shift", of_category)
            if step.block:  # A step has a block size only if its conditional is normal.
                yield step

    def _shift_step(self, kind: Any, path: Callable[[Draw], Draw]) -> Step:
        """Find the terms that a shift changes, and whether its conditional is normal.

        `path` maps the sites' values to their shifted values. It also reads three inputs, whose
        names are in angle brackets so that they cannot clash with a site's: the shift, the fraction
        of it by which each part moves, and an indicator of the category that moves. They are given
        random values, so the findings hold for whatever values they have during a sweep.
        """
        problem, outline, size = self.problem, self.outline, self.problem.corpus.num_axes
        shapes = {
            "<shift>": (problem.num_banks, size),
            "<shares>": (problem.num_parts,),
            "<chosen>": (problem.corpus.num_categories,),
        }
        inputs = {name: random_residues(shape, name) for name, shape in shapes.items()}
        moved = Expression(path, outline.like | inputs, outline.base | inputs)
        terms = tuple(sorted(outline.changed(moved())))
        is_normal = self.closed_forms.is_normal(
            lambda x: moved({"<shift>": x}), inputs["<shift>"], terms, size
        )
        assert problem.structure.origin is not None
        return Step(kind, problem.structure.origin.sites, terms, block=size if is_normal else 0)

    def _independent(self, sites: tuple[str, ...], plate: str, fewest: int = 1) -> bool:
        """Whether the plate's rows are conditionally independent for these sites.

        They are if every term that changes with a row belongs to that row.
        """
        axes = {
            name: axis for name, axis in self.outline.plate_axes(plate).items() if name in sites
        }
        if (
            len(axes) < len(sites)
            or (count := self.sites[sites[0]].value.shape[axes[sites[0]]]) < fewest
        ):
            return False
        # Change half of the rows at a time, and check that only those rows' terms change. The
        # halves are chosen by one bit of the row's index. Any two rows differ in some bit, so they
        # fall in different halves at least once.
        for bit in range(max(count - 1, 1).bit_length()):
            for half in (((np.arange(count) >> bit) & 1) == side for side in (0, 1)):
                for term, changed in self.outline.changed_by_rows(axes, half).items():
                    rows = self._rows(term, plate, changed)
                    if (rows < 0).any() or not half[rows].all():
                        return False
        return True

    def _rows(self, term: str, plate: str, cells: np.ndarray) -> np.ndarray:
        """Return the plate's row for each entry of a term that `cells` marks, or −1 for none."""
        index = dict(zip(self.outline.plates(term), np.nonzero(np.atleast_1d(cells)), strict=False))
        structure = self.problem.structure
        if plate == "part" and "component" in index:
            # The mixture's components are the parts, with any clutter before and after them.
            num_before, _ = structure.clutter
            parts = index["component"] - num_before
            return np.where((parts >= 0) & (parts < structure.num_parts), parts, -1)
        if plate == "category" and plate not in index and "image" in index:
            return np.asarray(self.problem.corpus.category_index)[index["image"]]
        return index.get(plate, np.array([-1]))
