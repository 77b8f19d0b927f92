"""Writing files atomically, so that a failed write never damages an existing file."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PathName = str | os.PathLike[str]


def check_writable(path: PathName, *, is_run: bool = False) -> Path:
    """Raise an error now, before any long work, if the path cannot be written.

    A run file may be replaced only by another run file.
    """
    path = Path(path).expanduser()
    if path.exists() and not path.is_file():
        raise IsADirectoryError(f"{path} is a folder or a device. Give the name of a file.")
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(f"{path} is read-only. Choose another name.")
    if path.exists() and not is_run and _holds_a_run(path):
        raise FileExistsError(
            f"{path} is a fitted run, and would be overwritten. Choose another name."
        )
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist. Create it first.")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise PermissionError(f"Cannot write in {path.parent}: {error.strerror}.") from None
    return path


@contextmanager
def replacing(path: PathName, *, is_run: bool = False) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` once the writing succeeds."""
    path = check_writable(path, is_run=is_run).resolve()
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


def _holds_a_run(path: Path) -> bool:
    import h5py

    with suppress(OSError), h5py.File(path) as file:
        return file.attrs.get("sharedparts_file") in ("run", b"run")
    return False
