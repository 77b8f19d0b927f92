"""Several devices and several processes. Each case runs this file as a script."""

import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from numpyro.infer import MCMC

from sharedparts.inference import BlockedGibbs, CollapsedGibbsEM
from sharedparts.model import author_topic, shared_parts, simulate

pytestmark = pytest.mark.slow
# An odd number of features, so that one device gets padding.
CORPUS, TRUTH = simulate(images_per_category=3, features_per_image=15)


def run(kernel, given=None, **options):
    mcmc = MCMC(kernel, num_warmup=0, num_samples=4, progress_bar=False, **options)
    mcmc.run(jax.random.key(0), CORPUS, 4, init_params=given, extra_fields=("assignments",))
    return jax.device_get(mcmc.get_samples() | mcmc.get_extra_fields())


def run_blocked(mesh):
    given = {"assignments": np.arange(CORPUS.num_features) % 4}
    return run(BlockedGibbs(shared_parts, mesh=mesh), given)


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


@pytest.fixture(scope="module")
def on_one_device():
    return run_blocked(None)


def assert_alike(found, expected):
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-3, atol=1e-4)


def test_two_devices_share_a_sweep_or_run_a_chain_each(tmp_path, on_one_device):
    (found,) = launch(tmp_path, num_processes=1, devices_each=2)
    assert_alike(found, on_one_device)
    np.testing.assert_array_equal(found["parallel"], found["sequential"])


def test_two_processes_share_a_sweep(tmp_path, on_one_device):
    for found in launch(tmp_path, num_processes=2, devices_each=1):
        assert_alike(found, on_one_device)


if __name__ == "__main__":
    path, address, num_processes, rank = *sys.argv[1:3], *map(int, sys.argv[3:])
    chains = {}
    if num_processes > 1:
        jax.distributed.initialize(address, num_processes, rank, coordinator_bind_address=address)
    else:
        chains = {
            method: run(CollapsedGibbsEM(author_topic), num_chains=2, chain_method=method)
            for method in ("parallel", "sequential")
        }
    extras = {method: chain["assignments"] for method, chain in chains.items()}
    np.savez(path, **run_blocked(jax.make_mesh((2,), ("images",))), **extras)
