"""Launches the kernels of the CPU library."""

from ctypes import byref, c_double
from typing import Any

import torch
from torch import Tensor

from jacobiconv_fast._native.abi import DTYPES, ITERATION, LANCZOS, get_address
from jacobiconv_fast._native.cpu_library import get_library, raise_status
from jacobiconv_fast._utils.modes import get_compute_dtype
from jacobiconv_fast.backends.cpu.direct import create_direct_launcher, is_direct_faster
from jacobiconv_fast.backends.cpu.features import compress_features
from jacobiconv_fast.backends.cpu.layout import get_cpu_layout, get_slot_entries, get_slot_tags
from jacobiconv_fast.backends.interface import LaunchParams, Outputs, Projection
from jacobiconv_fast.backends.masks import Masks
from jacobiconv_fast.backends.native import (
    NULL_FIELDS,
    Launcher,
    NativeBackend,
    describe_signal,
    pack_dropout,
)
from jacobiconv_fast.graph import Matrix, SparsityPattern
from jacobiconv_fast.graph.matrix import cache_layout


class Cpu(NativeBackend):
    name = "cpu"
    reads_half = False
    expands_bases = runs_lanczos = True
    compress_features = staticmethod(compress_features)

    def get_unavailable_reason(self, device: torch.device) -> str | None:
        if device.type != "cpu":
            return "it runs on CPU tensors only"
        try:
            get_library()
        except ImportError as error:
            return str(error)
        return None

    def create_launcher(self, matrix: Matrix, params: LaunchParams) -> Launcher:
        if is_direct_faster(matrix, params):
            return create_direct_launcher(matrix, params.x.dtype)
        layout, run = byref(get_cpu_layout(matrix, params.x.dtype)), get_library().jc_cpu_run
        get_thread_count = torch.get_num_threads

        def launch(call: bytes) -> None:
            while status := run(call, layout, get_thread_count()):
                raise_status(status)

        return launch

    def expand_basis(self, record: bytes, device: torch.device) -> float:
        get_library().jc_cpu_expand_basis(record, byref(amplification := c_double()))
        return amplification.value

    def run_lanczos(
        self, matrix: Matrix, x: Tensor, alpha: Tensor, terms: Tensor, factors: Tensor, grad: Any
    ) -> Tensor:
        x, alpha = x.contiguous(), alpha.contiguous()
        out, scratch = torch.empty_like(x), None if grad is None else x.new_empty((2, *x.shape))
        arrays = map(get_address, (alpha, x, out, terms, factors, grad, scratch))
        call = LANCZOS.pack(DTYPES[x.dtype], x.shape[1], alpha.shape[0] - 1, *arrays)
        layout = byref(get_cpu_layout(matrix, x.dtype))
        while status := get_library().jc_cpu_run_lanczos(call, layout, torch.get_num_threads()):
            raise_status(status)
        return out

    def iterate(
        self, matrix: Matrix, x: Tensor, K: int, alpha: float, projection: Projection
    ) -> Tensor:
        low, high, is_fixed, _ = projection
        fixed = None if is_fixed is None else is_fixed.to(x.dtype).expand_as(x)
        out = x.new_empty(x.shape)
        call = ITERATION.pack(
            *(DTYPES[x.dtype], x.shape[1], K, *describe_signal(x, False)),
            *(NULL_FIELDS if fixed is None else describe_signal(fixed, False)),
            *(out.data_ptr(), alpha, 1 - alpha, low, high),
        )
        layout = byref(get_cpu_layout(matrix, x.dtype))
        while get_library().jc_cpu_iterate(call, layout, torch.get_num_threads()):
            pass
        return out

    def launch_with_entry_grads(
        self, matrix: Matrix, transpose: Matrix, params: LaunchParams, dtype: torch.dtype
    ) -> tuple[Outputs, Tensor]:
        entries, signal_dtype = get_slot_entries(matrix.pattern), params.x.dtype
        layouts = [byref(get_cpu_layout(side, signal_dtype)) for side in (matrix, transpose)]
        grads = entries.new_empty(count := matrix.pattern.rows.shape[0], dtype=dtype)
        tail = entries.data_ptr(), count, DTYPES[dtype], grads.data_ptr(), torch.get_num_threads()

        def launch(call: bytes) -> None:
            while get_library().jc_cpu_run_with_gradients(call, *layouts, *tail):
                pass

        return self.launch(matrix, params, launch), grads

    def compute_sddmm(self, pattern: SparsityPattern, left: Tensor, right: Tensor) -> Tensor:
        dtype = get_compute_dtype(left)
        sides = _to_node_major(left, dtype), _to_node_major(right, dtype)
        out = left.new_empty(count := pattern.rows.shape[0], dtype=dtype)
        entries = pattern.rows.data_ptr(), pattern.cols.data_ptr(), count
        signals = DTYPES[dtype], sides[0].data_ptr(), sides[1].data_ptr(), sides[0].shape[1]
        get_library().jc_cpu_sddmm(*entries, *signals, out.data_ptr())
        return out if dtype == left.dtype else out.to(left.dtype)

    def apply_dropout(self, x: Tensor, keys: Tensor, p: float) -> Tensor:
        return _run_dropout(None, x, keys, p)

    def multiply_with_dropout(self, matrix: Matrix, x: Tensor, keys: Tensor, p: float) -> Tensor:
        if matrix.col_scale is not None or matrix.pattern.optimize:  # Features have neither.
            return super().multiply_with_dropout(matrix, x, keys, p)
        return _run_dropout(matrix, x, keys, p)

    def run_dropped_pagerank(
        self, matrix: Matrix, x: Tensor, keys: Tensor, p: float, alpha: float, is_adjoint: bool
    ) -> Tensor:
        matrix = _get_explicit_matrix(matrix) if matrix.values is None else matrix
        matrix = matrix.T if is_adjoint else matrix
        x, keys = x.contiguous(), keys.contiguous()
        out = torch.empty_like(x)
        call = pack_dropout(x.unsqueeze(1), out, Masks(keys, x.shape[1], p))
        layout, tags = byref(get_cpu_layout(matrix, x.dtype)), get_slot_tags(matrix.pattern)
        tail = keys.shape[0], byref(c_double(alpha)), is_adjoint, torch.get_num_threads()
        while get_library().jc_cpu_dropped_pagerank(call, layout, tags.data_ptr(), *tail):
            pass
        return out


