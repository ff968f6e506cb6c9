"""The kernel's arguments, grouped as in csrc/abi.h and csrc/cuda/plan.h.

A tensor is passed as an address and a `JcDtype`, so that one compiled kernel handles all dtypes.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from jacobiconv_fast._native import abi

FILTER = tl.constexpr(abi.FILTER)
FILTER_BACKWARD = tl.constexpr(abi.FILTER_BACKWARD)
STACK = tl.constexpr(abi.STACK)
SUM = tl.constexpr(abi.SUM)
PRODUCT = tl.constexpr(abi.PRODUCT)
DROPPED_PRODUCT = tl.constexpr(abi.DROPPED_PRODUCT)
_FLOAT32, _FLOAT64, _FLOAT16, _BFLOAT16 = map(tl.constexpr, abi.DTYPES.values())


class Signal(NamedTuple):
    data: tl.tensor
    dtype: tl.tensor
    batch_stride: tl.tensor
    row_stride: tl.tensor
    term_stride: tl.tensor
    channel_stride: tl.tensor


class Steps(NamedTuple):
    data: tl.tensor
    dtype: tl.tensor
    columns: tl.tensor
    step_stride: tl.tensor
    column_stride: tl.tensor
    grad: tl.tensor


class Csr(NamedTuple):
    rows: tl.tensor
    cols: tl.tensor
    row_ptr: tl.tensor
    col_indices: tl.tensor
    position: tl.tensor
    row_bin_offsets: tl.tensor
    weights: tl.tensor  # `JcCsr.values`; Triton's tuple type reserves that name
    output_scale: tl.tensor
    tag: tl.tensor


class Masks(NamedTuple):
    keys: tl.tensor
    width: tl.tensor
    threshold: tl.tensor
    scale: tl.tensor


class ProgramGroup(NamedTuple):
    """The programs that run one slice of channels together, and their part of the workspace."""

    rank: tl.tensor
    size: tl.tensor
    buffers: tl.tensor  # [buffers, max(rows, cols) + 1, W]
    hub_partials: tl.tensor  # [hubs, HUB_TILES, W]
    hub_counters: tl.tensor  # [hubs]


@triton.jit
def to_ptr(address, dtype: tl.constexpr):
    return address.to(tl.int64).to(tl.pointer_type(dtype))


@triton.jit
def bitcast_f64(word):
    return word.to(tl.int64).to(tl.float64, bitcast=True)


@triton.jit
def load_scale(address, index, mask, T: tl.constexpr):
    """Elements of one of the matrix's arrays. A null array is all ones."""
    return tl.load(to_ptr(address, T) + index, mask & (address != 0), other=1)


@triton.jit
def load_tensor(address, dtype, index, mask, T: tl.constexpr):
    """Elements of a tensor as `T`, and zero where masked."""
    if dtype == _FLOAT32:
        value = tl.load(to_ptr(address, tl.float32) + index, mask).to(T)
    elif dtype == _FLOAT64:
        value = tl.load(to_ptr(address, tl.float64) + index, mask).to(T)
    elif dtype == _FLOAT16:
        value = tl.load(to_ptr(address, tl.float16) + index, mask).to(tl.float32).to(T)
    else:
        bits = tl.load(to_ptr(address, tl.uint16) + index, mask).to(tl.uint32) << 16
        value = bits.to(tl.float32, bitcast=True).to(T)
    return tl.where(mask, value, 0)


@triton.jit
def _to_bfloat16(value):
    """Rounds to nearest even. Every kernel has this branch, and older GPUs lack the type."""
    bits = value.to(tl.uint32, bitcast=True)
    return tl.where(value == value, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF).to(tl.uint16)


@triton.jit
def store_tensor(address, dtype, index, value, mask):
    if dtype == _FLOAT32:
        tl.store(to_ptr(address, tl.float32) + index, value.to(tl.float32), mask)
    elif dtype == _FLOAT64:
        tl.store(to_ptr(address, tl.float64) + index, value.to(tl.float64), mask)
    elif dtype == _FLOAT16:
        tl.store(to_ptr(address, tl.float16) + index, value.to(tl.float32).to(tl.float16), mask)
    else:
        tl.store(to_ptr(address, tl.uint16) + index, _to_bfloat16(value.to(tl.float32)), mask)
