"""Reads a graph from an `.npz` file. Keys and shapes are validated from the headers first."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib import format as npy_format
from numpy.typing import NDArray
from torch import Tensor
from torch_geometric.data import Data

from jacobiconv_fast.data.attributes import KNOWN_KEYS, MASKS, Shape, check_keys
from jacobiconv_fast.data.npz_layouts import Archive, read_published_layout

_CSR_KEYS = ("x_indptr", "x_indices", "x_data", "x_shape")
_REQUIRED_KEYS = {"adj_matrix", "labels", "edges", "node_features", "node_labels"}  # if present
_ZIP_MAGIC = b"PK\x03\x04"
_PICKLE_MAGIC = b"\x80\x02\x8a\x0a"  # the start of a `torch.save` file that is not a zip archive


def is_archive(path: Path) -> bool:
    """Whether `path` is for `read_npz`: a zip archive of any name, or a file from `torch.save`."""
    with path.open("rb") as stream:
        return path.suffix.lower() == ".npz" or stream.read(4) in (_ZIP_MAGIC, _PICKLE_MAGIC)


def read_npz(path: Path) -> Data:
    """The arrays of `KNOWN_KEYS`, where `x` may be a CSR matrix, or else a published layout."""
    _reject_torch_file(path)
    (shapes, pickled_keys), data = _read_shapes(path), Data()
    if "edge_index" not in shapes:
        for key in sorted(pickled_keys & _REQUIRED_KEYS):
            raise ValueError(
                f"{key} in {path} is pickled, and is not loaded; store it as an array of numbers,"
                " or a sparse matrix as in adj_data, adj_indices, adj_indptr and adj_shape"
            )
        readable = {key: shape for key, shape in shapes.items() if key not in pickled_keys}
        published = read_published_layout(Archive(path, readable, partial(_read_array, path)))
        if published is not None:
            return published
    is_csr = any(key in shapes for key in _CSR_KEYS)
    if missing := [key for key in ["edge_index", *_CSR_KEYS * is_csr] if key not in shapes]:
        raise ValueError(
            f"{path} has no key {missing[0]}, only {', '.join(shapes) or 'no arrays'}; name each"
            " array, as in np.savez(path, x=x, y=y, edge_index=edge_index)"
        )
    if is_csr and "x" in shapes:
        raise ValueError(f"{path} has both x and x_data; remove one")
    if "num_nodes" in shapes:
        is_scalar = math.prod(shapes["num_nodes"]) == 1
        if not is_scalar or (count := _read_tensor(path, "num_nodes")).is_floating_point():
            raise ValueError(f"num_nodes in {path} must be one number, a whole one")
        data.num_nodes = int(count)
    if is_csr:
        shapes["x"] = _read_csr_shape(path, *(shapes.pop(key) for key in _CSR_KEYS))
    _check_shapes(path, shapes, data.num_nodes if "num_nodes" in shapes else None)
    check_keys(shapes, str(path), uses_split="y" in shapes)
    for key in (key for key in KNOWN_KEYS if key in shapes and key != "num_nodes"):
        data[key] = _read_csr(path) if is_csr and key == "x" else _read_tensor(path, key)
    return data


@contextmanager
def _open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except MemoryError:
        raise
    except Exception as error:  # zipfile, zlib and NumPy each have their own exception types
        raise ValueError(f"{path} is not a readable .npz file of numbers ({error})") from error


def _reject_torch_file(path: Path) -> None:
    with path.open("rb") as stream:
        if stream.read(len(_PICKLE_MAGIC)) != _PICKLE_MAGIC:
            with _open_archive(path) as archive:
                if not any(name.endswith("/data.pkl") for name in archive.namelist()):
                    return
    raise ValueError(
        f"{path} was written by torch.save, and loading it would unpickle it; pass the"
        " Data to fit, or write np.savez(path, x=data.x, y=data.y, edge_index=data.edge_index)"
    )


def _read_shapes(path: Path) -> tuple[dict[str, Shape], set[str]]:
    """The shape of every array, and the keys of pickled ones. Only headers are decompressed."""
    shapes, pickled_keys = {}, set[str]()
    with _open_archive(path) as archive:
        for member in (item for item in archive.infolist() if item.filename.endswith(".npy")):
            key = member.filename.removesuffix(".npy")
            with archive.open(member) as stream:
                if npy_format.read_magic(stream) == (1, 0):
                    shape, _, dtype = npy_format.read_array_header_1_0(stream)
                else:
                    shape, _, dtype = npy_format.read_array_header_2_0(stream)
            if key in (*KNOWN_KEYS, *_CSR_KEYS) and dtype.kind not in "biuf":
                raise ValueError(f"{key} in it must hold real numbers, not {dtype}")
            if not dtype.hasobject and math.prod(shape) * dtype.itemsize > member.file_size:
                raise ValueError(f"{key} is too short for its shape {list(shape)}")
            # A pickled dictionary, such as one of splits, has the shape of a scalar.
            shapes[key] = shape or (1,) * dtype.hasobject
            pickled_keys |= {key} if dtype.hasobject else set()
    return shapes, pickled_keys


def _check_shapes(path: Path, shapes: dict[str, Shape], node_count: int | None) -> None:
    def check_shape(key: str, is_valid: bool, expected: str, hint: str = "") -> None:
        if key in shapes and not is_valid:
            raise ValueError(f"{key} in {path} must have {expected}, not {list(shapes[key])}{hint}")

    edges = shapes["edge_index"]
    hint = "; transpose it" if edges[1:] == (2,) else ""
    check_shape("edge_index", len(edges) == 2 and edges[0] == 2, "shape [2, E]", hint)
    is_per_edge = shapes.get("edge_weight") in (edges[1:], (edges[1], 1))
    check_shape("edge_weight", is_per_edge, f"one value for each edge, shape [{edges[1]}]")
    check_shape("x", len(shapes.get("x", ())) == 2, "shape [N, F]")
    if "x" in shapes and node_count not in (None, shapes["x"][0]):
        raise ValueError(f"in {path}, x has {shapes['x'][0]} rows, but num_nodes is {node_count}")
    for key in (key for key in ("x", "y", *MASKS) if key in shapes):
        check_shape(key, len(shape := list(shapes[key])) in (1, 2), "a row for each node")
        node_count = shape[0] if node_count is None else node_count
        if shape[0] != node_count:
            raise ValueError(
                f"in {path}, {key} has shape {shape}, but there are {node_count} nodes"
            )


def _read_array(path: Path, key: str) -> NDArray[Any]:
    with _open_archive(path) as archive, archive.open(f"{key}.npy") as stream:
        return npy_format.read_array(stream, allow_pickle=False)


def _read_tensor(path: Path, key: str) -> Tensor:
    array = _read_array(path, key)
    is_index = key != "x" and array.dtype.kind in "iu"
    if key in ("edge_index", "num_nodes") and array.dtype.kind == "f":  # as from `np.loadtxt`
        is_exact = np.abs(array) <= 2 ** (np.finfo(array.dtype).nmant + 1)
        is_index = bool((is_exact & (array == array.round())).all())
    dtype = np.dtype(np.int64) if is_index else array.dtype.newbyteorder("=")
    return torch.from_numpy(array.astype(dtype, copy=False))


def _read_csr_shape(path: Path, indptr: Shape, indices: Shape, values: Shape, size: Shape) -> Shape:
    """The value of `x_shape`, if it agrees with the shapes of the four `_CSR_KEYS`."""
    shape = tuple(_read_tensor(path, "x_shape").tolist()) if size == (2,) else ()
    if not shape or indptr != (shape[0] + 1,) or indices != values or len(values) != 1:
        raise ValueError(
            f"the features in {path} are not a CSR matrix of x_shape [N, F]: x_indptr, x_indices"
            f" and x_data must have shapes [N + 1], [nnz] and [nnz], not {indptr, indices, values}"
        )
    return shape


def _read_csr(path: Path) -> Tensor:
    """As COO, because SciPy's columns need not be sorted and those of PyTorch's CSR must be."""
    indptr, indices, values, shape = (_read_tensor(path, key) for key in _CSR_KEYS)
    try:
        if indptr[0] != 0 or indptr[-1] != len(indices):
            raise ValueError("x_indptr does not match x_indices")
        index = torch.stack([torch.repeat_interleave(indptr.diff()), indices])
        return torch.sparse_coo_tensor(index, values, shape.tolist(), check_invariants=True)
    except (ValueError, RuntimeError, TypeError, IndexError) as error:
        raise ValueError(f"the features in {path} are not a CSR matrix: {error}") from error
