"""Builds the CSR layout in one call of the CUDA library; see csrc/cuda/layout.cuh."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from jacobiconv_fast._compat.cuda import get_current_stream
from jacobiconv_fast._compat.tensors import materialize_tensor
from jacobiconv_fast._native.abi import DTYPES, LAYOUT_REQUEST, get_address
from jacobiconv_fast.backends.gpu import structure as gpu_structure
from jacobiconv_fast.backends.gpu.streams import get_or_build
from jacobiconv_fast.backends.gpu.structure import BIN_COUNT, count_slots, may_use_windows
from jacobiconv_fast.graph import Matrix, SparsityPattern


def is_supported(matrix: Matrix) -> bool:
    """Whether the library can build this layout. It does not sort columns for `optimize`."""
    pattern = matrix.pattern
    is_square = pattern.shape[0] == pattern.shape[1]
    return (
        not pattern.optimize
        and 0 < count_slots(pattern) < 2**31
        and (is_square or matrix.values is not None)
    )


def count_structure_words(pattern: SparsityPattern) -> tuple[int, ...]:
    """The length of each array of `gpu_structure.Structure`, in which order they are stored."""
    rows = pattern.shape[0]
    return count_slots(pattern), rows + 1, rows, BIN_COUNT, rows, pattern.rows.shape[0]


def build_layout(
    kernels: Any, matrix: Matrix, dtype: torch.dtype
) -> tuple[tuple[int, ...], Tensor, Tensor]:
    """The addresses of a `JcCsr` but for its tags, and the storages of its structure and values.

    The pattern's first layout has both in one int32 storage, which later ones share for structure.
    """
    pattern, device, entry_rows = matrix.pattern, matrix.device, matrix.pattern.rows
    values = None if matrix.values is None else materialize_tensor("edge_weight", matrix.values)
    rows, stored, sizes = pattern.shape[0], entry_rows.shape[0], count_structure_words(pattern)
    value_words = (3 * rows if values is None else sizes[0]) * dtype.itemsize // 4
    is_first = build_layout not in pattern.layouts
    offset = -(-sum(sizes) // 8) * 8 if is_first else 0  # of the values, aligned to 32 bytes
    storage = entry_rows.new_empty(offset + value_words)

    def run_kernels(structure: Tensor, scratch: Tensor | None) -> tuple[int, ...]:
        offsets = accumulate(sizes[:-1], initial=0)
        arrays = [structure.data_ptr() + 4 * words for words in offsets]
        first, stride = storage.data_ptr() + 4 * offset, rows * dtype.itemsize
        if values is None:
            inputs, outputs = (0, 0, 0), (0, first, first + stride, first + 2 * stride)
        else:
            inputs = values.data_ptr(), DTYPES[values.dtype], values.stride(0)
            outputs = first, 0, 0, 0
        request = LAYOUT_REQUEST.pack(
            *(*pattern.shape, stored, sizes[0], may_use_windows(pattern)),
            *(*gpu_structure.WINDOWS[1:], entry_rows.data_ptr(), pattern.cols.data_ptr(), *arrays),
            *((0, 0) if scratch is None else (scratch.data_ptr(), scratch.shape[0])),
            *(DTYPES[dtype], *inputs, get_address(matrix.row_scale), get_address(matrix.col_scale)),
            *outputs,
        )
        kernels.jc_cuda_build_layout(device.index or 0, request, get_current_stream(device))
        column, row_ptr, position, row_bin_offsets = arrays[:4]
        return row_ptr, column, position, row_bin_offsets, *outputs

    if is_first:
        # The kernels' own arrays, and a margin for those of CUB's sorts.
        addresses = run_kernels(storage, entry_rows.new_empty(5 * stored + 7 * rows + 2**20))
        get_or_build(pattern.layouts, build_layout, device, lambda: (storage,))
        return addresses, storage, storage
    entry = pattern.layouts[build_layout]
    entry.register_stream()
    return run_kernels(entry.arrays[0], None), entry.arrays[0], storage
