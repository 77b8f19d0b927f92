"""The one rule by which every file is written.

A file replaces only an earlier output of the same kind, and never an input, unless the user forces
it. It is written atomically, so that a failed write never damages an existing file.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

PathName = str | os.PathLike[str]

_IN_NETCDF = "run", "corpus", "checkpoint"
# These formats have no room for a stamp, so they are known by how they begin.
_BEGINNINGS = {
    "table of predictions": rb"image,label,probability(,label_\d+,probability_\d+)*\r?\n",
    "list of boxes": rb'\[(\]\s*$|\{"image_id": [^}]*"category_name": )',
}
_STAMP_REACH = 2**14


def stamp_of(kind: str) -> str:
    """Return the text in a picture's or a page's metadata by which it is known as ours."""
    return f"Written by sharedparts as a {kind}."


def check_writable(
    path: PathName, kind: str, overwrite: bool = False, inputs: Iterable[PathName | None] = ()
) -> Path:
    """Raise an error now, before any long work, if a file of this kind may not be written here."""
    path = Path(path).expanduser()
    if path.exists() and not path.is_file():
        raise IsADirectoryError(f"{path} is a folder or a device. Give the name of a file.")
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(f"{path} is read-only. Choose another name.")
    if path.exists() and not overwrite:
        remedy = "Choose another name, or replace it with --force, or overwrite=True in Python."
        given = (Path(each).expanduser() for each in inputs if each is not None)
        if any(each.exists() and each.samefile(path) for each in given):
            raise FileExistsError(f"{path} is also an input, and would be overwritten. {remedy}")
        if path.stat().st_size and not _is_earlier_output(path, kind):
            raise FileExistsError(
                f"{path} would be overwritten, and is not a {kind} that sharedparts wrote. {remedy}"
            )
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist. Create it first.")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise PermissionError(f"Cannot write in {path.parent}: {error.strerror}.") from None
    return path


def check_all_writable(
    paths: Iterable[Path], kind: str, overwrite: bool, inputs: Iterable[PathName] = ()
) -> None:
    """Check some files before any of them is written, and create their folders."""
    resolved = set(map(os.path.realpath, inputs))
    for path in paths:
        if path.parent.is_file():
            raise NotADirectoryError(f"{path.parent} is a file. Give a folder to write in.")
        path.parent.mkdir(parents=True, exist_ok=True)
        check_writable(path, kind, overwrite, resolved & {os.path.realpath(path)})


@contextmanager
def replacing(path: PathName, kind: str, overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` once the writing succeeds."""
    path = check_writable(path, kind, overwrite).resolve()
    try:
        with tempfile.TemporaryDirectory(prefix=".sharedparts-", dir=path.parent) as folder:
            temporary = Path(folder) / path.name
            yield temporary
            with temporary.open("r+b") as written:
                os.fsync(written.fileno())
            if path.exists():
                shutil.copymode(path, temporary)
            temporary.replace(path)
    except OSError as error:
        cause = error.strerror or error
        raise OSError(f"Could not write {path}: {cause}. Any earlier file is unchanged.") from error


def write_png(image: Any, path: PathName, kind: str, overwrite: bool) -> None:
    """Write a Pillow image with its stamp."""
    from PIL.PngImagePlugin import PngInfo

    metadata = PngInfo()
    metadata.add_text("Software", stamp_of(kind))
    with replacing(path, kind, overwrite) as temporary:
        image.save(temporary, "PNG", pnginfo=metadata)


def write_figure(figure: Any, path: Path, kind: str, overwrite: bool, **options: Any) -> None:
    """Write a Matplotlib figure with its stamp, as a PNG, PDF or SVG file."""
    with replacing(path, kind, overwrite) as temporary:
        figure.savefig(temporary, metadata={"Creator": stamp_of(kind)}, **options)


@contextmanager
def reserved(path: Path) -> Iterator[None]:
    """Lock the path, so that a second fit cannot write to the same file.

    The lock is released when the process ends, even if it crashes.
    """
    import filelock

    path = path.resolve()
    lock = filelock.FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise FileExistsError(f"Another fit is writing {path.name}. Choose another name.") from None
    try:
        yield
    finally:
        with suppress(OSError):
            os.unlink(lock.lock_file)
        lock.release()


def _is_earlier_output(path: Path, kind: str) -> bool:
    if kind in _IN_NETCDF:
        import h5py

        with suppress(OSError), h5py.File(path) as groups:
            return groups.attrs.get("sharedparts_file") in (kind, kind.encode())
        return False
    with path.open("rb") as file:
        start = file.read(_STAMP_REACH)
        file.seek(max(path.stat().st_size - _STAMP_REACH, 0))
        end = file.read()  # A PDF has its metadata here.
    if kind in _BEGINNINGS:
        return bool(re.match(_BEGINNINGS[kind], start))
    return stamp_of(kind).encode() in start + end
