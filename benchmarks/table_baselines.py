"""Other models of a table of points. Each returns log p(test group | category).

The mixtures and topic models get what the default model has: weights that differ between
categories, and between the groups of a category. `with_urns` adds both to any set of components.
"""

import logging

import numpy as np
import pandas as pd
from real_tables import held_out
from scipy.optimize import minimize_scalar
from scipy.stats import dirichlet_multinomial, multivariate_normal
from sklearn.mixture import BayesianGaussianMixture, GaussianMixture
from sklearn.neighbors import KernelDensity


def positions(frame):
    return frame[[axis for axis in "xyz" if axis in frame]].to_numpy(float)


def types(frame):
    return frame["type"].to_numpy() if "type" in frame else np.full(len(frame), "point")


def tuned(baseline, options, train):
    """The option that scores best on a third of the training groups, after a fit to the rest."""
    is_kept = pd.factorize(train["group"])[0] % 3 > 0
    fitting, checking = train[is_kept], train[~is_kept]
    checking = checking[np.isin(types(checking), types(fitting))]
    return max(options, key=lambda x: held_out(baseline(fitting, checking, x), checking)[0])


def with_urns(train, test, shares, log_densities):
    """Score groups whose weights have a Dirichlet distribution in each category.

    `shares` divides each training point among the components, and `log_densities` has each
    component's density at each test point. A test group's points are predicted in turn, from the
    expected counts of those before. That is a proper density.
    """
    counts = pd.DataFrame(shares).groupby([train["category"].values, train["group"].values]).sum()
    urns = []
    for _, own in counts.groupby(level=0):
        mean, whole = (own.sum() + 0.2).to_numpy(), own.to_numpy().round().astype(int)
        mean = mean / mean.sum()

        def loss(log_size, mean=mean, whole=whole):
            return -dirichlet_multinomial.logpmf(whole, np.exp(log_size) * mean, whole.sum(1)).sum()

        urns.append(mean * np.exp(minimize_scalar(loss, bounds=(0, 9)).x))
    scores = []
    for rows in test.reset_index().groupby("group", sort=False).groups.values():
        weights, total = np.array(urns), 0
        for own in log_densities[rows]:
            joint = weights / weights.sum(axis=1, keepdims=True) * np.exp(own - own.max())
            total += np.log(joint.sum(axis=1)) + own.max()
            weights += joint / joint.sum(axis=1, keepdims=True)
        scores.append(total)
    return np.array(scores)


def mixtures(train, test, points_per_component, kind=GaussianMixture, **settings):
    """One of scikit-learn's mixtures for each type, since they know nothing of types."""
    shares, log_densities = [], []
    for name in np.unique(types(train)):
        own, points = types(train) == name, positions(train)
        size = int(np.clip(own.sum() / points_per_component, 1, 200))
        fit = kind(n_components=size, reg_covar=0.05, random_state=0, **settings)
        fit.fit(points[own] if own.sum() > 3 else points)
        shares.append(own[:, None] * fit.predict_proba(points))
        gaussians = map(multivariate_normal, fit.means_, fit.covariances_)
        found = np.column_stack([each.logpdf(positions(test)) for each in gaussians])
        log_densities.append(np.where((types(test) == name)[:, None], found, -np.inf))
    return with_urns(train, test, np.hstack(shares), np.hstack(log_densities))


def bayesian_mixtures(train, test, points_per_component, **settings):
    # The default scale, the covariance of all the points, would blur small components.
    scale = np.cov(positions(train).T) / 20
    priors = {"covariance_prior": scale, "mean_precision_prior": 0.05}
    priors["weight_concentration_prior_type"] = "dirichlet_distribution"
    priors["weight_concentration_prior"] = 1.0
    return mixtures(train, test, points_per_component, BayesianGaussianMixture, **priors | settings)


