"""Choosing a step for each site of an edited model.

A wrong guess about conjugacy costs speed and never exactness, since every proposal is tested.
"""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from sharedparts.inference.density import Terms, by_row, total
from sharedparts.inference.gibbs.moves.conjugate_proposals import propose
from sharedparts.inference.gibbs.moves.walks import location_scale_family
from sharedparts.inference.problem import Problem
from sharedparts.inference.reading.outline import LIKELIHOOD, Outline, family_of
from sharedparts.inference.reading.provenance import dependence
from sharedparts.inference.reading.symmetry import find_sizes
from sharedparts.inference.statistics import Statistics
from sharedparts.inference.sweep import State
from sharedparts.model.call import Draw, ModelCall, plates_of
from sharedparts.model.probing import alike, probe, probing, run_once
from sharedparts.model.structure import Step, Structure

_MOST_WALKING = 3  # A random walk is too slow for more entries.
_MOST_IN_A_CHEAP_BLOCK = 8


def with_steps(call: ModelCall, structure: Structure) -> Structure:
    """The structure with the blocked sampler's plan, if the model needs one and allows it."""
    if structure.conjugate or structure.steps or not structure.has_estimates:
        return structure
    with probing(call) as call:
        return dataclasses.replace(structure, steps=tuple(_Planner(call, structure).steps()))


