"""The NetCDF container that runs, checkpoints and corpora share."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xarray as xr

from sharedparts.files import PathName, replacing
from sharedparts.storage.migrations import migrated
from sharedparts.storage.schema import FORMAT_VERSION

Groups = dict[str, xr.Dataset]


def write_groups(
    path: PathName, kind: str, groups: Groups, attrs: Mapping[str, object] = {}
) -> None:
    root = xr.Dataset(attrs={**attrs, "sharedparts_file": kind, "format_version": FORMAT_VERSION})
    checksums = {
        f"/{group}": {
            name: {"fletcher32": True}
            for name, values in dataset.data_vars.items()
            if values.ndim and values.size and values.dtype.kind not in "OU"
        }
        for group, dataset in groups.items()
    }
    # HDF5 does not survive a full disk, so it writes to memory and Python writes the file.
    content = io.BytesIO()
    tree = xr.DataTree.from_dict({"/": root} | groups)
    tree.to_netcdf(content, engine="h5netcdf", encoding=checksums)  # type: ignore[call-overload]
    with replacing(path) as temporary:
        temporary.write_bytes(content.getbuffer())


def is_netcdf(path: PathName) -> bool:
    path = Path(path).expanduser()
    return path.is_file() and (path.suffix.lower() == ".nc" or h5py.is_hdf5(path))


@contextmanager
def opened(path: PathName, *kinds: str) -> Iterator[xr.DataTree]:
    """The lazily read tree of a file of one of these kinds, in the present format.

    Use `.load()` within the block.
    """
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"There is no {kinds[0]} file {path}. Check the path.")
    if not h5py.is_hdf5(path):
        raise ValueError(f"{path} is not a sharedparts {kinds[0]} file, or is damaged.")
    try:
        with h5py.File(path) as file:
            _check_header(path, dict(file.attrs), kinds)
        with xr.open_datatree(path, engine="h5netcdf") as tree:
            yield migrated(tree)
    except PermissionError:
        raise
    except (OSError, KeyError, RuntimeError, UnicodeError) as error:
        raise ValueError(f"{path} is damaged or incomplete ({error}).") from error


def _check_header(path: Path, attrs: dict[str, Any], kinds: tuple[str, ...]) -> None:
    if "sharedparts_file" not in attrs:
        raise ValueError(f"{path} is a NetCDF or HDF5 file, but sharedparts did not write it.")
    if (version := np.asarray(attrs["format_version"]).item()) > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, from a newer sharedparts. This release reads "
            f"up to version {FORMAT_VERSION}, so upgrade it."
        )
    if (kind := attrs["sharedparts_file"]) not in kinds:
        advice = "Finish it with `fit --resume`." if kind == "checkpoint" else "Fit it first."
        raise ValueError(f"{path} is a {kind} file, not a {kinds[0]}. {advice * (kind != 'run')}")
