"""The part of the GPU's CSR layout that depends on the sparsity pattern alone."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from jacobiconv_fast.graph import SparsityPattern

QUAD = 4
BIN_COUNT = 32  # the length of `row_bin_offsets`


class Windows(NamedTuple):
    """When and how rows keep the caller's order, so that neighbours stay in the L2 cache.

    It applies to a square matrix of `min_rows` or more, with over half of its entries within
    `max_distance` of the diagonal. Rows of up to `max_quads` are then sorted by length only within
    each `size` consecutive nodes. `size` is prime, so no block always gets a window's longest rows.
    """

    min_rows: int = 2**16
    max_distance: int = 2**13
    max_quads: int = 32
    size: int = 4093


WINDOWS = Windows()


class Structure(NamedTuple):
    col_indices: Tensor
    row_ptr: Tensor
    position: Tensor
    row_bin_offsets: Tensor
    node: Tensor  # [rows], the inverse of `position`
    slot: Tensor  # [stored], where each stored entry is in `col_indices`


def count_slots(pattern: SparsityPattern) -> int:
    """An upper bound on the entries after padding."""
    stored = pattern.rows.shape[0]
    return stored + (QUAD - 1) * min(pattern.shape[0], stored)


def may_use_windows(pattern: SparsityPattern) -> bool:
    """Whether the sizes allow `Windows`. The device decides the rest."""
    return pattern.shape[0] == pattern.shape[1] >= WINDOWS.min_rows


def build_structure(pattern: SparsityPattern) -> Structure:
    """The structure from tensor operations, on any device. No shape depends on the data."""
    rows, cols = pattern.shape
    stored, device = len(pattern.rows), pattern.rows.device
    counter = torch.arange(max(rows, stored, BIN_COUNT), dtype=torch.int32, device=device)

    degree = counter.new_zeros(rows).index_add_(0, pattern.rows, torch.ones_like(pattern.rows))
    key = negated_quads = degree.neg().div(QUAD, rounding_mode="floor")
    if may_use_windows(pattern):
        local_count = ((pattern.rows - pattern.cols).abs() <= WINDOWS.max_distance).sum()
        is_windowed = (2 * local_count > stored) & (key >= -WINDOWS.max_quads)
        window_end = (counter[:rows] // WINDOWS.size + 1) * (WINDOWS.max_quads + 1)
        key = key + window_end * is_windowed
    # Rows with equal keys keep their order, and so whatever locality the numbering had.
    key, node = key.sort(stable=True)
    position = torch.empty_like(degree).scatter_(0, node, counter[:rows])
    row_ptr = pad(negated_quads.index_select(0, node).neg().cumsum(0), (1, 0))
    row_bin_offsets = torch.searchsorted(
        key.long(), node.new_full((BIN_COUNT,), -1) << counter[:BIN_COUNT]
    ).int()

    row = position.index_select(0, pattern.rows)
    column = position.index_select(0, pattern.cols) if rows == cols else pattern.cols
    # With its columns in order, a row's gathers share cache lines.
    order = (row.long() * cols + column if pattern.optimize else row).argsort(stable=True)
    padding = row_ptr[1:] * QUAD - degree.index_select(0, node).cumsum(0)
    slot = pad(padding, (1, 0)).index_select(0, row)
    slot += torch.empty_like(row).scatter_(0, order, counter[:stored])
    capacity = count_slots(pattern)
    padded = counter.new_full((capacity,), max(rows, cols)).scatter_(0, slot, column)
    slot = slot.int() if capacity < 2**31 else slot
    return Structure(padded, row_ptr.int(), position, row_bin_offsets, node.int(), slot)


def scatter_to_slots(structure: Structure, per_entry: Tensor) -> Tensor:
    """A value for each slot, from one for each stored entry. Padding gets zero."""
    slots = torch.zeros_like(structure.col_indices, dtype=per_entry.dtype)
    slots[structure.slot] = per_entry
    return slots
