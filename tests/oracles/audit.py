"""Holding everything that the library claims about a generated model to plain NumPyro and SciPy.

`python tests/oracles/audit.py 300` audits that many models, and counts the refusals.
"""

import sys
import traceback
import warnings
from collections import Counter

import generated
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpyro.infer.util import compute_log_probs
from scipy import stats

from sharedparts.inference import BlockedGibbs, UnsupportedModelError
from sharedparts.inference.conditionals import collapsed_log_joint
from sharedparts.inference.density import total
from sharedparts.inference.gibbs.moves import dirichlet, gaussian
from sharedparts.inference.gibbs.moves.target import Target
from sharedparts.inference.posterior.datatree import named_dataset, variable_names
from sharedparts.inference.problem import read_problem
from sharedparts.inference.reading import read_structure
from sharedparts.inference.reading.summary import parameters_of
from sharedparts.inference.sweep import State
from sharedparts.inference.symmetries import mirrored, origin_path, reordered, shifted
from sharedparts.model.call import ModelCall
from sharedparts.model.numerics.compilation import compiler_options
from sharedparts.model.numerics.precision import in_current_precision
from sharedparts.model.numerics.trees import take
from sharedparts.model.parameters import Parameters
from sharedparts.model.scoring.replicates import log_mean_exp, standard_error
from sharedparts.model.scoring.scorer import Scorer

DRAWS = "dirichlet", "beta", "normal", "inverse-wishart", "normal-inverse-wishart"
BATCH = 512
UNOPTIMISED = {"compiler_options": compiler_options(optimised=False)}
# What the axes outside any plate really run over. An axis may always be left numbered.
MEANINGS = {
    **dict.fromkeys(["theta", "own", "popularity"], "part"),
    **dict.fromkeys(["phi", "first_words", "last_words"], "word"),
    **dict.fromkeys(["mean", "sd", "slope", "r_mean", "r", "raw"], "axis"),
    **dict.fromkeys(["cov", "r_cov"], "axis other_axis"),
    "mark_probs": "level",
}


def audit(recipe):
    """Raise an AssertionError at any wrong answer. Returns the kind of refusal, if there is one."""
    call = ModelCall(generated.with_observe(recipe), (generated.corpus_of(recipe),), {})
    try:
        structure, refusal = read_structure(call), None
    except UnsupportedModelError as error:
        if recipe.handler != "subsample" or "is subsampled" not in str(error):
            raise
        return "a subsampled plate"
    assert recipe.handler != "subsample"
    try:
        BlockedGibbs(call.model).check(structure)
    except UnsupportedModelError as error:
        refusal = _listed_refusal(recipe, str(error))
    with call.reading():
        case = _Case(recipe, call, structure)
        case.check_density()
        case.check_symmetries()
        case.check_axes()
        case.check_steps()
        if structure.conjugate and not case.problem.held:
            case.check_collapsed_density()
        if structure.scoring == "none":
            return refusal or _listed_refusal(recipe, structure.obstacle)
        case.check_score()
    return refusal


def _listed_refusal(recipe, message):
    """A refusal must name a site, and concern a model that the manual lists as unsupported."""
    assert "site '" in message, message
    listed = {
        "Gibbs sampling of tempered features": (recipe.handler == "tempered", "tempered"),
        "Gibbs sampling of a shared discrete site": (recipe.extra == "switch", "switch'"),
        "Gibbs sampling of a flip outside the plate 'image'": (
            recipe.image_plate != "image",
            "flip'",
        ),
        "scores with image sites outside the plate 'image'": (
            recipe.image_plate != "image" or recipe.extra == "summed",
            "plate 'image'",
        ),
    }
    found = [kind for kind, (applies, words) in listed.items() if applies and words in message]
    assert found, message
    return found[0]


