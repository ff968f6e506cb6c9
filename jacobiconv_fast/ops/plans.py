"""Eager filter calls whose launch is built once, and kept with the matrix.

On a small graph, validating the arguments and packing a launch take longer than the kernel. On a
GPU they cost more still: once one direction's Python outlasts about 100 µs, the core of the thread
that waits for autograd sleeps, and the pass takes three times as long. A repeated call therefore
checks its tensors with one guard, allocates its results, and fills in their addresses.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, empty_like, is_grad_enabled
from torch.autograd import Function

from jacobiconv_fast._compat.tensors import create_guard, is_materialized
from jacobiconv_fast._compat.tracing import is_eager, is_forward_ad_active
from jacobiconv_fast._native import cpu_library
from jacobiconv_fast._native.abi import FILTER, FILTER_BACKWARD
from jacobiconv_fast._utils.modes import is_capturing, thread_state
from jacobiconv_fast.backends import gpu_heuristics
from jacobiconv_fast.backends.interface import LaunchParams
from jacobiconv_fast.backends.native import NativeBackend, empty_contiguous_like
from jacobiconv_fast.bases import Expansion, pcd
from jacobiconv_fast.graph import Matrix
from jacobiconv_fast.ops.dispatch import DispatchContext
from jacobiconv_fast.ops.filters import Grads, differentiate_filter
from jacobiconv_fast.ops.registration import get_bare_apply

_MAX_KEYS, _MAX_VARIANTS = 32, 4  # for each matrix; for each key, which differ in tensor metadata
_MAX_FUSED_TERMS = 64  # A kernel applies a change of basis in O(K²) for each block.


class FilterSpec(NamedTuple):
    """What is constant between the calls of one filter."""

    expansion: Expansion
    gamma_max: float | None = None
    rectify: bool = False  # apply ReLU to the coefficients; requires `expansion.change`
    coefficients: Tensor | None = None  # if they are constants rather than an argument

    def unpack(self, parameters: tuple[Tensor, ...]) -> tuple[Tensor, Tensor | None]:
        """The coefficients and gamma, from (), (coefficients,) or (coefficients, gamma)."""
        coefficients = parameters[0] if parameters else self.coefficients
        assert coefficients is not None
        return coefficients, parameters[1] if len(parameters) > 1 else None

    def mix_coefficients(self, coefficients: Tensor, gamma: Tensor | None) -> Tensor:
        """The coefficients of the table's own terms, for an expansion with a change of basis."""
        assert self.expansion.change is not None
        coefficients = coefficients.relu() if self.rectify else coefficients
        return self.expansion.change.T @ pcd.scale_coefficients(coefficients, gamma, self.gamma_max)


class _Variant(NamedTuple):
    guard: Callable[..., bool]
    run: Callable[..., Any]


class FilterPlan:
    """The launches for one `FilterSpec` and one set of tensor metadata.

    It holds the matrix's layouts but not the matrix, which would make a reference cycle.
    """

    __slots__ = ("backend", "backward_variants", "guard", "run_forward", "saves_input", "spec")

    def __init__(
        self,
        backend: NativeBackend,
        matrix: Matrix,
        spec: FilterSpec,
        x: Tensor,
        *parameters: Tensor,
    ) -> None:
        self.backend, self.spec = backend, spec
        self.guard = create_guard(x, *parameters)
        self.saves_input = any(parameter.requires_grad for parameter in parameters)
        self.run_forward = self._plan_filter(matrix, x, *parameters)
        self.backward_variants: tuple[_Variant, ...] = ()

    def _create_template(
        self, matrix: Matrix, kind: int, x: Tensor, saved: Any, parameters: tuple[Tensor, ...]
    ) -> Callable[..., None]:
        (table, change), gamma_max, rectify, _ = self.spec
        inputs = x, table, *self.spec.unpack(parameters)
        params = LaunchParams._make((kind, *inputs, gamma_max, saved, change, rectify, None))
        return self.backend.create_template(matrix, params)

    def _plan_filter(self, matrix: Matrix, x: Tensor, *parameters: Tensor) -> Callable[..., Tensor]:
        launch = self._create_template(matrix, FILTER, x, None, parameters)
        constants, table = self.spec.coefficients, self.spec.expansion.table.data_ptr()
        allocate = _select_allocator(x)

        def run(x: Tensor, coefficients: Any = constants, gamma: Tensor | None = None) -> Tensor:
            out = allocate(x)
            gamma_address = 0 if gamma is None else gamma.data_ptr()
            launch(
                x.data_ptr(), 0, out.data_ptr(), table, coefficients.data_ptr(), gamma_address, 0, 0
            )
            return out

        return run

    def plan_gradients(
        self, matrix: Matrix, grad: Tensor, x: Tensor, *parameters: Tensor
    ) -> Callable[..., Grads]:
        launch = self._create_template(matrix, FILTER_BACKWARD, grad, x, parameters)
        allocate, table = _select_allocator(x, *parameters), self.spec.expansion.table.data_ptr()

        def run(grad: Tensor, x: Tensor, coefficients: Tensor, gamma: Any = None) -> Grads:
            grad_x, grad_coefficients = allocate(x), allocate(coefficients)
            grad_gamma = None if gamma is None else allocate(gamma)
            launch(
                grad.data_ptr(),
                x.data_ptr(),
                grad_x.data_ptr(),
                table,
                coefficients.data_ptr(),
                0 if gamma is None else gamma.data_ptr(),
                grad_coefficients.data_ptr(),
                0 if grad_gamma is None else grad_gamma.data_ptr(),
            )
            return None, grad_x, grad_coefficients, grad_gamma

        return run

    def run_new_backward(self, matrix: Matrix, grad: Tensor, *saved: Tensor) -> Grads:
        """The backward pass for arguments that no variant accepts."""
        context = DispatchContext(matrix, self.backend)
        if is_grad_enabled() or not is_eager() or not all(map(is_materialized, (grad, *saved))):
            return None, *self._differentiate(context, grad, *saved)
        transpose = context.get_matrix(True)
        if self.saves_input:
            run = self.plan_gradients(transpose, grad, *saved)
        else:
            run_filter = self._plan_filter(transpose, grad, *saved)

            def run(*arguments: Tensor) -> Grads:
                return None, run_filter(*arguments), None, None

        if not is_capturing(grad):
            variant = _Variant(create_guard(grad, *saved), run)
            self.backward_variants = variant, *self.backward_variants[: _MAX_VARIANTS - 1]
        return run(grad, *saved)

    def _differentiate(self, context: DispatchContext, grad: Tensor, *saved: Tensor) -> Grads:
        """The same gradients from the operators, which can be differentiated and transformed."""
        x = saved[0] if self.saves_input else None
        coefficients, gamma = self.spec.unpack(saved[self.saves_input :])
        (table, change), gamma_max, rectify, _ = self.spec
        tail = gamma, gamma_max, table, False, context
        if change is None:
            return differentiate_filter((), grad, x, coefficients, *tail)
        mixed = self.spec.mix_coefficients(coefficients, None)
        grad_x, grad_mixed, _ = differentiate_filter((), grad, x, mixed, *tail)
        if grad_mixed is None:
            return grad_x, None, None
        grad_coefficients = pcd.reduce_like(change @ grad_mixed, coefficients)
        if rectify:
            grad_coefficients = grad_coefficients.masked_fill(coefficients <= 0, 0)
        return grad_x, grad_coefficients, None


