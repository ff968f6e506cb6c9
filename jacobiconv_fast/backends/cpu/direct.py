"""Selects and launches the kernel of csrc/cpu/direct.cpp, for a few steps on a wide signal."""

import torch
from torch import Tensor

from jacobiconv_fast._compat.tensors import materialize_tensor
from jacobiconv_fast._native.abi import (
    DIRECT_LAYOUT,
    DTYPES,
    PRODUCT,
    STACK,
    SUM,
    get_address,
)
from jacobiconv_fast._native.cpu_library import get_library
from jacobiconv_fast._utils.modes import get_compute_dtype
from jacobiconv_fast.backends.interface import LaunchParams
from jacobiconv_fast.backends.native import Launcher
from jacobiconv_fast.graph import Matrix
from jacobiconv_fast.graph.matrix import cache_layout

_PREFETCH_ENTRIES = 16
# Against a sliced layout that is already built, a product is then 1.2 to 2.5 times as fast on
# graphs of degree 2 to 9, and 0.7 to 1.1 times on those of degree 31 and 76.
_MAX_MEAN_DEGREE, _MIN_ROW_BYTES, _MAX_STEPS = 12, 128, 3
# A graph this small is often a mini-batch, whose sliced layout takes longer than its product.
_MAX_BATCH_ENTRIES, _MIN_BATCH_ROW_BYTES = 2**15, 64


def is_direct_faster(matrix: Matrix, params: LaunchParams) -> bool:
    """It does not depend on reuse, so that a first and a later call have equal bits."""
    kind, x, table = params[:3]
    if kind != PRODUCT and (
        kind not in (STACK, SUM) or params.gamma is not None or table.shape[0] > _MAX_STEPS
    ):
        return False
    pattern, row_bytes = matrix.pattern, x.shape[-1] * x.itemsize
    entry_count = pattern.rows.shape[0]
    if pattern.optimize or entry_count > _MAX_MEAN_DEGREE * pattern.shape[0]:
        return False
    if entry_count > _MAX_BATCH_ENTRIES:
        return row_bytes >= _MIN_ROW_BYTES
    return kind == PRODUCT or row_bytes >= _MIN_BATCH_ROW_BYTES


@cache_layout
def _get_layout(matrix: Matrix, dtype: torch.dtype) -> tuple[bytes, Tensor]:
    """A packed `JcDirectLayout`, and the memory that it points at."""
    pattern, values = matrix.pattern, matrix.values
    if values is not None:
        values = materialize_tensor("edge_weight", values)
        values = values.to(get_compute_dtype(values)).contiguous()
    rows, count = pattern.rows, pattern.rows.shape[0]
    value_words, index_words = count * dtype.itemsize // 4, count + _PREFETCH_ENTRIES
    memory = rows.new_empty(value_words + index_words + pattern.shape[0] + 2)
    indices = (base := memory.data_ptr()) + 4 * value_words
    sizes = DTYPES[dtype], *pattern.shape, count
    record = DIRECT_LAYOUT.pack(*sizes, indices + 4 * index_words, indices, base)
    get_library().jc_cpu_build_direct_layout(
        *(record, rows.data_ptr(), pattern.cols.data_ptr()),
        *((0, 0) if values is None else (values.data_ptr(), DTYPES[values.dtype])),
        *(get_address(matrix.row_scale), get_address(matrix.col_scale)),
    )
    return record, memory


def create_direct_launcher(matrix: Matrix, dtype: torch.dtype) -> Launcher:
    """A launcher that keeps the layout's memory alive."""
    layout, run = _get_layout(matrix, dtype), get_library().jc_cpu_run_direct
    return lambda call: run(call, layout[0], torch.get_num_threads())
