"""What the replacements for PyG's layers share: the choice between the kernels and PyG's path."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import Linear, SumAggregation
from torch_geometric.utils import coalesce

from jacobiconv_fast._compat.modules import is_plain
from jacobiconv_fast._utils.checks import check_in_channels
from jacobiconv_fast._utils.modes import needs_tensor_path
from jacobiconv_fast.bases import Expansion
from jacobiconv_fast.graph import Convention, Graph
from jacobiconv_fast.graph.inputs import Adjacency, is_edge_list
from jacobiconv_fast.nn.base import FilterLayer, get_gcn_loop_rule, list_weighted_entries
from jacobiconv_fast.nn.dense import apply_affine, apply_linear
from jacobiconv_fast.ops.linear_operator import LinearOperator


class DropIn(FilterLayer):
    """Precedes a PyG layer among the parents, and adds no state, so a class can be swapped in."""

    def get_gcn_convention(self, edge_index: Adjacency, normalize: bool, loops: bool) -> Convention:
        """What `gcn_norm` builds. A layer that does not normalise adds no loops either."""
        reverse = self.flow == "target_to_source"
        if not normalize:
            return Convention(None, "keep", "in", reverse)
        return Convention("sym", get_gcn_loop_rule(edge_index) if loops else "keep", "in", reverse)

    def get_operator(
        self, x: Tensor, edge_index: Adjacency, edge_weight: Tensor | None
    ) -> LinearOperator:
        if edge_weight is not None and not isinstance(edge_index, Graph):
            # PyG reads a sparse matrix's own values, whatever else it is given.
            edge_weight = edge_weight if is_edge_list(edge_index) else None
        return super().get_operator(x, edge_index, edge_weight)

    def needs_pyg_path(self, x: Any, edge_index: Adjacency) -> bool:
        """Whether a call is something other than a polynomial in one square matrix, on real x."""
        if (
            not isinstance(x, Tensor)
            or not x.is_floating_point()
            or x.layout != torch.strided
            or (self.node_dim != -2 and self.node_dim != x.dim() - 2)
            or type(self.get_registries()[1].get("aggr_module")) is not SumAggregation
            or self.has_custom_messages()
            or needs_tensor_path(x.device)
        ):
            return True
        if not self.explain or isinstance(edge_index, Graph):
            return False
        # With as many loops as nodes, PyG lays the mask over its own reordered edges.
        return not is_edge_list(edge_index) or bool(
            (edge_index[0] == edge_index[1]).sum() == x.shape[-2]
        )

    def run_pyg_forward(
        self, x: Any, edge_index: Adjacency, edge_weight: Tensor | None, *rest: Any
    ) -> Tensor:
        """The result of PyG's own layer."""
        out: Tensor = super().forward(x, *self.to_pyg_input(x, edge_index, edge_weight), *rest)
        return out

    def to_pyg_input(
        self, x: Tensor, graph: Adjacency, edge_weight: Tensor | None
    ) -> tuple[Adjacency, Tensor | None]:
        """`graph`, or for a `Graph` an edge list from which PyG's layer builds that operator."""
        if not isinstance(graph, Graph):
            return graph, edge_weight
        if edge_weight is not None:
            raise ValueError("edge_weight cannot be given with a Graph; pass it to prepare()")
        self.check_graph(graph)
        graph.check_weights_unchanged()
        convention = graph.convention
        if self.get_convention(graph).normalization is not None:
            convention = convention._replace(normalization=None)  # PyG is about to do that.
        index, values = list_weighted_entries(graph.get_edges(), convention, x)
        if convention.loops == "add":  # PyG would keep only the last of a node's loops.
            index, values = coalesce(index, values, graph.num_nodes)
        return index.flip(0) if self.flow == "target_to_source" else index, values


def mix_terms(
    operator: LinearOperator,
    x: Tensor,
    expansion: Expansion,
    lins: Sequence[Linear],
    bias: Tensor | None,
) -> Tensor:
    """bias + Σ_k lins[k](P_k(Â) x), propagated on the narrower side of the weights."""
    if all(is_plain(lin) for lin in lins):
        weights = [lin.weight for lin in lins]
        out_channels, in_channels = weights[0].shape
        check_in_channels(x, in_channels)
        if out_channels >= in_channels:
            stacked = operator.stack(x, expansion).flatten(-2)
            return apply_affine(stacked, torch.cat(weights, 1), bias)
        xs = apply_linear(x, torch.cat(weights)).unflatten(-1, (len(lins), out_channels))
        out = operator.sum(xs, expansion)
    else:
        terms = operator.stack(x, expansion).unbind(-2)
        out = torch.stack([lin(term) for lin, term in zip(lins, terms, strict=True)]).sum(0)
    return out if bias is None else out + bias
