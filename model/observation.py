"""`observe`, the function with which a model states its likelihood, eq. (2) of the paper.

The likelihood is a mixture over parts. NumPyro needs one distribution per observed site, so the
mixture is factorised by the chain rule: the word (`Words`) or descriptor (`Descriptors`), then the
position given that (`Positions`), then each mark given everything before it (`Marks`).
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray
from numpyro.distributions import constraints

from sharedparts.model.appearances import (
    Appearance,
    DescriptorFamilies,
    DescriptorFamily,
    WordTable,
    descriptor_family_of,
)
from sharedparts.model.corpus import Corpus, appearances_at, check_has_words
from sharedparts.model.distributions import RowCategorical
from sharedparts.model.marks import Mark
from sharedparts.model.mixture import Mixture, spans
from sharedparts.model.numerics import streams
from sharedparts.model.numerics.precision import safe_log
from sharedparts.model.numerics.variates import pick_by_totals
from sharedparts.model.position_families import PositionFamily, position_family_of, unexpanded
from sharedparts.model.rows import Owner, Rows, joined

Stated = TypeVar("Stated")


@dataclass(frozen=True)
class PerCategory(Generic[Stated]):
    """An argument of `observe` whose first batch axis runs over categories rather than images."""

    value: Stated


Family: TypeAlias = dist.Distribution | PerCategory[dist.Distribution]
Families: TypeAlias = Family | Sequence[Family] | PerCategory[Sequence[dist.Distribution]]


def per_category(value: Stated) -> PerCategory[Stated]:
    """Tell `observe` that an argument has the batch shape (category, part).

    This has the same effect as indexing the argument by `corpus.category_index`, but avoids
    making one copy per image.

    Args:
        value: An array of weights, a distribution or a list of distributions.

    Returns:
        A wrapper to pass to `observe` in place of `value`.

    Example:
        Inside a model whose `part_weights` have one row per category::

            observe(corpus, per_category(part_weights), dist.Categorical(word_probs))
    """
    return PerCategory(value)


def observe(
    corpus: Corpus,
    weights: ArrayLike | PerCategory[ArrayLike],
    appearance: Families,
    place: Families | None = None,
    *,
    marks: Mapping[str, Families] | None = None,
) -> None:
    """State a model's likelihood: every feature is drawn from a mixture of parts.

    This is eq. (2) of the paper. Each feature chooses a part according to `weights`, and then
    draws its word and its position from that part's distributions. Call this function once inside
    a NumPyro model. It returns nothing, but records the observed sites `word` (or `descriptor`)
    and `position`, with the assignments to parts summed out.

    The weights and each distribution have the batch shape (part,) or (image, part). Wrap an
    argument in `per_category` if its batch shape is (category, part). To give different parts
    different families, pass a list of distributions. They are concatenated along the part axis,
    and one with no batch shape counts as a single part.

    >>> from sharedparts.model import simulate
    >>> def two_fixed_parts(corpus):
    ...     weights = numpyro.sample("weights", dist.Dirichlet(jnp.ones(2)))
    ...     words = dist.Categorical(logits=jnp.zeros(corpus.num_words))
    ...     observe(corpus, weights, words, dist.Normal(jnp.eye(2), 0.5).to_event(1))
    >>> seeded = numpyro.handlers.seed(two_fixed_parts, 0)
    >>> list(numpyro.handlers.trace(seeded).get_trace(simulate()[0]))
    ['weights', 'feature', 'word', 'position']

    Args:
        corpus: The corpus that was passed to the model.
        weights: The probabilities of the parts, or numbers proportional to them.
        appearance: Each part's distribution over words, or over vectors if the model observes
            descriptors.
        place: Each part's position distribution. With None, positions are not modelled.
        marks: Each part's distribution over a scalar mark, for any of the corpus's marks, by name.
            Each mark becomes an observed site of that name, and missing values are integrated out.
            A text mark needs a Categorical over its levels in `corpus.mark_levels`.
    """
    weights, owner = _unwrapped(weights, "image")
    weights = jnp.asarray(weights, float)
    _check_rows("weights", weights.shape, owner, corpus, lowest_rank=1)
    num_parts = weights.shape[-1]
    categories, images = jnp.asarray(corpus.category_index), jnp.asarray(corpus.image_index)
    position_families = (
        [] if place is None else _pieces("place", place, (corpus.num_axes,), num_parts, corpus)
    )
    mixture = Mixture(
        categories,
        Rows.of(weights, owner, (num_parts,)),
        _appearance_of(appearance, num_parts, corpus),
        tuple(position_family_of(*piece) for piece in position_families),
        tuple(_mark_of(*pair, num_parts, corpus) for pair in (marks or {}).items()),
    )
    with numpyro.plate("feature", corpus.num_features):
        first = (Descriptors if mixture.descriptor_families else Words)(mixture, images)
        site, earlier = mixture.appearance.site, jnp.zeros((corpus.num_features, 0))
        appearances = jnp.asarray(numpyro.sample(site, first, obs=appearances_at(corpus, site)))
        if position_families:
            earlier = numpyro.sample(
                "position", Positions(first, appearances), obs=corpus.positions
            )
        for number, name in enumerate(marks or {}):
            given = Marks(first, appearances, jnp.asarray(earlier), number)
            earlier = given.followed_by(numpyro.sample(name, given, obs=corpus.mark_values[name]))


class Words(RowCategorical):
    """The marginal distribution of each feature's word, p(w) = Σ_z θ(z) φ_z(w).

    It also carries the whole `mixture`, so that code which inspects a model's trace can find it.
    """

    pytree_data_fields = ("mixture", "images")

    def __init__(self, mixture: Mixture, images: Int[Array, " feature"]) -> None:
        self.mixture, self.images = mixture, images
        assert isinstance(mixture.appearance, WordTable)
        shares, probs = mixture.shares().by_image(mixture.categories), mixture.appearance.probs
        if probs.owner == "all":
            table = shares @ probs.values[0]
        else:
            table = (shares[:, None] @ probs.by_image(mixture.categories))[:, 0]
        super().__init__(table, images * (len(table) > 1))

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        return safe_log(self.table[self.rows, value])


class Descriptors(dist.Distribution):
    """The marginal distribution of each descriptor: the parts' appearances, mixed by θ."""

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}  # type: ignore[misc]
    support = constraints.real_vector
    pytree_data_fields = ("mixture", "images")

    def __init__(self, mixture: Mixture, images: Int[Array, " feature"]) -> None:
        self.mixture, self.images = mixture, images
        super().__init__(
            images.shape, event_shape=mixture.descriptor_families[0].loc.values.shape[-1:]
        )

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        without_positions = dataclasses.replace(self.mixture, position_families=(), marks=())
        of_all = jnp.vectorize(without_positions.log_likelihoods, signature="(n,k),(n),(n)->(n)")
        return of_all(value, self.images, self.images)

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Array:
        mixture = self.mixture
        images = jnp.broadcast_to(self.images, sample_shape + self.batch_shape)

        def log_weights(image: Array) -> Array:
            return safe_log(mixture.weights.at(image, mixture.categories[image]))

        drawn = _sampled(key, mixture, mixture.descriptor_families, log_weights, images.ravel())
        return drawn.reshape(self.shape(sample_shape))


