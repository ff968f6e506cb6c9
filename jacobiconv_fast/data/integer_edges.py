"""The fast path for edges between integer ids. Threads parse and renumber blocks of rows."""

import io
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jacobiconv_fast.data.compression import open_decompressed
from jacobiconv_fast.data.dialect import Dialect
from jacobiconv_fast.data.progress import ProgressCallback
from jacobiconv_fast.data.tables import get_csv_options

BLOCK_BYTES = 2**21
_SCAN_BYTES = 2**17  # The temporary arrays stay in the cache.
_THREAD_COUNT = min(os.cpu_count() or 1, 8)
_MIN_LOOKUP_SIZE = 2**20

Integers = NDArray[np.int64]


def read_blocks(
    path: Path,
    dialect: Dialect,
    has_header: bool,
    id_columns: tuple[int, int],
    on_progress: ProgressCallback,
) -> list[pd.DataFrame] | None:
    """The rows, or None unless each value in `id_columns` is an int64 in its shortest form."""
    options = get_csv_options(dialect) | {"na_filter": False, "low_memory": False}

    def parse_block(block: bytes) -> pd.DataFrame | None:
        if _may_alter_ids(block):
            return None
        try:
            frame = pd.read_csv(io.BytesIO(block), comment="#", **options)
        except ValueError:  # The general path reports it, with the line's number in the file.
            return None
        is_integer = all(frame[column].dtype == np.int64 for column in id_columns)
        return frame if is_integer and isinstance(frame.index, pd.RangeIndex) else None

    frames, pending = [], deque[Future[pd.DataFrame | None]]()
    with open_decompressed(path) as (stream, get_fraction):
        for _ in range(dialect.skipped_line_count + has_header):
            if b"\r" in stream.readline().rstrip(b"\r\n"):  # `readline` splits only at line feeds.
                return None
        with ThreadPoolExecutor(_THREAD_COUNT) as pool:
            for block in _split_stream(stream):
                pending.append(pool.submit(parse_block, block))
                on_progress(get_fraction())
                if len(pending) > _THREAD_COUNT:
                    frames.append(pending.popleft().result())
                    if frames[-1] is None:
                        return None
            frames += [future.result() for future in pending]
    return None if not frames or any(frame is None for frame in frames) else frames


def number_edges(
    blocks: list[tuple[Integers, Integers]], node_ids: Integers | None
) -> tuple[Integers, Integers]:
    """`edge_index`, with -1 for an id outside `node_ids`, and `node_ids`: by default sorted."""
    offsets = np.cumsum([0, *(len(source) for source, _ in blocks)])
    edge_index = np.empty((2, offsets[-1]), np.int64)
    inputs = [ids for block in blocks for ids in block]
    outputs = [row for part in np.split(edge_index, offsets[1:-1], axis=1) for row in part]
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        # As unsigned, a negative id is too large for the lookup table.
        size = 1 + int(max(pool.map(lambda ids: ids.view(np.uint64).max(), inputs)))
        if size <= max(edge_index.size, _MIN_LOOKUP_SIZE):
            if node_ids is None:
                is_used = np.zeros(size, bool)
                list(pool.map(lambda ids: is_used.__setitem__(ids, True), inputs))
                node_ids = np.flatnonzero(is_used)
            lookup = np.full(size, -1, np.min_scalar_type(-len(node_ids)))  # fewer cache misses
            nodes = np.flatnonzero((node_ids >= 0) & (node_ids < size))
            lookup[node_ids[nodes]] = nodes
            list(pool.map(lambda ids, out: np.copyto(out, lookup.take(ids)), inputs, outputs))
        else:
            if node_ids is None:
                columns = map(np.concatenate, zip(*blocks, strict=True))
                node_ids = np.sort(pd.unique(np.concatenate(list(pool.map(pd.unique, columns)))))
            index = pd.Index(node_ids)
            index.get_indexer(inputs[0][:1])  # Build the hash table before the threads share it.
            list(pool.map(lambda ids, out: np.copyto(out, index.get_indexer(ids)), inputs, outputs))
    return edge_index, node_ids


def _split_stream(stream: BinaryIO) -> Iterator[bytes]:
    """Blocks of whole lines."""
    while block := stream.read(BLOCK_BYTES):
        if not (block := block + stream.readline()).isspace():
            yield block


def _may_alter_ids(block: bytes) -> bool:
    """Whether `block` may have a field such as 007, +7 or 7#1, which would be parsed as 7."""
    if block[:1] == b"0" and block[1:2].isdigit():
        return True
    if b"+" in block and block.count(b"+") > block.count(b"e+"):
        return True
    if b"#" in block and block.count(b"#") > block.count(b"\n#") + block.startswith(b"#"):
        return True
    array = np.frombuffer(block, np.uint8)
    for start in range(0, len(array), _SCAN_BYTES):
        part = array[start : start + _SCAN_BYTES + 2]
        is_digit = part - ord("0") < 10
        is_padded = is_digit[2:] > is_digit[:-2]
        is_padded &= part[1:-1] == ord("0")
        if not is_padded.any():
            continue
        # A weight may have such digits after its point, or in its exponent.
        before = start + np.flatnonzero(is_padded & (part[:-2] != ord(".")))
        is_exponent = np.isin(array[before], list(b"+-")) & np.isin(array[before - 1], list(b"eE"))
        if not is_exponent.all():
            return True
    return False
