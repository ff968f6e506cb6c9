"""Builds the CPU's sliced ELL layout, which csrc/cpu/layout.h describes."""

import ctypes
from collections.abc import Callable
from ctypes import byref

import torch
from torch import Tensor
from torch.nn.functional import pad

from jacobiconv_fast._compat.tensors import materialize_tensor
from jacobiconv_fast._native.abi import CPU_LAYOUT, DTYPES, get_address
from jacobiconv_fast._native.cpu_library import get_library
from jacobiconv_fast._utils.modes import get_compute_dtype
from jacobiconv_fast.backends.masks import compute_tags
from jacobiconv_fast.graph.matrix import Matrix, SparsityPattern, cache_layout

_ROW_ALIGN, _MAX_BLOCKS, _LOOK_AHEAD = 16, 512, 256
_WINDOW = 2048  # rows that are sorted by degree together, in community order
# Community order adds padding and scatters the hubs, so it must save a tenth of the cache misses.
_MAX_MISS_RATIO = 0.9
_MAX_LEVELS = 6


class Layout(ctypes.Structure):
    """`JcLayout`. `arrays` keeps alive what its pointers refer to."""

    _fields_ = tuple((name, ctypes.c_int64) for name in CPU_LAYOUT.fields)
    arrays: dict[str, Tensor]

    def replace_arrays(self, **arrays: Tensor) -> "Layout":
        """A copy that points at these arrays too."""
        copy = Layout.from_buffer_copy(self)
        copy.arrays = {**self.arrays, **arrays}
        for name, array in arrays.items():
            setattr(copy, name, array.data_ptr())
        return copy


@cache_layout
def get_cpu_layout(matrix: Matrix, dtype: torch.dtype) -> Layout:
    """The layout of `matrix` for signals of `dtype`: its values, or else its scales."""
    pattern, rows = matrix.pattern, matrix.pattern.rows
    if matrix.values is not None:
        is_reused = Layout in map(type, pattern.layouts.values())
        layout, values = _get_strips(pattern), materialize_tensor("edge_weight", matrix.values)
        values = values.to(get_compute_dtype(values)).contiguous()
        slots = rows.new_empty(layout.slot_count + _LOOK_AHEAD, dtype=dtype)
        if is_reused:  # Gathering is faster than scattering, once its indices exist.
            entries = get_slot_entries(pattern).data_ptr(), slots.shape[0]
            source = values.data_ptr(), rows.shape[0], DTYPES[values.dtype]
            get_library().jc_cpu_gather_values(*entries, *source, DTYPES[dtype], slots.data_ptr())
            return layout.replace_arrays(values=slots)
        inputs = rows.data_ptr(), rows.shape[0], values.data_ptr(), DTYPES[values.dtype]
        get_library().jc_cpu_scatter_values(byref(layout), *inputs, DTYPES[dtype], slots.data_ptr())
        return layout.replace_arrays(values=slots)
    layout = (_get_strips_with_pairs if pattern.optimize else _get_strips)(pattern)
    memory = rows.new_empty(3 * _pad_row_count(layout.rows), dtype=dtype)
    layout = layout.replace_arrays(output_scale=memory)
    scales = get_address(matrix.row_scale), get_address(matrix.col_scale)
    get_library().jc_cpu_permute_scales(byref(layout), *scales, DTYPES[dtype], memory.data_ptr())
    return layout


@cache_layout
def get_slot_entries(pattern: SparsityPattern) -> Tensor:
    """The stored entry in each slot. Unused slots name the entry after the last."""
    return _fill_slots(_get_strips(pattern), pattern.rows, None)


@cache_layout
def get_slot_tags(pattern: SparsityPattern) -> Tensor:
    """The dropout tag of the entry in each slot. Unused slots name the entry after the last."""
    entries = _fill_slots(_get_strips(pattern), pattern.rows, None)
    return pad(compute_tags(pattern.compute_mask_indices()).int(), (0, 1)).index_select(0, entries)