def _to_node_major(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x` as a contiguous matrix with a row for each node."""
    x = x if x.dim() == 2 else x.movedim(-2, 0).flatten(1)
    return (x if x.dtype == dtype else x.to(dtype)).contiguous()


@cache_layout
def _get_explicit_matrix(matrix: Matrix) -> Matrix:
    """A matrix of two scales, with a value for each entry in their place."""
    return Matrix(matrix.pattern, matrix.compute_entry_values())


def _run_dropout(matrix: Matrix | None, x: Tensor, keys: Tensor, p: float) -> Tensor:
    """Dropout on `matrix` in its product with `x`, or on `x` if there is no matrix."""
    signal, keys = x.to(get_compute_dtype(x)).contiguous(), keys.contiguous()
    out = signal.new_empty((len(x) if matrix is None else matrix.pattern.shape[0], *x.shape[1:]))
    if not (signal.numel() and out.numel()):
        return out.zero_().to(x.dtype)
    call = pack_dropout(signal, out, Masks(keys, x.shape[2], p))
    if matrix is None:
        get_library().jc_cpu_dropout(call)
    else:
        layout, tags = get_cpu_layout(matrix, signal.dtype), get_slot_tags(matrix.pattern)
        get_library().jc_cpu_dropped_product(call, byref(layout), tags.data_ptr())
    return out.to(x.dtype)
