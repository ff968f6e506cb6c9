"""The `.npz` layouts of gnn-benchmark, heterophilous-graphs and `scipy.sparse.save_npz`."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import torch
from numpy.typing import NDArray
from torch_geometric.data import Data

from jacobiconv_fast.data.attributes import MASKS, Shape, check_keys
from jacobiconv_fast.data.matrices import Matrix, add_node_arrays, convert_adjacency, convert_edges

_CSR_PARTS = ("data", "indices", "indptr", "shape")


class Archive:
    """Reads arrays on demand, and tracks those that are unread. `shapes` omits pickled arrays."""

    def __init__(
        self, path: Path, shapes: Mapping[str, Shape], read_array: Callable[[str], NDArray[Any]]
    ) -> None:
        self.path, self.unread, self._read_array = path, dict(shapes), read_array

    def pop_array(self, key: str) -> Matrix | None:
        return None if self.unread.pop(key, None) is None else self._read_array(key)

    def pop_matrix(self, name: str) -> Matrix | None:
        """A CSR matrix such as adj_data, ... or adj_matrix.data, ..., or else a dense one."""
        for prefix in (f"{name}_", f"{name}_matrix.", f"{name}."):
            if f"{prefix}indptr" in self.unread:
                *parts, shape = (self.pop_array(prefix + part) for part in _CSR_PARTS)
                try:
                    matrix = scipy.sparse.csr_array(tuple(parts), shape=tuple(shape))  # type: ignore[arg-type]
                    matrix.check_format()
                except (ValueError, TypeError) as error:
                    keys = ", ".join(prefix + part for part in _CSR_PARTS)
                    raise ValueError(
                        f"{keys} in {self.path} are not a CSR matrix: {error}"
                    ) from error
                return matrix
        return self.pop_array(f"{name}_matrix" if f"{name}_matrix" in self.unread else name)


def read_published_layout(archive: Archive) -> Data | None:
    """The graph, or None if the keys are those of no known layout."""
    if {"edges", "node_features"} <= archive.unread.keys():
        data = _read_heterophilous(archive)
    elif {"format", "data", "shape"} <= archive.unread.keys():
        return convert_adjacency(scipy.sparse.load_npz(archive.path), archive.path)
    elif (adjacency := archive.pop_matrix("adj")) is not None:
        data = _read_gnn_benchmark(archive, adjacency)
    else:
        return None
    masks = {key: (1,) for key in MASKS if key in data}
    check_keys(archive.unread | masks, str(archive.path), uses_split="y" in data)
    return data


def _read_heterophilous(archive: Archive) -> Data:
    x = archive.pop_array("node_features")
    data = convert_edges(archive.pop_array("edges"), len(np.atleast_1d(x)), archive.path)
    # The files named "directed" have the same keys. Only they list an edge in both directions.
    edges = data.edge_index[:, data.edge_index[0] != data.edge_index[1]]
    codes, reverse_codes = (edges * data.num_nodes + edges.flip(0)).numpy()
    if not np.isin(reverse_codes, codes).any():
        data.edge_index = torch.cat([data.edge_index, edges.flip(0)], 1)
    masks = {key: archive.pop_array(f"{key}s") for key in MASKS}
    arrays = {key: mask if mask is None else mask.T for key, mask in masks.items()}
    arrays |= {"x": x, "y": archive.pop_array("node_labels")}
    return add_node_arrays(data, arrays, archive.path)


def _read_gnn_benchmark(archive: Archive, adjacency: Matrix) -> Data:
    data = convert_adjacency(adjacency, archive.path)
    arrays = {"x": archive.pop_matrix("attr"), "y": archive.pop_matrix("labels")}
    add_node_arrays(data, arrays | {key: archive.pop_array(key) for key in MASKS}, archive.path)
    archive.unread.pop("attr_names", None)
    ids, names = archive.pop_array("node_names"), archive.pop_array("class_names")
    if ids is not None and ids.shape == (data.num_nodes,) == np.unique(ids).shape:
        data.node_ids = ids if ids.dtype.kind in "iu" else ids.astype(str).astype(object)
    if names is not None and names.ndim == 1 and "y" in data and "schema" not in data:
        if data.y.dim() == 2 and data.y.shape[1] == len(names):
            data.schema = {"target_names": names.astype(str).tolist()}
        elif not data.y.is_floating_point() and data.y.max() < len(names):
            data.schema = {"class_names": names.astype(str).tolist()}
    return data
