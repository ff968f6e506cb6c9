"""A linear map of the nonzero features that survive dropout; see csrc/cpu/feature_entries.h."""

from ctypes import byref, c_double, c_int64

import torch
from torch import Tensor

from jacobiconv_fast._native.abi import DTYPES, FEATURES, LINEAR, MASKS, get_address
from jacobiconv_fast._native.cpu_library import get_library
from jacobiconv_fast.backends import masks
from jacobiconv_fast.backends.interface import FeatureEntries

_BLOCK_ELEMENTS = 2**13  # of a dense matrix, so that a block's entries stay in the L1 cache
_CSR_BLOCK_ROWS = 64
_MAX_COLS = 2**31


class CpuFeatureEntries(FeatureEntries):
    def __init__(self, x: Tensor, block_rows: int, capacity: int, p: float) -> None:
        (rows, cols), self.dtype, self.scale = x.shape, x.dtype, masks.compute_scale(p)
        self.shape, self.count = (rows, cols), c_int64()
        ranges_bytes, values_bytes = 16 * -(-rows // block_rows), capacity * x.itemsize
        size = ranges_bytes + values_bytes + 4 * capacity
        self.storage = torch.empty(size, dtype=torch.uint8, device="cpu")
        values = (ranges := self.storage.data_ptr()) + ranges_bytes
        sizes = DTYPES[x.dtype], rows, cols, block_rows, capacity
        self.record = FEATURES.pack(*sizes, ranges, values + values_bytes, values)

    def fill(self, keys: Tensor | None, p: float, *arrays: Tensor | None) -> int:
        """Scan a dense matrix, or CSR values, row_ptr and col_indices. Counts the kept entries."""
        mask = MASKS.pack(get_address(keys), 1, masks.compute_threshold(p), self.scale)
        inputs = *map(get_address, arrays), torch.get_num_threads(), byref(self.count)
        get_library().jc_cpu_compress_features(self.record, mask, *inputs)
        return self.count.value

    def multiply(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        out = weight.new_empty((self.shape[0], weight.shape[0]))
        self._run(False, out, weight.contiguous(), None if bias is None else bias.contiguous())
        return out

    def multiply_transposed(self, grad: Tensor) -> tuple[Tensor, Tensor]:
        grads = grad.new_empty((grad.shape[1], self.shape[1])), grad.new_empty(grad.shape[1])
        self._run(True, grad.contiguous(), *grads)
        return grads

    def _run(self, is_backward: bool, signal: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        addresses = signal.data_ptr(), weight.data_ptr(), get_address(bias)
        call = LINEAR.pack(signal.shape[1], self.count.value, self.scale, *addresses)
        get_library().jc_cpu_multiply_features(self.record, call, is_backward)


def compress_features(
    x: Tensor, keys: Tensor | None, p: float, out_channels: int
) -> FeatureEntries | None:
    """`Backend.compress_features`."""
    cols, size = x.shape[1], x.numel()
    if x.itemsize < 4 or not (size and out_channels) or cols > _MAX_COLS:
        return None
    if x.layout != torch.strided:
        return _compress_csr(x.to_sparse_csr(), keys, p)
    if not (p or x.is_contiguous()):
        return None
    x, density = x.contiguous(), c_double()
    get_library().jc_cpu_sample_density(x.data_ptr(), DTYPES[x.dtype], size, byref(density))
    if not _is_sparse_faster(density.value * (1 - p), p, size, out_channels):
        return None
    # The sample's error is a few entries in 2,048. A second scan has the exact count.
    count = min(int((1.25 * density.value + 0.01) * (1 - p) * size) + 1024, size)
    while True:
        entries = CpuFeatureEntries(x, max(_BLOCK_ELEMENTS // cols, 1), capacity := count, p)
        if (count := entries.fill(keys, p, x, None, None)) <= capacity:
            return entries


def _is_sparse_faster(kept_density: float, p: float, size: int, out_channels: int) -> bool:
    """Compares the cost for each element with that of dropout and a BLAS product."""
    if not p and size * out_channels < 2**19:  # BLAS then takes less than this module's Python.
        return False
    return kept_density * (out_channels + 16) < 0.25 * out_channels + (12 if p else 6)


def _compress_csr(x: Tensor, keys: Tensor | None, p: float) -> FeatureEntries:
    values, row_ptr, col_indices = x.values(), x.crow_indices().long(), x.col_indices().long()
    block_rows = min(_CSR_BLOCK_ROWS, _MAX_COLS // x.shape[1])
    entries = CpuFeatureEntries(x, block_rows, values.shape[0], p)
    arrays = [array.contiguous() for array in (values, row_ptr, col_indices)]
    has_shape = row_ptr.shape == (x.shape[0] + 1,) and col_indices.shape == values.shape
    if not has_shape or entries.fill(keys, p, *arrays) < 0:
        raise IndexError(
            f"x is a malformed sparse matrix: its indices do not fit its shape {list(x.shape)}"
        )
    return entries
