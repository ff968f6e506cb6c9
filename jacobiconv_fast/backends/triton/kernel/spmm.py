"""One step of the recurrence: a sparse-dense product (SpMM), load-balanced by entries.

A program gathers for `SLOTS` slots at once, each taking a quad of entries in a round. Long rows
come first and are binned by length, with 64, 8 or 1 slots for each row. A hub is split into
`HUB_TILES` whole tiles, and the last program to finish adds their partial sums in a fixed order.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from jacobiconv_fast.backends import gpu_heuristics

from .arguments import DROPPED_PRODUCT, FILTER, PRODUCT, SUM, load_scale, to_ptr

HUB_TILES = tl.constexpr(gpu_heuristics.HUB_PIECES)


class BinLimits(NamedTuple):
    """log2 of the maximum quads in a row that has one slot, and in a row that is not a hub."""

    chunk: tl.tensor
    hub: tl.tensor


class Step(NamedTuple):
    """previous = (s A + t) term - u previous + alpha addend, on the lanes that have a channel."""

    term: tl.tensor
    previous: tl.tensor
    addend: tl.tensor
    s: tl.tensor
    t: tl.tensor
    u: tl.tensor
    alpha: tl.tensor
    has_previous: tl.tensor
    has_channel: tl.tensor
    key: tl.tensor  # of each lane's dropout
    threshold: tl.tensor


@triton.jit
def _is_kept(step, tag):
    """`jacobiconv_fast.backends.masks` defines this."""
    salt, multiplier = step.key.to(tl.uint32), (step.key >> 32).to(tl.uint32) | 1
    return (tag ^ salt) * multiplier >= step.threshold.to(tl.uint32)


@triton.jit
def _sum_quads(
    csr, step, first, count, splits, max_quads,
    KIND: tl.constexpr, W: tl.constexpr, WEIGHTED: tl.constexpr,
):  # fmt: skip
    """For each slot, the sum of the quads in [first, first + count) at stride `splits`."""
    T: tl.constexpr = step.term.dtype.element_ty
    source = step.term + tl.arange(0, W)[None, :]
    total = tl.zeros((first.shape[0], W), T)
    # Only a scalar counts the rounds: an index carried by the loop would get a layout of its own,
    # and reach the gather through shared memory.
    offset = 0
    while offset < max_quads:
        quad, in_bounds = first.to(tl.int64) + offset, offset < count
        for i in tl.static_range(4):
            if i % 2 == 0:  # Two columns in each load.
                pairs = to_ptr(csr.col_indices, tl.uint64)
                pair = tl.load(pairs + 2 * quad + i // 2, in_bounds, other=0)
            column = (pair >> 32 * (i % 2)).to(tl.uint32).to(tl.int64)
            neighbor = tl.load(source + column * W, in_bounds & step.has_channel, other=0)
            if KIND == DROPPED_PRODUCT:
                tag = tl.load(to_ptr(csr.tag, tl.uint32) + 4 * quad + i, in_bounds, other=0)
                neighbor = tl.where(_is_kept(step, tag), neighbor, 0)
            if WEIGHTED:
                neighbor *= tl.load(to_ptr(csr.weights, T) + 4 * quad + i, in_bounds, other=0)
            total += neighbor
        offset += splits
    return total


@triton.jit
def _gather(csr, step, row, valid, split, splits, KIND: tl.constexpr, W: tl.constexpr):
    """For each slot, the sum of quads split, split + splits, ... of its row."""
    row_ptr = to_ptr(csr.row_ptr, tl.int32)
    first = tl.load(row_ptr + row, valid, other=0) + split
    count = tl.load(row_ptr + row + 1, valid, other=0) - first
    max_quads = tl.max(count)
    if csr.weights != 0:
        total = _sum_quads(csr, step, first, count, splits, max_quads, KIND, W, True)
    else:
        total = _sum_quads(csr, step, first, count, splits, max_quads, KIND, W, False)
    return total


@triton.jit
def _load_diagonal(csr, step, row, valid, KIND: tl.constexpr, W: tl.constexpr):
    """The part of a row's new term that needs no gather, and the factor on the gathered sum."""
    T: tl.constexpr = step.term.dtype.element_ty
    index, mask = row.to(tl.int64) * W + tl.arange(0, W)[None, :], valid & step.has_channel
    result = tl.zeros(index.shape, T)
    if KIND < PRODUCT:
        result += step.t * tl.load(step.term + index, mask, other=0)
        result -= step.u * tl.load(step.previous + index, mask & step.has_previous, other=0)
    if (KIND == FILTER) | (KIND == SUM):
        result += step.alpha * tl.load(step.addend + index, mask, other=0)
    return result, step.s * load_scale(csr.output_scale, row, valid, T)


