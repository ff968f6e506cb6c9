"""The map from edge weights to a matrix's stored values, and its derivative."""

import ctypes

import torch
from torch import Tensor
from torch.nn.functional import pad

from jacobiconv_fast._native import abi, cpu_library
from jacobiconv_fast.graph.convention import check_degrees_nonnegative, scale_entries, sum_by_node
from jacobiconv_fast.graph.matrix import Matrix, SparsityPattern, cache_layout
from jacobiconv_fast.graph.scan import encode_normalization


def _is_native(tensor: Tensor) -> bool:
    return tensor.is_cpu


@cache_layout
def _get_weight_indices(pattern: SparsityPattern) -> Tensor:
    """For each stored entry, 1 + the edge whose weight it has, or 0 if its weight is 1."""
    source, target = pattern.edges
    labels = torch.arange(2, pattern.edge_count + 2, dtype=torch.float64, device=source.device)
    labels = pattern.convention.compute_weights(source, target, labels, pattern.shape[0])
    return pattern.select_stored(labels).long().sub_(1)


def _select_weights(pattern: SparsityPattern, weight: Tensor) -> Tensor:
    """The weights of the first stored entries, in float32 or float64. The rest have weight 1."""
    if weight.dtype != torch.float32:
        weight = weight.double()
    if pattern.origin is None:
        return weight
    if _is_native(weight) and not pattern.layouts:  # The indices pay off only for a second use.
        source, target = pattern.edges
        weights = pattern.convention.compute_weights(source, target, weight, pattern.shape[0])
        return pattern.select_stored(weights)
    return pad(weight, (1, 0), value=1).index_select(0, _get_weight_indices(pattern))


def _pack_entries(pattern: SparsityPattern, weights: Tensor) -> bytes:
    counted, other = pattern.convention.select_degree_ends(pattern.rows, pattern.cols)
    return abi.WEIGHTED_ENTRIES.pack(
        *(counted.data_ptr(), other.data_ptr(), counted.shape[0], pattern.shape[0]),
        encode_normalization(pattern.convention),
        *(weights.data_ptr(), abi.DTYPES[weights.dtype], weights.shape[0]),
    )


def normalize_weights(pattern: SparsityPattern, weight: Tensor) -> tuple[Tensor, bool]:
    """The float64 values of the stored entries, and `Matrix.has_source_only_nodes`.

    `weight` is contiguous, and has one number for each of `pattern.edges`.
    """
    convention, rows, cols, nodes = pattern.convention, pattern.rows, pattern.cols, pattern.shape[0]
    weights = _select_weights(pattern, weight)
    if convention.normalization is not None and _is_native(rows):
        values, flags = rows.new_empty(rows.shape[0], dtype=torch.float64), (ctypes.c_bool * 2)()
        entries = _pack_entries(pattern, weights)
        cpu_library.get_library().jc_cpu_normalize(entries, values.data_ptr(), flags)
        if flags[0]:
            return values, flags[1]
    weights = weights.double()
    if loop_count := rows.shape[0] - weights.shape[0]:
        weights = pad(weights, (0, loop_count), value=1)
    if convention.normalization is None:
        return weights, False
    degrees = convention.compute_degrees(rows, cols, weights, nodes)
    is_sym = convention.normalization == "sym"
    if is_sym:
        check_degrees_nonnegative("edge_weight", degrees)
    counted, other = convention.select_degree_ends(rows, cols)
    has_sources = is_sym and bool((sum_by_node(weights, counted, nodes) == 0)[other].any())
    return scale_entries(weights, rows, cols, *convention.compute_scales(degrees)), has_sources


def compute_weight_grad(matrix: Matrix, values: Tensor, grad: Tensor) -> Tensor | None:
    """The gradient of `matrix.edge_weight`, from the float64 `grad` of its stored `values`.

    It is None where only autograd on `Convention.compute_values` can give it.
    """
    pattern, weight = matrix.pattern, matrix.edge_weight
    assert weight is not None
    count = pattern.edge_count if pattern.origin is None else grad.shape[0]
    if pattern.convention.normalization is None:
        stored = grad[:count]
    elif matrix.degree_scale is not None:
        if matrix.has_source_only_nodes and pattern.convention.has_fallback_degree:
            return None
        stored = weight.new_empty(count)
        _differentiate_with_scale(pattern, matrix.degree_scale, values, grad, stored)
    elif _is_native(grad):
        weights, grad = _select_weights(pattern, weight), grad.contiguous()
        stored = torch.empty_like(weights)
        cpu_library.get_library().jc_cpu_normalize_backward(
            _pack_entries(pattern, weights), values.data_ptr(), grad.data_ptr(), stored.data_ptr()
        )
    else:
        return None
    if pattern.origin is None:
        return stored
    # Only index 0, which is discarded, is written more than once.
    padded = stored.new_zeros(pattern.edge_count + 1)
    return padded.index_copy_(0, _get_weight_indices(pattern), stored)[1:]


@cache_layout
def _get_scaled_ends(pattern: SparsityPattern) -> Tensor:
    """`[1 or 2, stored]`: the nodes whose scales multiply each entry, the degree's end first."""
    ends = pattern.convention.select_degree_ends(pattern.rows, pattern.cols)
    return torch.stack(ends if pattern.convention.normalization == "sym" else ends[:1])


def _differentiate_with_scale(
    pattern: SparsityPattern, scale: Tensor, values: Tensor, grad: Tensor, out: Tensor
) -> None:
    """Set `out` to the gradients of the first stored weights, in few tensor operations."""
    ends, count = _get_scaled_ends(pattern), out.shape[0]
    # On a GPU `index_add` uses atomics, and its bits would change from run to run.
    sums = torch.zeros_like(scale).index_put_((ends,), grad * values, accumulate=True)
    scales, through_degree = scale[ends[:, :count]], sums.index_select(0, ends[0, :count])
    if pattern.convention.normalization == "sym":
        inner = (grad[:count] * scales[1]).addcmul_(scales[0], through_degree, value=-0.5)
    else:
        inner = grad[:count] - through_degree
    torch.mul(inner, scales[0], out=out)
