"""Reads a graph from a MATLAB file, under the keys that published graphs use."""

from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse
import torch
from torch_geometric.data import Data

from jacobiconv_fast.data.attributes import MASKS, check_keys
from jacobiconv_fast.data.matrices import Matrix, add_node_arrays, convert_adjacency, convert_edges

# In lower case, by priority.
_ADJACENCY_KEYS = ("a", "adj", "adjacency", "adj_matrix", "network", "net", "homo", "w", "g")
_EDGE_KEYS = ("edge_index", "edges")
_FEATURE_KEYS = ("x", "features", "feature", "attributes", "attrb", "node_feat", "feat", "fea")
_LABEL_KEYS = ("y", "label", "labels", "group", "gnd", "class")
_GENDER_COLUMN = 1  # of Facebook100's local_info


def read_matlab(path: Path) -> Data:
    variables = _read_variables(path)
    names = ", ".join(variables) or "no arrays"
    unread = {name.lower(): value for name, value in variables.items()}

    def pop_first(keys: tuple[str, ...]) -> Matrix | None:
        return next((unread.pop(key) for key in keys if key in unread), None)

    arrays = {"x": pop_first(_FEATURE_KEYS), "y": pop_first(_LABEL_KEYS)}
    arrays |= {key: pop_first((key,)) for key in MASKS}
    if arrays["x"] is None and arrays["y"] is None and "local_info" in unread:
        arrays["x"], arrays["y"] = _convert_local_info(unread.pop("local_info"))
    if (adjacency := pop_first(_ADJACENCY_KEYS)) is not None:
        data = convert_adjacency(adjacency, path)
    elif (edges := pop_first(_EDGE_KEYS)) is not None:
        counts = [v.size if 1 in v.shape else v.shape[0] for v in arrays.values() if v is not None]
        node_count = next(iter(counts), None)
        is_one_based = edges.size and edges.dtype.kind in "iuf" and edges.min() >= 1
        data = convert_edges(
            edges - 1 if is_one_based and edges.max() == node_count else edges, node_count, path
        )
        if (weight := pop_first(("edge_weight",))) is not None:
            data.edge_weight = torch.from_numpy(weight.astype(np.float32).ravel())
    else:
        raise ValueError(
            f"{path} has no adjacency matrix, only {names}; name it one of"
            f" {', '.join(_ADJACENCY_KEYS)}, in either case, or name the edges edge_index"
        )
    add_node_arrays(data, arrays, path)
    shapes = {key: value.shape for key, value in unread.items()}
    check_keys(shapes | {key: (1,) for key in MASKS if key in data}, str(path), "y" in data)
    return data


def _read_variables(path: Path) -> dict[str, Any]:
    """The arrays by name. The SuiteSparse collection keeps its matrix in `Problem.A`."""
    try:
        variables = scipy.io.loadmat(path, appendmat=False, spmatrix=False)
    except NotImplementedError:
        raise ValueError(f"{path} has MATLAB's format 7.3; save it with -v7") from None
    except MemoryError:
        raise
    except Exception as error:  # SciPy and zlib each have their own exception types.
        raise ValueError(f"{path} is not a readable .mat file ({error})") from error
    if "Problem" in variables and "A" in (variables["Problem"].dtype.names or ()):
        return {"A": variables["Problem"]["A"].item()}
    return {name: value for name, value in variables.items() if not name.startswith("__")}


def _convert_local_info(info: Matrix) -> tuple[Matrix, Matrix]:
    """Facebook100 as in LINKX: the class is the gender, and the other columns are one-hot."""
    blocks = []
    for column in np.delete(info, _GENDER_COLUMN, axis=1).T:
        categories, codes = np.unique(column, return_inverse=True)
        blocks.append(
            scipy.sparse.eye_array(len(categories), dtype=np.float32, format="csr")[codes]
        )
    return scipy.sparse.hstack(blocks), info[:, _GENDER_COLUMN].astype(np.int64) - 1
