"""How long a modeller waits for one experiment, in CPU seconds.

python benchmarks/turns.py [EDIT...] [--other PYTHON]

A turn defines the model function, fits it with the estimator (two chains of 200 + 200 sweeps on
`simulate()`'s corpus), prints the diagnosis and scores held-out images. The edits are those of
`tests/oracles/gallery.py`. Importing the libraries is not counted.

With `--other`, the Python of another checkout, every time is also given as a share of that
checkout's first turn. `--first-draw` times plain `MCMC` instead, beside NumPyro's NUTS.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

GALLERY = Path(__file__).parents[1] / "tests" / "oracles" / "gallery.py"
USUAL = "hierarchy", "lkj", "image_scale", "student", "clutter", "logistic_normal"


def define(edit, change_a_number=False):
    """Run the gallery's source anew, as a notebook does with a cell."""
    source = GALLERY.read_text("utf-8")
    if change_a_number:  # The first decimal number of the edit grows by a tenth.
        pattern = rf"(def {edit}\(.*?:\n.*?)(\d+\.\d+)"
        source, count = re.subn(
            pattern, lambda found: f"{found[1]}{1.1 * float(found[2])}", source, count=1, flags=re.S
        )
        assert count == 1
    exec(source, namespace := {})
    return namespace[edit]


def measure(jobs):
    """Runs in a process of its own, and prints the CPU seconds of each job."""
    import jax
    import numpy as np
    from numpyro.infer import MCMC, NUTS

    from sharedparts import SharedParts
    from sharedparts.inference import BlockedGibbs
    from sharedparts.model import simulate

    corpus = simulate()[0].with_covariates(age=np.linspace(-1, 1, 30))
    held_out = simulate(images_per_category=4)[0].with_covariates(age=np.linspace(-1, 1, 12))
    seconds = []
    for kind, edit in jobs:
        began = time.process_time()
        model = define(edit, change_a_number=kind == "changed")
        if kind in ("gibbs", "nuts"):
            kernel = (BlockedGibbs if kind == "gibbs" else NUTS)(model)
            mcmc = MCMC(kernel, num_warmup=0, num_samples=1, progress_bar=False)
            mcmc.run(jax.random.key(0), corpus, 4)
            jax.block_until_ready(mcmc.get_samples())
        else:
            run = SharedParts(4, model=model, num_warmup=200, num_samples=200, progress=False)
            print(run.fit(corpus).diagnosis_, file=sys.stderr)
            assert np.isfinite(run.log_likelihood(held_out)).all()
        seconds.append(time.process_time() - began)
    print(json.dumps(seconds))


def in_new_process(python, jobs, cache=None):
    environment = {name: x for name, x in os.environ.items() if not name.startswith("JAX_")}
    if cache:
        environment["JAX_COMPILATION_CACHE_DIR"] = cache
    command = [python, __file__, "--jobs", json.dumps(jobs)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return json.loads(result.stdout)


def report(edit, seconds, baseline):
    shares = {name: f" ({x / baseline:.3f})" if baseline else "" for name, x in seconds.items()}
    figures = ", ".join(f"{name} {x:.1f}{shares[name]}" for name, x in seconds.items())
    print(f"{edit}: {figures}" + (f"; the other checkout {baseline:.1f}" if baseline else ""))


def turns(edit, next_edit, other):
    jobs = [("turn", edit), ("turn", edit), ("changed", edit), ("turn", next_edit)]
    with tempfile.TemporaryDirectory() as cache:
        first, again, changed, another = in_new_process(sys.executable, jobs, cache)
        (warm,) = in_new_process(sys.executable, jobs[:1], cache)
    seconds = {"first": first, "again": again, "a number changed": changed, "disk cache": warm}
    report(edit, seconds, other and in_new_process(other, jobs[:1])[0])
    return another


def first_draw(edit, other):
    kinds = ["gibbs"] if edit == "flip" else ["gibbs", "nuts"]
    seconds = {kind: in_new_process(sys.executable, [(kind, edit)])[0] for kind in kinds}
    report(edit, seconds, other and in_new_process(other, [("gibbs", edit)])[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("edits", nargs="*", default=USUAL)
    parser.add_argument("--other", help="the Python of another checkout")
    parser.add_argument("--first-draw", action="store_true")
    parser.add_argument("--jobs", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.jobs:
        measure(json.loads(options.jobs))
        sys.exit()
    for edit, next_edit in zip(options.edits, [*options.edits[1:], USUAL[0]], strict=True):
        if options.first_draw:
            first_draw(edit, options.other)
        else:
            print(f"  then {next_edit}: {turns(edit, next_edit, options.other):.1f}", flush=True)
