"""Â for one call, which `selection.select_operator` builds.

Fixed values take the fused operators, and so do learnt ones in an eager call. Hooks, other devices
and traced calls with learnt values take the same recurrence as K differentiable products.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from jacobiconv_fast._compat.tracing import is_eager
from jacobiconv_fast._native.abi import FILTER, STACK, SUM
from jacobiconv_fast._utils.modes import (
    get_compute_dtype,
    to_widest_dtype,
)
from jacobiconv_fast.bases import Expansion, pcd
from jacobiconv_fast.bases.recurrence import MatmulFn, iterate_terms, sum_series
from jacobiconv_fast.ops import channel_bases, filters
from jacobiconv_fast.ops.compiled_filter import can_compile_filter, compiled_filter
from jacobiconv_fast.ops.dispatch import DispatchContext, Handle
from jacobiconv_fast.ops.high_order import (
    MAX_LOW_ORDER,
    MAX_MIXED_ORDER,
    MAX_PLAIN_ORDER,
    needs_guard,
    run_guarded,
)
from jacobiconv_fast.ops.learnt_matrix import LearntMatrix
from jacobiconv_fast.ops.plans import FilterSpec, run_plan
from jacobiconv_fast.ops.products import product


class LinearOperator:
    """Â on the fused kernels. Shapes and devices are the caller's to check."""

    batch_shape: tuple[int, ...] = ()  # of Â; a signal is broadcast against it
    has_learnt_values = False  # A derivative in the entries of Â may be requested.

    def __init__(self, handle: Handle | None, is_normalized: bool) -> None:
        self.handle, self.is_normalized = handle, is_normalized

    def filter(self, x: Tensor, spec: FilterSpec, *parameters: Tensor, key: object) -> Tensor:
        """The sum over k of coefficients[k] g_k P_k(Â) x.

        `parameters` are the coefficients, unless `spec` has them, and then gamma if there is one.
        `key` identifies `spec` in the matrix's cache of plans, and is None if `spec` may change.
        """
        if (table := spec.expansion.table).dim() == 3:
            alpha = pcd.scale_coefficients(*spec.unpack(parameters), spec.gamma_max)
            return channel_bases.filter_channels(self, x, table, alpha)
        if self._needs_guard(spec.expansion):
            coefficients, gamma = spec.unpack(parameters)
            weights = coefficients.relu() if spec.rectify else coefficients

            def run(y: Tensor, expansion: Expansion, factors: Tensor | None) -> Tensor:
                return self._filter_expansion(y, FilterSpec(expansion), weights, factors)

            gamma = None if gamma is None else pcd.compute_factors(gamma, spec.gamma_max)
            return self._run_guarded(run, x, x.shape[-2], spec.expansion, gamma, weights)
        handle, is_fused = self.handle, type(self) is LinearOperator
        if key is not None and is_fused and type(handle) is DispatchContext and is_eager():
            z = run_plan(handle, key, spec, x, *parameters)
            if z is not None:
                return z
        return self._filter_expansion(x, spec, *spec.unpack(parameters))

    def stack(self, x: Tensor, expansion: Expansion, gamma: Tensor | None = None) -> Tensor:
        """The terms g_k P_k(Â) x, as `[..., N, K+1, C]`."""
        if expansion.table.dim() == 3:
            terms = channel_bases.stack_channels(self, x, expansion.table)
            return pcd.scale_terms(terms, gamma).to(x.dtype)
        if self._needs_guard(expansion):
            return self._run_guarded(self._stack_expansion, x, x.shape[-2], expansion, gamma)
        return self._stack_expansion(x, expansion, gamma)

    def sum(self, xs: Tensor, expansion: Expansion, gamma: Tensor | None = None) -> Tensor:
        """The sum over k of g_k P_k(Â) xs[..., k, :]."""
        if expansion.table.dim() == 3:
            return channel_bases.sum_channels(self, xs, expansion.table, gamma)
        if self._needs_guard(expansion):
            return self._run_guarded(self._sum_expansion, xs, xs.shape[-3], expansion, gamma)
        return self._sum_expansion(xs, expansion, gamma)

    def multiply(self, x: Tensor) -> Tensor:
        """Â x."""
        return product(x, None, x.shape[-2], x.shape[-2], False, self.handle)

    def supports_order(self, K: int, is_shared: bool) -> bool:
        """Whether float32 suffices for a basis in its own table, or else in Chebyshev's."""
        if is_shared:
            limit = MAX_PLAIN_ORDER if self.is_normalized else MAX_LOW_ORDER
            return limit >= K
        handle = self.handle
        is_symmetric = type(handle) is DispatchContext and handle.matrix.is_symmetric
        return self.is_normalized and (K <= MAX_MIXED_ORDER or is_symmetric)

    def replace_matmul(self, matmul_fn: MatmulFn) -> "UnfusedOperator":
        """The operator that runs `matmul_fn` in place of this one's matrix."""
        operator = UnfusedOperator(self.handle, self.is_normalized, matmul_fn)
        operator.has_learnt_values = self.has_learnt_values
        return operator

    def _filter_expansion(
        self, x: Tensor, spec: FilterSpec, coefficients: Tensor, gamma: Tensor | None
    ) -> Tensor:
        if spec.expansion.change is not None:
            coefficients, gamma = spec.mix_coefficients(coefficients, gamma), None
        return self._filter_table(x, spec, coefficients, gamma)

    def _stack_expansion(self, x: Tensor, expansion: Expansion, gamma: Tensor | None) -> Tensor:
        table, change = expansion
        if change is None:
            return self._stack_table(x, table, gamma)
        terms = self._stack_table(x.to(get_compute_dtype(x)), table, None)
        return pcd.scale_terms(change @ to_widest_dtype(terms), gamma).to(x.dtype)

    def _sum_expansion(self, xs: Tensor, expansion: Expansion, gamma: Tensor | None) -> Tensor:
        table, change = expansion
        if change is None:
            return self._sum_table(xs, table, gamma)
        mixed = change.T @ to_widest_dtype(pcd.scale_terms(xs, gamma))
        return self._sum_table(mixed.to(get_compute_dtype(xs)), table, None).to(xs.dtype)

    def _filter_table(
        self, x: Tensor, spec: FilterSpec, coefficients: Tensor, gamma: Tensor | None
    ) -> Tensor:
        table = spec.expansion.table
        run = compiled_filter if can_compile_filter(x, self.handle) else filters.filter
        return run(x, coefficients, gamma, spec.gamma_max, table, False, self.handle)

    def _stack_table(self, x: Tensor, table: Tensor, gamma: Tensor | None) -> Tensor:
        return filters.stack(x, gamma, table, False, self.handle)

    def _sum_table(self, xs: Tensor, table: Tensor, gamma: Tensor | None) -> Tensor:
        return filters.sum(xs, gamma, table, False, self.handle)

    def _needs_guard(self, expansion: Expansion) -> bool:
        is_high = expansion.table.shape[0] > MAX_LOW_ORDER
        return is_high and needs_guard(self.handle, expansion, self.is_normalized)

    def _run_guarded(
        self,
        run: Callable[..., Tensor],
        x: Tensor,
        num_nodes: int,
        expansion: Expansion,
        gamma: Tensor | None,
        coefficients: Tensor | None = None,
    ) -> Tensor:
        probe = self._get_growth_probe(num_nodes)
        return run_guarded(run, x, expansion, gamma, coefficients, *probe)

    def _get_growth_probe(self, num_nodes: int) -> tuple[Handle | MatmulFn, int]:
        """The matrix on which `run_guarded` measures the terms' growth, and its size."""
        return self.multiply if self.handle is None else self.handle, num_nodes


