"""Writes the terms of a basis to a tensor or a file, a few channels at a time."""

import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jacobiconv_fast._utils.array_files import check_mapped_space, create_array_file
from jacobiconv_fast._utils.modes import get_compute_dtype, is_readable
from jacobiconv_fast.bases import Expansion
from jacobiconv_fast.ops.linear_operator import LinearOperator

type Destination = Tensor | np.ndarray[Any, Any] | str | os.PathLike[str]

# The terms of one chunk and the kernel's buffers may take this many times the memory of x. That
# leaves room under twice x for the layout, which the first launch builds.
_MEMORY_RATIO, _MIN_MEMORY_BYTES = 1.7, 2**26
_LINE_BYTES = 64  # The CPU kernel has two buffers of a cache line for each node.
_BLOCK_BYTES = 2**22


def check_index(index: Any, num_nodes: int, device: torch.device) -> Tensor | None:
    """`index` as an int64 vector on `device`, if it holds node numbers or is a mask of nodes."""
    if index is None:
        return None
    nodes = torch.as_tensor(index, device=device)
    if nodes.dtype not in (torch.int64, torch.int32, torch.bool):
        raise TypeError(f"index must be int64, int32 or bool, not {nodes.dtype}; use index.long()")
    if nodes.dim() != 1 or (nodes.dtype == torch.bool and nodes.shape[0] != num_nodes):
        raise ValueError(
            f"index must be a vector of nodes or a mask of shape [{num_nodes}], not of shape"
            f" {list(nodes.shape)}"
        )
    if nodes.dtype == torch.bool:
        return nodes.nonzero()[:, 0]
    if is_readable(nodes) and (is_invalid := (nodes < 0) | (nodes >= num_nodes)).any():
        raise IndexError(
            f"index holds node {int(nodes[is_invalid][0])}, but there are {num_nodes} nodes"
        )
    return nodes.long()


@torch.no_grad()
def store_terms(
    operator: LinearOperator,
    x: Tensor,
    expansion: Expansion,
    gamma: Tensor | None,
    index: Tensor | None,
    out: Destination | None,
    append_ones: bool = False,
) -> Any:
    """`operator.stack(x, expansion, gamma)[..., index, :, :]`, in `out` and with no gradient.

    `x` may be sparse. `append_ones` gives it a last channel of ones. For a path, the result is the
    `.npy` file as a read-only memmap.
    """
    batch = torch.broadcast_shapes(x.shape[:-2], operator.batch_shape)
    row_count = x.shape[-2] if index is None else index.shape[0]
    shape = *batch, row_count, expansion.table.shape[0] + 1, x.shape[-1] + append_ones
    bounds = _split_channels(x, shape)

    def compute_chunk(start: int, stop: int) -> Tensor:
        is_shared = gamma is None or gamma.dim() == 1 or gamma.shape[1] == 1
        factors = gamma if gamma is None or is_shared else gamma[:, start:stop]
        table = expansion.table
        part = expansion if table.dim() == 2 else Expansion(table[..., start:stop])
        return operator.stack(_read_channels(x, start, stop), part, factors)

    if isinstance(out, str | os.PathLike):
        dtype = torch.empty(0, dtype=_get_file_dtype(x), device="cpu").numpy().dtype
        with create_array_file(Path(out), shape, dtype) as (array, write_at):

            def write(view: Tensor, values: Tensor) -> None:
                write_at(int(view.storage_offset()), values.to(view).contiguous().numpy())

            _fill_file(torch.from_numpy(array), compute_chunk, bounds, index, write)
        return np.load(out, mmap_mode="r")
    out = x.new_empty(shape, layout=torch.strided) if out is None else out
    target = _view_destination(out, shape, x)
    if isinstance(out, np.memmap):
        check_mapped_space(out)
        _fill_file(target, compute_chunk, bounds, index, Tensor.copy_)
    else:
        _fill_directly(target, compute_chunk, bounds, index, lambda: None)
    return out


def _get_file_dtype(x: Tensor) -> torch.dtype:
    return torch.float32 if x.dtype == torch.bfloat16 else x.dtype  # NumPy has no bfloat16.


def _view_destination(out: Any, shape: tuple[int, ...], x: Tensor) -> Tensor:
    if isinstance(out, np.ndarray):
        if not out.flags.writeable:
            raise ValueError('out is read-only; open a memmap with mode "r+" or "w+"')
        out = torch.from_numpy(out)
    if not isinstance(out, Tensor):
        raise TypeError(f"out must be a tensor, a NumPy array or a path, not {type(out).__name__}")
    if not out.is_floating_point() or out.layout != torch.strided:
        raise TypeError(f"out must be dense and floating-point, not {out.type()}")
    if out.shape != shape:
        raise ValueError(f"out must have shape {list(shape)}, not {list(out.shape)}")
    return out


