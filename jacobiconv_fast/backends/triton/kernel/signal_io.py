"""Passes over a slice of channels that need no neighbors.

The caller's tensors are in node order, and the buffers are `[rows, W]` in position order.
"""

import triton
import triton.language as tl

from .arguments import load_scale, load_tensor, store_tensor, to_ptr


@triton.jit
def _get_offset(signal, column, channels, term):
    batch, channel = column // channels, column % channels
    return batch * signal.batch_stride + term * signal.term_stride + channel * signal.channel_stride


@triton.jit
def _flatten(tile):
    """With strides that it does not know, Triton would lay a warp down a tile's rows."""
    return tl.reshape(tile, (tile.numel,))


@triton.jit
def read_signal(
    csr, group, signal, term, scale, column, valid, channels, alpha, target, copy,
    W: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """target = alpha * scale * signal, and copy = scale * signal unless `copy` is None."""
    T: tl.constexpr = target.dtype.element_ty
    base = _get_offset(signal, column, channels, term)
    first = group.rank.to(tl.int64) * SLOTS
    while first < csr.cols:
        node = first + tl.arange(0, SLOTS)[:, None]
        in_bounds = node < csr.cols
        index, mask = _flatten(base + node * signal.row_stride), _flatten(in_bounds & valid)
        value = tl.reshape(load_tensor(signal.data, signal.dtype, index, mask, T), (SLOTS, W))
        value *= load_scale(scale, node, in_bounds, T)
        is_square = csr.rows == csr.cols
        position = tl.load(to_ptr(csr.position, tl.int32) + node, in_bounds & is_square, other=0)
        offsets = tl.where(is_square, position.to(tl.int64), node) * W + tl.arange(0, W)[None, :]
        tl.store(target + offsets, alpha * value, in_bounds)
        if copy is not None:
            tl.store(copy + offsets, value, in_bounds)
        first += group.size * SLOTS


@triton.jit
def write_signal(
    csr, group, signal, term, scale, column, valid, channels, alpha, source, extra, has_extra,
    W: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """signal = scale * (alpha * source + extra)."""
    base = _get_offset(signal, column, channels, term)
    first = group.rank.to(tl.int64) * SLOTS
    while first < csr.rows:
        node = first + tl.arange(0, SLOTS)[:, None]
        in_bounds = node < csr.rows
        position = tl.load(to_ptr(csr.position, tl.int32) + node, in_bounds, other=0)
        offsets, mask = position.to(tl.int64) * W + tl.arange(0, W)[None, :], in_bounds & valid
        value = alpha * tl.load(source + offsets, mask, other=0)
        if extra is not None:
            value += tl.load(extra + offsets, mask & has_extra, other=0)
        value *= load_scale(scale, node, in_bounds, value.dtype)
        index = _flatten(base + node * signal.row_stride)
        store_tensor(signal.data, signal.dtype, index, _flatten(value), _flatten(mask))
        first += group.size * SLOTS


@triton.jit
def accumulate_term(csr, group, step, x, total, accumulate, W: tl.constexpr, SLOTS: tl.constexpr):
    """This program's partial dot products of term and `x`. If `accumulate`, total += alpha term."""
    dots = tl.zeros((SLOTS, W), x.dtype.element_ty)
    first = group.rank.to(tl.int64) * SLOTS
    while first < csr.rows:
        row = first + tl.arange(0, SLOTS)[:, None]
        offsets, mask = row * W + tl.arange(0, W)[None, :], (row < csr.rows) & step.has_channel
        term = tl.load(step.term + offsets, mask, other=0)
        dots += term * tl.load(x + offsets, mask, other=0)
        old_total = tl.load(total + offsets, mask & accumulate & step.has_previous, other=0)
        tl.store(total + offsets, old_total + step.alpha * term, mask & accumulate)
        first += group.size * SLOTS
    return tl.sum(dots, 0, keep_dims=True)
