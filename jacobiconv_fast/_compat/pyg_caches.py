"""The state that PyG's layers keep under private names. TorchDynamo can trace these functions."""

from typing import Any

from torch import Tensor
from torch_geometric.nn import SGConv


def get_cached_edges(layer: Any, edge_index: Any) -> Any:
    """The stored result of `gcn_norm` for this kind of input, or None.

    It is (`edge_index`, `edge_weight`) for a tensor, dense or sparse, and else a `SparseTensor`.
    """
    return layer._cached_edge_index if isinstance(edge_index, Tensor) else layer._cached_adj_t


def set_cached_edges(layer: Any, normalized: Any) -> None:
    """Store a result of `gcn_norm` in an `APPNP`, a `GCNConv` or a `GCN2Conv`."""
    if isinstance(normalized, tuple):
        layer._cached_edge_index = normalized
    else:
        layer._cached_adj_t = normalized


def get_cached_features(layer: Any) -> Tensor | None:
    """The propagated features that an `SGConv` or an `SSGConv` has stored, or None."""
    features: Tensor | None = layer._cached_x if isinstance(layer, SGConv) else layer._cached_h
    return features


def set_cached_features(layer: Any, features: Tensor) -> None:
    """Store propagated features in an `SGConv` or an `SSGConv`."""
    if isinstance(layer, SGConv):
        layer._cached_x = features
    else:
        layer._cached_h = features
