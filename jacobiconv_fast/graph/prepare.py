"""Checks the values of an edge list, takes a snapshot of it, and builds its `Matrix`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jacobiconv_fast._compat.tensors import materialize_tensor
from jacobiconv_fast._native import cpu_library, cuda_library
from jacobiconv_fast._native.abi import COMPARISON
from jacobiconv_fast._utils.limits import MAX_EDGES, MAX_NODES, check_count
from jacobiconv_fast.graph.convention import Convention
from jacobiconv_fast.graph.gpu_scan import scan_edges
from jacobiconv_fast.graph.matrix import Matrix, SparsityPattern
from jacobiconv_fast.graph.scan import (
    DegreeScale,
    compute_degree_scale,
    drop_loops,
    snapshot_index,
)
from jacobiconv_fast.graph.weights import normalize_weights


def has_equal_content(snapshot: Tensor | None, tensor: Tensor | None) -> bool:
    """Whether a vector holds what a snapshot does. A snapshot of int64 indices may be int32."""
    if snapshot is None or tensor is None:
        return snapshot is tensor
    narrowed = snapshot.dtype == torch.int32 and tensor.dtype == torch.int64
    if not (narrowed or snapshot.dtype == tensor.dtype) or snapshot.shape != tensor.shape:
        return False
    tensor = materialize_tensor("edge_index or edge_weight", tensor)
    if not tensor.is_cpu or snapshot.itemsize < 4:
        return torch.equal(snapshot, tensor)
    return _has_equal_bits(snapshot, _describe_vector(tensor))


def _describe_vector(tensor: Tensor) -> tuple[int, ...]:
    return tensor.data_ptr(), tensor.itemsize, tensor.stride(0), tensor.shape[0]


def _has_equal_bits(snapshot: Tensor, vector: tuple[int, ...]) -> bool:
    """Whether `snapshot` starts with the values of `vector`, which is no longer."""
    status = cpu_library.get_library().jc_cpu_compare_bits(
        COMPARISON.pack(snapshot.data_ptr(), snapshot.itemsize, *vector)
    )
    if status > 0:
        cpu_library.raise_status(status)
    return not status


def _find_pattern(
    source: Tensor, target: Tensor, candidates: Sequence[Matrix]
) -> SparsityPattern | None:
    """The first of the candidates' patterns with these edges."""
    if not candidates:
        return None
    is_native = source.is_cpu and (dtype := source.dtype) in (torch.int64, torch.int32)
    if not is_native or dtype is not target.dtype or source.shape != target.shape:
        edges, patterns = (source, target), (matrix.pattern for matrix in candidates)
        return next((p for p in patterns if all(map(has_equal_content, p.edges, edges))), None)
    # Mini-batches of one size give many candidates, so the edges are described once for all.
    source = materialize_tensor("edge_index", source)
    target = materialize_tensor("edge_index", target)
    sources, targets = _describe_vector(source), _describe_vector(target)
    for matrix in candidates:
        snapshot = (pattern := matrix.pattern).snapshot
        if _has_equal_bits(snapshot[0], sources) and _has_equal_bits(snapshot[1], targets):
            return pattern
    return None


def find_or_prepare(
    source: Tensor,
    target: Tensor,
    weight: Tensor | None,
    shape: tuple[int, int],
    convention: Convention,
    candidates: Sequence[Matrix] = (),
    optimize: bool = False,
) -> Matrix:
    """The candidate with these edges and weights, or else a new matrix.

    `shape` is (targets, sources). `candidates` have this shape, convention, device and edge count.
    One that differs only in its weights shares its pattern, and so its layouts.
    """
    edge_count, loop_count = source.shape[0], convention.adds_loops * shape[0]
    if not candidates:  # They have the same sizes.
        check_count("the number of nodes", max(shape), MAX_NODES)
        check_count("the number of edges", edge_count + loop_count, MAX_EDGES)
    pattern = scan = None
    if cuda_library.find_kernels(source.device):
        # On invalid input the scan gives None, and the code below raises the error.
        scan = scan_edges(source, target, weight, shape, convention, candidates)
    if scan is None:
        pattern = _find_pattern(source, target, candidates)
        for matrix in candidates if pattern else ():
            if matrix.pattern is pattern and has_equal_content(matrix.edge_weight, weight):
                return matrix
    elif scan.equal_index >= 0:
        return candidates[scan.equal_index]
    elif scan.same_edges_index >= 0:
        pattern = candidates[scan.same_edges_index].pattern
    if pattern is None:
        if scan is None:
            sources = snapshot_index(source, shape[1], loop_count)
            snapshot = sources, snapshot_index(target, shape[0], loop_count)
            kept = (
                drop_loops(*snapshot, edge_count) if convention.drops_loops else (*snapshot, None)
            )
        else:
            snapshot, kept = scan.snapshot, scan.kept
        rows, cols = kept[:2] if convention.reverse else kept[1::-1]
        origin = kept[2]
        pattern = SparsityPattern(
            rows, cols, shape, origin, optimize, snapshot, edge_count, convention
        )
    if scan is None:
        weight, is_unweighted = _snapshot_weight(weight)
        matrix = _build_unweighted(pattern) if is_unweighted else _build_weighted(pattern, weight)
    elif scan.values is None:
        weight, matrix = scan.weight, _build_unweighted(pattern, scan.degree_scale)
    else:
        weight, has_sources = scan.weight, scan.degree_scale.has_source_only_nodes
        matrix = Matrix(pattern, scan.values, has_source_only_nodes=has_sources)
        matrix.degree_scale = scan.degree_scale.scale
    matrix.edge_weight = weight
    return matrix


def _snapshot_weight(weight: Tensor | None) -> tuple[Any, bool]:
    """A copy of `weight`, and whether it is all ones. Raises unless it is finite."""
    if weight is None:
        return None, True
    weight = materialize_tensor("edge_weight", weight).detach()
    weight = weight.clone(memory_format=torch.contiguous_format)
    real = weight if weight.is_floating_point() else weight.double()  # uint16 has no `aminmax`.
    low, high = map(Tensor.item, real.aminmax()) if weight.numel() else (1, 1)
    if not -math.inf < low <= high < math.inf:
        edge = int(weight.isfinite().logical_not().nonzero()[0])
        raise ValueError(f"edge_weight must be finite, but edge {edge} has {weight[edge].item()}")
    return weight, low == high == 1


def _build_unweighted(pattern: SparsityPattern, degree_scale: DegreeScale | None = None) -> Matrix:
    convention = pattern.convention
    if convention.normalization is None:
        return Matrix(pattern)
    scale, has_sources, is_symmetric = degree_scale or compute_degree_scale(pattern, convention)
    if convention.normalization == "rw":
        scales = (scale, None) if convention.degree == "in" else (None, scale)
        return Matrix(pattern, None, *scales)
    if not has_sources or convention.has_fallback_degree:
        return Matrix(pattern, None, scale, scale, is_symmetric, has_sources)
    # An edge whose other end has degree zero gets the value zero, which no scale can represent.
    values = scale.index_select(0, pattern.rows).mul_(scale.index_select(0, pattern.cols))
    return Matrix(pattern, values, has_source_only_nodes=True)


def _build_weighted(pattern: SparsityPattern, weight: Tensor) -> Matrix:
    values, has_sources = normalize_weights(pattern, weight)
    return Matrix(pattern, values, has_source_only_nodes=has_sources)
