"""Keeps a filter of high order accurate where its terms P_k(Â) x grow.

On a directed graph Â has complex eigenvalues, at which Chebyshev's and Jacobi's terms grow as
(1 + √2)^k. They also grow without normalisation, or with a large a or b. The terms then overflow
before gamma scales them down, and a change of basis cancels all their digits. Such a call runs with
gamma folded into the table, and in float64. Where that is not enough, it raises.
"""

import math
from array import array
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from jacobiconv_fast._compat.tensors import assert_on_device
from jacobiconv_fast._compat.tracing import is_eager, is_transformed
from jacobiconv_fast._utils.modes import get_widest_dtype, is_readable, to_widest_dtype
from jacobiconv_fast.bases import Expansion, get_host_table, pcd
from jacobiconv_fast.bases.recurrence import MatmulFn, iterate_terms
from jacobiconv_fast.graph.matrix import Matrix, cache_layout
from jacobiconv_fast.ops import filters
from jacobiconv_fast.ops.dispatch import DispatchContext, Handle

# The highest K that float32 serves on any graph: with no normalisation, with a change of basis
# (which loses up to K/2 bits on the unit disc), and otherwise.
MAX_LOW_ORDER, MAX_MIXED_ORDER, MAX_PLAIN_ORDER = 10, 16, 32
# The largest growth that float32 serves at a higher K.
_MAX_MIXED_GROWTH, _MAX_PLAIN_GROWTH = 2.0**6, 2.0**64
_MIN_FACTOR = 2.0**-20  # The gradient of a zero in gamma needs the terms after it.
_PROBE_COUNT = 4
_MAX_CACHED_TABLES = 16


def needs_guard(handle: Handle | None, expansion: Expansion, is_normalized: bool) -> bool:
    """Whether a call must go through `run_guarded`. It does not synchronize with a GPU."""
    table, has_basis_change = expansion.table, _has_basis_change(expansion)
    if is_normalized and table.shape[0] <= (
        MAX_MIXED_ORDER if has_basis_change else MAX_PLAIN_ORDER
    ):
        return False
    if type(handle) is not DispatchContext or not is_eager():
        return True
    limit = _MAX_MIXED_GROWTH if has_basis_change else _MAX_PLAIN_GROWTH
    if handle.matrix.is_symmetric and (host_table := get_host_table(table)) is not None:
        return not _compute_endpoint_growth(host_table.numpy().tobytes()) <= limit
    return not table.is_cpu or not _get_cached_growth(handle, table)[1] <= limit


def run_guarded(
    run: Callable[[Tensor, Expansion, Tensor | None], Tensor],
    x: Tensor,
    expansion: Expansion,
    gamma: Tensor | None,
    coefficients: Tensor | None,
    matrix: Handle | MatmulFn,
    num_nodes: int,
) -> Tensor:
    """`run(x, expansion, gamma)`, if it can be computed to the precision of `x`.

    `coefficients` are the weights that `run` gives the terms. `matrix` is Â, or y ↦ Â y.
    """
    table, change = expansion
    is_on_host = x.is_cpu and is_eager()
    signal = to_widest_dtype(x) if is_on_host or change is not None else x
    if change is None and gamma is not None:
        out = run(signal, *_fold_gamma(table, gamma))
    else:
        out = run(signal, expansion, gamma)
    if change is not None and _has_basis_change(expansion) and x.numel() > 0:
        weights = table.new_ones(len(change)) if coefficients is None else coefficients
        weights = pcd.scale_coefficients(weights, gamma).detach().abs().amax(1)
        if is_on_host and type(matrix) is DispatchContext:
            growth = _get_cached_growth(matrix, table)[0]
        else:
            growth = _measure_growth(matrix, table, num_nodes)
        error = torch.finfo(table.dtype).eps * (weights @ change.abs() * growth).sum()
        gain = torch.maximum(out.detach().norm() / signal.detach().norm(), weights.max())
        tolerance = 1e-8 if x.dtype == torch.float64 else 1e-4
        _raise_if(
            error > tolerance * gain,
            f"K = {len(table)} is too high for this basis on this graph: its terms grow, as on a"
            " directed graph, until rounding errors dominate the result; lower K, or make the"
            " graph undirected",
        )
    out = out.to(x.dtype)
    if is_on_host and not out.isfinite().all():
        inputs = (tensor for tensor in (x, table, gamma, coefficients) if tensor is not None)
        if all(tensor.isfinite().all() for tensor in inputs):
            raise ValueError(
                f"K = {len(table)} is too high for this basis on this graph: its terms overflow"
                f" {x.dtype}; lower K or gamma, or use a normalised, undirected graph"
            )
    return out


