"""The one function that selects how Â runs in a call: fused, learnt, dense or as products."""

from functools import partial

import torch
from torch import Tensor

from jacobiconv_fast._compat.tracing import is_eager, is_exporting, needs_grad
from jacobiconv_fast._utils.modes import (
    needs_tensor_path,
)
from jacobiconv_fast.graph import Convention, Graph, cache
from jacobiconv_fast.graph.dense import check_dense_matrix
from jacobiconv_fast.graph.inputs import Adjacency, check_square_size, is_dense_matrix, read_edges
from jacobiconv_fast.ops.dense_operator import DenseOperator
from jacobiconv_fast.ops.dispatch import DispatchContext, get_graph_handle, look_up_edges
from jacobiconv_fast.ops.learnt_matrix import LearntMatrix
from jacobiconv_fast.ops.linear_operator import LearntOperator, LinearOperator
from jacobiconv_fast.ops.products import multiply_entries, product


def select_operator(
    adjacency: Adjacency,
    edge_weight: Tensor | None,
    convention: Convention,
    num_nodes: int,
    device: torch.device,
    mask: Tensor | None = None,
) -> LinearOperator:
    """Â for a signal with `num_nodes` rows on `device`.

    `convention` applies to raw edges; a `Graph` has its own. `mask` has a factor for each edge,
    which scales its value after normalisation.
    """
    is_tensor_path, handle = needs_tensor_path(device), None
    if isinstance(adjacency, Graph):
        if edge_weight is not None:
            raise ValueError("edge_weight cannot be given with a Graph; pass it when building one")
        if adjacency.num_nodes != num_nodes:
            raise ValueError(
                f"x has {num_nodes} rows but the Graph has {adjacency.num_nodes} nodes;"
                f" build it with num_nodes={num_nodes} if that covers every edge, or give x a row"
                " for each node"
            )
        _check_device(adjacency.device, device)
        if mask is None and adjacency.fixed_matrix is not None and is_eager():
            is_normalized = adjacency.convention.normalization is not None
            return LinearOperator(DispatchContext(adjacency.fixed_matrix), is_normalized)
        edges, convention = adjacency.get_edges(), adjacency.convention
        # An exported program outlives this process's handles, so it carries the edges.
        if adjacency.is_deferred or is_exporting() or is_tensor_path:
            adjacency.check_weights_unchanged()
        elif mask is not None and adjacency.is_transposed:
            adjacency.check_weights_unchanged()  # Its matrix may be the symmetric original's.
        else:
            handle = get_graph_handle(adjacency)
    elif is_dense_matrix(adjacency):
        check_dense_matrix(adjacency, edge_weight, num_nodes, mask)
        _check_device(adjacency.device, device)
        return DenseOperator(adjacency, convention)
    else:
        edges = read_edges(adjacency, edge_weight, num_nodes)
        check_square_size(edges, num_nodes)
        _check_device(edges.source.device, device)

    source, target, weight, _ = edges
    is_learnt = needs_grad(weight)
    if handle is None and not is_tensor_path:
        fixed = weight.detach() if weight is not None and is_learnt else weight
        handle = look_up_edges(source, target, fixed, (num_nodes, num_nodes), convention)
        if is_learnt and type(handle) is DispatchContext:
            cache.evict_superseded(handle.matrix)
    operator = LinearOperator(handle, convention.normalization is not None)
    if handle is not None and mask is None and not is_learnt:
        return operator

    if mask is not None and mask.shape != source.shape:
        raise ValueError(
            f"the edge mask must have shape {list(source.shape)}, not {list(mask.shape)}"
        )
    if type(handle) is DispatchContext and LearntMatrix.is_supported(handle):
        matrix = LearntMatrix(handle, weight if is_learnt else None, mask)
        return LearntOperator(operator.is_normalized, matrix)
    values = convention.compute_values(source, target, weight, num_nodes)
    if mask is not None:
        values = values * torch.cat([mask, mask.new_ones(values.shape[0] - mask.shape[0])])
    if handle is None:
        rows, cols = convention.list_entries(source.clone(), target.clone(), num_nodes)
        operator = operator.replace_matmul(partial(multiply_entries, rows, cols, values, num_nodes))
    else:
        operator = operator.replace_matmul(
            lambda y: product(y, values, num_nodes, num_nodes, False, handle)
        )
    operator.has_learnt_values = is_learnt
    return operator


def _check_device(graph: torch.device, x: torch.device) -> None:
    if graph != x:
        raise ValueError(f"x is on {x} but the graph is on {graph}; move one of them with .to()")
