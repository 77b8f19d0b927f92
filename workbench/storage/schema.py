"""The names that files use for the code's fields.

When a field is renamed in the code, only its key here changes, so that old files still load.
"""

from collections.abc import Mapping
from urllib.parse import quote, unquote

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from sharedparts.model.call import Draw
from sharedparts.model.parameters import Parameters

FORMAT_VERSION = 4

ARVIZ_GROUPS = (
    *("posterior", "sample_stats", "warmup_sample_stats", "alignment", "parts", "moves"),
    *("independent_chains", "search"),
)
ARVIZ_ATTRS = "algorithm", "approximate", "structure"

# The start of a path in one of our samplers' states, and its name in a file. None is not saved.
# NUTS's state and a registered kernel's are not ours to rename, and are saved by their paths.
STATE_NAMES = {
    "draw": "draw",
    "assignments": "assignments",
    "reference_posterior.mean.x": "belief.mean.x",
    "reference_posterior.mean.y": "belief.mean.y",
    "reference_posterior.cov.xx": "belief.cov.xx",
    "reference_posterior.cov.xy": "belief.cov.xy",
    "reference_posterior.cov.yy": "belief.cov.yy",
    "tuning": "tuning",
    "acceptance": "acceptance",
    "iteration": "iteration",
    "rng_key": "rng_key",
    "log_joint": None,
    "occupied_parts": None,
    "shards": None,
    "z": "z",
    "loss": "loss",
    "iterations_left": "iterations_left",
    "origin": "origin",
    "unit": "unit",
    "optimiser": "optimiser",
}


def state_as_saved(state: Draw) -> Draw:
    return _renamed(state, STATE_NAMES)


def state_as_used(saved: Draw) -> Draw:
    return _renamed(saved, {name: path for path, name in STATE_NAMES.items() if name})


def _renamed(state: Draw, names: Mapping[str, str | None]) -> Draw:
    renamed = {}
    for path, leaf in state.items():
        start = next((old for old in names if f"{path}.".startswith(f"{old}.")), "")
        if (new := names.get(start, "")) is not None:
            renamed[new + path.removeprefix(start)] = leaf
    return renamed


def as_dataset(arrays: Mapping[str, ArrayLike], **attrs: str) -> xr.Dataset:
    """Store arrays with unnamed axes as a dataset. The arrays' names may hold any character."""
    variables = {
        key: ([f"{key} {axis}" for axis in range(np.ndim(values))], values)
        for name, values in arrays.items()
        for key in [quote(name, safe="", errors="surrogatepass")]
    }
    return xr.Dataset(variables, attrs=attrs)


def as_arrays(group: xr.DataTree | xr.DataArray) -> Draw:
    return {
        unquote(str(name), errors="surrogatepass"): variable.values
        for name, variable in group.data_vars.items()
    }


def parameters_dataset(parameters: Parameters) -> xr.Dataset:
    return as_dataset({role: x for role, x in parameters._asdict().items() if x is not None})
