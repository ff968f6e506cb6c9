"""Applies a `Convention` to a dense adjacency, `[N, N]` or `[B, N, N]`, whose rows are the targets.

A zero on the diagonal counts as no loop. Every step is differentiable, at the zeros too.
"""

import torch
from torch import Tensor

from jacobiconv_fast._utils.modes import is_readable
from jacobiconv_fast.graph.convention import Convention, check_degrees_nonnegative
from jacobiconv_fast.graph.inputs import check_no_edge_weight


def check_dense_matrix(
    adjacency: Tensor, edge_weight: Tensor | None, num_nodes: int, mask: Tensor | None
) -> None:
    """Raise unless `adjacency` can serve a call with these other arguments."""
    if adjacency.shape[-1] != num_nodes:
        hint = ", or for an edge list pass edge_index.long()" * (adjacency.shape == (2, 2))
        raise ValueError(
            f"edge_index is a dense matrix of shape {list(adjacency.shape)}, but x has {num_nodes}"
            f" rows; give x a row for each node{hint}"
        )
    check_no_edge_weight(adjacency, edge_weight)
    if mask is not None:
        raise ValueError(
            "an explainer's edge mask needs an edge list, but edge_index is a dense matrix; pass"
            " the two results of torch_geometric.utils.dense_to_sparse(edge_index.mT)"
        )


def normalize_dense_matrix(adjacency: Tensor, convention: Convention) -> Tensor:
    """Â, in the dtype of `adjacency`."""
    matrix = _apply_loop_rule(adjacency.mT if convention.reverse else adjacency, convention.loops)
    if convention.normalization is None:
        return matrix
    counted_dim, other_dim = (-2, -1) if convention.counts_out_degree else (-1, -2)
    degrees = matrix.sum(counted_dim)
    if _is_positive(degrees):  # The usual case needs no masks, and no second sum.
        row_scale, col_scale = convention.assign_scale(convention.invert_degrees(degrees))
    else:
        if convention.has_fallback_degree:
            degrees = degrees.where(degrees != 0, matrix.sum(other_dim))
        _check_degrees(degrees, convention)
        row_scale, col_scale = convention.compute_scales(degrees)
    if row_scale is not None:
        matrix = matrix * row_scale.unsqueeze(-1)
    return matrix if col_scale is None else matrix * col_scale.unsqueeze(-2)


def _apply_loop_rule(matrix: Tensor, loops: str) -> Tensor:
    if loops == "keep":
        return matrix
    diagonal = matrix.diagonal(0, -2, -1)
    if loops == "add":
        diagonal = diagonal + 1
    elif loops == "fill":
        diagonal = diagonal.where(diagonal != 0, 1)
    else:
        diagonal = torch.full_like(diagonal, loops == "reset")
    nodes = torch.arange(matrix.shape[-1], device=matrix.device)
    return diagonal.unsqueeze(-1).where(nodes[:, None] == nodes, matrix)


def _is_positive(degrees: Tensor) -> bool:
    """Whether every degree is known to be positive and finite."""
    if not (is_readable(degrees) and degrees.numel()):
        return False
    low, high = degrees.detach().aminmax()
    return low.item() > 0 and high.item() < torch.inf


def _check_degrees(degrees: Tensor, convention: Convention) -> None:
    if not is_readable(degrees):
        return
    if not (is_finite := degrees.isfinite()).all():
        node = int(is_finite.logical_not().nonzero()[0, -1])
        raise ValueError(f"edge_index must be finite, but the degree of node {node} is not")
    if convention.normalization == "sym":
        check_degrees_nonnegative("edge_index", degrees)
