"""Mending ArviZ's summary, if the installed version puts numbers against the wrong labels.

`dataset_to_dataarray` stacks values in the order in which the dimensions first appear in a dataset,
but lists each variable's labels in the order of its own dimensions. A matrix such as the part
weights is then silently transposed. Nothing is changed if ArviZ passes a trial.
"""

import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import numpy as np
import xarray as xr


@cache
def mend_arviz() -> None:
    from arviz_base import dataset_to_dataarray as stack

    if is_right(stack):
        return
    mended = _mended(stack)
    for name, module in list(sys.modules.items()):
        if name.startswith("arviz") and vars(module).get(stack.__name__) is stack:
            setattr(module, stack.__name__, mended)


def is_right(stack: Callable[..., xr.DataArray]) -> bool:
    trial = {"a": (["draw", "j"], [[0, 1]]), "b": (["draw", "i", "j"], [[[2, 3], [4, 5]]])}
    return stack(xr.Dataset(trial), ["draw"]).values.tolist() == [list(range(6))]


def _mended(stack: Callable[..., xr.DataArray]) -> Callable[..., xr.DataArray]:
    @wraps(stack)
    def stack_in_order(ds: xr.Dataset, *args: Any, **kwargs: Any) -> xr.DataArray:
        stacked = stack(ds, *args, **kwargs)
        (dim,) = (name for name in stacked.dims if name not in ds.dims)
        # Stacking each entry's number shows where its value has gone.
        numbers = ds.isel(dict.fromkeys({*stacked.dims} - {dim}, slice(1))).astype(float)
        first = 0
        for variable in numbers.data_vars.values():
            variable.values = first + np.arange(variable.size, dtype=float).reshape(variable.shape)
            first += variable.size
        order = stack(numbers, *args, **kwargs).values.ravel().argsort()
        return stacked.isel({dim: order}).assign_coords({dim: stacked[dim].values})

    return stack_in_order
