"""`Program`: a model traced into a JAX graph, from which everything about the model is read.

The model function runs only while JAX traces it, and never inside compiled code. The graph takes
the model's numerical constants as arguments, so models that differ only in those constants share
their compiled code.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from sharedparts.model.corpus import Corpus
from sharedparts.model.frames import Columns
from sharedparts.model.mixture import Mixture
from sharedparts.model.numerics.compilation import caching_everything, compiled, run_rarely
from sharedparts.model.numerics.graphs import Node, Traced, evaluate, sources_of
from sharedparts.model.numerics.trees import Tree, take
from sharedparts.model.provenance import Provenance
from sharedparts.model.tracing import Draw, Recording, SiteRecord, prior_values, record

__all__ = ["CATEGORY", "OTHER_DATA", "Draw", "Program", "at_each_draw", "mixture_at"]

# The names by which `Program.sources` reports a dependence on the corpus. Its `SCALES` are
# not reported, because they are constants of the fit.
CATEGORY, OTHER_DATA = "<category>", "<data>"
_OTHER_FIELDS = (
    *("words", "descriptors", "positions", "mark_values"),
    *("image_index", "offsets", "covariates"),
)
_BATCH, _WORTH_OPTIMISING = 8, 3e7


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Program:
    """A traced function from the sites' values to a `Recording`, together with its corpus.

    The properties `sites` and `mixture` hold symbolic nodes of the graph, which have shapes but no
    values. Use `at` to evaluate them.
    """

    traced: Traced
    corpus: Corpus

    @classmethod
    def of(cls, model: Callable[[Corpus], object], corpus: Corpus) -> Program:
        """Trace a model on a corpus."""
        # Names are static, so a change in them would force a compilation. The model may read them
        # while it is traced, but the program does not keep them.
        named, corpus = _names_in(corpus), _without_names(corpus)

        def with_names(corpus: Corpus) -> object:
            return model(dataclasses.replace(corpus, **named))

        # JAX remembers an array's float32 copy by identity, even once float64 is turned on.
        corpus = jax.tree.map(lambda x: x.view() if isinstance(x, np.ndarray) else x, corpus)
        try:
            with caching_everything():  # NumPyro compiles its checks of constant arguments.
                like = jax.eval_shape(partial(prior_values, with_names), corpus)
                like = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in like.items()}
                traced = Traced.of(
                    partial(record, with_names), corpus, like, np.zeros(2, np.uint32)
                )
            return cls(traced, corpus)
        except KeyError as error:
            raise ValueError(
                f"The model raised a KeyError for {error}. If that is a covariate, add it with "
                "Corpus.with_covariates (this corpus has "
                f"{[*corpus.covariates] or 'no covariates'})."
            ) from error
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
            raise ValueError(
                "The model uses NumPy, or Python's `if`, on the corpus or on a site's value. "
                "These are traced JAX arrays while the model runs, so use jax.numpy instead, with "
                "jnp.where in place of `if`. To index a NumPy array of your own by them, first "
                "convert it with jnp.asarray."
            ) from error

    @property
    def recording(self) -> Recording:
        return self.traced.graph.outputs

    @property
    def sites(self) -> dict[str, SiteRecord]:
        """Every site, in the model's order."""
        return {name: self.recording.sites[name] for name in self.recording.order}

    @property
    def mixture(self) -> Mixture:
        assert self.recording.mixture is not None
        return self.recording.mixture

    def of_kind(self, *kinds: str) -> dict[str, SiteRecord]:
        return {name: site for name, site in self.sites.items() if site.facts.kind in kinds}

    @property
    def latent(self) -> dict[str, SiteRecord]:
        return self.of_kind("continuous", "discrete")

    @property
    def priors(self) -> dict[str, SiteRecord]:
        """The latent and observed sites, except those that `observe` records."""
        return self.of_kind("continuous", "discrete", "observed")

    @property
    def image_sites(self) -> dict[str, int]:
        """The `priors` that are in the plate "image", each with the index of that plate's axis."""
        plates = {name: site.facts.plates for name, site in self.priors.items()}
        return {name: each.index("image") for name, each in plates.items() if "image" in each}

    def sources(self, nodes: Any) -> set[str]:
        """Name the nodes' inputs: sites, and `CATEGORY` or `OTHER_DATA` for the corpus."""
        (corpus, values, _), found = self.traced.graph.inputs, sources_of(nodes)
        data = {
            CATEGORY: corpus.category_index,
            OTHER_DATA: [getattr(corpus, x) for x in _OTHER_FIELDS],
        }
        return {name for name, x in (values | data).items() if found & {*jax.tree.leaves(x)}}

    def depends_on(self, nodes: Any, field: str) -> bool:
        """Whether some nodes are computed from this field of the corpus."""
        return bool(
            sources_of(nodes) & {*jax.tree.leaves(getattr(self.traced.graph.inputs[0], field))}
        )

    def used_columns(self) -> set[str]:
        """Name the marks and covariates on which the model's density depends."""
        corpus = self.traced.graph.inputs[0]
        found = sources_of([site.log_prob for site in self.sites.values()])
        return {name for name, x in (corpus.mark_values | corpus.covariates).items() if x in found}

    def lookups(self) -> list[tuple[Node, list[int]]]:
        """Find array indices computed from covariates alone, with their largest valid values."""
        found = []
        for primitive, params, inputs, _ in self.traced.graph.equations:
            if primitive.name == "gather" and params["mode"].name != "CLIP":
                axes, sizes = params["dimension_numbers"].start_index_map, params["slice_sizes"]
                found += [(inputs[1], [inputs[0].shape[axis] - sizes[axis] for axis in axes])]
            elif primitive.name == "dynamic_slice":
                rooms = np.subtract(inputs[0].shape, params["slice_sizes"])
                found += [(index, [room]) for index, room in zip(inputs[1:], rooms, strict=True)]
        return [
            x
            for x in found
            if self.depends_on(x[0], "covariates") and self.sources(x[0]) == {OTHER_DATA}
        ]

    def check_lookups(self) -> None:
        """Raise an error if a covariate indexes out of bounds, which JAX would silently clip."""
        for node, largest in self.lookups():
            if (
                outside := (index := np.asarray(self.at()(node)))[(index < 0) | (index > largest)]
            ).size:
                covariates = self.traced.graph.inputs[0].covariates
                name = next(name for name, x in covariates.items() if x in node.sources)
                raise ValueError(
                    f"The model looks up row {outside[0]} by the covariate {name!r}, in an array "
                    f"whose last row is {max(largest)}. Number the covariate's values from 0, and "
                    "give the array a row for each value."
                )

    def at(
        self, values: Mapping[str, Any] = {}, free: Mapping[str, Any] = {}, key: Array | None = None
    ) -> Callable[[Any], Any]:
        """Give the sites values, so that parts of the program can be evaluated.

        Args:
            values: The values of some sites.
            free: The unconstrained coordinates of some continuous sites. These take precedence over
                `values`.
            key: A random key. If it is given, any remaining site that has a `prior_draw` is sampled
                from its prior. All other sites take their `default`.

        Returns:
            A function that evaluates any pytree of nodes, such as `mixture`, computing only what
            those nodes need. Call it within the same `jit` or loop body in which it was made.
        """
        corpus, inputs, key_node = self.traced.graph.inputs
        names, known = {node: name for name, node in inputs.items()}, self.traced.constants()
        data = dict(zip(jax.tree.leaves(corpus), jax.tree.leaves(self.corpus), strict=True))

        def input_value(node: Node) -> Any:
            if node not in names:
                return key if node is key_node else data[node]
            name, site = names[node], self.recording.sites[names[node]]
            if name in free:
                return values_of(site.transform)(free[name])
            if name in values:
                return values[name]
            return values_of(
                site.default if key is None or site.prior_draw is None else site.prior_draw
            )

        def values_of(nodes: Any) -> Any:
            return evaluate(nodes, known, lambda node: jnp.asarray(input_value(node), node.dtype))

        return values_of

    def values(
        self, values: Mapping[str, Any] = {}, free: Mapping[str, Any] = {}, *kinds: str
    ) -> Draw:
        """The value of every latent site, or of every site of these kinds, as `at` sets them."""
        sites = self.of_kind(*kinds) if kinds else self.latent
        return self.at(values, free)({name: site.value for name, site in sites.items()})

    def with_deterministic(self, draw: Draw) -> Draw:
        return draw | self.values(draw, {}, "deterministic")

    def coordinates(self, draw: Draw) -> Draw:
        """Transform each continuous site to unconstrained coordinates."""
        found, values_of = {}, self.at(draw)
        for name, site in self.of_kind("continuous").items():
            inverse, value = values_of(site.transform).inv, values_of(site.value)
            # Tracing the transform replaces its Cholesky factorisation with one that avoids LAPACK.
            is_matrix = site.facts.support == "positive definite"
            found[name] = (Traced.of(inverse, value) if is_matrix else inverse)(value)
        return found

    def log_jacobians(self, values_of: Callable[[Any], Any], free: Draw) -> Draw:
        """Return the log Jacobian of each unconstrained site's transform, per batch entry."""
        sites = {name: self.recording.sites[name] for name in free}
        return {
            name: values_of(site.transform)
            .log_abs_det_jacobian(free[name], values_of(site.value))
            .reshape(*site.log_prob.shape, -1)
            .sum(axis=-1)
            for name, site in sites.items()
        }


