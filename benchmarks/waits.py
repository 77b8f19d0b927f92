"""The commands that users wait for, beside another checkout's, in CPU seconds of new processes.

python benchmarks/waits.py DATA OTHER/.venv/bin/sharedparts [fit predict report demo]

Each command starts with no compiled code, except `predict`, whose second call is timed.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def timed(command, cache):
    """CPU seconds, wall seconds and the output."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("JAX_")}
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    result = subprocess.run(
        list(map(str, command)),
        env=environment | {"XDG_CACHE_HOME": str(cache)},
        capture_output=True,
        check=True,
    )
    cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])
    return cpu, time.perf_counter() - began, result.stdout


if __name__ == "__main__":
    photos, scratch = Path(sys.argv[1], "caltech16"), Path(tempfile.mkdtemp())
    commands = {"other": sys.argv[2], "ours": Path(sys.executable).with_name("sharedparts")}
    print("Files are in", scratch)
    for job in sys.argv[3:] or ("fit", "predict", "report", "demo"):
        found = {}
        for name, command in commands.items():
            run, cache = scratch / f"{name}.nc", scratch / f"cache of {name} {job}"
            arguments = {
                "fit": [photos / "train", "-o", run],
                "predict": [run, min((photos / "test").glob("*/*"))],
                "report": [run, "-o", scratch / f"{name}.html"],
                "demo": ["-o", scratch / name],
                "evaluate": [run, photos / "test", "--json"],
            }[job]
            for _ in range(1 + (job == "predict")):
                *found[name], output = timed([command, job, *arguments], cache)
            if job == "fit":
                print(f"  {name}: {run.stat().st_size / 1e6:.0f} MB")
            if job == "evaluate":
                print(f"  {name}: accuracy {json.loads(output)['balanced_accuracy']:.3f}")
        pairs = zip(("CPU", "wall"), found["ours"], found["other"], strict=True)
        print(job, *(f"{kind} {a:.1f} / {b:.1f} = {a / b:.2f}" for kind, a, b in pairs), flush=True)
