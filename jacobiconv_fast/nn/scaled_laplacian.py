"""`ChebConv`'s operator 2 L / lambda_max - I, where it is not linear in Â."""

import torch
from torch import Tensor

from jacobiconv_fast._compat.tracing import needs_grad
from jacobiconv_fast._utils.modes import get_compute_dtype, is_readable
from jacobiconv_fast.graph import Convention, Matrix, SparsityPattern
from jacobiconv_fast.graph.convention import sum_by_node
from jacobiconv_fast.graph.inputs import Edges
from jacobiconv_fast.graph.matrix import cache_layout
from jacobiconv_fast.ops.dispatch import DispatchContext
from jacobiconv_fast.ops.linear_operator import LinearOperator


def scale_laplacian(
    adjacency: LinearOperator,
    convention: Convention,
    x: Tensor,
    edges: Edges,
    batch: Tensor | None,
    lambda_max: Tensor | float | None,
) -> LinearOperator:
    """2 L / lambda_max - I, where the diagonal or lambda_max may differ between nodes."""
    context, num_nodes = adjacency.handle, x.shape[-2]
    if (
        type(adjacency) is LinearOperator
        and type(context) is DispatchContext
        and is_readable(x)
        and not needs_grad(edges.weight)
        and not (isinstance(lambda_max, Tensor) and needs_grad(lambda_max))
    ):
        matrix = _build_matrix(context.matrix, convention, x, batch, lambda_max)
        return LinearOperator(DispatchContext(matrix, context.backend), adjacency.is_normalized)

    values, diagonal = None, x.new_ones(num_nodes, dtype=torch.float64)
    if convention.normalization is None or lambda_max is None:
        values = convention.compute_values(edges.source, edges.target, edges.weight, num_nodes)
        if convention.normalization is None:
            rows, cols = convention.list_entries(edges.source.clone(), edges.target.clone(), 0)
            diagonal = convention.compute_degrees(rows, cols, values, num_nodes)
    scale = _compute_scale(values, diagonal, batch, lambda_max)
    diagonal, scale = (v[:, None].to(get_compute_dtype(x)) for v in (scale * diagonal - 1, scale))

    def multiply(y: Tensor) -> Tensor:
        if convention.reverse:  # An edge takes the lambda_max of its node in row 0.
            return diagonal * y - scale * adjacency.multiply(y)
        return diagonal * y - adjacency.multiply(scale * y)

    return adjacency.replace_matmul(multiply)


def _build_matrix(
    adjacency: Matrix,
    convention: Convention,
    x: Tensor,
    batch: Tensor | None,
    lambda_max: Tensor | float | None,
) -> Matrix:
    """The operator as constant values, so that the whole recurrence is one launch."""
    pattern, num_nodes = adjacency.pattern, x.shape[-2]
    sources, targets = convention.select_degree_ends(pattern.rows, pattern.cols)
    values = adjacency.compute_entry_values().double()
    if convention.normalization is None:
        diagonal = sum_by_node(values, sources, num_nodes)
    else:
        diagonal = values.new_ones(num_nodes)
    scale = _compute_scale(values, diagonal, batch, lambda_max)
    entry_scale = scale.expand(num_nodes).index_select(0, sources)
    # A symmetric matrix needs no second layout for the backward pass.
    is_symmetric = adjacency.is_symmetric and (
        scale.numel() == 1 or torch.equal(entry_scale, scale.index_select(0, targets))
    )
    values = torch.cat([entry_scale.mul_(values).neg_(), (scale * diagonal).sub_(1)])
    return Matrix(_append_diagonal(pattern), values, is_symmetric=is_symmetric)


@cache_layout
def _append_diagonal(pattern: SparsityPattern) -> SparsityPattern:
    rows, cols = pattern.rows, pattern.cols
    nodes = torch.arange(pattern.shape[0], dtype=rows.dtype, device=rows.device)
    return SparsityPattern(torch.cat([rows, nodes]), torch.cat([cols, nodes]), pattern.shape)


def _compute_scale(
    values: Tensor | None, diagonal: Tensor, batch: Tensor | None, lambda_max: Tensor | float | None
) -> Tensor:
    """2 / lambda_max, as `[1]` or `[N]`. L has `diagonal`, and -`values` on the edges."""
    if lambda_max is None:
        assert values is not None
        lambda_max = 2 * torch.cat([-values, diagonal]).max() if diagonal.shape[0] else 2.0
    largest = torch.as_tensor(lambda_max, dtype=torch.float64).to(diagonal.device).flatten()
    scale = 2 / largest.where(largest != 0, torch.inf)
    if scale.numel() == 1:
        return scale
    if batch is None or batch.shape != diagonal.shape:
        raise ValueError(
            f"lambda_max has a value for each of {len(scale)} graphs, so batch must give the"
            f" graph of each of the {len(diagonal)} nodes"
        )
    return scale[batch]
