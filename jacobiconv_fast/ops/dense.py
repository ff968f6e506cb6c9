"""The recurrences on a dense Â, `[N, N]` or `[B, N, N]`, which autograd differentiates.

A signal's batch dimensions that Â lacks become columns, so each step is one GEMM. In eager mode
that GEMM also applies the step's constants. Results have the dtype of the signal.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from jacobiconv_fast._compat.tracing import is_eager, needs_grad
from jacobiconv_fast.bases import get_host_table, pcd
from jacobiconv_fast.bases.recurrence import iterate_terms, sum_series

type Steps = list[list[float]]  # the rows (s, t, u) of a table


class _Columns:
    """Converts signals of this `shape` to and from the right-hand operand of `matrix`."""

    def __init__(self, matrix: Tensor, shape: tuple[int, ...]) -> None:
        batch, rows, channels = tuple(shape[:-2]), shape[-2], shape[-1]
        if matrix.dim() == 3:
            if batch and batch[-1] != 1 and batch[-1] != matrix.shape[0]:
                raise ValueError(
                    f"edge_index is a batch of {matrix.shape[0]} matrices, so the last batch"
                    f" dimension of x must be {matrix.shape[0]}, 1 or absent, not {batch[-1]}"
                )
            batch = *batch[:-1], matrix.shape[0]
        self.dtype, self.shape = matrix.dtype, (*batch, rows, channels)
        self.outer_shape = batch if matrix.dim() == 2 else batch[:-1]
        self.outer_count = math.prod(self.outer_shape)

    def pack(self, x: Tensor, copy: bool = False) -> Tensor:
        x = x.to(self.dtype, copy=copy)
        x = x if x.shape == self.shape else x.expand(self.shape)
        if not self.outer_shape:
            return x
        return x.flatten(0, len(self.outer_shape) - 1).movedim(0, -2).flatten(-2)

    def unpack(self, y: Tensor) -> Tensor:
        if not self.outer_shape:
            return y
        y = y.unflatten(-1, (self.outer_count, self.shape[-1])).movedim(-2, 0)
        return y.reshape(self.shape)


def multiply(matrix: Tensor, x: Tensor) -> Tensor:
    """Â x."""
    columns = _Columns(matrix, x.shape)
    with _disable_autocast(x):
        # The matrix's gradient saves the input, which the caller may then update in place.
        y = matrix @ columns.pack(x, copy=matrix.requires_grad)
    return columns.unpack(y).to(x.dtype).contiguous()


def filter_signal(matrix: Tensor, x: Tensor, table: Tensor, alpha: Tensor) -> Tensor:
    """Σ_k alpha[k] P_k(Â) x, for `alpha` of shape `[K+1]`, `[K+1, 1]` or `[K+1, C]`."""
    columns, alpha = _Columns(matrix, x.shape), alpha.to(matrix.dtype)
    if columns.outer_shape and alpha.dim() == 2 and alpha.shape[1] != 1:
        alpha = alpha.repeat(1, columns.outer_count)
    signal, weights = columns.pack(x), alpha.unbind()
    with _disable_autocast(x):
        total = signal * weights[0]
        for k, term in enumerate(_compute_terms(matrix, signal, table)):
            if k > 0:
                total = total.addcmul(term, weights[k])
    return columns.unpack(total).to(x.dtype).contiguous()


def stack_terms(matrix: Tensor, x: Tensor, table: Tensor, gamma: Tensor | None) -> Tensor:
    """The terms g_k P_k(Â) x, as `[..., N, K+1, C]`."""
    columns = _Columns(matrix, x.shape)
    with _disable_autocast(x):
        terms = _compute_terms(matrix, columns.pack(x, copy=matrix.requires_grad), table)
        stacked = torch.stack([columns.unpack(term) for term in terms], -2)
    return _scale_terms(stacked, gamma, matrix.dtype).to(x.dtype)


def sum_terms(matrix: Tensor, xs: Tensor, table: Tensor, gamma: Tensor | None) -> Tensor:
    """Σ_k g_k P_k(Â) xs[..., k, :]."""
    columns = _Columns(matrix, (*xs.shape[:-2], xs.shape[-1]))
    *inputs, last = _scale_terms(xs, gamma, matrix.dtype).unbind(-2)
    signals = [*(columns.pack(x) for x in inputs), columns.pack(last, copy=True)]
    with _disable_autocast(xs):
        if (steps := _read_steps(table)) is None:
            total = sum_series(signals, lambda y: matrix @ y, table)
        else:
            total = deque(_iterate_partial_sums(matrix, signals, steps), 1)[0]
    return columns.unpack(total).to(xs.dtype).contiguous()


def _compute_terms(matrix: Tensor, x: Tensor, table: Tensor) -> Iterable[Tensor]:
    if (steps := _read_steps(table)) is None:
        return iterate_terms(x, lambda y: matrix @ y, table)
    if len(steps) > 1 and _is_gradient_large(matrix, x):
        return x, *_LearntTerms.apply(steps, matrix, x)
    return _iterate_terms(matrix, x, steps)


class _LearntTerms(torch.autograd.Function):
    """Terms 1 to K. The matrix's gradient is one GEMM, where autograd would add up K matrices."""

    @staticmethod
    def forward(ctx: Any, steps: Steps, matrix: Tensor, x: Tensor) -> tuple[Tensor, ...]:
        _, *terms = _iterate_terms(matrix, x, steps)
        ctx.steps = steps
        ctx.save_for_backward(matrix, x, *terms[:-1])
        return tuple(terms)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor, Tensor]:
        matrix, *terms = ctx.saved_tensors
        with _disable_autocast(matrix):
            signals = [torch.zeros_like(grads[0]), *grads]
            *adjoints, grad_x = _iterate_partial_sums(matrix.mT, signals, ctx.steps)
            pairs = zip(ctx.steps, reversed(adjoints), strict=True)
            scaled = torch.cat([step[0] * adjoint for step, adjoint in pairs], -1)
            return None, scaled @ torch.cat(terms, -1).mT, grad_x


