"""The scene model: its sampler, a planted correlation, and segmenting drawn landscapes."""

import dataclasses
import sys

import jax
import literal
import numpy as np
import pytest
from PIL import Image
from scipy import stats

from sharedparts import SharedParts, cli, plots
from sharedparts.inference import BlockedGibbs
from sharedparts.inference.problem import read_problem
from sharedparts.model import Corpus, Priors, scene_parts
from sharedparts.model.call import ModelCall
from sharedparts.plots.canvas import offscreen
from sharedparts.toy_scenes import draw_landscapes

pytestmark = pytest.mark.slow

LENGTHS, PRIORS = (3, 2, 4), dataclasses.replace(literal.PRIORS, reference_cov_scale=0.2)
IMAGES = np.repeat(np.arange(3), LENGTHS)


def scenes_given(rng, sites):
    """The three levels in NumPy: an object, one of its two parts, a word and a position."""

    def choose(probabilities):
        return np.sum(
            probabilities.cumsum(-1)[..., :-1] < rng.random((*probabilities.shape[:-1], 1)), -1
        )

    replicate = np.arange(len(sites["proportions"]))[:, None]
    objects = choose(sites["proportions"][:, IMAGES])
    z = 2 * objects + choose(sites["object_weights"][replicate, objects])
    noise = np.linalg.cholesky(sites["part_cov"][replicate, z]) @ rng.normal(size=(*z.shape, 2, 1))
    r = sites["reference"].reshape(-1, 3, 2, 2)[replicate, IMAGES, objects]
    positions = r + sites["part_mean"][replicate, z] + noise[..., 0]
    marks = np.where(rng.random(z.shape) < 1 / 3, np.nan, objects)
    return np.int32(z), np.int32(choose(sites["word_probs"][replicate, z])), positions, marks


