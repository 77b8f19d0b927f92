"""The NumPyro models, their priors, the corpus, and likelihoods of new images."""

from sharedparts.model.corpus import Corpus
from sharedparts.model.models import author_topic, lda, shared_parts, unshared_parts
from sharedparts.model.priors import Priors
