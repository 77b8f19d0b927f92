"""Simulating replicated data from the model, for the predictive checks."""

import jax
import numpy as np
from numpyro.infer import Predictive

from sharedparts.inference.posterior.datatree import sites_in
from sharedparts.model import Corpus
from sharedparts.model.call import Draw, ModelCall
from sharedparts.model.corpus import with_features, with_scales_of
from sharedparts.model.numerics.compilation import compiled
from sharedparts.model.numerics.graphs import Traced
from sharedparts.model.numerics.precision import precision
from sharedparts.model.numerics.trees import take
from sharedparts.plots.canvas import MissingModelError
from sharedparts.runs.results import Results

_FEATURES_PER_CATEGORY = 4000


def spaced_draws(results: Results, chain: int, count: int) -> Draw:
    """Return `count` evenly spaced draws of a chain, with repeats if it has fewer."""
    spaced = np.linspace(0, results.posterior["posterior"].sizes["draw"] - 1, count)
    draws = sites_in(results.posterior, results.structure)
    return take(
        {x: draws[x] for x in results.structure.latent}, (chain, spaced.round().astype(int))
    )


def replicated(
    results: Results, categories: list[int], draws: Draw, *sites: str
) -> tuple[Corpus, Draw]:
    """Subsample the training features, and simulate the named sites for them at each draw."""
    if results.task.model is None:
        raise MissingModelError(
            "Replicated data needs your own model, which is not saved with the run. Pass it "
            "again: load(path, model=...)."
        )
    call, scope = results.task.call(), results.structure.scope
    images = np.bincount(call.corpus.category_index, minlength=call.corpus.num_categories)
    most = _FEATURES_PER_CATEGORY // max(images[categories].max(), 1) + 1
    corpus = call.corpus.subsample(features_per_image=most)
    # The images of other categories must stay, since the draws have sites for them.
    is_shown = np.isin(corpus.category_index, categories)[corpus.image_index]
    corpus = with_features(corpus, is_shown | (np.diff(corpus.image_index, prepend=-1) > 0))
    with precision(results.float64):
        made = simulated(call, corpus, draws, [scope + site for site in sites])
    return corpus, {site: made[scope + site] for site in sites}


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