def quantities(sites, z, words, positions, marks):
    replicate, cov = np.arange(len(z))[:, None], sites["reference_cov"][:, 0, 0]
    r = sites["reference"].reshape(-1, 3, 2, 2)
    gaps = positions - r[replicate, IMAGES, z // 2] - sites["part_mean"][replicate, z]
    found = [np.log1p((gaps**2).sum(-1)).mean(1), sites["word_probs"][replicate, z, words].mean(1)]
    found += [sites["proportions"][replicate, IMAGES, z // 2].mean(1)]
    offsets = sites["reference"][:, :, 0] - sites["reference_mean"][:, 0]
    found += [np.arcsinh(cov[:, 1, 3] * np.mean(offsets[..., 1] * offsets[..., 3], axis=1) * 100)]
    for values in (np.arcsinh(x.reshape(len(z), -1)) for x in sites.values()):
        found += [values[:, -1], (values**2).mean(axis=1)]
    return np.array(found, float)


@pytest.mark.rotating
def test_the_sampler_keeps_the_joint_distribution_and_a_wrong_prior_does_not():
    rng, count = np.random.default_rng(0), 2000
    marks = {"object": [["a", "b", "a", "b"][:n] for n in LENGTHS]}
    points = [rng.normal(size=(n, 2)) for n in LENGTHS]
    corpus = Corpus.from_arrays([[0] * n for n in LENGTHS], points, [0] * 3, 3, marks=marks)
    kernel, args = BlockedGibbs(scene_parts), (corpus, 2, PRIORS)
    first = kernel.init(jax.random.PRNGKey(0), 0, {"assignments": np.zeros(9, int)}, args, {})

    @jax.jit(compiler_options={"xla_backend_optimization_level": 0})
    def sweep(problem, *replicates):
        def one(replicate):
            key, draw, (z, words, positions, objects) = replicate
            data = {"words": words, "positions": positions, "mark_values": {"object": objects}}
            state = first._replace(draw=draw, assignments=z, rng_key=key)
            state = kernel.step(problem.on(dataclasses.replace(problem.corpus, **data)), state)
            return state.draw, state.assignments

        return jax.lax.map(one, replicates)

    prior = literal.from_prior(scene_parts, args, jax.random.key(1), 11 * count)
    direct = {name: x[count:] for name, x in prior.items()}
    direct = quantities(direct, *scenes_given(rng, direct))

    def worst(priors):
        problem = read_problem(ModelCall(scene_parts, (corpus, 2, priors), {}), first.structure)
        draw = {name: x[:count] for name, x in prior.items()}
        for _ in range(8):
            data = scenes_given(rng, draw)
            keys = rng.integers(2**32, size=(count, 2), dtype=np.uint32)
            draw, z = jax.device_get(sweep(problem, keys, draw, data))
        swept = quantities(draw, z, *data[1:])
        return np.abs(stats.ttest_ind(swept, direct, axis=1, equal_var=False).statistic).max()

    assert worst(PRIORS) < 4  # For 22 scores, a false alarm has probability 0.002.
    assert worst(dataclasses.replace(PRIORS, reference_cov_dof=9)) > 4


def test_a_planted_correlation_between_two_objects_is_recovered():
    rng = np.random.default_rng(0)
    heights = rng.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], 150)
    centres = np.dstack([rng.normal([-3, 3], 1, (150, 2)), heights])
    objects = rng.integers(2, size=(150, 20))
    positions = rng.normal(centres[np.arange(150)[:, None], objects], 0.3)
    marks = {"object": np.where(rng.random(objects.shape) < 1 / 3, np.nan, objects)}
    corpus = Corpus.from_arrays(objects ^ (rng.random(objects.shape) < 0.2), positions, marks=marks)
    priors = Priors(reference_cov_scale=0.2, reference_cov_dof=2)
    run = SharedParts(1, model="scene_parts", priors=priors, progress=False).fit(corpus)
    cov = run.posterior_["posterior"]["reference_cov"].values.mean(axis=(0, 1))[0, 0]
    found = cov / np.sqrt(np.outer(cov.diagonal(), cov.diagonal()))
    np.testing.assert_allclose(found, np.corrcoef(centres.reshape(150, 4).T), atol=0.07)
    with offscreen():
        ax = plots.scene_layout(run, {0: (-3, 2)})
    (ellipse,) = ax.findobj(lambda artist: artist.get_gid() == "object 1")
    np.testing.assert_allclose(ellipse.center, (3, 1.6), atol=0.35)


def test_the_command_segments_drawn_landscapes_with_the_masks_indices(tmp_path, monkeypatch):
    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["sharedparts", *arguments])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code

    monkeypatch.chdir(tmp_path)
    draw_landscapes("train", num_scenes=12)
    draw_landscapes("test", num_scenes=3, seed=1)
    for path in tmp_path.glob("*/masks/*.png"):  # Leave gaps among the indices.
        Image.fromarray(2 * np.asarray(Image.open(path)) + 1).save(path)
    (tmp_path / "train" / "classes.txt").unlink()
    fit = "fit", "train/images", "-o", "run.nc", "--words", "40", "--warmup", "30", "--draws", "10"
    assert command(*fit, "--model", "scene-parts") == 2
    assert command(*fit, "--model", "scene-parts", "--masks", "train/masks") == 0
    assert command("segment", "run.nc", "test/images", "-o", "test/images") == 2
    assert command("segment", "run.nc", "test/images", "-o", "found") == 0
    found, truth = (
        np.array([Image.open(path) for path in sorted((tmp_path / name).iterdir())])
        for name in ("found", "test/masks")
    )
    assert found.shape == truth.shape
    assert min(np.mean(found[truth == index] == index) for index in (1, 3, 5, 7)) > 0.7
    assert command("report", "run.nc", "-o", "report.html") == 0
    page = (tmp_path / "report.html").read_text("utf-8")
    assert all(text in page for text in ("Commonest object", "Where the objects lie"))
    assert "(no label)" not in page