class Positions(dist.Distribution):
    """The distribution p(x | w): the parts' position distributions, mixed by p(z | w).

    `first` is the distribution of the words or descriptors, and `appearances` holds their values.
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}  # type: ignore[misc]
    support = constraints.real_vector
    pytree_data_fields = ("first", "appearances")

    def __init__(self, first: Words | Descriptors, appearances: Array) -> None:
        self.first, self.appearances = first, appearances
        num_axes = first.mixture.position_families[0].loc.values.shape[-1]
        super().__init__(batch_shape=first.batch_shape, event_shape=(num_axes,))

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        return _log_likelihoods(self.first, self.appearances, value, 0) - self.first.log_prob(
            self.appearances
        )

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Array:
        first, mixture = self.first, self.first.mixture
        appearances = jnp.broadcast_to(self.appearances, first.shape(sample_shape))
        images = jnp.broadcast_to(first.images, sample_shape + self.batch_shape)
        given = appearances.reshape(-1, *first.event_shape), images.ravel()
        drawn = _sampled(
            key, mixture, mixture.position_families, mixture.appearance_log_joints(), *given
        )
        return drawn.reshape(self.shape(sample_shape))


class Marks(dist.Distribution):
    """The distribution of one mark, given the word, the position and the preceding marks.

    `earlier` holds each feature's position and preceding marks, and `number` is this mark's index.
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}  # type: ignore[misc]
    support = constraints.real
    pytree_data_fields = ("first", "appearances", "earlier")
    pytree_aux_fields = ("number",)  # type: ignore[assignment]

    def __init__(
        self, first: Words | Descriptors, appearances: Array, earlier: Array, number: int
    ) -> None:
        self.first, self.appearances, self.earlier, self.number = (
            first,
            appearances,
            earlier,
            number,
        )
        super().__init__(batch_shape=first.batch_shape)

    @property
    def mark(self) -> Mark:
        return self.first.mixture.marks[self.number]

    def followed_by(self, value: ArrayLike) -> Array:
        """Append this mark's values to `earlier` as a last column."""
        column = jnp.asarray(value, float)[..., None]
        earlier = jnp.broadcast_to(self.earlier, (*column.shape[:-1], self.earlier.shape[-1]))
        return jnp.concatenate([earlier, column], axis=-1)

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        after = _log_likelihoods(
            self.first, self.appearances, self.followed_by(value), self.number + 1
        )
        return after - _log_likelihoods(self.first, self.appearances, self.earlier, self.number)

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Array:
        first, shape = self.first, self.shape(sample_shape)
        images = jnp.broadcast_to(first.images, shape).ravel()
        appearances = jnp.broadcast_to(self.appearances, first.shape(sample_shape))
        earlier = self.followed_by(jnp.zeros(shape)).reshape(len(images), -1)[:, :-1]
        given = appearances.reshape(-1, *first.event_shape), earlier, images
        before = dataclasses.replace(first.mixture, marks=first.mixture.marks[: self.number])
        return _sampled(key, before, [self.mark], before.log_joints(), *given).reshape(shape)


