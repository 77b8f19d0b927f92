"""Writing a file so that a failure never harms what was there."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PathName = str | os.PathLike[str]


def check_writable(path: PathName) -> Path:
    """Find a missing or read-only folder now, rather than after the work."""
    path = Path(path).expanduser()
    if path.exists() and not path.is_file():
        raise IsADirectoryError(f"{path} is a folder or a device. Give the name of a file.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist. Create it first.")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise PermissionError(f"Cannot write in {path.parent}: {error.strerror}.") from None
    return path


@contextmanager
def replacing(path: PathName) -> Iterator[Path]:
    """A temporary path to write to, which takes the place of `path` once it is complete."""
    path = check_writable(path).resolve()
    try:
        with tempfile.TemporaryDirectory(prefix=".sharedparts-", dir=path.parent) as folder:
            temporary = Path(folder) / path.name
            yield temporary
            with temporary.open("r+b") as written:
                os.fsync(written.fileno())
            temporary.replace(path)
    except OSError as error:
        cause = error.strerror or error
        raise OSError(f"Could not write {path}: {cause}. Any earlier file is unchanged.") from error