class UnfusedOperator(LinearOperator):
    """The same recurrences as K calls of `matmul_fn`. `handle` is None on the tensor path."""

    def __init__(self, handle: Handle | None, is_normalized: bool, matmul_fn: MatmulFn) -> None:
        super().__init__(handle, is_normalized)
        self.matmul_fn = matmul_fn

    def multiply(self, x: Tensor) -> Tensor:
        # The values' gradient saves the input, which the caller may then update in place.
        return self._run_step(x.to(get_compute_dtype(x), copy=True)).to(x.dtype)

    def _run_step(self, y: Tensor) -> Tensor:
        return self.matmul_fn(y).to(y.dtype)

    def _filter_table(
        self, x: Tensor, spec: FilterSpec, coefficients: Tensor, gamma: Tensor | None
    ) -> Tensor:
        signal = x.to(get_compute_dtype(x))
        alpha = pcd.scale_coefficients(coefficients, gamma, spec.gamma_max).to(signal.dtype)
        xs = [signal * row for row in alpha]
        return sum_series(xs, self._run_step, spec.expansion.table).to(x.dtype)

    def _stack_table(self, x: Tensor, table: Tensor, gamma: Tensor | None) -> Tensor:
        terms = iterate_terms(x.to(get_compute_dtype(x), copy=True), self._run_step, table)
        return pcd.scale_terms(torch.stack(list(terms), -2), gamma).to(x.dtype)

    def _sum_table(self, xs: Tensor, table: Tensor, gamma: Tensor | None) -> Tensor:
        scaled = pcd.scale_terms(xs, gamma).to(get_compute_dtype(xs))
        return sum_series(scaled.unbind(-2), self._run_step, table).to(xs.dtype)


class LearntOperator(UnfusedOperator):
    """Â with learnt weights or a mask, on the fused kernels."""

    has_learnt_values = True

    def __init__(self, is_normalized: bool, matrix: LearntMatrix) -> None:
        super().__init__(matrix.context, is_normalized, matrix.multiply)
        self.matrix = matrix

    def multiply(self, x: Tensor) -> Tensor:
        return self.matrix.multiply(x)

    def _filter_table(
        self, x: Tensor, spec: FilterSpec, coefficients: Tensor, gamma: Tensor | None
    ) -> Tensor:
        if not self._can_fuse(x, table := spec.expansion.table):
            return super()._filter_table(x, spec, coefficients, gamma)
        return self.matrix.run(FILTER, x, table, coefficients, gamma, spec.gamma_max)

    def _stack_table(self, x: Tensor, table: Tensor, gamma: Tensor | None) -> Tensor:
        if not self._can_fuse(x, table):
            return super()._stack_table(x, table, gamma)
        return self.matrix.run(STACK, x, table, None, gamma)

    def _sum_table(self, xs: Tensor, table: Tensor, gamma: Tensor | None) -> Tensor:
        if not self._can_fuse(xs, table):
            return super()._sum_table(xs, table, gamma)
        return self.matrix.run(SUM, xs, table, None, gamma)

    def _can_fuse(self, x: Tensor, table: Tensor) -> bool:
        return table.shape[0] > 0 and x.numel() > 0