def _log_likelihoods(
    first: Words | Descriptors, appearances: Array, points: Any, num_marks: int
) -> Array:
    """Return the log density of each feature's word, position and first `num_marks` marks."""
    mixture = dataclasses.replace(first.mixture, marks=first.mixture.marks[:num_marks])
    signature = f"{'(n,k)' if first.event_shape else '(n)'},(n,d),(n)->(n)"
    return jnp.vectorize(mixture.log_likelihoods, signature=signature)(
        appearances, points, first.images
    )


def _sampled(
    key: PRNGKeyArray,
    mixture: Mixture,
    families: Sequence[PositionFamily | DescriptorFamily | Mark],
    log_weights: Callable[..., Array],
    *given: Array,
) -> Array:
    """Sample a part for each feature, and then a value from that part's distribution.

    `given` holds the per-feature arguments of `log_weights`. The last must be the image indices.
    """

    def of_feature(feature: tuple[Array, ...]) -> Array:
        draw_key, image = feature[1], feature[-1]
        part = pick_by_totals(jax.nn.softmax(log_weights(*feature[2:])), feature[0])
        owners, covered = (image, mixture.categories[image]), list(spans(families))
        draws = [family.sample(draw_key, *owners, part - span.start) for family, span in covered]
        return jnp.select([part < span.stop for _, span in covered], draws)

    # Pad to a whole number of batches, because a shorter last batch would be compiled separately.
    count = len(given[-1])
    size = min(count, 4096)
    features = [jnp.pad(x, [(0, -count % max(size, 1))] + [(0, 0)] * (x.ndim - 1)) for x in given]
    part_key, draw_key = streams.split(key)
    random_inputs = (
        streams.uniform(part_key, features[-1].shape),
        streams.split(draw_key, len(features[-1])),
    )
    return jax.lax.map(of_feature, (*random_inputs, *features), batch_size=size or None)[:count]


def _appearance_of(stated: Families, num_parts: int, corpus: Corpus) -> Appearance:
    first = _unwrapped(stated, "image")[0]
    first = _unwrapped(first[0], "image")[0] if isinstance(first, Sequence) else first
    if getattr(first, "event_shape", ()):
        pieces = _pieces("appearance", stated, (corpus.descriptor_size,), num_parts, corpus)
        return DescriptorFamilies(tuple(descriptor_family_of(*piece) for piece in pieces))
    check_has_words(corpus)
    tables = [
        Rows.of(_word_probs(family, corpus.num_words), rows, (count, corpus.num_words))
        for family, rows, count in _pieces("appearance", stated, (), num_parts, corpus)
    ]
    return WordTable(joined(tables, jnp.asarray(corpus.category_index)))