def _has_basis_change(expansion: Expansion) -> bool:
    """Whether the terms are sums of the table's. A learnt basis's `change` is the identity."""
    return expansion.change is not None and not expansion.change.requires_grad


def _fold_gamma(table: Tensor, gamma: Tensor) -> tuple[Expansion, Tensor]:
    """The table of c_1 ⋯ c_k P_k and gamma / c, where c_k is the largest |gamma_k|."""
    gamma = pcd.to_columns(gamma)
    factors = pad(gamma.detach().abs(), (0, 1), value=_MIN_FACTOR).amax(1, keepdim=True)
    previous = pad(factors[:-1], (0, 0, 1, 0), value=1.0)
    return Expansion(table * torch.cat([factors, factors, factors * previous], 1)), gamma / factors


@lru_cache(maxsize=_MAX_CACHED_TABLES)
def _compute_endpoint_growth(table: bytes) -> float:
    """The largest |P_k(±1)|, which is where a basis on [-1, 1] is largest."""
    values, largest = array("d", table), 1.0
    for z in (-1, 1):
        previous, term = 0.0, 1.0
        for s, t, u in zip(values[::3], values[1::3], values[2::3], strict=True):
            previous, term = term, (s * z + t) * term - u * previous
            largest = max(largest, abs(term))
    return largest


@cache_layout
def _get_growth_cache(matrix: Matrix) -> dict[bytes, tuple[Tensor, float]]:
    return {}


def _get_cached_growth(context: DispatchContext, table: Tensor) -> tuple[Tensor, float]:
    """`_measure_growth` and its maximum, for a matrix on the CPU."""
    cache, key = _get_growth_cache(context.matrix), table.numpy().tobytes()
    if (entry := cache.get(key)) is None:
        if len(cache) >= _MAX_CACHED_TABLES:
            cache.clear()
        growth = _measure_growth(context, table, context.matrix.pattern.shape[0])
        entry = cache[key] = growth, float(growth.max())
    return entry


@torch.no_grad()
def _measure_growth(matrix: Handle | MatmulFn, table: Tensor, num_nodes: int) -> Tensor:
    """An estimate of ‖P_k(Â) v‖ / ‖v‖ for a random v, as `[K+1]`, in O(N) memory."""
    dtype = get_widest_dtype(table.device)
    phases = torch.arange(2 * num_nodes * _PROBE_COUNT, dtype=dtype, device=table.device)
    # A deterministic chirp replaces noise, and leaves the generator's state unchanged.
    left, right = (phases.square() % 1e4 * math.e + 1).sin().view(2, num_nodes, _PROBE_COUNT)
    if callable(matrix):
        dots = torch.stack([(term * right).sum(0) for term in iterate_terms(left, matrix, table)])
    else:
        zeros = left.new_zeros(table.shape[0] + 1, _PROBE_COUNT)
        dots = filters.filter_backward(left, right, zeros, None, None, table, False, matrix)[1]
    growth: Tensor = dots.abs().amax(1) / left[:, 0].norm().clamp(min=1)
    return growth


def _raise_if(condition: Tensor, message: str) -> None:
    """Raise `ValueError`. Where `condition` cannot be read, the device asserts in its place."""
    if not torch.compiler.is_compiling() and is_transformed():
        condition = torch.func.debug_unwrap(condition)
        is_on_host = not (condition.is_cuda or condition.is_meta)
    else:
        is_on_host = is_readable(condition) and not condition.is_cuda
    if not is_on_host:
        assert_on_device(~condition.any(), message)
    elif condition.any():
        raise ValueError(message)
