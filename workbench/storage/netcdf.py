"""The NetCDF container that runs, checkpoints and corpora share."""

import io
import json
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5netcdf
import h5py
import numpy as np
import xarray as xr

from sharedparts.storage.files import PathName, replacing
from sharedparts.storage.migrations import migrated
from sharedparts.storage.schema import FORMAT_VERSION

Groups = dict[str, xr.Dataset]

_COMPRESSED = {"zlib": True, "complevel": 1, "shuffle": True}


def write_groups(
    path: PathName,
    kind: str,
    groups: Groups,
    attrs: Mapping[str, object] = {},
    overwrite: bool = False,
) -> None:
    root = xr.Dataset(attrs={**attrs, "sharedparts_file": kind, "format_version": FORMAT_VERSION})
    sums = {name: _checksum(group) for name, group in ({"/": root} | groups).items()}
    root.attrs["checksums"] = json.dumps(sums)
    packing = {} if kind == "checkpoint" else _COMPRESSED
    encoding = {
        f"/{group}": {
            name: {"fletcher32": True} | (packing if values.nbytes > 2**18 else {})
            for name, values in dataset.data_vars.items()
            if values.ndim and values.size and values.dtype.kind not in "OU"
        }
        for group, dataset in groups.items()
    }
    # HDF5 cannot recover from a full disk, so it writes to memory and Python writes the file.
    content = io.BytesIO()
    tree = xr.DataTree.from_dict({"/": root} | groups)
    tree.to_netcdf(content, engine="h5netcdf", encoding=encoding)  # type: ignore[call-overload]
    with replacing(path, kind, overwrite) as temporary:
        temporary.write_bytes(content.getvalue())


def is_netcdf(path: PathName) -> bool:
    path = Path(path).expanduser()
    return path.is_file() and (path.suffix.lower() == ".nc" or h5py.is_hdf5(path))


@contextmanager
def opened(
    path: PathName, *kinds: str, only: Collection[str] | None = None
) -> Iterator[xr.DataTree]:
    """Open a file of one of the given kinds, and yield its tree in the current format.

    All its groups are read and checked, or just those named in `only`.
    """
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"There is no {kinds[0]} file {path}. Check the path.")
    if not h5py.is_hdf5(path):
        raise ValueError(f"{path} is not a sharedparts {kinds[0]} file, or is damaged.")
    try:
        with h5netcdf.File(path, "r") as file:
            _check_header(path, dict(file.attrs), kinds)
            is_old = file.attrs["format_version"] < FORMAT_VERSION  # A migration may need them all.
            names = [name for name in file.groups if only is None or is_old or name in only]
        groups = {x: xr.load_dataset(path, engine="h5netcdf", group=x) for x in ("/", *names)}
        _verify(tree := xr.DataTree.from_dict(groups), only)
        yield migrated(tree)
    except PermissionError:
        raise
    except (OSError, KeyError, RuntimeError, UnicodeError, json.JSONDecodeError) as error:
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


def _verify(tree: xr.DataTree, only: Collection[str] | None) -> None:
    if "checksums" not in tree.attrs and tree.attrs["format_version"] == 1:
        return
    for name, expected in json.loads(tree.attrs["checksums"]).items():
        if only is None or name in ("/", *only):
            group = tree.to_dataset() if name == "/" else tree.children[name].to_dataset()
            if _checksum(group) != expected:
                raise OSError(f"its group {name} is not as it was written")


def _checksum(group: xr.Dataset) -> int:
    """Hash the content, and not the bytes, so that a copy by another NetCDF library matches."""
    attrs = {name: np.squeeze(x).tolist() for name, x in group.attrs.items() if name != "checksums"}
    total = zlib.crc32(json.dumps(attrs, sort_keys=True, default=repr).encode())
    for name in sorted(map(str, group.variables)):
        variable = group.variables[name]
        values = variable.values
        total = zlib.crc32(ascii((name, variable.dims, values.shape)).encode(), total)
        if values.dtype.kind in "OUT":
            values = np.frombuffer(ascii(values.tolist()).encode(), np.uint8)
        elif values.dtype.kind == "f" and np.isnan(values).any():  # NaN has many bit patterns.
            values = np.where(np.isnan(values), np.nan, values)
        total = zlib.crc32(values.ravel().view(np.uint8).data, total)
    return total
