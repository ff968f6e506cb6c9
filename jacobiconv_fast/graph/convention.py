"""How an edge list becomes an operator: loops, degrees and normalisation, as in PyG's `gcn_norm`.

The operator's *entries* are the input edges in order, then one loop for each node if loops are
added. An edge that the convention removes keeps its index with weight zero. So no shape depends on
the data, and the same code is traced by `torch.compile` and differentiated for edge weights.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from jacobiconv_fast._utils.modes import get_widest_dtype, needs_tensor_path

_TRANSPOSED_DEGREES = {"in": "out", "out": "in", "in_or_out": "out_or_in", "out_or_in": "in_or_out"}


class Convention(NamedTuple):
    """Which operator a layer builds from an edge list."""

    normalization: str | None = "sym"  # "sym", "rw" or None; "col" is "rw" on the out-degree
    # "keep": as given. "drop": removed. "add": one more loop of weight 1 on every node.
    # "fill": exactly one on every node, weighing what its last one did, or 1.
    # "reset": exactly one on every node, of weight 1.
    loops: str = "keep"
    # "in", "out", or with "sym" only, "in_or_out": the in-degree, and where that is zero the
    # out-degree, so that a source-only node sends messages. "out_or_in" is its transpose.
    degree: str = "in"
    reverse: bool = False  # messages flow from row 1 to row 0

    @property
    def adds_loops(self) -> bool:
        return self.loops in ("add", "fill", "reset")

    @property
    def drops_loops(self) -> bool:
        return self.loops in ("drop", "fill", "reset")

    @property
    def counts_out_degree(self) -> bool:
        return self.degree in ("out", "out_or_in")

    @property
    def has_fallback_degree(self) -> bool:
        return self.degree in ("in_or_out", "out_or_in")

    def transpose(self) -> "Convention":
        """The convention that builds Âᵀ from the same edges."""
        degree = _TRANSPOSED_DEGREES[self.degree]
        return Convention(self.normalization, self.loops, degree, not self.reverse)

    def has_same_normalization(self, other: "Convention") -> bool:
        """Whether both are `"sym"`, `"rw"`, `"col"` or None, whatever their loops and direction."""
        is_same_end = self.counts_out_degree == other.counts_out_degree
        return self.normalization == other.normalization and (
            is_same_end or self.normalization != "rw"
        )

    def equals_ignoring_source_only_nodes(self, other: "Convention") -> bool:
        """Whether both give the same operator on a graph with no source-only node."""
        same_end = self.counts_out_degree == other.counts_out_degree
        return same_end and self._replace(degree=other.degree) == other

    def list_entries(self, source: Tensor, target: Tensor, num_nodes: int) -> tuple[Tensor, Tensor]:
        """The row and the column of each entry."""
        rows, cols = (source, target) if self.reverse else (target, source)
        if not self.adds_loops:
            return rows, cols
        nodes = torch.arange(num_nodes, dtype=rows.dtype, device=rows.device)
        return torch.cat([rows, nodes]), torch.cat([cols, nodes])

    def compute_weights(
        self, source: Tensor, target: Tensor, weight: Tensor, num_nodes: int
    ) -> Tensor:
        """The float64 weight of each entry, before normalisation."""
        weight = weight.to(get_widest_dtype(weight.device), copy=True)
        if self.loops == "keep":
            return weight
        if self.loops == "add":
            return torch.cat([weight, weight.new_ones(num_nodes)])
        is_loop = source == target
        without_loops = weight.masked_fill(is_loop, 0)
        if self.loops == "drop":
            return without_loops
        if self.loops == "reset":
            return torch.cat([without_loops, weight.new_ones(num_nodes)])
        index = torch.arange(source.shape[0], device=source.device).where(is_loop, -1)
        last = index.new_full((num_nodes,), -1).scatter_reduce(0, source.long(), index, "amax")
        return torch.cat([without_loops, torch.cat([weight, weight.new_ones(1)])[last]])

    def select_degree_ends(self, rows: Tensor, cols: Tensor) -> tuple[Tensor, Tensor]:
        """The end of each entry whose degree it adds to, and the other end."""
        return (cols, rows) if self.counts_out_degree else (rows, cols)

    def compute_degrees(
        self, rows: Tensor, cols: Tensor, weights: Tensor, num_nodes: int
    ) -> Tensor:
        """The weighted degree of each node."""
        degree_index, opposite_index = self.select_degree_ends(rows, cols)
        degrees = sum_by_node(weights, degree_index, num_nodes)
        if not self.has_fallback_degree:
            return degrees
        return degrees.where(degrees != 0, sum_by_node(weights, opposite_index, num_nodes))

    def compute_scales(self, degrees: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """The factors on the rows and on the columns. Both are zero where the degree is."""
        # Masking before the power keeps infinities out of the gradient.
        safe_degrees, nonzero = degrees.where(degrees != 0, 1), degrees != 0
        return self.assign_scale(self.invert_degrees(safe_degrees) * nonzero)

    def invert_degrees(self, degrees: Tensor) -> Tensor:
        """The scale of nonzero `degrees`."""
        return degrees.rsqrt() if self.normalization == "sym" else degrees.reciprocal()

    def assign_scale(self, scale: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """`scale` as the factor on the rows, on the columns, or on both."""
        if self.normalization == "sym":
            return scale, scale
        return (scale, None) if self.degree == "in" else (None, scale)

    def compute_values(
        self, source: Tensor, target: Tensor, weight: Tensor | None, num_nodes: int
    ) -> Tensor:
        """The float64 value of each entry, differentiable in `weight`."""
        # Autograd saves the indices, and must not see the user's later edits to them.
        source, target = source.clone(), target.clone()
        if weight is None:
            weight = torch.ones_like(source, dtype=get_widest_dtype(source.device))
        weights = self.compute_weights(source, target, weight, num_nodes)
        if self.normalization is None:
            return weights
        rows, cols = self.list_entries(source, target, num_nodes)
        scales = self.compute_scales(self.compute_degrees(rows, cols, weights, num_nodes))
        return scale_entries(weights, rows, cols, *scales)


LAPLACIAN_CONVENTION = Convention(
    "sym", "drop", "out"
)  # Â = I - L, as PyG's `get_laplacian` gives it
UNNORMALIZED_CONVENTION = Convention(normalization=None)


def create_default_convention(
    normalization: str | None = "sym", add_self_loops: bool = False, reverse: bool = False
) -> Convention:
    """The convention of `Graph`, the functions and the layers that replace no other library's."""
    loops = "fill" if add_self_loops else "keep"
    if normalization == "sym":
        return Convention("sym", loops, "in_or_out", reverse)
    if normalization == "col":
        return Convention("rw", loops, "out", reverse)
    if normalization is None or normalization == "rw":
        return Convention(normalization, loops, "in", reverse)
    raise ValueError(f'normalization must be "sym", "rw", "col" or None, not {normalization!r}')