def _pad_row_count(row_count: int) -> int:
    return -(-row_count // _ROW_ALIGN) * _ROW_ALIGN


def _sort_rows(shape: tuple[int, int], rows: Tensor, order: Tensor | None) -> Layout:
    # Four arrays share one allocation, which on a small graph costs as much as filling them.
    count, strips = shape[0], _pad_row_count(shape[0]) + 1
    index = rows.new_empty(2 * count + 2 * strips + _MAX_BLOCKS + 1)
    layout, base = Layout(*shape), index.data_ptr()
    layout.arrays, layout.node, layout.position = {"index": index}, base, base + 4 * count
    layout.strip_ptr, layout.block_ptr = base + 8 * count, base + 8 * (count + strips)
    entries = rows.data_ptr(), rows.shape[0]
    get_library().jc_cpu_sort_rows(byref(layout), *entries, get_address(order), _WINDOW)
    return layout


def _fill_slots(layout: Layout, rows: Tensor, cols: Tensor | None) -> Tensor:
    slots = rows.new_empty(layout.slot_count + _LOOK_AHEAD)
    entries = rows.data_ptr(), get_address(cols), rows.shape[0]
    get_library().jc_cpu_scatter_indices(byref(layout), *entries, slots.data_ptr())
    return slots


@cache_layout
def _get_strips(pattern: SparsityPattern) -> Layout:
    """The layout in which each stored entry has a slot."""

    def build(order: Tensor | None) -> Layout:
        layout = _sort_rows(pattern.shape, pattern.rows, order)
        return layout.replace_arrays(col_indices=_fill_slots(layout, pattern.rows, pattern.cols))

    return _select_order(pattern, build)


@cache_layout
def _get_strips_with_pairs(pattern: SparsityPattern) -> Layout:
    """The layout of a matrix of ones, with common pairs of columns summed once."""
    rows, cols, nodes = pattern.rows.clone(), pattern.cols.clone(), pattern.shape[0]
    entries, levels = ctypes.c_int64(rows.shape[0]), ctypes.c_int64(_MAX_LEVELS)
    pairs, level_ptr = torch.empty_like(rows), rows.new_empty(_MAX_LEVELS + 1)
    get_library().jc_cpu_merge_column_pairs(
        *(rows.data_ptr(), cols.data_ptr(), byref(entries), nodes),
        *(pairs.data_ptr(), byref(levels), level_ptr.data_ptr()),
    )
    if levels.value == 0:
        return _get_strips(pattern)
    rows, cols, count = rows[: entries.value], cols[: entries.value], int(level_ptr[levels.value])
    sums = torch.arange(count, out=rows.new_empty(count)) + _pad_row_count(nodes) + 1

    def build(order: Tensor | None) -> Layout:
        layout = _sort_rows(pattern.shape, rows, order)
        layout.level_count = levels.value
        position = torch.cat([layout.arrays["index"][nodes : 2 * nodes], sums])
        pair_cols = position[pairs[: 2 * count]]
        layout = layout.replace_arrays(position=position, pair_cols=pair_cols, level_ptr=level_ptr)
        return layout.replace_arrays(col_indices=_fill_slots(layout, rows, cols))

    return _select_order(pattern, build)


def _select_order(pattern: SparsityPattern, build: Callable[[Tensor | None], Layout]) -> Layout:
    """By degree alone, unless `optimize` is set and community order is clearly more local."""
    by_degree = build(None)
    if not pattern.optimize:
        return by_degree
    by_community = build(_get_community_order(pattern))
    is_local = _count_misses(by_community) < _MAX_MISS_RATIO * _count_misses(by_degree)
    return by_community if is_local else by_degree


def _count_misses(layout: Layout) -> int:
    get_library().jc_cpu_count_cache_misses(byref(layout), byref(misses := ctypes.c_int64()))
    return misses.value


@cache_layout
def _get_community_order(pattern: SparsityPattern) -> Tensor:
    order = pattern.rows.new_empty(pattern.shape[0])
    entries = pattern.rows.data_ptr(), pattern.cols.data_ptr(), len(pattern.rows)
    get_library().jc_cpu_order_communities(*entries, len(order), order.data_ptr())
    return order
