"""`log_likelihood`, which scores new images under draws that the user holds."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import ArrayLike, Float

from sharedparts.model.call import Model
from sharedparts.model.corpus import SCALES, Corpus
from sharedparts.model.numerics.precision import float64_is_on, precision
from sharedparts.model.numerics.trees import take
from sharedparts.model.parameters import Parameters
from sharedparts.model.program import at_each_draw
from sharedparts.model.scoring.new_images import call_for, one_image_program
from sharedparts.model.scoring.planar import planar_parameters
from sharedparts.model.scoring.replicates import pooled
from sharedparts.model.scoring.scorer import Scorer, averaged, every_category, scoring_of
from sharedparts.model.scoring.stock import Method, score_states
from sharedparts.model.structure import Structure


def log_likelihood(
    corpus: Corpus,
    estimates: Mapping[str, ArrayLike],
    *,
    method: Method = "integral",
    model: Model | None = None,
    train: Corpus | None = None,
    **model_kwargs: object,
) -> Float[np.ndarray, "image category"]:
    """Compute log p(words, positions | category) for every image and every category.

    The likelihood under each set of parameters is eq. (14) of the paper. If there are several
    sets, their likelihoods are averaged before the logarithm is taken, as in eq. (13).

    Args:
        corpus: The images to score. Their labels, if any, are not used.
        estimates: The values of the model's sites, such as point estimates Θ̂ or
            `mcmc.get_samples()`. Give one value per site, or several along a leading axis.
        method: How to treat an image's reference position r. "integral" integrates r out against
            its prior, by importance sampling around each mode. "plug-in" is the paper's method,
            which evaluates eq. (12) at the best r and ignores the prior density of r.
        model: The model function. Its sites in the plate "image" are integrated out. It may be
            None if the sites have the names and the meaning that they have in `shared_parts`.
        train: The training corpus. It is needed if the likelihood uses that corpus's centre or
            spread, as `descriptor_parts` does.
        **model_kwargs: The model's arguments, as in the fit. You can leave out `num_parts`, which
            is read from the estimates.

    Returns:
        An array of log likelihoods in nats, with shape (image, category).

    Example:
        Classify new images by their most likely category::

            scores = log_likelihood(test, mcmc.get_samples())
            predicted = [train.categories[i] for i in scores.argmax(axis=1)]
    """
    sites = {name: np.asarray(value) for name, value in estimates.items()}
    if model is None:
        if model_kwargs:
            raise TypeError(f"The argument {next(iter(model_kwargs))!r} needs model= too.")
        states = Parameters.of_stock_sites(sites)
        states = take(states, None) if states.part_weights.ndim == 2 else states
        choices = every_category(corpus, states.part_weights.shape[1])
        return pooled(averaged(score_states(corpus, states, choices, method)[0]))

    call, draws = call_for(model, corpus if train is None else train, sites, model_kwargs)
    program, (scoring, obstacle) = call.program, scoring_of(call)
    used = program.mixture, [program.sites[name].log_prob for name in program.image_sites]
    if train is None and not obstacle and any(program.depends_on(used, x) for x in SCALES):
        raise ValueError(
            "This model's likelihood uses corpus.spread, corpus.centre or corpus.descriptor_scale, "
            "which would be those of the images being scored. Pass the training corpus as train=."
        )
    states = Parameters()
    if scoring == "stock":
        with precision(float64_is_on() or corpus.needs_float64()):
            states = at_each_draw(planar_parameters, draws, 1, one_image_program(call))
    structure = Structure({}, 0, scoring=scoring, obstacle=obstacle)
    scorer = Scorer(structure, call.corpus, draws, states, lambda: call)
    return pooled(scorer.replicates(corpus, method))
