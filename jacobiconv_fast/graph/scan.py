"""The passes over an edge list that preparation needs. On the CPU, csrc/cpu/scan.cpp runs them."""

import ctypes
from typing import NamedTuple

import torch
from torch import Tensor

from jacobiconv_fast._compat.tensors import materialize_tensor
from jacobiconv_fast._native import cpu_library
from jacobiconv_fast.graph.convention import Convention
from jacobiconv_fast.graph.matrix import SparsityPattern

_Flags = ctypes.c_bool * 2
# A sort that finds symmetry spares the many launches of the transpose's layout. On a long list
# those do not matter, and the sort's memory does.
_MAX_SORTED_ENTRIES = 2**20


def _is_native(index: Tensor) -> bool:
    return index.is_cpu


def snapshot_index(index: Tensor, size: int, loops: int) -> Tensor:
    """An int32 copy of `index`, followed by 0 to `loops` - 1. Raises unless all are nodes."""
    index, count = materialize_tensor("edge_index", index), index.shape[0]
    out = index.new_empty(count + loops, dtype=torch.int32)
    if _is_native(index) and index.itemsize >= 4:
        valid, inputs = ctypes.c_bool(), (index.data_ptr(), index.itemsize, index.stride(0), count)
        cpu_library.get_library().jc_cpu_convert_indices(
            *inputs, size, loops, out.data_ptr(), ctypes.byref(valid)
        )
        if valid:
            return out
    low, high = torch.stack(index.aminmax()).tolist() if count else (0, -1)
    if low < 0 or high >= size:
        raise IndexError(
            f"edge_index holds node {low if low < 0 else high}, but there are {size} nodes;"
            f" every index must be from 0 to {size - 1}"
        )
    out[:count] = index
    if loops:
        torch.arange(loops, out=out[count:])
    return out


def drop_loops(rows: Tensor, cols: Tensor, edges: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """The entries without the loops among the first `edges`, and their indices if any was."""
    entries = rows.shape[0]
    if not _is_native(rows):
        is_kept = rows != cols
        is_kept[edges:] = True
        origin = is_kept.nonzero()[:, 0]
        return (
            (rows, cols, None) if len(origin) == entries else (rows[origin], cols[origin], origin)
        )
    kept = ctypes.c_int64()
    inputs = rows.data_ptr(), cols.data_ptr(), edges, entries, ctypes.byref(kept)
    cpu_library.get_library().jc_cpu_remove_self_loops(*inputs, None, None)
    if kept.value == entries:
        return rows, cols, None
    origin, ends = rows.new_empty(kept.value, dtype=torch.int64), rows.new_empty(2, kept.value)
    if kept.value:
        cpu_library.get_library().jc_cpu_remove_self_loops(
            *inputs, origin.data_ptr(), ends.data_ptr()
        )
    return ends[0], ends[1], origin


class DegreeScale(NamedTuple):
    """What normalising an unweighted graph needs."""

    # 1 / degree or its root, in float64. For degree zero it is 1, or 0 if there are source-only
    # nodes that take no out-degree.
    scale: Tensor
    has_source_only_nodes: bool  # under "sym": some entry's other end has degree zero
    is_symmetric: bool  # False if that is not known


def encode_normalization(convention: Convention) -> int:
    """A `JcNormalization`."""
    if convention.normalization == "sym":
        return 3 if convention.has_fallback_degree else 2
    return int(convention.normalization == "rw")


def _is_symmetric_pattern(rows: Tensor, cols: Tensor, nodes: int) -> bool:
    if rows.shape[0] > _MAX_SORTED_ENTRIES:
        return False
    ends = torch.stack([rows, cols]).long()
    return torch.equal(*ends.add(ends.flip(0), alpha=nodes).sort().values)


def compute_degree_scale(pattern: SparsityPattern, convention: Convention) -> DegreeScale:
    """The scale of an unweighted graph, under a convention that normalises."""
    degree_index, opposite_index = convention.select_degree_ends(pattern.rows, pattern.cols)
    nodes, is_sym = pattern.shape[0], convention.normalization == "sym"
    if not _is_native(degree_index):
        degrees = torch.bincount(degree_index, minlength=nodes).double()
        is_symmetric = is_sym and _is_symmetric_pattern(degree_index, opposite_index, nodes)
        has_sources = (
            is_sym and not is_symmetric and _has_source_only_nodes(degrees, opposite_index)
        )
        has_zeros = has_sources and not convention.has_fallback_degree
        if has_sources and not has_zeros:
            degrees = degrees.where(degrees != 0, torch.bincount(opposite_index, minlength=nodes))
        scale = degrees.pow(-0.5 if is_sym else -1).where(degrees != 0, float(not has_zeros))
        return DegreeScale(scale, has_sources, is_symmetric)
    scale, flags = degree_index.new_empty(nodes, dtype=torch.float64), _Flags()
    edges = degree_index.shape[0] - convention.adds_loops * nodes
    entries = (
        degree_index.data_ptr(),
        opposite_index.data_ptr(),
        edges,
        degree_index.shape[0],
        nodes,
    )
    mode = encode_normalization(convention)
    cpu_library.get_library().jc_cpu_compute_degree_scale(*entries, mode, scale.data_ptr(), flags)
    return DegreeScale(scale, flags[0], flags[1])


def _has_source_only_nodes(degrees: Tensor, opposite_index: Tensor) -> bool:
    return bool((degrees == 0).index_select(0, opposite_index).any())