class _Case:
    """One model at two random values of its sites. Each side is compiled once, to save time."""

    def __init__(self, recipe, call, structure):
        self.recipe, self.call, self.structure, self.corpus = recipe, call, structure, call.corpus
        self.problem, rng = read_problem(call, structure), np.random.default_rng(0)
        shapes = {name: site.value.shape for name, site in call.program.latent.items()}
        # Both sides get the very same numbers, as the library's precision holds them.
        self.values, self.others = jax.device_get(
            in_current_precision(
                [
                    {x: generated.random_value(recipe, x, n, rng) for x, n in shapes.items()}
                    for _ in "ab"
                ]
            )
        )
        count = structure.num_parts + sum(structure.clutter)
        z = rng.integers(count, size=self.corpus.num_features, dtype=np.int32)
        self.frames, self.plain_model = {}, generated.in_plain_numpyro(recipe, z)
        self.plain_batch = jax.jit(jax.vmap(self._plain_terms), **UNOPTIMISED)
        self.shift = recipe.unit * np.array([[0.4, -0.7], [0.2, 0.1]])[: self.problem.num_banks]
        self.changes = [self._changes(step) for step in structure.steps]
        claims = jax.jit(_claims, **UNOPTIMISED)(
            self.problem, self.values, z, self.changes, self.shift
        )
        self.claims = jax.tree.map(lambda x: np.asarray(x, float), claims)

    def _changes(self, step):
        """Other values for the step's sites, and the same for only the first row of its plate."""
        changes = {name: self.others[name] for name in step.sites}
        first_row = {name: np.array(self.values[name]) for name in changes}
        for name, value in first_row.items() if step.kind == "hmc" and step.plate else ():
            axis = self.problem.program.sites[name].facts.plates.index(step.plate)
            np.moveaxis(value, axis, 0)[0] = changes[name].take(0, axis)
        return changes, first_row

    def _plain_terms(self, values):
        with numpyro.validation_enabled(False):
            terms, trace = compute_log_probs(self.plain_model, (self.corpus,), {}, values, False)
        for name, site in trace.items():
            frames = sorted(site["cond_indep_stack"], key=lambda frame: frame.dim)
            self.frames[name] = [frame.name.split("/")[-1] for frame in frames]
        return terms

    def plain_terms(self, batch):
        values = {
            n: np.broadcast_to(batch.get(n, x), (BATCH, *x.shape)) for n, x in self.values.items()
        }
        with jax.enable_x64():
            found = jax.device_get(self.plain_batch(in_current_precision(values)))
        return {name.split("/")[-1]: x for name, x in found.items()}

    def plain(self, changes, without="assigned"):
        return sum(x[0].sum() for name, x in self.plain_terms(changes).items() if name != without)

    def gain(self, changes):
        """The change in the log density, given the assignments."""
        return self.plain(changes, "summed out") - self.plain({}, "summed out")

    def check_density(self):
        assert self.claims["summed out"] == _near(self.plain({}))
        if self.structure.has_estimates:
            assert self.claims["assigned"] == _near(self.plain({}, "summed out"))

    def check_symmetries(self):
        structure, values = self.structure, self.values
        if self.recipe.part_plate == "part":
            first = self.recipe.clutter in ("first", "both")
            assert structure.clutter == (first, self.recipe.clutter in ("last", "both"))
        if structure.relabels:
            order = np.roll(np.arange(structure.num_parts), 1)
            order = np.stack([order, order[::-1]]) if structure.unshared else order
            moved = reordered(values, order, structure.dims, structure.part_span)
            assert self.plain(moved) == _near(self.plain({}))
        if structure.mirror:
            moved = mirrored(values, structure.mirror, np.array(True))
            assert self.plain(moved) == _near(self.plain({}))
        if (origin := structure.origin) and origin.free:
            moved = shifted(values, origin, self.shift, self.corpus.category_index)
            before, after = self.plain_terms({}), self.plain_terms(moved)
            for name in before.keys() - {"mean", "r_mean"}:
                assert after[name][0] == _near(before[name][0]), name

    def check_axes(self):
        dims = self.structure.dims
        draws = {
            name: np.zeros((1, 1, *self.call.program.sites[name].value.shape)) for name in dims
        }
        posterior, keys = named_dataset(draws, dims, self.corpus), variable_names(dims)
        posterior.to_netcdf(engine="h5netcdf")
        derived = {"by category": "category", "by part": "part"}.get(self.recipe.derived, "")
        for name, key in keys.items():
            plates = self.frames[name]
            meanings = (MEANINGS | {"derived": derived}).get(name.split("/")[-1], "").split()
            found = posterior[key].dims[2:]
            for axis, (dim, truth) in enumerate(zip(found, plates + meanings, strict=True)):
                is_numbered = dim.endswith(f"_dim_{axis}")
                may_be_numbered = axis >= len(plates) or truth in ("chain", "axis")
                assert dim == truth or (is_numbered and may_be_numbered), (name, found)

    def log_conditional(self, step, claimed, changes):
        """SciPy's density of the sites, under the distribution that their move draws from."""
        x = np.asarray((values := self.values | changes)[step.sites[-1]], float)
        if step.kind in ("dirichlet", "beta"):
            x = np.stack([x, 1 - x], axis=-1) if step.kind == "beta" else x
            rows = zip(*(each.reshape(-1, x.shape[-1]) for each in (claimed, x)), strict=True)
            return sum(stats.dirichlet(a).logpdf(row / row.sum()) for a, row in rows)
        if step.kind == "normal":
            return _log_normal(x, *claimed)
        (centres, roots, (dof, scale)), covs, unit = (
            claimed,
            x.reshape(-1, 2, 2),
            self.recipe.unit**2,
        )
        dofs = np.broadcast_to(dof, x.shape[:-2]).ravel() - len(centres)
        cells = zip(dofs, scale.reshape(-1, 2, 2) / unit, covs / unit, strict=True)
        found = sum(stats.invwishart(float(n), s).logpdf(c) - 3 * np.log(unit) for n, s, c in cells)
        for mean, centre in centres.items():
            root = np.reshape(roots[mean], (-1, 1, 1)) * np.linalg.cholesky(covs)
            found += _log_normal(values[mean], np.reshape(centre, (-1, 2)), root)
        return found

    def check_steps(self):
        found = zip(self.structure.steps, self.claims["steps"], self.changes, strict=True)
        for step, claimed, changes in found:
            if step.kind in DRAWS:
                new, old = (self.log_conditional(step, claimed, x) for x in (changes[0], {}))
                assert new - old == _near(self.gain(changes[0])), step
            elif step.kind in ("origin", "category shift") and step.block:
                new, old = (_log_normal(x, *claimed[0]) for x in (self.shift, 0 * self.shift))
                assert new - old == _near(self.gain(claimed[1])), step
            elif claimed:
                self.check_target(step, *claimed[:2], (claimed[2], changes[1]))

    def check_target(self, step, gains, concentrations, changes):
        """The density that a slice or a Hamiltonian step aims at, and that of one row of it."""
        for number in (0, 1) if step.plate else (0,):
            expected = self.gain(changes[number])
            for child, each in zip(_integrated(step), concentrations, strict=True):
                new, old = (self.log_conditional(child, each[k], {}) for k in (number, 2))
                expected -= new - old
            assert (gains[0] if number else gains.sum()) == _near(expected), step

    def check_collapsed_density(self):
        """p(z, data) is p(z, data, parameters) over p(parameters | z, data)."""
        reference = self.structure.roles.get("reference")
        given = sum(
            self.log_conditional(step, claimed, {})
            for step, claimed in dict(
                zip(self.structure.steps, self.claims["steps"], strict=True)
            ).items()
            if step.kind in DRAWS and reference not in step.sites
        )
        assert self.claims["collapsed"] == _near(self.plain({}, "summed out") - given)

    def check_score(self, num_batches=30):
        """The first image as a new one, against importance sampling of its own sites."""
        structure, states, rng = self.structure, take(self.values, None), np.random.default_rng(1)
        parameters = (
            Parameters()
            if structure.scoring == "model"
            else parameters_of(self.call, structure, states)
        )
        scorer = Scorer(structure, self.corpus, states, parameters, lambda: self.call)
        replicates = scorer.replicates(self.corpus[0])[0, generated.LABELS[0]]
        own = [name for name, plates in self.frames.items() if self.recipe.image_plate in plates]
        weights = []
        for _ in range(num_batches):
            batch, log_proposal = {}, 0
            for name in self.values.keys() & own:
                value, log_density = self._proposal(name.split("/")[-1], rng)
                batch[name] = np.repeat(value[:, None], len(self.corpus), axis=1)
                log_proposal += log_density
            terms = self.plain_terms(batch)
            features = terms["summed out"][:, : generated.LENGTHS[0]].sum(axis=1)
            features *= 2 if self.recipe.handler == "tempered" else 1  # Scores are not tempered.
            weights.append(
                features + sum(terms[x.split("/")[-1]][:, 0] for x in own) - log_proposal
            )
        weights = np.concatenate(weights)
        error = np.hypot(standard_error(replicates), standard_error(weights))
        assert error < 0.25
        # The paper's likelihood is integrated over r by Laplace's method, which has a bias.
        bias = 0.3 if structure.scoring == "stock" and structure.images_move else 0.02
        assert log_mean_exp(replicates) == pytest.approx(
            log_mean_exp(weights), abs=5 * error + bias
        )

    def _proposal(self, name, rng):
        centre = next((x[0] for key, x in self.values.items() if key.endswith("r_mean")), 0)
        family = {
            "own": stats.dirichlet(np.ones(generated.NUM_PARTS)),
            "size": stats.lognorm(0.25),
            "flip": stats.bernoulli(0.5),
            "raw": stats.multivariate_normal(np.zeros(2), 1.5),
            "r": stats.multivariate_normal(centre + np.zeros(2), 0.25 * self.recipe.unit**2),
        }[name]
        value = family.rvs(BATCH, random_state=rng)
        if name == "flip":
            return value, family.logpmf(value)
        return value, family.logpdf(value.T if name == "own" else value)


