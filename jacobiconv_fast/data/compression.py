"""Opens a file that may be compressed, according to its extension."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

_DECOMPRESSORS: dict[str, Callable[[BinaryIO], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


def get_format_suffix(path: Path) -> str:
    """The extension in lower case, before that of any compression: ".txt" for "a.TXT.gz"."""
    is_compressed = path.suffix.lower() in _DECOMPRESSORS
    return Path(path.stem if is_compressed else path.name).suffix.lower()


@contextmanager
def open_decompressed(path: Path) -> Iterator[tuple[BinaryIO, Callable[[], float]]]:
    """Yield the content as a stream, and a function that gives the fraction of `path` read."""
    size = max(path.stat().st_size, 1)
    decompress = _DECOMPRESSORS.get(path.suffix.lower(), nullcontext)
    with path.open("rb") as file, decompress(file) as stream, report_decoding_errors(path):
        yield stream, lambda: file.tell() / size


@contextmanager
def report_decoding_errors(path: Path) -> Iterator[None]:
    """Add `path` to the errors of decompression and of decoding as text."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from None
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        raise ValueError(f"cannot read {path}, which may be damaged: {error}") from error
