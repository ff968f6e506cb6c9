"""Compares, checks, copies and normalises an edge list on a GPU: one launch, one synchronization.

csrc/cuda/scan.cuh is the kernel.
"""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from jacobiconv_fast._compat.cuda import get_current_stream
from jacobiconv_fast._compat.tensors import materialize_tensor
from jacobiconv_fast._native import abi, cuda_library
from jacobiconv_fast._native.abi import get_address
from jacobiconv_fast.graph.convention import Convention
from jacobiconv_fast.graph.matrix import Matrix
from jacobiconv_fast.graph.scan import DegreeScale, encode_normalization


class EdgeScan(NamedTuple):
    """If `equal_index` is not -1, only it is meaningful."""

    equal_index: int  # of a candidate with these edges and weights, or -1
    same_edges_index: int  # of a candidate with these edges, or -1
    snapshot: tuple[Tensor, Tensor]  # as in `SparsityPattern`
    kept: tuple[Tensor, Tensor, Tensor | None]  # the stored entries' sources, targets and `origin`
    weight: Tensor | None  # a copy
    values: Tensor | None  # float64, for each stored entry; None if all weights are 1
    degree_scale: DegreeScale  # With values, the scale is 0 wherever the degree is.


def scan_edges(
    source: Tensor,
    target: Tensor,
    weight: Tensor | None,
    shape: tuple[int, int],
    convention: Convention,
    candidates: Sequence[Matrix],
) -> EdgeScan | None:
    """None if the kernel cannot read the input, or if the input is invalid."""
    device, edge_count = source.device, source.shape[0]
    kernels = cuda_library.find_kernels(device)
    if (
        not edge_count
        or source.itemsize < 4
        or source.dtype != target.dtype
        or (weight is not None and weight.dtype not in abi.DTYPES)
    ):
        return None
    source, target = (materialize_tensor("edge_index", index) for index in (source, target))
    entry_count = edge_count + convention.adds_loops * shape[0]
    sources = source.new_empty(entry_count, dtype=torch.int32)
    targets = torch.empty_like(sources)
    scale = source.new_empty(shape[0], dtype=torch.float64)
    node_words = (1 if weight is None else 4) * shape[0]
    loop_words = convention.drops_loops * (entry_count // 32 + 2**12)  # for `_remove_loops`
    scratch = source.new_empty(2 + max(node_words, loop_words), dtype=torch.int64)
    snapshot = values = None
    weight_fields = 0, 0, 0, 0, 0
    if weight is not None:
        weight = materialize_tensor("edge_weight", weight)
        snapshot, values = weight.new_empty(edge_count), scale.new_empty(entry_count)
        fields = weight.data_ptr(), abi.DTYPES[weight.dtype], weight.stride(0)
        weight_fields = *fields, snapshot.data_ptr(), values.data_ptr()
    addresses, comparable_mask = [0] * (3 * abi.MAX_CANDIDATES), 0
    for index, candidate in enumerate(candidates):
        other_weight = candidate.edge_weight
        addresses[3 * index : 3 * index + 2] = map(get_address, candidate.pattern.snapshot)
        if weight is None or other_weight is None:
            comparable_mask |= (weight is other_weight) << index
        elif weight.dtype == other_weight.dtype:
            comparable_mask |= 1 << index
            addresses[3 * index + 2] = other_weight.data_ptr()
    request = abi.SCAN.pack(
        *(edge_count, *shape, source.itemsize),
        *(source.data_ptr(), source.stride(0), target.data_ptr(), target.stride(0)),
        *weight_fields,
        *(convention.adds_loops, convention.drops_loops, convention.loops == "fill"),
        encode_normalization(convention),
        convention.reverse != convention.counts_out_degree,
        *(sources.data_ptr(), targets.data_ptr(), scale.data_ptr(), scratch.data_ptr()),
        *(len(candidates), comparable_mask, *addresses),
    )
    result = (ctypes.c_int64 * len(abi.SCAN_RESULT.fields))()
    with torch.cuda.device(source.get_device()):
        kernels.jc_cuda_scan_edges(device.index or 0, request, result, get_current_stream(device))
    is_valid, equal_index, same_edges_index, dropped_count, has_values, *flags = result
    if not is_valid:
        return None
    values = values if has_values else None
    kept: tuple[Tensor, Tensor, Tensor | None] = sources, targets, None
    if dropped_count:
        kept, values = _remove_loops(sources, targets, values, edge_count, dropped_count, scratch)
    degree_scale, indices = DegreeScale(scale, bool(flags[0]), bool(flags[1])), (sources, targets)
    return EdgeScan(equal_index, same_edges_index, indices, kept, snapshot, values, degree_scale)


def _remove_loops(
    sources: Tensor,
    targets: Tensor,
    values: Tensor | None,
    edge_count: int,
    loop_count: int,
    scratch: Tensor,
) -> tuple[tuple[Tensor, Tensor, Tensor], Tensor | None]:
    device, kept_count = sources.device, sources.shape[0] - loop_count
    kept_sources, kept_targets, origin = sources.new_empty(3, kept_count).unbind()
    kept_values = None if values is None else values.new_empty(kept_count)
    arrays = sources, targets, values, kept_sources, kept_targets, origin, kept_values, scratch
    addresses = map(get_address, arrays)
    request = abi.LOOP_REMOVAL.pack(edge_count, sources.shape[0], *addresses, 2 * scratch.shape[0])
    with torch.cuda.device(sources.get_device()):
        kernels = cuda_library.find_kernels(device)
        kernels.jc_cuda_remove_loops(device.index or 0, request, get_current_stream(device))
    return (kept_sources, kept_targets, origin), kept_values
