"""The replacements for PyG's transforms that propagate features."""

import torch
from torch import Tensor
from torch_geometric import transforms as pyg
from torch_geometric.data import Data
from torch_geometric.utils import coalesce

from jacobiconv_fast._compat.tracing import needs_grad
from jacobiconv_fast._utils.checks import check_signal
from jacobiconv_fast._utils.limits import MAX_K, MAX_NODES
from jacobiconv_fast._utils.modes import is_readable
from jacobiconv_fast.backends.interface import Projection
from jacobiconv_fast.graph import Convention, Graph
from jacobiconv_fast.graph.convention import UNNORMALIZED_CONVENTION
from jacobiconv_fast.graph.inputs import Adjacency, Edges, is_edge_list
from jacobiconv_fast.nn.base import get_edges
from jacobiconv_fast.nn.powers import get_monomial_expansion
from jacobiconv_fast.ops import filters
from jacobiconv_fast.ops.iteration import run_fused_iteration, run_iteration
from jacobiconv_fast.ops.linear_operator import LinearOperator
from jacobiconv_fast.ops.plans import FilterSpec
from jacobiconv_fast.ops.selection import select_operator

__all__ = ["SIGN", "FeaturePropagation"]

_CONVENTION = Convention("sym", "keep", "in")
# Where no kernel iterates, a polynomial saves two passes over x in each step but prepares a second
# matrix. On a CPU that is 3.8 times as fast on Cora (degree 4), and slower on Photo (31).
_MIN_FUSED_ITERATIONS, _MAX_FUSED_DEGREE = 8, 16


class SIGN(pyg.SIGN):  # type: ignore[misc]
    """PyG's `SIGN`: sets `data.x1`, ..., `data.xK` to Â x, ..., Â^K x."""

    def forward(self, data: Data) -> Data:
        x = data.x
        if data.edge_index is None or not _is_dense_real(x):
            return super().forward(data)
        operator = _get_operator(x, data.edge_index, data.edge_weight)
        # `operator.stack` would copy x too, and its terms are not contiguous. It is slower.
        for k in range(1, self.K + 1):
            x = data[f"x{k}"] = operator.multiply(x)
        return data


class FeaturePropagation(pyg.FeaturePropagation):  # type: ignore[misc]
    """PyG's `FeaturePropagation`: repeats x ← Â x on the entries in `missing_mask`, from zero."""

    def forward(self, data: Data) -> Data:
        x, count = data.x, self.num_iterations
        if not _is_dense_real(x) or self.missing_mask.dtype != torch.bool:
            return super().forward(data)
        assert x.shape == self.missing_mask.shape, (
            f"data.x has shape {list(x.shape)}, but missing_mask {list(self.missing_mask.shape)}"
        )
        adjacency, weight = _read_adjacency(data)
        operator = _get_operator(x, adjacency, weight)
        missing = self.missing_mask.to(x.device)
        known = x.masked_fill(missing, 0)
        arguments = known, count, 1, Projection(is_fixed=~missing, fixed_values=known)
        if (fused := run_fused_iteration(operator, *arguments)) is not None:
            data.x = fused
        elif _is_polynomial_faster(edges := get_edges(adjacency, weight), known, missing, count):
            data.x = _sum_masked_powers(edges, known, missing[:, 0], count)
        else:
            data.x = run_iteration(operator, *arguments)
        return data


def _is_dense_real(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point() and x.layout == torch.strided


def _get_operator(x: Tensor, adjacency: Adjacency, weight: Tensor | None) -> LinearOperator:
    check_signal("data.x", x)
    if isinstance(adjacency, Graph):
        if not adjacency.convention.equals_ignoring_source_only_nodes(_CONVENTION):
            raise ValueError(
                f"edge_index is a Graph prepared as {adjacency.convention}, but this transform"
                f" needs {_CONVENTION}; build it with the defaults of Graph"
            )
        adjacency = adjacency.with_degree(_CONVENTION.degree)
    return select_operator(adjacency, weight, _CONVENTION, x.shape[-2], x.device)


def _read_adjacency(data: Data) -> tuple[Adjacency, Tensor | None]:
    """The graph and weights as in PyG's `FeaturePropagation`, which merges unweighted repeats."""
    if data.edge_index is None:
        return data.adj_t, None
    weight = data.edge_weight if "edge_weight" in data else data.edge_attr
    if weight is None and is_edge_list(data.edge_index):
        edges = get_edges(data.edge_index, None)
        return _remove_duplicates(torch.stack([edges.source, edges.target]).long()), None
    return data.edge_index, weight


def _remove_duplicates(edge_index: Tensor) -> Tensor:
    """`coalesce(edge_index)`, whose sort a list in strictly ascending order does not need."""
    if is_readable(edge_index):
        keys = torch.add(edge_index[1], edge_index[0], alpha=MAX_NODES)
        if (keys[1:] > keys[:-1]).all():
            return edge_index
    unique: Tensor = coalesce(edge_index)
    return unique


def _is_polynomial_faster(edges: Edges, known: Tensor, missing: Tensor, count: int) -> bool:
    """Whether each node lacks all features or none, and one launch is the faster way."""
    return (
        _MIN_FUSED_ITERATIONS <= count <= MAX_K
        and missing.dim() == 2
        and missing.numel() > 0
        and len(edges.source) <= _MAX_FUSED_DEGREE * len(missing)
        and not needs_grad(edges.weight)
        and is_readable(known)
        and bool(known.sum().isfinite())
        and torch.equal(missing, missing[:, :1].expand_as(missing))
    )


def _sum_masked_powers(edges: Edges, known: Tensor, is_missing: Tensor, K: int) -> Tensor:
    """Σ_k (M Â)^k known, where M = diag(`is_missing`). It equals K steps of z ← M Â z + known."""
    source, target, num_nodes = edges.source, edges.target, len(known)
    values = _CONVENTION.compute_values(source, target, edges.weight, num_nodes)
    kept = is_missing[target].nonzero().flatten()
    masked = Edges(source[kept], target[kept], values[kept], None)
    graph = Graph.from_edges(masked, num_nodes, UNNORMALIZED_CONVENTION, False)
    operator = select_operator(graph, None, graph.convention, num_nodes, known.device)
    expansion, ones = get_monomial_expansion(K, known.device), values.new_ones(K + 1)
    if operator.handle is None:
        return operator.filter(known, FilterSpec(expansion), ones, key=None)
    # These terms grow only if PyG's iterates do, and `operator.filter` would spend as long on
    # measuring their growth as on the sum.
    out: Tensor = filters.filter(known, ones, None, None, expansion.table, False, operator.handle)
    return out
