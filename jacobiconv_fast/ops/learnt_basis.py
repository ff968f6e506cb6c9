"""A filter whose basis is made of tensors, in one filter launch and one small kernel each way.

csrc/expansion.h rewrites the filter in a table that all channels share. Calls that it does not
support take `Basis.get_expansion`, which computes the same in tensor operations.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from jacobiconv_fast._compat.tensors import create_guard, is_materialized
from jacobiconv_fast._compat.tracing import is_eager
from jacobiconv_fast._native import abi, cpu_library
from jacobiconv_fast._native.abi import DTYPES, FILTER, FILTER_BACKWARD, get_address
from jacobiconv_fast._utils.modes import cache_constant, get_compute_dtype, is_capturing
from jacobiconv_fast.backends import gpu_heuristics
from jacobiconv_fast.backends.interface import LaunchParams
from jacobiconv_fast.backends.native import (
    NULL_FIELDS,
    NativeBackend,
    describe_steps,
    empty_contiguous_like,
)
from jacobiconv_fast.bases import Basis, Jacobi, Recurrence, check_basis
from jacobiconv_fast.ops.dispatch import DispatchContext
from jacobiconv_fast.ops.linear_operator import LinearOperator
from jacobiconv_fast.ops.plans import FilterSpec, store_plan
from jacobiconv_fast.ops.recompute import differentiate_composite, is_plain_backward
from jacobiconv_fast.ops.registration import get_bare_apply

_FAMILIES: dict[type, int] = {Jacobi: abi.JACOBI, Recurrence: abi.RECURRENCE}
_MAX_SHARED_ORDER = 32  # The scratch memory grows as K².
_MAX_AMPLIFICATION = 2.0**8  # of float32's rounding errors, by Chebyshev's basis

# Three fields of the basis, the coefficients, and gamma. A tensor that is absent is None.
type Inputs = tuple[Any, ...]
type Header = tuple[int, int, int, bool, float | None]  # family, K, channels, is_shared, gamma_max

_INPUT_INDICES = [abi.EXPANSION.fields.index(f"inputs[{i}].data") for i in range(5)]


class _Plan:
    """One direction's two launches, packed for tensors that `guard` accepts; see `ops.plans`."""

    __slots__ = ("expand_basis", "fields", "guard", "launch", "sizes")

    def __init__(
        self, context: DispatchContext, header: Header, signals: tuple[Tensor, ...], inputs: Inputs
    ) -> None:
        """`signals` are x, or in the backward pass the result's gradient and x."""
        (family, K, channels, is_shared, gamma_max), x = header, signals[-1]
        self.guard = create_guard(*signals, *(t for t in inputs if t is not None))
        self.sizes = 3 * K, (K + 1) * channels, channels * (K + 16) * (K + 1)
        steps = (_describe_input(t, family == abi.JACOBI and i < 2) for i, t in enumerate(inputs))
        self.fields: list[float] = [family, K, channels, is_shared, *chain(*steps)]
        self.fields += gamma_max is not None, gamma_max or 0.0
        table = x.new_empty((K, 3), dtype=torch.float64)
        is_backward, mixed = len(signals) == 2, table.new_empty((K + 1, channels))
        params = LaunchParams(FILTER, signals[0], table, mixed)
        params = params._replace(kind=FILTER_BACKWARD, saved=x) if is_backward else params
        backend = context.backend
        assert isinstance(backend, NativeBackend)
        self.launch = backend.create_template(context.get_matrix(is_backward), params)
        self.expand_basis = partial(backend.expand_basis, device=x.device)

    def allocate_arrays(self, like: Tensor) -> tuple[Tensor, int, int, int]:
        """Memory, and in it the addresses of a table, of its coefficients, and of scratch."""
        memory = like.new_empty(sum(self.sizes), dtype=torch.float64)
        mixed = (table := memory.data_ptr()) + 8 * self.sizes[0]
        return memory, table, mixed, mixed + 8 * self.sizes[1]

    def expand(self, inputs: Inputs, *addresses: int) -> float:
        """`addresses` are the fields of a `JcExpansion` from `table` on."""
        fields = self.fields.copy()
        for index, tensor in zip(_INPUT_INDICES, inputs, strict=True):
            if tensor is not None:
                fields[index] = tensor.data_ptr()
        return self.expand_basis(abi.EXPANSION.pack(*fields, *addresses))


def _get_plan(
    context: DispatchContext, header: Header, signals: tuple[Tensor, ...], inputs: Inputs
) -> _Plan | None:
    """None if the kernels cannot read these tensors."""
    tensors = *signals, *[tensor for tensor in inputs if tensor is not None]
    key = header, len(signals), len(tensors)
    state = key, context.backend, gpu_heuristics.overrides, cpu_library.instruction_set
    for cached in context.matrix.plans.get(state, ()):
        if cached.guard(*tensors):
            return cached  # type: ignore[no-any-return]
    device, parameters = signals[0].device, tensors[len(signals) :]
    if not all(map(is_materialized, tensors)) or any(
        t.dtype not in (torch.float32, torch.float64) or t.device != device for t in parameters
    ):
        return None
    plan = _Plan(context, header, signals, inputs)
    if not is_capturing(signals[0]):
        store_plan(context.matrix, state, plan)
    return plan


