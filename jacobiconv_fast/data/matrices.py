"""Builds a `Data` from the matrices in a published file, and reads Matrix Market files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse
import torch
from torch import Tensor
from torch_geometric.data import Data

from jacobiconv_fast.data.attributes import MASKS
from jacobiconv_fast.data.compression import open_decompressed

Matrix = Any  # a NumPy array, or a sparse one of SciPy


def read_matrix_market(path: Path) -> Data:
    """The graph of a square matrix. Its ids count from 1, as in the file."""
    with open_decompressed(path) as (stream, _):
        try:
            matrix = scipy.io.mmread(stream, spmatrix=False)
        except (ValueError, OverflowError) as error:
            raise ValueError(
                f"{path} is not a Matrix Market file that starts with %%MatrixMarket ({error})"
            ) from error
    data = convert_adjacency(matrix, path)
    data.node_ids = np.arange(1, data.num_nodes + 1)
    return data


def convert_adjacency(matrix: Matrix, path: Path) -> Data:
    """An edge from i to j for each nonzero `matrix[i, j]`, with weights unless all are 1."""
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or matrix.dtype.kind not in "biuf":
        raise ValueError(
            f"the adjacency matrix in {path} must be square and real, not {matrix.dtype} of shape"
            f" {list(matrix.shape)}"
        )
    entries = scipy.sparse.coo_array(matrix, dtype=np.float32).tocsr().tocoo()
    entries.eliminate_zeros()
    edge_index = torch.from_numpy(np.stack(entries.coords, dtype=np.int64))
    data = Data(edge_index=edge_index, num_nodes=matrix.shape[0])
    if (entries.data != 1).any():
        data.edge_weight = torch.from_numpy(entries.data)
    return data


def convert_edges(edges: Matrix, node_count: int | None, path: Path) -> Data:
    """Edges of shape `[2, E]` or `[E, 2]`, between nodes that count from 0."""
    is_whole = edges.dtype.kind in "iu" or (edges.dtype.kind == "f" and (edges % 1 == 0).all())
    if edges.ndim != 2 or 2 not in edges.shape or not is_whole:
        raise ValueError(
            f"the edges in {path} must be whole numbers of shape [2, E] or [E, 2], not"
            f" {edges.dtype} of shape {list(edges.shape)}"
        )
    edge_index = np.ascontiguousarray(edges if len(edges) == 2 else edges.T, np.int64)
    first, last = edge_index.min(initial=0), edge_index.max(initial=-1)
    node_count = int(last) + 1 if node_count is None else node_count
    if first < 0 or last >= node_count:
        raise ValueError(
            f"the edges in {path} refer to node {first if first < 0 else last}, but the"
            f" {node_count} nodes count from 0"
        )
    return Data(edge_index=torch.from_numpy(edge_index), num_nodes=node_count)


def add_node_arrays(data: Data, arrays: Mapping[str, Matrix | None], path: Path) -> Data:
    """Set `x`, `y` and the masks. A matrix with a column for each node is transposed."""
    for key, matrix in arrays.items():
        if matrix is None:
            continue
        is_real = matrix.dtype.kind in ("biufU" if key == "y" else "biuf")
        if matrix.ndim not in (1, 2) or data.num_nodes not in matrix.shape or not is_real:
            raise ValueError(
                f"{key} in {path} must be numbers with a row for each of the {data.num_nodes}"
                f" nodes, not {matrix.dtype} of shape {list(matrix.shape)}"
            )
        matrix = matrix.reshape(-1, 1) if matrix.ndim == 1 else matrix
        matrix = matrix if matrix.shape[0] == data.num_nodes else matrix.T
        if key in MASKS:
            data[key] = _convert_to_tensor(matrix).to_dense().squeeze(1)
        elif key == "y":
            _add_labels(data, matrix)
        else:
            data[key] = _convert_to_tensor(matrix)
    return data


def _add_labels(data: Data, matrix: Matrix) -> None:
    """One-hot rows become classes, and other rows of 0 and 1 become several labels."""
    if matrix.dtype.kind == "U":
        names, codes = np.unique(matrix[:, 0], return_inverse=True)
        data.y, data.schema = torch.from_numpy(codes), {"class_names": names.tolist()}
        return
    if matrix.shape[1] > 1:
        rows = scipy.sparse.csr_array(matrix, dtype=np.float64)
        rows.eliminate_zeros()
        counts = np.diff(rows.indptr)
        if (rows.data == 1).all() and counts.max() <= 1:
            classes = np.full(len(counts), -1)
            classes[counts == 1] = rows.indices
            data.y = torch.from_numpy(classes)
            return
    y = _convert_to_tensor(matrix).to_dense().squeeze(1)
    if y.dim() > 1:
        data.y = y if y.is_floating_point() else y.float()
    elif y.unique().tolist() == [-1, 1]:  # Otherwise -1 would be unlabelled.
        data.y, data.schema = (y > 0).long(), {"class_names": [-1, 1]}
    else:
        data.y = y.long() if (y == y.long()).all() else y


def _convert_to_tensor(matrix: Matrix) -> Tensor:
    if not scipy.sparse.issparse(matrix):
        dtype = np.dtype(np.int64) if matrix.dtype.kind == "u" else matrix.dtype.newbyteorder("=")
        return torch.from_numpy(np.ascontiguousarray(matrix, dtype))
    entries = scipy.sparse.coo_array(matrix)
    index = torch.from_numpy(np.stack(entries.coords, dtype=np.int64))
    values = _convert_to_tensor(entries.data)
    return torch.sparse_coo_tensor(index, values, entries.shape, check_invariants=True)
