"""Simulating replicated data from the model, for the predictive checks."""

from collections.abc import Iterator

import jax
import numpy as np
from numpyro import handlers
from numpyro.infer import Predictive

from sharedparts.inference.posterior.datatree import sites_in
from sharedparts.model import Corpus
from sharedparts.model.call import Draw, ModelCall
from sharedparts.model.corpus import with_features, with_scales_of
from sharedparts.model.numerics.compilation import compiled
from sharedparts.model.numerics.graphs import Traced
from sharedparts.model.numerics.precision import precision
from sharedparts.model.numerics.trees import take
from sharedparts.runs.results import Results

_WITHOUT_SITES = 100


def spaced_draws(results: Results, chain: int, count: int) -> Draw:
    """Return `count` evenly spaced draws of a chain, with repeats if it has fewer."""
    spaced = np.linspace(0, results.posterior["posterior"].sizes["draw"] - 1, count)
    draws = sites_in(results.posterior, results.structure)
    return take(
        {x: draws[x] for x in results.structure.latent}, (chain, spaced.round().astype(int))
    )


def replicated(
    results: Results, categories: list[int], draws: Draw, *sites: str
) -> tuple[Corpus, Iterator[Draw]]:
    """Return all the features of some categories, and their replicates one draw at a time."""
    call, scope = results.task.call(), results.structure.scope
    # The images of other categories must stay, since the draws have sites for them.
    is_shown = np.isin(call.corpus.category_index, categories)[call.corpus.image_index]
    corpus = with_features(
        call.corpus, is_shown | (np.diff(call.corpus.image_index, prepend=-1) > 0)
    )
    blank = with_scales_of(call.corpus, corpus.without_observations())

    def predict(corpus: Corpus, draw: Draw, key: jax.Array) -> Draw:
        model = handlers.substitute(handlers.seed(call.run_on, key), draw)
        trace = handlers.trace(model).get_trace(corpus)
        return {site: trace[scope + site]["value"] for site in sites}

    def replicates() -> Iterator[Draw]:
        with precision(results.float64):
            traced = Traced.of(predict, blank, take(draws, 0), np.zeros(2, np.uint32))
        for number in range(len(next(iter(draws.values()), range(_WITHOUT_SITES)))):
            with precision(results.float64):
                made = _evaluated(
                    traced, blank, take(draws, number), np.array([0, number], np.uint32)
                )
            yield jax.device_get(made)

    return corpus, replicates()


def simulated(
    call: ModelCall, corpus: Corpus, draws: Draw, sites: list[str], count: int | None = None
) -> Draw:
    """Simulate the named sites for a corpus. Sites missing from `draws` come from the prior."""
    blank = with_scales_of(call.corpus, corpus.without_observations())

    def predict(corpus: Corpus, draws: Draw) -> Draw:
        predictive = Predictive(call.run_on, draws or None, num_samples=count, return_sites=sites)
        return predictive(jax.random.key(0), corpus)

    return jax.device_get(_evaluated(Traced.of(predict, blank, draws), blank, draws))


_evaluated = compiled(Traced.__call__)
