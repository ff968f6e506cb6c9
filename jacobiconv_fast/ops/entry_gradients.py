"""A filter or a sum on a matrix M, with the gradient of ⟨saved, result⟩ in the entries of M.

Clenshaw's recurrence reaches the result b_0 through b_K, ..., b_1. With the terms
T_k = P_k(Mᵀ) saved, the gradient is the sum over k of s_k T_k b_(k+1)ᵀ on the pattern: one SDDMM.
The CPU has a kernel for all of it. This module composes it from launches for the other back ends.
"""

from array import array
from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from jacobiconv_fast._native.abi import PRODUCT, STACK, SUM
from jacobiconv_fast._utils.modes import cache_constant
from jacobiconv_fast.backends.interface import Backend, LaunchParams, Outputs
from jacobiconv_fast.bases import get_host_table, pcd
from jacobiconv_fast.bases.recurrence import MatmulFn, iterate_terms, multiply_by_z
from jacobiconv_fast.graph import Matrix

_MAX_BEZOUTIAN_ORDER = 32  # Its cost grows as K².
_MAX_CANCELLATION = 64  # between the terms of the Bezoutian form, on [-1, 1]


def launch_with_entry_grads(
    backend: Backend, matrix: Matrix, transpose: Matrix, params: LaunchParams, dtype: torch.dtype
) -> tuple[Outputs, Tensor]:
    """`backend.launch(matrix, params)`, and the stored entries' gradients, preferably in `dtype`.

    `params` is a FILTER, a FILTER_BACKWARD or a SUM, with K > 0 and with `saved`.
    """
    if (fused := backend.launch_with_entry_grads(matrix, transpose, params, dtype)) is not None:
        return fused
    kind, x, table, coefficients, gamma, gamma_max, saved = params[:7]
    with torch.autocast(x.device.type, enabled=False):
        if (sums := None if kind == SUM else _mix_terms(backend, matrix, params)) is None:
            if kind == SUM:
                inputs = pcd.scale_terms(x, gamma)
            else:
                inputs = x.unsqueeze(-2) * pcd.scale_coefficients(coefficients, gamma, gamma_max)
            sums = _stack_partial_sums(
                inputs.to(x.dtype).unbind(-2),
                lambda y: backend.launch(matrix, LaunchParams(PRODUCT, y))[0],
                table.to(x.dtype),
            )
        terms = backend.launch(transpose, LaunchParams(STACK, saved, table[:-1]))[0]
        grads = backend.compute_sddmm(matrix.pattern, terms.flatten(-2), sums.flatten(-2))
    return backend.launch(matrix, params), grads


def _stack_partial_sums(inputs: Sequence[Tensor], matmul_fn: MatmulFn, table: Tensor) -> Tensor:
    """s_k b_(k+1) for each k under K, stacked before the last dimension."""
    rows: Iterable[tuple[Tensor, ...]] = zip(*table.unbind(1), strict=True)
    steps, sums = list(rows), [inputs[-1]]
    for k in reversed(range(1, len(steps))):
        s, t, _ = steps[k]
        total = inputs[k].addcmul(s, matmul_fn(sums[-1])).addcmul_(t, sums[-1])
        sums.append(
            total if len(sums) == 1 else total.addcmul_(steps[k + 1][2], sums[-2], value=-1)
        )
    return torch.stack(sums[::-1], -2).mul_(table[:, :1])


def _mix_terms(backend: Backend, matrix: Matrix, params: LaunchParams) -> Tensor | None:
    """A filter's `_stack_partial_sums` from one launch, or None if its table does not allow it."""
    _, x, table, coefficients, gamma, gamma_max = params[:6]
    if table.shape[0] > _MAX_BEZOUTIAN_ORDER or (host_table := get_host_table(table)) is None:
        return None
    growth = 1.0 if gamma is None or gamma_max is None else gamma_max
    bezoutians = _get_bezoutians(host_table.numpy().tobytes(), growth, x.dtype, x.device)
    if bezoutians is None:
        return None
    alpha = coefficients[1:] if coefficients.dim() == 2 else coefficients[1:, None]
    if gamma is not None:
        factors = (gamma if gamma.dim() == 2 else gamma[:, None]).to(x.dtype)
        alpha = alpha * (factors if gamma_max is None else factors.tanh()).cumprod(0)
    bezoutian = torch.einsum("kc,kij->cij", alpha.to(x.dtype), bezoutians)
    terms = backend.launch(matrix, LaunchParams(STACK, x, table[:-1]))[0]
    return torch.einsum("cij,...jc->...ic", bezoutian, terms)


@cache_constant
def _get_bezoutians(
    table_bytes: bytes, growth: float, dtype: torch.dtype, device: torch.device
) -> Tensor | None:
    """B of shape `[K, K, K]`, or None if it is ill-conditioned.

    With Q = growth^k P_k, (Q(y) - Q(z)) / (y - z) is the sum of B[k - 1, i, j] P_i(y) P_j(z).
    """
    table = torch.tensor(array("d", table_bytes), dtype=torch.float64, device="cpu").view(-1, 3)
    K = table.shape[0]
    inputs = table.new_zeros(K + 1, K, K + 1)
    inputs[1:, :, 0] = table.new_ones(K).diag()
    bezoutians = _stack_partial_sums(inputs.unbind(), partial(multiply_by_z, table), table)[..., :K]
    z = torch.linspace(-1, 1, 4 * K + 1, dtype=torch.float64, device="cpu")
    terms = torch.stack(list(iterate_terms(torch.ones_like(z), z.mul, table[:-1])))
    bounds, derivatives = (
        torch.einsum("kij,iz,jz->kz", b, p, p).abs().amax(1)
        for b, p in ((bezoutians.abs(), terms.abs()), (bezoutians, terms))
    )
    powers = growth ** torch.arange(1, K + 1, dtype=torch.float64, device="cpu")
    bezoutians = (bezoutians * powers[:, None, None]).to(dtype)
    is_accurate = (bounds <= _MAX_CANCELLATION * derivatives).all() and bezoutians.isfinite().all()
    return bezoutians.to(device) if is_accurate else None
