"""Creates a `.npy` file that appears under its name only when it is complete."""

import errno
import io
import math
import os
import shutil
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

type Array = np.ndarray[Any, Any]


@contextmanager
def create_array_file(
    path: Path, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> Iterator[tuple[Array, Callable[[int, Array], None]]]:
    """A writable memmap, which replaces `path` if the block ends with no exception.

    With it comes a thread-safe function that writes a contiguous array at an index of the
    flattened memmap. That makes one system call, where the mapping takes a fault for each page.

    Until then it is a `.partial` file with no header, which NumPy refuses to load.
    """
    path = path.resolve()
    if path.exists() and not path.is_file():
        raise FileExistsError(f"{path} exists and is not a regular file; choose another name")
    header = io.BytesIO()
    fields = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(header, fields)
    size = header.tell() + math.prod(shape) * dtype.itemsize
    check_disk_space(path.parent, size)
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
    lock = threading.Lock()
    try:
        with partial.open("xb+") as file:
            file.truncate(size)
            # A write to a mapped page for which the disk has no block would end in SIGBUS.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)

            def write_at(start: int, values: Array) -> None:
                with lock:
                    file.seek(header.tell() + start * dtype.itemsize)
                    file.write(values.data)
                    file.flush()

            yield np.memmap(file, dtype, "r+", header.tell(), shape), write_at
            file.seek(0)
            file.write(header.getvalue())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_mapped_space(array: np.memmap[Any, Any]) -> None:
    """Raise `OSError` unless the disk can hold all of `array`, whose file may have holes."""
    if array.filename is not None and (path := Path(array.filename)).is_file():
        check_disk_space(path.parent, array.nbytes - 512 * path.stat().st_blocks)


def check_disk_space(directory: Path, size: int) -> None:
    """Raise `OSError` unless `size` bytes are free in `directory`."""
    if (free := shutil.disk_usage(directory).free) < size:
        raise OSError(
            errno.ENOSPC,
            f"the file needs {size / 1e6:,.1f} MB, but {directory} has {free / 1e6:,.1f} MB free;"
            " free some space, or choose another directory",
        )