class _Planner:
    def __init__(self, call: ModelCall, structure: Structure) -> None:
        self.outline, self.structure = Outline.of(call), structure
        self.problem, self.plates = Problem(call, structure), plates_of(self.outline.trace)
        self.probes = [probe(call, seed, spread) for seed, spread in enumerate([0.4, 1.0])]
        self.assignments = _possible_assignments(self.problem, self.probes[0])
        self.statistics = _statistics(self.problem, self.probes[0], self.assignments)

        def terms(values: Draw, problem: Problem, z: jax.Array, statistics: Statistics) -> Terms:
            return problem.log_terms(values, z, statistics)

        given = self.problem, self.assignments, self.statistics
        found = dependence(terms, self.probes[0], *given)
        self.sources = {term: each.sources for term, each in found.items()}

    def steps(self) -> Iterator[Step]:
        kinds = {name: self.structure.sites[name].kind for name in self.structure.latent}
        for name in (name for name, kind in kinds.items() if kind == "discrete"):
            site, count = self.outline.trace[name], self.problem.corpus.num_images
            finite = site["fn"].has_enumerate_support and self.probes[0][name].size == count
            possible = finite and self._independent((name,), "image")
            yield Step("discrete" if possible else "none", (name,), self._terms((name,)), "image")

        continuous = [name for name, kind in kinds.items() if kind == "continuous"]
        conjugate = self._conjugate_steps(continuous)
        dirichlets = [step for step in conjugate if step.kind == "dirichlet"]
        yield from conjugate
        others = [name for name in continuous if (name,) not in (step.sites for step in conjugate)]
        yield from self._walks(others, conjugate)
        for sites in self._groups(others):
            terms = self._terms(sites)
            integrated: list[Step] = []
            for child in dirichlets:
                below = {*child.terms} - {*child.sites}
                taken = {*terms}.union(*(step.terms for step in integrated))
                if child.sites[0] in terms and not below & taken:
                    integrated.append(child)
            plate, children = self._plate(sites), tuple(step.sites[0] for step in integrated)
            yield Step("gradient", sites, terms, plate, children, len(sites) > 1 and plate is None)
        for powers in find_sizes(self.outline, self.structure, others):
            sites = tuple(powers)
            yield Step("sizes", sites, self._terms(sites), powers=tuple(powers.values()))
        if origin := self.structure.origin:
            sites = tuple(name for name in origin[:3] if isinstance(name, str))
            yield Step("origin", sites, self._terms(sites))

    def _terms(self, sites: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(
            term for term, sources in self.sources.items() if sources & {*sites} or term in sites
        )

    def _conjugate_steps(self, names: list[str]) -> list[Step]:
        """Long normal vectors are first tried entry by entry, which is far cheaper."""
        candidates = tuple(
            Step(family, (name,), self._terms((name,)), self._plate((name,)), entrywise=is_long)
            for name in names
            if (family := family_of(site := self.outline.trace[name]))
            for is_long in [
                family == "normal" and sum(site["fn"].event_shape) > _MOST_IN_A_CHEAP_BLOCK
            ]
        )
        found = self._always_accepted(candidates)
        again = [x._replace(entrywise=False) for x in candidates if x.entrywise and x not in found]
        return found + (self._always_accepted(tuple(again)) if again else [])

    def _always_accepted(self, candidates: tuple[Step, ...]) -> list[Step]:
        """Those whose proposals would be accepted for certain, at two random states."""
        odds = [
            _log_odds(
                candidates,
                self.problem,
                State(values, self.assignments, self.statistics, None, {}, False),
            )
            for values in self.probes
        ]
        return [
            step
            for step, *both in zip(candidates, *odds, strict=True)
            if np.all(np.abs(both) < 1e-4)
        ]

    def _groups(self, names: list[str]) -> list[tuple[str, ...]]:
        """Sites that feed one parameter of the likelihood trade off, so they move together."""
        wiring, groups = self.outline.wiring(), [{name} for name in names]
        for wire in LIKELIHOOD:
            if feeding := {*names} & wiring[wire].sources:
                apart = [group for group in groups if not group & feeding]
                groups = [*apart, feeding.union(*(g for g in groups if g & feeding))]
        return [tuple(name for name in names if name in group) for group in groups]

    def _walks(self, names: list[str], conjugate: list[Step]) -> Iterator[Step]:
        """Each small site walks with the largest site that could hold it back."""
        size = {name: value.size for name, value in self.probes[0].items()}
        for name in (name for name in names if size[name] <= _MOST_WALKING):
            terms = {*self._terms((name,))} - {name}
            tied = [
                step._replace(kind="walk", sites=(name, *step.sites))
                for step in conjugate
                if step.kind == "normal" and terms & {*step.terms}
            ]
            tied += [
                Step("carry", (name, other), ())
                for other in names
                if other in terms and location_scale_family(self.outline.trace[other]["fn"])
            ]
            if step := max(tied, key=lambda step: size[step.sites[1]], default=None):
                yield step._replace(terms=self._terms(step.sites))

    def _plate(self, sites: tuple[str, ...]) -> str | None:
        return next((p for p in ("image", "part", "category") if self._independent(sites, p)), None)

    def _independent(self, sites: tuple[str, ...], plate: str) -> bool:
        """Whether changing some rows of the plate leaves the other rows' terms as they are."""
        axes = {
            name: axis
            for name in sites
            for axis, each in self.plates[name].items()
            if each == plate
        }
        if len(axes) < len(sites):
            return False
        (old, new), names = self.probes, self._terms(sites)
        count = old[sites[0]].shape[axes[sites[0]]]

        def totals(changed: np.ndarray, values: Draw) -> tuple[np.ndarray, float]:
            mixed = {
                name: np.moveaxis(
                    np.where(changed, *(np.moveaxis(x[name], axis, -1) for x in (values, old))),
                    -1,
                    axis,
                )
                for name, axis in axes.items()
            }
            terms = _all_terms(self.problem, old | mixed, self.assignments, self.statistics)
            return jax.device_get(
                _totals({name: terms[name] for name in names}, plate, self.problem)
            )

        if self.structure.sites[sites[0]].kind == "discrete":  # Every row must really change.
            low = old[sites[0]].min()
            high = max(old[sites[0]].max(), new[sites[0]].max(), old[sites[0]].min() + 1)
            new = {sites[0]: np.where(old[sites[0]] == low, high, low)}
        # NaN spreads through a coupling that a finite change might not set off, such as a clip.
        poisoned = {
            name: np.full_like(x, np.nan) if x.dtype.kind == "f" else x for name, x in new.items()
        }
        rows = np.arange(count)
        try:
            (before, total_before), (after, total_after) = (
                totals(rows < n, new) for n in (0, count)
            )
        except LookupError:
            return False
        if not (
            np.isfinite([total_before, total_after]).all()
            and alike(total_after - after.sum() + before.sum(), total_before)
        ):
            return False
        halves = [
            rows >> bit & 1 == side
            for bit in range(max(count - 1, 1).bit_length())
            for side in (0, 1)
        ]
        return all(
            alike(np.where(half, after, before), totals(half, new)[0])
            and alike(before[~half], totals(half, poisoned)[0][~half])
            for half in halves
        )


_statistics, _all_terms = run_once(Problem.statistics), run_once(Problem.log_terms)


@run_once(static_argnums=1)
def _totals(terms: Terms, plate: str, problem: Problem) -> tuple[jax.Array, jax.Array]:
    return by_row(terms, plate, problem.structure, problem.corpus), total(terms)


@run_once(static_argnums=0)
def _log_odds(steps: tuple[Step, ...], problem: Problem, state: State) -> list[jax.Array]:
    return [propose(step, jax.random.key(0), problem, state)[1] for step in steps]


@run_once
def _possible_assignments(problem: Problem, values: Draw) -> jax.Array:
    """Deal the parts out in turn, passing over any under which a feature is impossible."""
    corpus, mixture = problem.corpus, problem.mixture(values)
    log_joints, parts = mixture.log_joints(), jnp.arange(mixture.num_parts)

    def deal(feature: tuple[jax.Array, ...]) -> jax.Array:
        possible = log_joints(*feature[1:]) > -jnp.inf
        return jnp.where(possible, (feature[0] - parts) % len(parts), len(parts)).argmin()

    features = jnp.arange(corpus.num_features), *mixture.features(corpus)
    return jax.lax.map(deal, features, batch_size=1024).astype(jnp.int32)
