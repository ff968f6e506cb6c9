"""Writes files atomically, and locks directories."""

import fcntl
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def check_destination(path: Path, overwrite: bool) -> None:
    """Raise if the file cannot be written, or exists. Call this before computing its content."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a directory, not a file")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists; choose another name, or pass --overwrite")
    if path.exists() and not path.is_file():  # a device or a pipe
        return
    parent = next(directory for directory in path.resolve().parents if directory.exists())
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise PermissionError(f"cannot write {path}, because {parent} is not a writable directory")


def write_atomically(path: Path, content: bytes, template: Path | None = None) -> None:
    """Write all of `content` to `path`, or leave it unchanged. A symbolic link is followed.

    The file takes the mode and the owner of `template`, by default the file that it replaces.
    """
    try:
        if path.exists() and not path.is_file():  # A rename would remove a device or a pipe.
            path.write_bytes(content)
        else:
            _replace_file(path.resolve(), content, template or path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


@contextmanager
def lock_directory(directory: Path, exclusive: bool) -> Iterator[None]:
    """Hold an advisory lock against other threads and processes. It ends with its process."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield
    finally:
        os.close(descriptor)


def _replace_file(path: Path, content: bytes, template: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            if template.exists():
                status = template.stat()
                for owner in ((-1, status.st_gid), (status.st_uid, -1)):
                    with suppress(OSError):  # Only root may choose any owner or group.
                        os.fchown(file.fileno(), *owner)
                os.fchmod(file.fileno(), stat.S_IMODE(status.st_mode))
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