def kernel_estimate(train, test, bandwidth):
    """A density per category and type. It borrows from the other categories, as 30 more points."""
    counts = pd.crosstab(types(train), train["category"].values)
    found = np.log((counts + 0.5) / (counts + 0.5).sum()).loc[types(test)].to_numpy().copy()
    for name in np.unique(types(test)):
        points, own = positions(test)[types(test) == name], train[types(train) == name]

        def density(rows, width=bandwidth, points=points):
            fit = KernelDensity(bandwidth=width, rtol=1e-3).fit(positions(rows))
            return np.exp(fit.score_samples(points))

        pooled = 0.99 * density(own) + 0.01 * density(own, 5 * bandwidth)
        for column, category in enumerate(counts.columns):
            rows = own[own["category"] == category]
            total = 30 * pooled + (len(rows) and len(rows) * density(rows))
            found[types(test) == name, column] += np.log(total / (len(rows) + 30))
    return pd.DataFrame(found).groupby(test["group"].values, sort=False).sum().to_numpy()


def with_types(train, test, shares, log_places):
    """Give components that have only positions the types of their training points."""
    counts = pd.DataFrame(shares).groupby(types(train)).sum() + 0.05
    of_types = np.log(counts / counts.sum()).loc[types(test)].to_numpy()
    return with_urns(train, test, shares, log_places + of_types)


def lda_on_a_grid(train, test, option):
    """tomotopy's LDA, whose words are pairs of a type and a cell."""
    import tomotopy

    side, num_topics = option
    both = pd.concat([train, test])
    cells = ((positions(both) - positions(both).min(axis=0)) // side).astype(int)
    codes = np.column_stack([pd.factorize(types(both))[0], cells])
    words = np.ravel_multi_index(codes.T, sizes := codes.max(axis=0) + 1)
    model, rows = (
        tomotopy.LDAModel(k=num_topics, seed=0),
        train.reset_index().groupby("group").groups,
    )
    for own in rows.values():
        model.add_doc(words[own].astype(str).tolist())
    model.train(500, workers=1)
    shares, counts = np.zeros((len(train), num_topics)), np.zeros((sizes.prod(), num_topics))
    for _ in range(20):
        model.train(10, workers=1)
        for own, document in zip(rows.values(), model.docs, strict=True):
            shares[own, np.array(document.topics)] += 1 / 20
    np.add.at(counts, words[: len(train)], shares)
    # Each topic is smoothed towards all the points, and a little towards every cell.
    pooled = counts.sum(axis=1, keepdims=True) + 0.03 * len(train) / len(counts)
    counts += 100 * pooled / pooled.sum()
    densities = counts / counts.sum(axis=0) / side ** cells.shape[1]
    return with_urns(train, test, shares, np.log(densities[words[len(train) :]]))


class GCLDA:
    """NiMARE's GC-LDA with one region per topic. A group's words are its types, or its category."""

    def __init__(self, train, num_topics):
        from nimare.annotate.gclda import GCLDAModel

        logging.getLogger("nimare").setLevel(logging.ERROR)
        points = train.assign(id=train["group"].astype(str))
        # It needs three axes. Noise with the variance of its prior makes the third one inert.
        variance = 50.0 if "z" in train else 5.0
        if "z" not in train:
            points["z"] = np.random.default_rng(0).normal(0, variance**0.5, len(train))
        words = pd.crosstab(points["id"], points["type" if "type" in train else "category"])
        shape = {"n_topics": num_topics, "n_regions": 1, "symmetric": False, "roi_size": variance}
        self.model, self.train = GCLDAModel(words, points[["id", *"xyz"]], **shape), train
        self.model._update_regions()

    def sweep(self, count):
        """Its own `fit` would also make a map of the brain for every topic."""
        for _ in range(count):
            self.model._update(loglikely_freq=10**9)

    def scores(self, test):
        topics, size = self.model.topics, positions(test).shape[1]
        shapes = topics["regions_mu"][:, 0, 0, :size], topics["regions_sigma"][:, 0, :size, :size]
        gaussians = list(map(multivariate_normal, *shapes))
        places = np.column_stack([each.logpdf(positions(test)) for each in gaussians])
        return with_types(
            self.train, test, np.eye(len(gaussians))[topics["peak_topic_idx"]], places
        )


def gclda(train, test, num_topics, num_sweeps=200):
    (model := GCLDA(train, num_topics)).sweep(num_sweeps)
    return model.scores(test)
