"""Turns every accepted form of a graph into one edge list, checking what needs no values."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jacobiconv_fast._compat.tensors import get_coo_arrays
from jacobiconv_fast._compat.tracing import disable_transforms, is_eager

# An edge list, a dense matrix, a sparse matrix from one of three libraries, or a `Graph`.
Adjacency = Any


class Edges(NamedTuple):
    """Messages flow from `source` to `target`. These may be views of the user's tensors."""

    source: Tensor
    target: Tensor
    weight: Tensor | None
    shape: tuple[int, int] | None  # (targets, sources), if the input has one


def is_edge_list(edge_index: Adjacency) -> bool:
    """Whether this is read as a `[2, E]` tensor, rather than as a matrix or a `Graph`."""
    if not isinstance(edge_index, Tensor) or edge_index.layout != torch.strided:
        return False
    return not (edge_index.dtype.is_floating_point and _is_square(edge_index))


def is_dense_matrix(edge_index: Adjacency) -> bool:
    """Whether this is a dense floating-point `[N, N]` or `[B, N, N]` tensor."""
    return (
        isinstance(edge_index, Tensor)
        and edge_index.dtype.is_floating_point
        and edge_index.layout == torch.strided
        and _is_square(edge_index)
    )


def _is_square(tensor: Tensor) -> bool:
    return 2 <= tensor.dim() <= 3 and tensor.shape[-1] == tensor.shape[-2]


def read_edges(
    edge_index: Adjacency, edge_weight: Tensor | None = None, num_nodes: int | None = None
) -> Edges:
    """The edges of an edge list or of an `adj_t`, whose rows are the targets.

    `num_nodes` replaces the size of an `EdgeIndex`, which only bounds its indices.
    """
    if is_edge_list(edge_index):
        edges = _read_edge_list(edge_index, edge_weight, num_nodes)
    else:
        edges = _read_matrix(edge_index)
        check_no_edge_weight(edge_index, edge_weight)
    if edges.weight is not None:
        _check_weight(edges.weight, edges.source)
    return edges


def check_no_edge_weight(matrix: Adjacency, edge_weight: Tensor | None) -> None:
    """Raise if `edge_weight` accompanies a matrix, which holds its own weights."""
    if edge_weight is not None:
        kind = "dense" if is_dense_matrix(matrix) else "sparse"
        raise ValueError(
            f"edge_weight cannot be given with a {kind} matrix; put the weights in its values"
        )


def get_owner(index: Tensor) -> object:
    """The object that lives for as long as the caller holds the graph that `index` came from."""
    storage = index.untyped_storage()
    reference = vars(storage).get("owner")
    return storage if reference is None or (owner := reference()) is None else owner


def check_square_size(edges: Edges, num_nodes: int) -> int:
    """`num_nodes`, if it agrees with the shape that the input came with."""
    if edges.shape is not None and edges.shape != (num_nodes, num_nodes):
        raise ValueError(
            f"edge_index is a matrix of shape {list(edges.shape)}, but there are {num_nodes}"
            f" nodes; pass a square [{num_nodes}, {num_nodes}] matrix"
        )
    return num_nodes


def _read_edge_list(edge_index: Tensor, edge_weight: Tensor | None, num_nodes: int | None) -> Edges:
    if edge_index.dtype not in (torch.int64, torch.int32):
        raise TypeError(
            "edge_index must be int64 or int32 of shape [2, E], or a floating-point matrix of shape"
            f" [N, N] or [B, N, N], not {edge_index.dtype} of shape {list(edge_index.shape)}"
            + _suggest_conversion(edge_index)
        )
    if edge_index.dim() != 2 or edge_index.shape[0] != 2:
        raise ValueError(
            f"edge_index must have shape [2, E], not {list(edge_index.shape)}"
            + _suggest_conversion(edge_index)
        )
    shape = None
    if hasattr(type(edge_index), "as_tensor"):  # PyG's EdgeIndex
        sources, targets = edge_index.sparse_size()  # type: ignore[attr-defined]
        if num_nodes is None and sources is not None and targets is not None:
            shape = (max(sources, targets),) * 2
        edge_index = edge_index.as_tensor()  # type: ignore[attr-defined]
    if isinstance(edge_weight, Tensor) and edge_weight.shape[1:] == (1,):
        edge_weight = edge_weight.squeeze(1)  # a column, such as `edge_attr`
    source, target = edge_index.unbind()
    return Edges(source, target, edge_weight, shape)