def _describe_input(tensor: Tensor | None, has_one_step: bool) -> tuple[int, ...]:
    if tensor is None:
        return NULL_FIELDS
    if not has_one_step:
        return describe_steps(tensor)
    count = tensor.numel()
    return tensor.data_ptr(), DTYPES[tensor.dtype], count, 0, tensor.stride(0) if count > 1 else 0


class _LearntBasisFilter(Function):
    @staticmethod
    def forward(ctx: Any, state: tuple[Any, ...], x: Tensor, *inputs: Any) -> Tensor:
        _, _, _, plan, (_, table, mixed, _) = ctx.state = state
        ctx.save_for_backward(x, *inputs)
        out = empty_contiguous_like(x)
        plan.launch(x.data_ptr(), 0, out.data_ptr(), table, mixed, 0, 0, 0)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        context, header, run_unfused, _, (_, table, mixed, _) = ctx.state
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad[1:]
        x, inputs = saved[0], saved[1:]
        plan = _get_plan(context, header, (grad, x), inputs) if is_plain_backward(grad) else None
        if plan is None:
            return None, *differentiate_composite(run_unfused, saved, needs, grad)
        _memory, _, grad_mixed, scratch = plan.allocate_arrays(x)
        grad_x = empty_contiguous_like(x)
        signals = grad.data_ptr(), x.data_ptr(), grad_x.data_ptr()
        plan.launch(*signals, table, mixed, 0, grad_mixed, 0)
        pairs = zip(inputs, needs[1:], strict=True)
        grads = [empty_contiguous_like(t) if is_needed else None for t, is_needed in pairs]
        plan.expand(inputs, 0, grad_mixed, scratch, *map(get_address, grads))
        return None, grad_x, *grads


_apply: Callable[..., Tensor] = get_bare_apply(_LearntBasisFilter)


def filter_with_family(
    operator: LinearOperator,
    family: int,
    is_shared: bool,
    x: Tensor,
    inputs: Inputs,
    gamma_max: float | None,
    run_unfused: Callable[..., Tensor],
) -> Tensor:
    """`run_unfused(x, *inputs)`, for a `JcFamily` that has one column if `is_shared`."""
    context, coefficients = operator.handle, inputs[3]
    K = coefficients.shape[0] - 1
    if not (
        type(operator) is LinearOperator
        and type(context) is DispatchContext
        and context.backend.expands_bases
        and is_eager()
        and x.numel()
        and 0 < K <= _MAX_SHARED_ORDER
        and operator.supports_order(K, is_shared)
    ):
        return run_unfused(x, *inputs)
    if x.dim() > 3 or (x.itemsize == 2 and x.is_cpu):  # A packed launch takes neither.
        signal = x.reshape(-1, *x.shape[-2:]).to(get_compute_dtype(x))
        z = filter_with_family(operator, family, is_shared, signal, inputs, gamma_max, run_unfused)
        return z.reshape(x.shape).to(x.dtype)
    gamma_size = K if (gamma := inputs[4]) is None else gamma.numel()
    has_one_column = is_shared and coefficients.numel() == K + 1 and gamma_size == K
    header = family, K, 1 if has_one_column else x.shape[-1], is_shared, gamma_max
    if (plan := _get_plan(context, header, (x,), inputs)) is None:
        return run_unfused(x, *inputs)
    arrays = plan.allocate_arrays(x)
    if not plan.expand(inputs, *arrays[1:], 0, 0, 0, 0, 0) <= _MAX_AMPLIFICATION:
        return run_unfused(x, *inputs)
    return _apply((context, header, run_unfused, plan, arrays), x, *inputs)


def filter_with_basis(
    operator: LinearOperator,
    x: Tensor,
    basis: Basis,
    coefficients: Tensor,
    gamma: Tensor | None,
    gamma_max: float | None = None,
) -> Tensor:
    """`operator.filter` for a basis that has tensors."""
    K, fields = coefficients.shape[0] - 1, basis.get_fields()
    is_shared = basis.count_channels() == 1
    if not is_shared:
        check_basis(basis, x.shape[-1])

    def run(x: Tensor, basis: Basis, *parameters: Tensor | None) -> Tensor:
        spec = FilterSpec(basis.get_expansion(K, x.device), gamma_max)
        return operator.filter(x, spec, *(p for p in parameters if p is not None), key=None)

    family = _FAMILIES.get(type(basis))
    if family is None or not is_eager():
        return run(x, basis, coefficients, gamma)

    def run_unfused(x: Tensor, *inputs: Any) -> Tensor:
        return run(x, replace(basis, **dict(zip(fields, inputs, strict=False))), *inputs[3:])  # type: ignore[type-var]

    tensors: list[Any] = [
        value if isinstance(value, Tensor) else _get_constant(value, x.device)
        for value in fields.values()
    ]
    if family == abi.JACOBI:
        tensors.append(None)
    elif len(tensors[0]) != K:
        if len(tensors[0]) < K:
            return run(x, basis, coefficients, gamma)  # It raises.
        tensors = [tensor[:K] for tensor in tensors]
    inputs = *tensors, coefficients, gamma
    return filter_with_family(operator, family, is_shared, x, inputs, gamma_max, run_unfused)


@cache_constant
def _get_constant(value: Any, device: torch.device) -> Tensor:
    return torch.tensor(value, dtype=torch.float64, device=device)