def _split_channels(x: Tensor, shape: tuple[int, ...]) -> list[int]:
    """The first channel of each chunk, and then the number of channels."""
    *batch, _, term_count, channel_count = shape
    itemsize = get_compute_dtype(x).itemsize
    channel_bytes = max(math.prod(batch) * x.shape[-2] * itemsize, 1)
    budget = _MEMORY_RATIO * x.shape[-1] * channel_bytes - 2 * _LINE_BYTES * x.shape[-2]
    width = max(int(max(budget, _MIN_MEMORY_BYTES) / (term_count * channel_bytes)), 1)
    if width > (line_width := _LINE_BYTES // itemsize):
        width -= width % line_width  # A pass over the edges serves a whole line.
    return [*range(0, channel_count, width), channel_count]


def _read_channels(x: Tensor, start: int, stop: int) -> Tensor:
    """Channels `start` to `stop` of `x` as a dense tensor, with ones past its last."""
    count = min(stop, x.shape[-1]) - start
    if x.layout == torch.strided:
        chunk = x.narrow(-1, start, count)
    else:
        chunk = x.narrow_copy(x.dim() - 1, start, count).to_dense()
    return chunk if start + count == stop else torch.nn.functional.pad(chunk, (0, 1), value=1.0)


def _select_rows(terms: Tensor, index: Tensor | None, rows: slice) -> Tensor:
    return terms[..., rows, :, :] if index is None else terms.index_select(-3, index[rows])


def _split_rows(target: Tensor) -> list[slice]:
    row_count = target.shape[-3]
    step = max(_BLOCK_BYTES * row_count // max(target.nbytes, 1), 1)
    return [slice(start, start + step) for start in range(0, row_count, step)]


def _fill_directly(
    target: Tensor,
    compute_chunk: Callable[[int, int], Tensor],
    bounds: list[int],
    index: Tensor | None,
    advance: Callable[[], object],
) -> None:
    for start, stop in pairwise(bounds):
        terms = compute_chunk(start, stop)
        for rows in _split_rows(target):
            target[..., rows, :, start:stop].copy_(_select_rows(terms, index, rows))
        del terms  # before the next chunk is allocated
        advance()


def _fill_file(
    target: Tensor,
    compute_chunk: Callable[[int, int], Tensor],
    bounds: list[int],
    index: Tensor | None,
    write: Callable[[Tensor, Tensor], object],
) -> None:
    """Fill a mapped file, and dirty each of its pages twice rather than once for each chunk.

    Each block of rows first holds its chunks one after another, and is interleaved at the end.
    `write(view, values)` fills a contiguous view of `target`.
    """
    chunks = list(pairwise(bounds))
    is_staged = len(chunks) > 1 and target.dim() == 3 and target.is_contiguous()
    with _show_progress(len(chunks) + is_staged) as advance:
        if not is_staged:
            _fill_directly(target, compute_chunk, bounds, index, advance)
            return
        blocks = _split_rows(target)
        for start, stop in chunks:
            terms = compute_chunk(start, stop)
            for rows in blocks:
                write(_view_staged(target[rows], start, stop), _select_rows(terms, index, rows))
            del terms
            advance()

        def write_block(rows: slice) -> None:
            write(block := target[rows], _interleave_chunks(block, chunks))

        # One thread interleaves while the other writes.
        with ThreadPoolExecutor(min(torch.get_num_threads(), 2)) as pool:
            list(pool.map(write_block, blocks))
        advance()


def _interleave_chunks(block: Tensor, chunks: list[tuple[int, int]]) -> Tensor:
    """A staged `block` in its final order. NumPy moves a chunk's channels as one opaque item."""
    result = np.empty_like(block.numpy())
    for start, stop in chunks:
        item = f"V{(stop - start) * block.itemsize}"
        result[..., start:stop].view(item)[...] = (
            _view_staged(block, start, stop).numpy().view(item)
        )
    return torch.from_numpy(result)


def _view_staged(block: Tensor, start: int, stop: int) -> Tensor:
    """The contiguous part of `block` that holds channels `start` to `stop` for the time being."""
    rows, term_count, _ = block.shape
    size = rows * term_count
    return block.view(-1)[start * size : stop * size].view(rows, term_count, stop - start)


@contextmanager
def _show_progress(total: int) -> Iterator[Callable[[], object]]:
    """A function that advances a bar on stderr, which is shown if that is a terminal."""
    from rich.console import Console  # Its import takes 50 ms.
    from rich.progress import Progress

    console = Console(stderr=True)
    is_hidden = not (console.is_terminal or console.is_jupyter)
    with Progress(console=console, transient=True, disable=is_hidden) as progress:
        task = progress.add_task("Writing terms", total=total)
        yield lambda: progress.advance(task)