class PlannedFilter(Function):
    @staticmethod
    def forward(ctx: Any, context: tuple[FilterPlan, Matrix], *tensors: Tensor) -> Tensor:
        ctx.context = context
        plan = context[0]
        ctx.save_for_backward(*(tensors if plan.saves_input else tensors[1:]))
        return plan.run_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        plan, matrix = ctx.context
        saved = ctx.saved_tensors
        if not is_grad_enabled() and not is_forward_ad_active():
            for guard, run in plan.backward_variants:
                if guard(grad, *saved):
                    return run(grad, *saved)
        return plan.run_new_backward(matrix, grad, *saved)


_apply: Callable[..., Tensor] = get_bare_apply(PlannedFilter)


def run_cached_plan(matrix: Matrix, key: object, *tensors: Any) -> Tensor | None:
    """The filter of `tensors`, which are x and the parameters, or None if it has no plan yet."""
    if not is_forward_ad_active():
        state = key, thread_state.backend, gpu_heuristics.overrides, cpu_library.instruction_set
        for plan in matrix.plans.get(state, ()):
            if plan.guard(*tensors):
                if is_grad_enabled():
                    return _apply((plan, matrix), *tensors)
                return plan.run_forward(*tensors)  # type: ignore[no-any-return]
    return None


def run_plan(
    context: DispatchContext, key: object, spec: FilterSpec, *tensors: Tensor
) -> Tensor | None:
    """The filter of validated `tensors`, or None if it is to run without a plan.

    `key` must determine `spec`, and the outcome of validating tensors with this metadata.
    """
    matrix, backend, x = context.matrix, context.backend, tensors[0]
    if (z := run_cached_plan(matrix, key, *tensors)) is not None:
        return z
    # A mini-batch's graph is used once, and would not repay a plan. A change of basis takes one
    # from the first call, because it rounds differently outside the kernel.
    if not matrix.layouts and spec.expansion.change is None:
        return None
    if not (isinstance(backend, NativeBackend) and is_plannable(backend, spec, tensors)):
        return None
    plan = FilterPlan(backend, matrix, spec, *tensors)
    if not is_capturing(x):  # A layout that is built in a capture is filled only by its replays.
        state = key, thread_state.backend, gpu_heuristics.overrides, cpu_library.instruction_set
        store_plan(matrix, state, plan)
    return _apply((plan, matrix), *tensors)


def store_plan(matrix: Matrix, state: object, plan: object) -> None:
    """Put `plan` first among those of `state`, within the limits on the cache's size."""
    if len(matrix.plans) >= _MAX_KEYS:
        matrix.plans.clear()
    matrix.plans[state] = plan, *matrix.plans.get(state, ())[: _MAX_VARIANTS - 1]


def is_plannable(backend: NativeBackend, spec: FilterSpec, tensors: tuple[Tensor, ...]) -> bool:
    x, (table, change) = tensors[0], spec.expansion
    if change is not None and not (
        backend.fuses_basis_change
        and len(tensors) == 2
        and tensors[1].dim() == 1
        and len(change) <= _MAX_FUSED_TERMS
        and change.is_contiguous()
    ):
        return False
    return (
        x.dim() <= 3
        and x.numel() > 0
        and table.is_contiguous()
        and all(map(is_materialized, tensors))
        and (backend.reads_half or all(tensor.itemsize > 2 for tensor in tensors))
    )


def _select_allocator(*tensors: Tensor) -> Callable[[Tensor], Tensor]:
    """A function that allocates a contiguous tensor like any of these. Keywords cost time."""
    is_contiguous = all(tensor.is_contiguous() for tensor in tensors)
    return empty_like if is_contiguous else empty_contiguous_like
