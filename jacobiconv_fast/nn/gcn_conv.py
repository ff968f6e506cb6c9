"""The replacements for PyG's `GCNConv` and `GCN2Conv`."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch_geometric import nn as pyg

from jacobiconv_fast._compat.modules import is_plain
from jacobiconv_fast._compat.tracing import is_eager
from jacobiconv_fast._utils.checks import check_in_channels, check_signal
from jacobiconv_fast.graph import Graph
from jacobiconv_fast.graph.inputs import Adjacency, Edges, check_square_size, is_edge_list
from jacobiconv_fast.nn.base import get_edges
from jacobiconv_fast.nn.dense import apply_affine, apply_linear, propagates_first
from jacobiconv_fast.nn.dropout_linear import run_linear
from jacobiconv_fast.nn.normalization_cache import CachingDropIn
from jacobiconv_fast.ops.block_linear import accumulate, apply_block_linear
from jacobiconv_fast.ops.linear_operator import LinearOperator
from jacobiconv_fast.ops.selection import select_operator

_halved_graphs: WeakKeyDictionary[Graph, Graph] = WeakKeyDictionary()


class GCNConv(CachingDropIn, pyg.GCNConv):  # type: ignore[misc]
    """PyG's `GCNConv`: Â lin(x) + bias."""

    def forward(
        self, x: Tensor, edge_index: Adjacency, edge_weight: Tensor | None = None
    ) -> Tensor:
        is_sparse = isinstance(x, Tensor) and x.layout != torch.strided and x.dim() == 2
        # Selecting the operator reads only the signal's row count, dtype and device.
        signal = torch.empty(x.shape[0], 0, dtype=x.dtype, device=x.device) if is_sparse else x
        if self.needs_pyg_path(signal, edge_index):
            return self.run_pyg_forward(x, edge_index, edge_weight)
        operator, lin = self.get_operator(signal, edge_index, edge_weight), self.lin
        # Under autocast the linear map returns a narrower dtype than PyG's result has.
        if is_sparse:
            hidden = run_linear(lin, x)
        elif is_plain(lin) and lin.bias is None:
            weight = lin.weight
            check_in_channels(x, weight.shape[1])
            if propagates_first(x, *weight.shape):
                return apply_affine(operator.multiply(x), weight, self.bias, x.dtype)
            hidden = apply_linear(x, weight)
        else:
            hidden = lin(x)
            check_signal("lin(x)", hidden)
        if hidden.shape[-2] != x.shape[-2]:
            raise ValueError(f"x has {x.shape[-2]} rows but lin(x) has {hidden.shape[-2]}")
        return accumulate(operator.multiply(hidden.to(x.dtype)), self.bias)

    def get_operator(
        self, x: Tensor, edge_index: Adjacency, edge_weight: Tensor | None
    ) -> LinearOperator:
        if not self._doubles_loops() or self.uses_cache(edge_index):
            return super().get_operator(x, edge_index, edge_weight)
        if isinstance(edge_index, Graph):
            return super().get_operator(x, _halve_graph(edge_index), edge_weight)
        check_signal("x", x)
        num_nodes, convention = x.shape[-2], self.get_convention(edge_index)
        if is_edge_list(edge_index):
            edges = _halve_weights(get_edges(edge_index, edge_weight), convention.loops)
            return super().get_operator(x, edge_index, edges.weight)
        edges = _halve_weights(get_edges(edge_index, None), convention.loops)
        check_square_size(edges, num_nodes)
        index = torch.stack([edges.source, edges.target])
        return select_operator(index, edges.weight, convention, num_nodes, x.device)

    def to_pyg_input(
        self, x: Tensor, graph: Adjacency, edge_weight: Tensor | None
    ) -> tuple[Adjacency, Tensor | None]:
        if isinstance(graph, Graph) and self._doubles_loops():
            graph = _halve_graph(graph)
        return super().to_pyg_input(x, graph, edge_weight)

    def _doubles_loops(self) -> bool:
        return bool(self.improved and self.normalize and self.add_self_loops)


def _halve_weights(edges: Edges, loop_rule: str) -> Edges:
    """Edges on which new loops of weight 1 give the Â that loops of weight 2 give on `edges`.

    Â is invariant to a common factor on all weights. On an edge list with no weights, which has
    the rule "fill", PyG's new loops have weight 1 even with `improved`.
    """
    if edges.weight is not None:
        return edges._replace(weight=edges.weight / 2)
    if loop_rule == "fill":
        return edges
    return edges._replace(weight=torch.full_like(edges.source, 0.5, dtype=torch.float32))


def _halve_graph(graph: Graph) -> Graph:
    """`graph` with `_halve_weights` applied. With fixed weights it is prepared once."""
    is_constant = is_eager() and graph.learnable_weight is None
    if is_constant and graph in _halved_graphs:
        return _halved_graphs[graph]
    graph.check_weights_unchanged()
    edges = _halve_weights(graph.get_edges(), graph.convention.loops)
    if edges.weight is None:
        return graph
    halved = Graph.from_edges(edges, graph.num_nodes, graph.convention, graph.optimize)
    if is_constant:
        _halved_graphs[graph] = halved
    return halved


class GCN2Conv(CachingDropIn, pyg.GCN2Conv):  # type: ignore[misc]
    """PyG's `GCN2Conv`: ((1 - alpha) Â x + alpha x_0) ((1 - beta) I + beta weight1).

    With `shared_weights=False`, x_0 is multiplied by `weight2` in place of `weight1`.
    """

    def forward(
        self, x: Tensor, x_0: Tensor, edge_index: Adjacency, edge_weight: Tensor | None = None
    ) -> Tensor:
        if self.needs_pyg_path(x, edge_index):
            out: Tensor = super().forward(x, x_0, *self.to_pyg_input(x, edge_index, edge_weight))
            return out
        operator, alpha = self.get_operator(x, edge_index, edge_weight), self.alpha
        check_in_channels(x, self.weight1.shape[0])
        check_signal("x_0", x_0)
        if x_0.shape[-2] > x.shape[-2]:  # The backward pass of any slice fills a new tensor.
            x_0 = x_0[..., : x.shape[-2], :]
        hidden, scale, initial_scale = operator.multiply(x), 1 - alpha, alpha
        # Constant factors go into the weights, which saves passes over the signals. That divides
        # by 1 - alpha, so it is limited to a small alpha.
        if isinstance(alpha, Tensor) or alpha > 0.5:
            hidden, x_0, scale, initial_scale = scale * hidden, alpha * x_0, 1, 1
        weight = self._add_identity(self.weight1, scale)
        if self.weight2 is None:
            return apply_block_linear(
                accumulate(hidden, x_0.to(x.dtype), initial_scale / scale), weight
            )
        initial = apply_block_linear(x_0, self._add_identity(self.weight2, initial_scale))
        return apply_block_linear(hidden, weight, addend=initial)

    def _add_identity(self, weight: Tensor, scale: float) -> Tensor:
        """scale ((1 - beta) I + beta weight)ᵀ."""
        identity = torch.eye(weight.shape[0], dtype=weight.dtype, device=weight.device)
        mixed: Tensor = identity * (scale * (1 - self.beta)) + weight * (scale * self.beta)
        return mixed.T