def _claims(problem, draw, z, changes, shift):
    """What the library takes the density and each step's target to be."""
    program, structure = problem.program, problem.structure
    pairs = program.at(draw)([(x.log_prob, x.scale) for x in program.sites.values() if x.log_prob])
    found = {"summed out": sum(jnp.sum(x * (1 if w is None else w)) for x, w in pairs), "steps": []}
    if not structure.has_estimates:
        return found
    state = State(draw, z, problem.statistics(draw, z), None, {}, False)
    found["assigned"] = total(problem.log_terms(draw, z, state.statistics))
    if structure.conjugate:
        found["collapsed"] = collapsed_log_joint(problem, state.statistics, draw)

    def concentration(step, changes):
        prior = problem.at(draw | changes)(program.sites[step.sites[0]].form).concentration
        return prior + dirichlet.site_counts(step, problem, state.with_values(changes))

    def claimed(step, changes):
        if step.kind in ("dirichlet", "beta"):
            return concentration(step, {})
        if step.kind == "normal":
            return gaussian.NormalConditional.of_site(step, problem, state)
        if step.kind in DRAWS:
            return gaussian.covariance_conditional(step, problem, state)
        if step.kind in ("origin", "category shift") and step.block:
            path = origin_path(problem, draw)
            if step.kind == "category shift":
                path = gaussian.category_path(problem, state, 1)
            return gaussian.NormalConditional.along(path, 0 * shift, step, problem, state), path(
                shift
            )
        if step.kind not in ("none", "discrete"):
            target = Target(step, problem, state)
            moved = origin_path(problem, draw)(shift) if step.kind == "origin" else changes[0]
            gains = target.gains(target.terms_at(moved, {}), target.terms_at({}, {}))
            return (
                gains,
                [[concentration(x, each) for each in (*changes, {})] for x in _integrated(step)],
                moved,
            )

    return found | {"steps": [*map(claimed, structure.steps, changes)]}


def _integrated(step):
    return [child for child in step.integrated if child.kind != "normal"]


def _near(expected):
    return pytest.approx(expected, rel=1e-4, abs=0.01)


def _log_normal(x, mean, root):
    """Of independent blocks, each with the covariance root rootᵀ."""
    mean, root = np.asarray(mean, float), np.asarray(root, float)
    white = np.linalg.solve(root, (np.reshape(x, mean.shape) - mean)[..., None])
    return stats.norm.logpdf(white).sum() - np.linalg.slogdet(root)[1].sum()


if __name__ == "__main__":
    warnings.simplefilter("error")
    outcomes = Counter()
    for seed in range(*map(int, sys.argv[1:])):
        recipe = generated.random_recipe(seed)
        try:
            outcomes[audit(recipe) or "answered in full"] += 1
        except Exception:
            outcomes["WRONG"] += 1
            print(seed, recipe, traceback.format_exc(limit=-3), flush=True)
        print(f"After model {seed}: {dict(outcomes)}", flush=True)
        if seed % 50 == 49:  # Compiled code takes memory maps, of which a process may have few.
            jax.clear_caches()
    print(dict(outcomes))
    sys.exit("WRONG" in outcomes)