def _names_in(corpus: Corpus) -> dict[str, Any]:
    return {name: getattr(corpus, name) for name in ("provenance", "categories", "levels")}


def _without_names(corpus: Corpus) -> Corpus:
    """Replace every name by its number. A table stays a table."""
    names, columns = tuple(map(str, range(len(corpus)))), corpus.columns and Columns()
    return dataclasses.replace(
        corpus,
        provenance=Provenance(names, columns=columns),
        categories=tuple(range(corpus.num_categories)),
        levels=tuple((name, tuple(range(len(levels)))) for name, levels in corpus.levels),
    )


@run_rarely
def mixture_at(program: Program, draw: Draw) -> Mixture:
    """Evaluate the mixture that the model passes to `observe`, at this draw."""
    return program.at(draw)(program.mixture)


def at_each_draw(
    function: Callable[..., Any], draws: Draw, rank: int, *shared: Any, work: int = 0
) -> Any:
    """Apply `function(*shared, draw)` along the first `rank` axes of the draws.

    The draws are processed in batches of a fixed size, so that any number of draws uses the same
    compiled code. If one draw takes much `work`, in features × parts, that code is optimised.
    """
    leading, shared = np.shape(next(iter(draws.values())))[:rank], jax.device_put(shared)
    count, draws = math.prod(leading), jax.device_get(draws)
    batches = np.arange(count + -count % _BATCH).clip(max=count - 1).reshape(-1, _BATCH)
    indices = (np.unravel_index(batch, leading or 1) for batch in batches)
    draws = draws if rank else take(draws, None)
    run = _at_each_optimised if work * count > _WORTH_OPTIMISING else _at_each_rarely
    found = [jax.device_get(run(function, shared, take(draws, x))) for x in indices]
    return jax.tree.map(
        lambda *x: np.concatenate(x)[:count].reshape(leading + x[0].shape[1:]), *found
    )


def _at_each(function: Callable[..., Tree], shared: tuple[Any, ...], draws: Draw) -> Tree:
    return jax.lax.map(partial(function, *shared), draws)


_at_each_rarely, _at_each_optimised = run_rarely(_at_each, (0,)), compiled(_at_each, (0,), small=0)
