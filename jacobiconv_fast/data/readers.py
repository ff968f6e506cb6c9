"""Selects the reader of a file by its extension, and joins the edges to a node table."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data

from jacobiconv_fast.data.compression import get_format_suffix
from jacobiconv_fast.data.edge_table import read_edge_table
from jacobiconv_fast.data.edges import count_nodes
from jacobiconv_fast.data.ids import Ids, UnknownIdError, create_unknown_id_error, find_ids
from jacobiconv_fast.data.matlab import read_matlab
from jacobiconv_fast.data.matrices import convert_edges, read_matrix_market
from jacobiconv_fast.data.node_table import ColumnNames, read_node_table
from jacobiconv_fast.data.npz import is_archive, read_npz
from jacobiconv_fast.data.progress import ProgressCallback

_MATRIX_READERS = {".mat": read_matlab, ".mtx": read_matrix_market, ".mm": read_matrix_market}
_TOTAL_NAMES = ("total", "totals", "sum", "grand total")
_UNSUPPORTED_SUFFIXES = (
    *(".xlsx", ".xls", ".ods", ".zip", ".tar", ".npy", ".pkl", ".pickle"),
    *(".json", ".jsonl", ".gml", ".graphml", ".gexf", ".xml"),
)


def read_graph(path: Path, node_ids: Ids | None, on_progress: ProgressCallback) -> Data:
    """The graph in `path`. With `node_ids`, only its edges, which index into those."""
    _check_format(path)
    reader = read_npz if is_archive(path) else _MATRIX_READERS.get(get_format_suffix(path))
    if reader is None:
        return read_edge_table(path, node_ids, on_progress)
    data = reader(path)
    if node_ids is None:
        return data
    if keys := sorted(set(data.keys()) - {"edge_index", "edge_weight", "num_nodes", "node_ids"}):
        raise ValueError(f"{path} has its own {', '.join(keys)}; remove those, or remove --nodes")
    own_ids = data.node_ids if "node_ids" in data else np.arange(count_nodes(data))
    indices = find_ids(node_ids, own_ids)
    if (is_unknown := indices < 0).any():
        raise create_unknown_id_error(str(path), own_ids[is_unknown])
    edge_index = convert_edges(data.edge_index.numpy(), len(own_ids), path).edge_index
    data.edge_index = torch.from_numpy(indices)[edge_index]
    return data


def read_graph_with_nodes(
    path: Path,
    nodes: Path,
    id: str | None,
    target: ColumnNames,
    features: ColumnNames,
    schema: Mapping[str, Any] | None,
    on_progress: ProgressCallback,
) -> Data:
    """The table `nodes`, with the edges in `path`."""
    _check_format(nodes)
    data = read_node_table(nodes, id, target, features, schema)
    try:
        graph = read_graph(path, data.node_ids, on_progress)
    except UnknownIdError as error:
        raise ValueError(
            f"{error}. The ids were read from column {data.schema['id']!r} of {nodes}; set --id"
            " to the column that the edges refer to, or add the missing rows"
        ) from None
    last_id = str(data.node_ids[-1])
    if last_id.lower() in _TOTAL_NAMES and data.num_nodes - 1 not in graph.edge_index:
        raise ValueError(f"the last row of {nodes}, {last_id!r}, is a total, not a node; remove it")
    data.edge_index, data.edge_weight = graph.edge_index, graph.edge_weight
    return data


def _check_format(path: Path) -> None:
    if (suffix := get_format_suffix(path)) in _UNSUPPORTED_SUFFIXES:
        raise ValueError(
            f"cannot read {path}: {suffix} is not supported; use CSV, TSV, Parquet, a text edge"
            " list, .mtx, .mat or .npz"
        )
