"""The filter as `torch.compile` runs it on the CPU: two operators that reuse their packed launches.

A compiled program calls an operator through the dispatcher, where a derivative that is registered
in Python costs as much as a small kernel. So `compiled_filter` attaches the derivative, and is
decomposed by the compiler into operators that have none. No exported program holds these.
"""

from collections.abc import Callable
from ctypes import string_at
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from jacobiconv_fast._compat.tensors import create_guard
from jacobiconv_fast._compat.tracing import is_exporting, is_transformed
from jacobiconv_fast._native import cpu_library
from jacobiconv_fast.backends import gpu_heuristics
from jacobiconv_fast.backends.native import NativeBackend
from jacobiconv_fast.bases import Expansion
from jacobiconv_fast.ops import filters
from jacobiconv_fast.ops.dispatch import LIBRARY, DispatchContext, Handle, resolve_handle
from jacobiconv_fast.ops.plans import FilterPlan, FilterSpec, is_plannable, store_plan
from jacobiconv_fast.ops.registration import Operator


def can_compile_filter(x: Tensor, handle: Handle | None) -> bool:
    """Whether `compiled_filter` serves a call."""
    return (
        torch.compiler.is_dynamo_compiling()
        and x.is_cpu
        and isinstance(handle, Tensor)
        and not (is_exporting() or is_transformed())
    )


class _CachedLaunch:
    """The result of `plan`, which keeps its table alive, for tensors that `guard` accepts."""

    __slots__ = ("guard", "plan", "run")

    def __init__(self, plan: FilterPlan, run: Callable[..., Any], *tensors: Tensor) -> None:
        self.plan, self.run, self.guard = plan, run, create_guard(*tensors)


def _find_launch(
    context: DispatchContext,
    table: Tensor,
    gamma_max: float | None,
    transposed: bool,
    signal_count: int,
    *tensors: Tensor,
) -> Callable[..., Any] | None:
    """The filter of one signal, or with two its gradients. None if the call takes no plan."""
    matrix, backend, table = context.matrix, context.backend, table.contiguous()
    # The program copies its table for each call, so only the content identifies it.
    content = string_at(table.data_ptr(), table.nbytes)
    key = content, gamma_max, transposed, signal_count
    state = key, backend, gpu_heuristics.overrides, cpu_library.instruction_set
    for cached in matrix.plans.get(state, ()):
        if cached.guard(*tensors):
            return cached.run  # type: ignore[no-any-return]
    operand, spec = context.get_matrix(transposed), FilterSpec(Expansion(table.clone()), gamma_max)
    # A mini-batch's graph is used once, and would not repay a plan.
    if not (
        operand.layouts
        and isinstance(backend, NativeBackend)
        and is_plannable(backend, spec, tensors)
    ):
        return None
    plan = FilterPlan(backend, operand, spec, *tensors[signal_count - 1 :])
    run = plan.run_forward if signal_count == 1 else plan.plan_gradients(operand, *tensors)
    store_plan(matrix, state, _CachedLaunch(plan, run, *tensors))
    return run


def _run_filter(*arguments: Any) -> Any:
    x, coefficients, gamma, gamma_max, table, transposed, handle = arguments
    tensors = (x, coefficients) if gamma is None else (x, coefficients, gamma)
    context = resolve_handle(handle)
    if (run := _find_launch(context, table, gamma_max, transposed, 1, *tensors)) is None:
        return filters.filter.kernel(*arguments[:-1], context)
    return run(*tensors)


def _run_filter_backward(*arguments: Any) -> Any:
    grad, x, coefficients, gamma, gamma_max, table, transposed, handle = arguments
    tensors = (grad, x, coefficients) if gamma is None else (grad, x, coefficients, gamma)
    context = resolve_handle(handle)
    if (run := _find_launch(context, table, gamma_max, transposed, 2, *tensors)) is None:
        return filters.filter_backward.kernel(*arguments[:-1], context)
    _, grad_x, grad_coefficients, grad_gamma = run(*tensors)
    return grad_x, grad_coefficients, x.new_empty(0) if grad_gamma is None else grad_gamma


def _define_launch(
    name: str, operator: Operator[Any], kernel: Callable[..., Any]
) -> Callable[..., Any]:
    """An operator with the schema of `operator`, and no derivative."""
    LIBRARY.define(name + operator.signature, tags=(torch.Tag.cudagraph_unsafe,))
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"jacobiconv_fast::{name}", operator.fake, lib=LIBRARY)
    launch: Callable[..., Any] = getattr(torch.ops.jacobiconv_fast, name).default
    return launch


_launch_filter = _define_launch("launch_filter", filters.filter, _run_filter)
_launch_backward = _define_launch(
    "launch_filter_backward", filters.filter_backward, _run_filter_backward
)


class _CompiledFilter(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, coefficients: Tensor, gamma: Any, *constants: Any) -> Any:
        ctx.save_for_backward(x if True in ctx.needs_input_grad[1:] else None, coefficients, gamma)
        ctx.constants = constants
        return _launch_filter(x, coefficients, gamma, *constants)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> filters.Grads:
        x, coefficients, gamma = saved = ctx.saved_tensors
        gamma_max, table, transposed, handle = ctx.constants
        adjoint = coefficients, gamma, gamma_max, table, not transposed, handle
        if torch.is_grad_enabled() or is_transformed():
            grads = filters.differentiate_filter((), grad, *saved, *ctx.constants)
        elif x is None:
            grads = _launch_filter(grad, *adjoint), None, None
        else:
            grads = _launch_backward(grad, x, *adjoint)
        return *grads[:2], None if gamma is None else grads[2], None, None, None, None


LIBRARY.define("compiled_filter" + filters.filter.signature)
LIBRARY.impl("compiled_filter", _CompiledFilter.apply, "CompositeImplicitAutograd")
compiled_filter: Callable[..., Tensor] = torch.ops.jacobiconv_fast.compiled_filter.default
