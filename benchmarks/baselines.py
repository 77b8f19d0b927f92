"""Classifiers that see the same words as the model: naive Bayes and a spatial-pyramid SVM."""

import numpy as np
from scipy import sparse
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold, cross_val_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import MultinomialNB
from sklearn.svm import SVC


def mean_auc(truth, present, absent):
    """Of each category's own photos against the background's, by image × category scores."""
    pairs = [(present[truth == o, o], absent[:, o]) for o in set(truth)]
    return np.mean([roc_auc_score([1] * len(a) + [0] * len(b), np.r_[a, b]) for a, b in pairs])


def histograms(corpus, cells=1):
    """Word counts in each cell of a grid over the photo, image × (cell, word)."""
    sides = corpus.image_sizes / np.sqrt(corpus.image_sizes.prod(axis=1, keepdims=True))
    shares = corpus.positions / sides[corpus.image_index] + 0.5
    column, row = np.clip(shares * cells, 0, cells - 1).astype(int).T
    bins = (row * cells + column) * corpus.num_words + corpus.words
    shape = len(corpus), cells**2 * corpus.num_words
    return sparse.csr_array((np.ones(len(bins)), (corpus.image_index, bins)), shape)


def pyramid_kernel(first, second):
    """Histogram intersection over 1 × 1, 2 × 2 and 4 × 4 cells (Lazebnik, Schmid and Ponce)."""

    def pyramid(corpus):
        levels = [weight * histograms(corpus, n) for n, weight in [(1, 0.25), (2, 0.25), (4, 0.5)]]
        return (sparse.hstack(levels) / corpus.lengths[:, None]).tocsr()

    def intersections(image):
        shared = by_bin[image.indices]
        smaller = np.minimum(shared.data, np.repeat(image.data, np.diff(shared.indptr)))
        return np.bincount(shared.indices, smaller, len(second))

    images, by_bin = pyramid(first), pyramid(second).T.tocsr()
    return np.array([intersections(images[[index]]) for index in range(len(first))])


def naive_bayes(train, *corpora):
    """Log likelihoods, image × category, for each of the corpora."""
    fitted = MultinomialNB(fit_prior=False).fit(histograms(train), train.category_index)
    return [fitted.predict_joint_log_proba(histograms(corpus)) for corpus in corpora]


def pyramid_svm(train, *corpora):
    """One-against-rest decision values, with C chosen by cross-validation where there is room."""
    kernel, labels = pyramid_kernel(train, train), train.category_index

    def machine(cost):
        return OneVsRestClassifier(SVC(C=cost, kernel="precomputed"))

    def accuracy(cost):
        folds = StratifiedGroupKFold(3)  # A photo and its mirror image stay together.
        return cross_val_score(machine(cost), kernel, labels, groups=train.names, cv=folds).mean()

    enough = len(set(train.names)) >= 3 * train.num_categories
    fitted = machine(max([10, 100, 1], key=accuracy) if enough else 10).fit(kernel, labels)
    return [fitted.decision_function(pyramid_kernel(corpus, train)) for corpus in corpora]


def pyramid_detectors(train, *corpora):
    """Decision values of one SVM for each category against the last, which is the background."""
    kernel, labels = pyramid_kernel(train, train), train.category_index
    across = [pyramid_kernel(corpus, train) for corpus in corpora]

    def decisions(category):
        used = np.isin(labels, [category, labels.max()])
        machine = SVC(C=10, kernel="precomputed", class_weight="balanced")
        machine.fit(kernel[used][:, used], labels[used] == category)
        return [machine.decision_function(each[:, used]) for each in across]

    return [
        np.column_stack(each) for each in zip(*map(decisions, range(labels.max())), strict=True)
    ]
