from sharedparts.model.corpus import Corpus