def sum_by_node(weights: Tensor, nodes: Tensor, num_nodes: int) -> Tensor:
    """The sum of the `weights` of each node in `nodes`."""
    zeros = weights.new_zeros(num_nodes)
    if needs_tensor_path(weights.device):
        return zeros.scatter_add(0, nodes.long(), weights)
    if weights.is_cpu:
        return zeros.index_add(0, nodes, weights)
    # On a GPU `index_add` uses atomics, and its bits would change from run to run.
    return zeros.index_put((nodes,), weights, accumulate=True)


def check_degrees_nonnegative(name: str, degrees: Tensor) -> None:
    """Raise if one of `degrees`, which is `[..., N]`, has no square root."""
    if (degrees < 0).any():
        node = int(degrees.argmin()) % degrees.shape[-1]
        raise ValueError(
            f"{name} gives node {node} the negative degree {degrees.min().item():g}, which has"
            ' no square root; make the weights non-negative, or do not normalise with "sym"'
        )


def scale_entries(
    values: Tensor, rows: Tensor, cols: Tensor, row_scale: Tensor | None, col_scale: Tensor | None
) -> Tensor:
    """The entries of diag(`row_scale`) W diag(`col_scale`), from those of W."""
    for scale, index in ((row_scale, rows), (col_scale, cols)):
        if scale is not None:
            values = values * scale.index_select(0, index)
    return values