def _is_gradient_large(matrix: Tensor, x: Tensor) -> bool:
    """Whether `matrix` needs a gradient, and a pass over that costs more than a few over `x`."""
    return needs_grad(matrix) and matrix.numel() > 4 * x.numel() + 2**14


def _iterate_terms(matrix: Tensor, x: Tensor, steps: Steps) -> Iterator[Tensor]:
    older = term = x
    yield term
    for k, (s, t, u) in enumerate(steps):
        older, term = term, _run_step(matrix, term, older, s, t, u if k else 0.0)
        yield term


def _iterate_partial_sums(matrix: Tensor, xs: list[Tensor], steps: Steps) -> Iterator[Tensor]:
    """b_K to b_0 of Clenshaw's recurrence, where b_0 is Σ_k P_k xs[k]."""
    total = older = xs[-1]
    yield total
    next_u = 0.0
    for x, (s, t, u) in zip(xs[-2::-1], reversed(steps), strict=True):
        older, total, next_u = total, _run_step(matrix, total, older, s, t, next_u) + x, u
        yield total


def _run_step(matrix: Tensor, term: Tensor, older: Tensor, s: float, t: float, u: float) -> Tensor:
    """(s Â + t) term - u older."""
    gemm, operand = torch.addmm if matrix.dim() == 2 else torch.baddbmm, term
    if s != 1 and _is_gradient_large(matrix, term):  # Autograd would scale that gradient by s.
        operand, s = s * term, 1.0
    if u == 0:  # With beta = 0 the first argument is not read, and needs no gradient.
        return gemm(term if t else term.detach(), matrix, operand, beta=t, alpha=s)
    new = gemm(older, matrix, operand, beta=-u, alpha=s)
    return new.add_(term, alpha=t) if t else new


def _read_steps(table: Tensor) -> Steps | None:
    """The table as numbers, unless that would break a trace or wait for a device."""
    host_table = get_host_table(table) if is_eager() else None
    return None if host_table is None else host_table.tolist()


def _scale_terms(terms: Tensor, gamma: Tensor | None, dtype: torch.dtype) -> Tensor:
    return terms if gamma is None else terms * pcd.compute_scales(gamma).to(dtype)


def _disable_autocast(x: Tensor) -> AbstractContextManager[object]:
    """Keep the recurrence in the matrix's dtype, as the kernels do."""
    device_type = x.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.autocast(device_type, enabled=False)
    return nullcontext()