def _mark_of(name: str, stated: Families, num_parts: int, corpus: Corpus) -> Mark:
    if name not in corpus.mark_values:
        raise ValueError(
            f"observe was given the mark {name!r}, but the corpus has no such mark (it has "
            f"{[*corpus.mark_values] or 'none'}). Add it with the argument marks of "
            "Corpus.from_frame or Corpus.from_arrays."
        )
    pieces = _pieces(f"mark {name!r}", stated, (), num_parts, corpus)
    mark, levels = (
        Mark.of(name, pieces, jnp.asarray(corpus.category_index)),
        corpus.mark_levels.get(name),
    )
    if levels is not None and (not mark.table or mark.table.values.shape[-1] != len(levels)):
        raise ValueError(
            f"The mark {name!r} has the {len(levels)} levels {list(levels)}, so its distribution "
            f"must be a Categorical with {len(levels)} probabilities per part."
        )
    return mark


def _unwrapped(stated: Stated | PerCategory[Stated], owner: Owner) -> tuple[Stated, Owner]:
    return (stated.value, "category") if isinstance(stated, PerCategory) else (stated, owner)


def _check_rows(
    name: str, shape: tuple[int, ...], owner: Owner, corpus: Corpus, lowest_rank: int = 0
) -> None:
    count = corpus.num_categories if owner == "category" else corpus.num_images
    if not lowest_rank <= len(shape) <= 2 or shape[:-1] not in [(), (1,), (count,)]:
        raise ValueError(
            f"observe's {name} has the batch shape {shape}, but there are {corpus.num_images} "
            f"images and {corpus.num_categories} categories. The batch shape must be (part,) or "
            "(image, part). If it is (category, part), wrap the argument in per_category(...)."
        )


def _pieces(
    name: str, stated: Families, event_shape: tuple[int, ...], num_parts: int, corpus: Corpus
) -> list[tuple[dist.Distribution, Owner, int]]:
    """Validate an argument of `observe`, and split it into its distributions.

    Each comes with what its first batch axis runs over (see `Rows`) and its number of parts.
    """
    stated, outer = _unwrapped(stated, "image")
    pieces = []
    for piece in stated if isinstance(stated, Sequence) else [stated]:
        family, owner = _unwrapped(piece, outer)
        if not isinstance(family, dist.Distribution) or family.event_shape != event_shape:
            raise ValueError(
                f"observe's {name} must be a NumPyro distribution with the event shape "
                f"{event_shape}, not {getattr(family, 'event_shape', type(family).__name__)}."
                + " Use .to_event(1) to join a vector's entries."
                * bool(event_shape)
            )
        _check_rows(name, family.batch_shape, owner, corpus)
        pieces.append((family, owner, family.batch_shape[-1] if family.batch_shape else 1))
    if len(pieces) == 1 and pieces[0][2] == 1:
        return [(*pieces[0][:2], num_parts)]
    if (total := sum(count for _, _, count in pieces)) != num_parts:
        raise ValueError(
            f"observe's {name} has {total} parts, but its weights have {num_parts}. The last batch "
            "axis runs over the parts, so give it the same length in both."
        )
    return pieces


def _word_probs(family: dist.Distribution, num_words: int) -> Array:
    """Tabulate the probability of every word, along a new last axis."""
    base = unexpanded(family)
    if type(base) in (dist.CategoricalProbs, dist.CategoricalLogits):
        if (size := base.probs.shape[-1]) != num_words:
            raise ValueError(
                f"observe's appearance has {size} words, but the corpus {num_words}. Give each "
                "part one probability per word, taking the number of words from corpus.num_words."
            )
        return base.probs
    if not family.support.is_discrete:
        raise ValueError(
            "observe's appearance must be a distribution over whole numbers (words) or over "
            "vectors (descriptors), but it is a continuous distribution over scalars. Use a "
            "Categorical for words, or .to_event(1) for descriptors."
        )
    words = jnp.arange(num_words).reshape(-1, *[1] * len(base.batch_shape))
    return jnp.moveaxis(jnp.where(base.support(words), jnp.exp(base.log_prob(words)), 0), 0, -1)
