"""Several devices and several processes. Each case runs this file as a script."""

import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC

from sharedparts.inference import BlockedGibbs, CollapsedGibbsEM
from sharedparts.model import Corpus, Priors, author_topic, observe, shared_parts, simulate

pytestmark = [pytest.mark.slow, pytest.mark.rotating]
# Nine images, so that the devices' shares differ and one gets padding.
CORPUS, TRUTH = simulate(images_per_category=3, features_per_image=21)
GIVEN = {"assignments": np.arange(CORPUS.num_features) % 4}


def flipped_students(corpus, num_parts):
    """Each kind of work that visits the features: assignments, densities and a discrete site."""
    with numpyro.plate("part", num_parts):
        mean = numpyro.sample("part_mean", dist.Normal(jnp.zeros(2), corpus.spread).to_event(1))
    with numpyro.plate("image", corpus.num_images):
        signs = 1 - 2 * numpyro.sample("flip", dist.Bernoulli(0.5))[:, None, None]
    places = dist.StudentT(4, signs * mean, 0.5).to_event(1)
    observe(corpus, jnp.ones(num_parts), dist.Categorical(TRUTH["word_probs"]), places)


def run(kernel, corpus=CORPUS, given=None, **options):
    mcmc = MCMC(kernel, num_warmup=0, num_samples=3, progress_bar=False, **options)
    mcmc.run(jax.random.key(0), corpus, 4, init_params=given, extra_fields=("assignments",))
    found = jax.device_get(mcmc.get_samples() | mcmc.get_extra_fields())
    if shards := mcmc.last_state.shards:
        found["held"] = [np.asarray(x.data) for x in shards.corpus.image_index.addressable_shards]
    return found


def with_features_of(images):
    pieces = (np.split(x, CORPUS.offsets[1:-1]) for x in (CORPUS.words, CORPUS.positions))
    kept = ([x if n in images else x[:0] for n, x in enumerate(each)] for each in pieces)
    return Corpus.from_arrays(*kept, CORPUS.labels, CORPUS.num_words)


def launch(folder, num_processes, devices_each):
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    env |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices_each)}
    paths = [folder / f"{rank}.npz" for rank in range(num_processes)]
    processes = [
        subprocess.Popen(
            [sys.executable, __file__, path, address, str(num_processes), str(rank)], env=env
        )
        for rank, path in enumerate(paths)
    ]
    try:
        assert [process.wait(timeout=600) for process in processes] == [0] * num_processes
    finally:
        for process in processes:
            process.kill()
    return [dict(np.load(path)) for path in paths]


def assert_alike(found, expected):
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-3, atol=1e-4)


def test_two_devices_share_a_sweep_or_run_a_chain_each(tmp_path):
    (found,) = launch(tmp_path, num_processes=1, devices_each=2)
    assert_alike(found, run(BlockedGibbs(flipped_students), given=GIVEN))
    assert [sorted({*images} - {9}) for images in found["held"]] == [[0, 1, 2, 3], [4, 5, 6, 7, 8]]
    np.testing.assert_array_equal(found["parallel"], found["sequential"])


def test_two_processes_each_need_only_their_own_features(tmp_path):
    expected = run(BlockedGibbs(shared_parts), given=GIVEN)
    results = launch(tmp_path, num_processes=2, devices_each=1)
    for found, images in zip(results, [range(6), range(6, 9)], strict=True):
        assert_alike(found, expected)
        assert {*found["held"].ravel()} - {9} == {*images}


def in_two_processes(mesh, rank):
    kernel, own = (
        BlockedGibbs(shared_parts, mesh=mesh),
        with_features_of([range(6), range(6, 9)][rank]),
    )
    for corpus, priors, message in [
        (own, Priors(origin=own.positions.mean(axis=0)), "different priors"),
        (own.with_categories(own.categories[:: 1 - 2 * rank]), None, "different images, labels"),
        (with_features_of(range(rank, 9, 2)), None, "one run of consecutive images"),
    ]:
        with pytest.raises(ValueError, match=message):
            kernel.init(jax.random.key(0), 0, None, (corpus, 4, priors), {})
    whole = kernel.init(jax.random.key(0), 0, GIVEN, (CORPUS, 4), {})
    assert whole.shards.bounds == (0, 4 * 21, 9 * 21)
    return run(kernel, own, GIVEN)


def on_two_devices(mesh):
    chains = {
        method: run(CollapsedGibbsEM(author_topic), num_chains=2, chain_method=method)[
            "assignments"
        ]
        for method in ("parallel", "sequential")
    }
    return run(BlockedGibbs(flipped_students, mesh=mesh), given=GIVEN) | chains


if __name__ == "__main__":
    path, address, num_processes, rank = *sys.argv[1:3], *map(int, sys.argv[3:])
    if num_processes > 1:
        jax.distributed.initialize(address, num_processes, rank, coordinator_bind_address=address)
    mesh = jax.make_mesh((2,), ("images",))
    np.savez(path, **(in_two_processes(mesh, rank) if num_processes > 1 else on_two_devices(mesh)))
