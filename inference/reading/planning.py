"""Choosing an update for each site, given the assignments.

A site gets a draw from its conditional wherever that has a closed form. The others get slice
sampling or Hamiltonian Monte Carlo, together with moves along the ridges that the model has.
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

# Slice sampling moves along one direction per sweep, which is too slow for a larger site.
_LARGEST_HYPERPARAMETER = 3
# The collapsed samplers integrate out the first three kinds, so those must be redrawn first.
_ORDER = "dirichlet", "beta", "normal-inverse-wishart", "inverse-wishart", "normal"


class Planner:
    """Plans a Gibbs sweep, by choosing the `Step` that updates each of a model's sites."""

    def __init__(self, problem: Problem, outline: Outline) -> None:
        self.problem, self.outline, self.sites = problem, outline, problem.program.sites
        self.closed_forms = ClosedForms(problem, outline)
        self.terms = {name: {name, *outline.changed_by(name)} for name in problem.program.latent}

    def steps(self, held: Collection[str] = ()) -> Iterator[Step]:
        """Yield the steps in the order of a sweep. Sites that are in `held` are not updated."""
        program = self.problem.program
        discrete, continuous = (
            [name for name in program.of_kind(kind) if name not in held]
            for kind in ("discrete", "continuous")
        )
        for name, site in ((name, self.sites[name]) for name in discrete):
            is_finite = site.options is not None and site.value.size == len(program.corpus)
            possible = is_finite and self._independent((name,), "image")
            yield Step(
                "discrete" if possible else "none", (name,), self._terms(name), plate="image"
            )

        found = {name: self.closed_forms.step(name, self._terms(name)) for name in continuous}
        single = [step for step in found.values() if step]
        others = [name for name, step in found.items() if step is None]
        rescalings = find_rescalings(self.problem, others) if others and not held else []
        origin = () if held else (self.problem.structure.origin or ())[:3]
        groups = self._groups(others, {*origin}.union(*rescalings))
        remaining = [self._general_step(sites, single) for sites in groups]
        # After a site has been integrated out its value is stale, so redraw it before any other
        # step.
        children = dict.fromkeys(step.integrated for step in remaining if step.integrated)
        for integrated in children:
            yield from (step for step in remaining if step.integrated == integrated)
            yield from integrated
        draws = [step for step in self._joined(single) if not any(step in x for x in children)]
        yield from sorted(draws, key=lambda step: _ORDER.index(step.kind))
        yield from self._funnel_steps(others, single)
        yield from (step for step in remaining if not step.integrated)
        if held:
            return
        for powers in rescalings:
            yield Step("rescaling", tuple(powers), self._terms(*powers), powers=(*powers.values(),))
        if self.problem.structure.origin:
            yield from self._shifts()

    def _terms(self, *sites: str) -> tuple[str, ...]:
        return tuple(sorted(set().union(*(self.terms[name] for name in sites))))

    def _joined(self, steps: list[Step]) -> list[Step]:
        """Merge each pair of normal and inverse-Wishart steps that can be drawn jointly."""
        for cov in [step for step in steps if step.kind == "inverse-wishart"]:
            for mean in [step for step in steps if step.kind == "normal"]:
                if joint := self.closed_forms.joint_step(mean, cov):
                    steps = [joint if step == cov else step for step in steps if step != mean]
                    break
        return steps

    def _groups(self, names: list[str], on_ridges: set[Any]) -> list[tuple[str, ...]]:
        """Group the sites that enter the same parameter of the likelihood, to update them jointly.

        Such sites trade off against each other. However, a joint update needs many more leapfrog
        steps than one that goes row by row, so there are two exceptions. An image's site stays
        separate if it is in `on_ridges`, because another move already follows that ridge. A scalar
        stays separate if it enters a family whose parameters cannot be told apart, as degrees of
        freedom might.
        """
        groups, program = [{name} for name in names], self.problem.program
        if program.recording.mixture is None:
            return [(name,) for name in names]
        opaque = program.sources(
            [x for x in program.mixture.position_families if isinstance(x, AnyFamily)]
        )
        alone = {x for x in opaque & {*names} if self.sites[x].value.size == 1}
        alone |= on_ridges & program.image_sites.keys()
        for sources in likelihood_sources(program).values():
            if feeding := {*names} & sources - alone:
                apart = [group for group in groups if not group & feeding]
                groups = [*apart, feeding.union(*(g for g in groups if g & feeding))]
        return [tuple(name for name in names if name in group) for group in groups]

    def _general_step(self, sites: tuple[str, ...], closed: list[Step]) -> Step:
        """Choose slice sampling for a scalar, and Hamiltonian Monte Carlo for anything larger.

        A hyperparameter mixes very slowly given its Dirichlet sites, so those are integrated out.
        """
        integrated: tuple[Step, ...] = ()
        taken = {*(terms := self._terms(*sites))}
        for child in (step for step in closed if step.kind in ("dirichlet", "beta")):
            if child.sites[0] in terms and not ({*child.terms} - {*child.sites}) & taken:
                integrated, taken = (*integrated, child), taken | {*child.terms}
        if sum(self.sites[name].value.size for name in sites) == 1:
            return Step("slice", sites, terms, integrated=integrated)
        plates = (x for x in ("image", "part", "category") if self._independent(sites, x, fewest=2))
        plate = next(plates, None)
        return Step("hmc", sites, terms, 0, plate, integrated, len(sites) > 1 and plate is None)

    def _funnel_steps(self, names: list[str], closed: list[Step]) -> Iterator[Step]:
        """Update each small site jointly with the largest that depends on it, to avoid a funnel."""
        for name in (x for x in names if self.sites[x].value.size <= _LARGEST_HYPERPARAMETER):
            terms = self.terms[name] - {name}
            candidates = [
                Step("marginal slice", (name, *step.sites), (), integrated=(step,))
                for step in closed
                if step.kind == "normal" and terms & {*step.terms}
            ]
            candidates += [
                Step("non-centred slice", (name, other), ())
                for other in names
                if other in terms and self.sites[other].location_scale
            ]
            if step := max(
                candidates, key=lambda x: self.sites[x.sites[1]].value.size, default=None
            ):
                yield step._replace(terms=self._terms(*step.sites))

    def _shifts(self) -> Iterator[Step]:
        """Yield the shift of the origin, and that of a category if its conditional is normal."""
        problem, corpus, origin = self.problem, self.problem.corpus, self.problem.structure.origin
        assert origin is not None

        def of_origin(values: Draw) -> Draw:
            return origin_path(problem, values)(values["<shift>"])

        def of_category(values: Draw) -> Draw:
            given = values["<shift>"], values["<shares>"], values["<chosen>"]
            return category_shifted(values, origin, *given, jnp.asarray(corpus.category_index))

        yield self._shift_step("origin", of_origin)
        if origin.categories and corpus.num_categories > 1 and not problem.structure.unshared:
            yield from (x for x in [self._shift_step("category shift", of_category)] if x.block)

    def _shift_step(self, kind: Any, path: Callable[[Draw], Draw]) -> Step:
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
        sites = tuple(x for x in (problem.structure.origin or ())[:3] if isinstance(x, str))
        return Step(kind, sites, terms, size * is_normal)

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
        # Any two rows differ in some bit, and so fall in different halves at least once.
        for bit in range(max(count - 1, 1).bit_length()):
            for half in (np.arange(count) >> bit & 1 == side for side in (0, 1)):
                for term, changed in self.outline.changed_by_rows(axes, half).items():
                    if not np.append(half, False)[self._rows(term, plate, changed)].all():
                        return False
        return True

    def _rows(self, term: str, plate: str, cells: np.ndarray) -> np.ndarray:
        """Return the row of the plate that each masked entry of a term belongs to, or −1."""
        index = dict(zip(self.outline.plates(term), np.nonzero(np.atleast_1d(cells)), strict=False))
        structure = self.problem.structure
        if plate == "part" and "component" in index:
            parts = index["component"] - structure.clutter[0]
            return np.where((parts >= 0) & (parts < structure.num_parts), parts, -1)
        if plate == "category" and plate not in index and "image" in index:
            return np.asarray(self.problem.corpus.category_index)[index["image"]]
        return index.get(plate, np.array([-1]))
