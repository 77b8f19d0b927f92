"""The NumPyro models, their priors, the corpus, and likelihoods of new images."""

from sharedparts.model.corpus import Corpus
from sharedparts.model.descriptor_model import descriptor_parts
from sharedparts.model.models import author_topic, lda, shared_parts, unshared_parts
from sharedparts.model.observation import observe, per_category
from sharedparts.model.priors import Priors
from sharedparts.model.scene_model import scene_parts
from sharedparts.model.scoring.likelihood import log_likelihood
from sharedparts.model.simulation import simulate
from sharedparts.model.table_model import varying_weights

__all__ = [
    "Corpus",
    "Priors",
    "author_topic",
    "descriptor_parts",
    "lda",
    "log_likelihood",
    "observe",
    "per_category",
    "scene_parts",
    "shared_parts",
    "simulate",
    "unshared_parts",
    "varying_weights",
]
