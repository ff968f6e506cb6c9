"""Eager calls on a matrix whose values need a gradient: learnt weights, or an explainer's mask.

The forward pass is the launch that fixed values take, and saves no term. A backward pass that is
itself differentiated or transformed runs the call again as differentiable products.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from jacobiconv_fast._compat.tensors import materialize_tensor
from jacobiconv_fast._compat.tracing import is_eager, needs_grad
from jacobiconv_fast._native.abi import FILTER, FILTER_BACKWARD, PRODUCT, STACK, SUM
from jacobiconv_fast._utils.modes import is_capturing
from jacobiconv_fast.backends.interface import LaunchParams
from jacobiconv_fast.bases import pcd
from jacobiconv_fast.bases.recurrence import iterate_terms, sum_series
from jacobiconv_fast.graph import Matrix
from jacobiconv_fast.ops.dispatch import DispatchContext
from jacobiconv_fast.ops.entry_gradients import launch_with_entry_grads
from jacobiconv_fast.ops.filters import Grads, NeedsGrad, differentiate_stack, differentiate_sum
from jacobiconv_fast.ops.learnt_values import compute_stored_values, expand_stored
from jacobiconv_fast.ops.products import product
from jacobiconv_fast.ops.recompute import differentiate_composite, is_plain_backward
from jacobiconv_fast.ops.registration import get_bare_apply


class _Call(NamedTuple):
    kind: int
    context: DispatchContext  # Its matrix has explicit values.
    table: Any
    gamma_max: float | None

    def run_products(self, x: Tensor, values: Tensor, coefficients: Any, gamma: Any) -> Tensor:
        """The same result from differentiable products."""
        pattern = self.context.matrix.pattern
        values = expand_stored(pattern, values)

        def multiply(y: Tensor) -> Tensor:
            return product(y, values, *pattern.shape, False, self.context)

        if self.kind == PRODUCT:
            return multiply(x)
        if self.kind == STACK:
            terms = torch.stack(list(iterate_terms(x, multiply, self.table)), -2)
            return pcd.scale_terms(terms, gamma).to(x.dtype)
        if self.kind == SUM:
            xs = pcd.scale_terms(x, gamma)
        else:
            xs = x.unsqueeze(-2) * pcd.scale_coefficients(coefficients, gamma, self.gamma_max)
        return sum_series(xs.to(x.dtype).unbind(-2), multiply, self.table)

    def differentiate(
        self,
        needs: NeedsGrad,
        grad: Tensor,
        x: Tensor,
        values: Tensor,
        coefficients: Any,
        gamma: Any,
    ) -> Grads:
        """The gradients of the arguments after `grad`."""
        kind, context, table, gamma_max = self
        matrix, backend = context.matrix, context.backend
        if kind == PRODUCT:
            grad = grad.contiguous()  # Both kernels read it.
            grad_x = context.launch(True, PRODUCT, grad)[0] if needs[0] else None
            return grad_x, backend.compute_sddmm(matrix.pattern, grad, x), None, None
        if kind == SUM:
            params = LaunchParams(SUM, x, table, None, gamma, saved=grad)
            _, grads = launch_with_entry_grads(backend, matrix, matrix.T, params, values.dtype)
            tail = gamma, table, False, context
            grad_x, grad_gamma = differentiate_sum((needs[0], needs[3]), grad, x, *tail)
            return grad_x, grads, None, grad_gamma
        adjoint = SUM if kind == STACK else FILTER_BACKWARD if needs[2] or needs[3] else FILTER
        params = LaunchParams(adjoint, grad, table, coefficients, gamma, gamma_max, x)
        outputs, grads = launch_with_entry_grads(backend, matrix.T, matrix, params, values.dtype)
        grad_x, grad_coefficients, grad_gamma = outputs
        if kind == STACK and needs[3]:
            _, grad_gamma = differentiate_stack(
                (False, True), grad, x, gamma, table, False, context
            )
        return grad_x, grads, grad_coefficients, grad_gamma


class _LearntCall(Function):
    @staticmethod
    def forward(
        ctx: Any, call: _Call, x: Tensor, values: Tensor, coefficients: Any, gamma: Any
    ) -> Tensor:
        ctx.call = call
        ctx.save_for_backward(x, values, coefficients, gamma)
        kind, context, table, gamma_max = call
        return context.launch(False, kind, x, table, coefficients, gamma, gamma_max)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        call, needs, saved = ctx.call, ctx.needs_input_grad[1:], ctx.saved_tensors
        if is_plain_backward(grad):
            return None, *call.differentiate(needs, grad, *saved)
        return None, *differentiate_composite(call.run_products, saved, needs, grad)


_apply: Callable[..., Tensor] = get_bare_apply(_LearntCall)


def _prepare_input(tensor: Tensor | None, copy: bool = False) -> Any:
    """`tensor` in its compute dtype, as the kernels can read it."""
    if tensor is None:
        return None
    tensor = materialize_tensor("an input", tensor)
    return tensor.float() if tensor.itemsize < 4 else tensor.clone() if copy else tensor


class LearntMatrix:
    """The matrix of `context`, times `mask`. `weight` is what it was prepared from, if learnt."""

    def __init__(
        self, context: DispatchContext, weight: Tensor | None, mask: Tensor | None
    ) -> None:
        self.context, self.weight, self.mask = context, weight, mask
        self._values: dict[torch.dtype, tuple[Tensor, DispatchContext]] = {}

    @staticmethod
    def is_supported(context: DispatchContext) -> bool:
        """A replay of a CUDA graph must normalise again, and a transposed view has no edges."""
        pattern = context.matrix.pattern
        return is_eager() and not (pattern.is_transposed or is_capturing(pattern.rows))

    def _get_values(self, dtype: torch.dtype) -> tuple[Tensor, DispatchContext]:
        """The differentiable stored values, and the matrix that has them."""
        if dtype not in self._values:
            context, matrix = self.context, self.context.matrix
            values = compute_stored_values(matrix, self.weight, self.mask, dtype)
            if self.mask is not None or matrix.values is None:
                stored = materialize_tensor("the edge mask", values.detach())
                context = DispatchContext(Matrix(matrix.pattern, stored), context.backend)
            self._values[dtype] = values, context
        return self._values[dtype]

    def multiply(self, x: Tensor) -> Tensor:
        return self.run(PRODUCT, x)

    def run(
        self,
        kind: int,
        x: Tensor,
        table: Tensor | None = None,
        coefficients: Tensor | None = None,
        gamma: Tensor | None = None,
        gamma_max: float | None = None,
    ) -> Tensor:
        """One launch, with the arguments of `LaunchParams`. A `table` has at least one row."""
        values, context = self._get_values(x.dtype if x.itemsize > 2 else torch.float32)
        # The caller may update x in place, unless the differentiable products would save it too.
        is_saved = (kind == SUM and gamma is None) or (
            kind != STACK and (needs_grad(coefficients) or needs_grad(gamma))
        )
        signal = _prepare_input(x, needs_grad(values) and not is_saved)
        call = _Call(kind, context, table if table is None else table.contiguous(), gamma_max)
        out = _apply(call, signal, values, _prepare_input(coefficients), _prepare_input(gamma))
        return out if out.dtype == x.dtype else out.to(x.dtype)
