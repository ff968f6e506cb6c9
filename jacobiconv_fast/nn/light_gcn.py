"""The replacement for PyG's `LightGCN`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding
from torch_geometric import nn as pyg
from torch_geometric.utils import to_edge_index

from jacobiconv_fast._compat.modules import has_call_hooks
from jacobiconv_fast._utils.checks import check_steps
from jacobiconv_fast._utils.modes import is_readable, needs_tensor_path
from jacobiconv_fast.graph import Graph
from jacobiconv_fast.graph.convention import UNNORMALIZED_CONVENTION
from jacobiconv_fast.graph.inputs import Adjacency, is_edge_list, read_edges
from jacobiconv_fast.nn.powers import LGConv, get_monomial_expansion
from jacobiconv_fast.ops.dispatch import look_up_edges
from jacobiconv_fast.ops.linear_operator import LinearOperator
from jacobiconv_fast.ops.plans import FilterSpec
from jacobiconv_fast.ops.products import sampled


class LightGCN(pyg.LightGCN):  # type: ignore[misc]
    """PyG's `LightGCN`: inner products of the rows of Σ_k alpha[k] Â^k embedding.weight."""

    def __init__(
        self,
        num_nodes: int,
        embedding_dim: int,
        num_layers: int,
        alpha: float | Tensor | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_nodes, embedding_dim, num_layers, alpha, **kwargs)
        for conv in self.convs:
            conv.__class__ = LGConv

    def prepare(
        self,
        edge_index: Adjacency,
        edge_weight: Tensor | None = None,
        num_nodes: int | None = None,
        optimize: bool = False,
    ) -> Graph:
        """The `Graph` that this model needs, to pass in place of `edge_index`."""
        conv: LGConv = self.convs[0] if self.convs else LGConv()
        size = self.num_nodes if num_nodes is None else num_nodes
        return conv.prepare(edge_index, edge_weight, size, optimize)

    def get_embedding(self, edge_index: Adjacency, edge_weight: Tensor | None = None) -> Tensor:
        """The `[num_nodes, embedding_dim]` embeddings after propagation."""
        x, K = self.embedding.weight, self.num_layers
        if not self._is_polynomial(x, edge_index):
            out: Tensor = super().get_embedding(edge_index, edge_weight)
            return out
        operator: LinearOperator = self.convs[0].get_operator(x, edge_index, edge_weight)
        alpha = check_steps("alpha", self.alpha, x, K + 1)
        return operator.filter(
            x, FilterSpec(get_monomial_expansion(K, x.device)), alpha, key=(LightGCN, K)
        )

    def forward(
        self,
        edge_index: Adjacency,
        edge_label_index: Tensor | None = None,
        edge_weight: Tensor | None = None,
    ) -> Tensor:
        if edge_label_index is None:
            edge_label_index = _list_edges(edge_index)
        return _score_pairs(self.get_embedding(edge_index, edge_weight), edge_label_index)

    def _is_polynomial(self, x: Tensor, edge_index: Adjacency) -> bool:
        """Whether every layer is the product with one Â, and nothing observes their calls."""
        convs = list(self.convs)
        return (
            0 < self.num_layers == len(convs) == self.alpha.shape[0] - 1
            and self.alpha.dim() <= 2
            and self.alpha.device == x.device
            and all(
                type(conv) is LGConv
                and not (conv.explain or has_call_hooks(conv) or conv.needs_pyg_path(x, edge_index))
                and (conv.normalize, conv.flow) == (convs[0].normalize, convs[0].flow)
                for conv in convs
            )
        )


def _list_edges(edge_index: Adjacency) -> Tensor:
    """The `[2, E]` pairs that are scored by default."""
    if isinstance(edge_index, Graph):
        edges = edge_index.get_edges()
        return torch.stack([edges.source, edges.target])
    pairs: Tensor = edge_index if is_edge_list(edge_index) else to_edge_index(edge_index)[0]
    return pairs


def _score_pairs(x: Tensor, pairs: Tensor) -> Tensor:
    """The inner product of rows pairs[0] and pairs[1] of `x`. Indices may be negative."""
    num_nodes = x.shape[0]
    if not isinstance(pairs, Tensor) or pairs.device != x.device:
        return (x[pairs[0]] * x[pairs[1]]).sum(-1)
    # The sampled product gathers no rows into memory, but its backward pass lays out a matrix.
    # At width 64 it takes 1.5 times as long for N / 2 pairs, and half as long for 2 N.
    if (
        is_readable(x)
        and not needs_tensor_path(x.device)
        and pairs.dim() == 2
        and pairs.shape[1] > num_nodes
        and pairs.min() >= 0
    ):
        source, target, _, _ = read_edges(pairs[:2])
        handle = look_up_edges(
            source, target, None, (num_nodes, num_nodes), UNNORMALIZED_CONVENTION
        )
        scores: Tensor = sampled(x, x, num_nodes, pairs.shape[1], False, handle)
        return scores
    # One gather for both ends has one dense gradient, where two would be filled and then added.
    index = torch.stack([pairs[0], pairs[1]])
    first, second = embedding(index.where(index >= 0, index + num_nodes), x).unbind()
    return (first * second).sum(-1)
