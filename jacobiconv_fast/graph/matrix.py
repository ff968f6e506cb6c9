"""A sparse matrix as the back ends receive it, with its pattern apart from its values.

Both classes are immutable and hold checked indices. A back end builds its own layout on first use
and keeps it in `layouts`. A transpose never points back at its parent, so there is no cycle and a
graph's memory is freed with its last reference.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from typing import Any

import torch
from torch import Tensor

from jacobiconv_fast.graph.convention import UNNORMALIZED_CONVENTION, Convention, scale_entries


@dataclass(eq=False)
class SparsityPattern:
    """The COO indices of the stored entries. They come in any order, and duplicates add up."""

    rows: Tensor  # [stored], int32, contiguous
    cols: Tensor
    shape: tuple[int, int]
    # The index of each stored entry among the convention's entries, if some were removed.
    origin: Tensor | None = None
    optimize: bool = False
    # What `graph.prepare` built it from: the int32 sources and targets of `edge_count` edges,
    # followed by the loops that `convention` adds.
    snapshot: tuple[Tensor, ...] = ()
    edge_count: int = 0
    convention: Convention = UNNORMALIZED_CONVENTION
    is_transposed: bool = False
    masks_by_position: bool = False  # An entry's dropout mask depends on its index in `rows`.
    layouts: dict[Hashable, Any] = field(default_factory=dict)

    @cached_property
    def T(self) -> "SparsityPattern":
        entries = self.cols, self.rows, (self.shape[1], self.shape[0]), self.origin
        transpose = SparsityPattern(*entries, self.optimize, is_transposed=not self.is_transposed)
        transpose.masks_by_position = self.masks_by_position
        return transpose

    @cached_property
    def edges(self) -> tuple[Tensor, ...]:
        """The sources and targets as they were given."""
        if not self.convention.adds_loops:
            return self.snapshot
        return self.snapshot[0][: self.edge_count], self.snapshot[1][: self.edge_count]

    @cached_property
    def signature(self) -> tuple[tuple[int, int], Convention, int, torch.device]:
        """What an edge list must share with `edges` before their values are compared."""
        return self.shape, self.convention, self.edge_count, self.rows.device

    def compute_mask_indices(self) -> Tensor:
        """The index that selects each entry's dropout mask: row-major, before any transpose."""
        if self.masks_by_position:
            return torch.arange(self.rows.shape[0], device=self.rows.device)
        if self.is_transposed:
            return self.cols.long() * self.shape[0] + self.rows
        return self.rows.long() * self.shape[1] + self.cols

    def select_stored(self, per_entry: Tensor) -> Tensor:
        """Select the stored entries from a value for each of the convention's entries."""
        return per_entry if self.origin is None else per_entry.index_select(0, self.origin)


@dataclass(eq=False)
class Matrix:
    """Either `values` on `pattern`, or diag(`row_scale`) W diag(`col_scale`) with W all ones.

    The second form spares the kernels a load for each edge. A scale is float64 and never zero, so
    a kernel may run the recurrence on `col_scale * y`; None stands for ones.
    """

    pattern: SparsityPattern
    values: Tensor | None = None  # [stored], any floating dtype
    row_scale: Tensor | None = None
    col_scale: Tensor | None = None
    is_symmetric: bool = False  # False if that is not known
    has_source_only_nodes: bool = False  # under "sym": some entry's other end has degree zero
    edge_weight: Tensor | None = None  # a snapshot of the weights of `pattern.edges`
    degree_scale: Tensor | None = None  # what a GPU's scan normalised `values` with
    layouts: dict[Hashable, Any] = field(default_factory=dict)
    plans: dict[Hashable, Any] = field(default_factory=dict)  # see `ops.plans`

    @cached_property
    def T(self) -> "Matrix":
        return Matrix(self.pattern.T, self.values, self.col_scale, self.row_scale)

    @cached_property
    def device(self) -> torch.device:
        return self.pattern.rows.device

    def create_transposed_view(self) -> "Matrix":
        """A matrix with the layouts of `T`, whose own `T` has the layouts of this one."""
        pattern = replace(self.pattern.T)
        view = replace(self.T, pattern=pattern, edge_weight=self.edge_weight, plans={})
        # Shallow copies share the `layouts` dicts and hold no `T`, so views form no chain.
        pattern.T = replace(self.pattern)
        view.T = replace(self, pattern=pattern.T, plans={})
        return view

    def compute_entry_values(self) -> Tensor:
        """The value of each stored entry, in either form."""
        if self.values is not None:
            return self.values
        rows, cols = self.pattern.rows, self.pattern.cols
        ones = torch.ones_like(rows, dtype=torch.float64)
        return scale_entries(ones, rows, cols, self.row_scale, self.col_scale)


def cache_layout[Owner: (SparsityPattern, Matrix), *Arguments, Layout](
    build: Callable[[Owner, *Arguments], Layout],
) -> Callable[[Owner, *Arguments], Layout]:
    """Memoize `build` in the `layouts` of its first argument, which the result must not hold."""

    @wraps(build)
    def get_layout(owner: Owner, *arguments: *Arguments) -> Layout:
        layout: Layout | None = owner.layouts.get(key := (build, *arguments))
        if layout is None:
            layout = owner.layouts[key] = build(owner, *arguments)
        return layout

    return get_layout