def _suggest_conversion(tensor: Tensor) -> str:
    """The end of an error message, with the expression that makes `tensor` a graph if any does."""
    if tensor.is_complex():
        return ""
    if tensor.dim() == 2 and 2 in tensor.shape and tensor.dtype != torch.bool:
        transpose = "" if tensor.shape[0] == 2 else ".t()"
        cast = "" if tensor.dtype in (torch.int64, torch.int32) else ".long()"
        return f"; for an edge list pass edge_index{transpose}{cast}"
    return "; for an adjacency matrix pass edge_index.float()" if _is_square(tensor) else ""


def _read_dense(matrix: Tensor) -> Edges:
    if matrix.dim() == 3:
        raise ValueError(
            f"edge_index is a batch of {matrix.shape[0]} dense matrices, but only one can be"
            " prepared; pass edge_index[0] and so on, or give the batch straight to poly_filter or"
            " JacobiConv"
        )
    target, source = matrix.nonzero().unbind(1)
    return Edges(source, target, matrix[target, source], (matrix.shape[0], matrix.shape[1]))


def _read_matrix(matrix: Adjacency) -> Edges:
    if isinstance(matrix, Tensor):
        return _read_dense(matrix) if matrix.layout == torch.strided else _read_torch_sparse(matrix)
    if hasattr(matrix, "sparse_sizes"):  # torch_sparse.SparseTensor
        target, source, weight = matrix.coo()
        return Edges(source, target, weight, tuple(matrix.sparse_sizes()))
    if hasattr(matrix, "tocoo"):  # SciPy
        coo = matrix.tocoo()
        parts = coo.col, coo.row, coo.data
        source, target, weight = (torch.tensor(part, device="cpu") for part in parts)
        if is_eager():  # The copies are temporary; see `get_owner`.
            vars(source.untyped_storage())["owner"] = weakref.ref(matrix)
        return Edges(source, target, weight, coo.shape)
    hint = ""
    if hasattr(matrix, "get_edges"):
        hint = "; a Graph, which is prepared already, goes straight to a layer or a filter"
    elif isinstance(matrix, list) or hasattr(matrix, "__array_interface__"):
        hint = "; pass torch.as_tensor(edge_index)"
    raise TypeError(
        f"edge_index must be a [2, E] tensor or a matrix, not {type(matrix).__name__}{hint}"
    )


def _read_torch_sparse(matrix: Tensor) -> Edges:
    with disable_transforms():  # `torch.func` fails on a compressed matrix, even to read it
        is_matrix = matrix.dim() == 2 and matrix.dense_dim() == 0
    if not is_matrix:
        raise ValueError(
            f"a sparse matrix must have two sparse dimensions, not shape {list(matrix.shape)}"
            + "; pass edge_index.to_dense().float()" * _is_square(matrix)
        )
    if matrix.layout == torch.sparse_coo:
        # Duplicates add up in the kernels too, so only autograd needs them coalesced.
        if matrix.requires_grad:
            matrix = matrix.coalesce()
        index, weight = get_coo_arrays(matrix)
        (target, source), weight = (
            index.unbind(),
            matrix.values() if matrix.requires_grad else weight,
        )
    elif matrix.layout in (torch.sparse_csr, torch.sparse_csc):
        is_csr = matrix.layout == torch.sparse_csr
        with disable_transforms():
            offsets = matrix.crow_indices() if is_csr else matrix.ccol_indices()
            indices, weight = (
                matrix.col_indices() if is_csr else matrix.row_indices(),
                matrix.values(),
            )
        expanded = torch.repeat_interleave(offsets.diff())
        if is_eager() and expanded.shape != indices.shape:  # PyTorch does not check by default.
            raise ValueError(
                f"edge_index is a malformed sparse matrix: it lists {len(indices)} entries, and its"
                f" compressed indices count {len(expanded)}"
            )
        source, target = (indices, expanded) if is_csr else (expanded, indices)
    else:
        raise TypeError(
            f"a sparse matrix must be COO, CSR or CSC, not {matrix.layout};"
            " pass edge_index.to_sparse_coo()"
        )
    if not is_eager():  # The compiler cannot take a view of a sparse tensor as an input.
        source, target, weight = source.clone(), target.clone(), weight.clone()
    return Edges(source, target, weight, (matrix.shape[0], matrix.shape[1]))


def _check_weight(weight: Tensor, source: Tensor) -> None:
    if not isinstance(weight, Tensor):
        raise TypeError(f"edge_weight must be a tensor, not {type(weight).__name__}")
    if weight.is_complex() or weight.layout != torch.strided:
        raise TypeError(f"edge_weight must be dense and real, not {weight.type()}")
    if weight.shape != source.shape:
        raise ValueError(
            f"edge_weight must have shape {list(source.shape)}, one value for each edge,"
            f" not {list(weight.shape)}"
        )
    if weight.device != source.device:
        raise ValueError(
            f"edge_weight is on {weight.device} and edge_index on {source.device};"
            " move both to one device"
        )