@triton.jit
def _store_row(step, row, valid, result, W: tl.constexpr):
    index = row.to(tl.int64) * W + tl.arange(0, W)[None, :]
    tl.store(step.previous + index, result, valid & step.has_channel)


@triton.jit
def _spmm_bin(
    csr, group, step, tile, begin, end,
    KIND: tl.constexpr, W: tl.constexpr, SLOTS: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """Rows `begin` to `end`. Returns this program's first tile of the next bin."""
    ROWS: tl.constexpr = SLOTS // SPLITS
    slot = tl.arange(0, SLOTS)[:, None]
    tile_count = tl.cdiv(end - begin, ROWS)
    while tile < tile_count:
        first = begin + tile * ROWS
        row, out_row = first + slot // SPLITS, first + tl.arange(0, ROWS)[:, None]
        result, output_scale = _load_diagonal(csr, step, out_row, out_row < end, KIND, W)
        total = _gather(csr, step, row, row < end, slot % SPLITS, SPLITS, KIND, W)
        if SPLITS > 1:
            total = tl.sum(tl.reshape(total, (ROWS, SPLITS, W)), 1)
        _store_row(step, out_row, out_row < end, result + output_scale * total, W)
        tile += group.size
    return tile - tile_count


@triton.jit
def _spmm_hubs(csr, group, step, hubs, KIND: tl.constexpr, W: tl.constexpr, SLOTS: tl.constexpr):
    slot, lane = tl.arange(0, SLOTS)[:, None], tl.arange(0, W)[None, :]
    tile = group.rank
    while tile < hubs * HUB_TILES:
        hub, part = tile // HUB_TILES, tile % HUB_TILES
        row = tl.full((SLOTS, 1), hub, tl.int32)
        total = _gather(csr, step, row, row < hubs, part * SLOTS + slot, HUB_TILES * SLOTS, KIND, W)
        partials = group.hub_partials + hub.to(tl.int64) * (HUB_TILES * W) + lane
        tl.store(partials + part * W, tl.sum(total, 0, keep_dims=True))
        tl.debug_barrier()  # The partial sum is written before the counter is incremented.
        arrived = tl.atomic_add(group.hub_counters + hub, 1, sem="acq_rel")
        tl.debug_barrier()  # The increment precedes all reads of the partial sums.
        if (arrived + 1) % HUB_TILES == 0:
            tile_sums = tl.load(partials + tl.arange(0, HUB_TILES)[:, None] * W)
            row_sum = tl.sum(tile_sums, 0, keep_dims=True)
            out_row = tl.full((1, 1), hub, tl.int32)
            result, output_scale = _load_diagonal(csr, step, out_row, out_row < hubs, KIND, W)
            _store_row(step, out_row, out_row < hubs, result + output_scale * row_sum, W)
        tile += group.size
    return tile - hubs * HUB_TILES


@triton.jit
def multiply(csr, group, step, limits, KIND: tl.constexpr, W: tl.constexpr, SLOTS: tl.constexpr):
    """The tiles of all bins are assigned to the programs in one round-robin sequence."""
    row_bin_offsets = to_ptr(csr.row_bin_offsets, tl.int32)
    hubs = tl.load(row_bin_offsets + limits.hub)
    medium_end = tl.load(row_bin_offsets + limits.chunk)
    long_end = tl.load(row_bin_offsets + limits.chunk + 3)
    tile = _spmm_hubs(csr, group, step, hubs, KIND, W, SLOTS)
    tile = _spmm_bin(csr, group, step, tile, hubs, long_end, KIND, W, SLOTS, min(SLOTS, 64))
    tile = _spmm_bin(csr, group, step, tile, long_end, medium_end, KIND, W, SLOTS, 8)
    _spmm_bin(csr, group, step, tile, medium_end, csr.rows, KIND, W, SLOTS, 1)
