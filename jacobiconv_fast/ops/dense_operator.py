"""Â as a dense matrix, whose recurrence runs as K dense products."""

import math

from torch import Tensor

from jacobiconv_fast._compat.tracing import needs_grad
from jacobiconv_fast._utils.modes import (
    get_compute_dtype,
    is_readable,
)
from jacobiconv_fast.bases import Expansion, pcd
from jacobiconv_fast.bases.recurrence import MatmulFn
from jacobiconv_fast.graph import Convention
from jacobiconv_fast.graph.dense import normalize_dense_matrix
from jacobiconv_fast.ops import dense
from jacobiconv_fast.ops.dispatch import Handle
from jacobiconv_fast.ops.high_order import (
    needs_guard,
)
from jacobiconv_fast.ops.linear_operator import LinearOperator
from jacobiconv_fast.ops.plans import FilterSpec


class DenseOperator(LinearOperator):
    """A dense `[N, N]` or `[B, N, N]` adjacency, which is normalised in the signal's dtype."""

    def __init__(self, adjacency: Tensor, convention: Convention) -> None:
        super().__init__(None, convention.normalization is not None)
        self.adjacency, self.convention = adjacency, convention
        self.batch_shape = tuple(adjacency.shape[:-2])
        self.has_learnt_values = needs_grad(adjacency)
        self._matrix: Tensor | None = None

    def get_matrix(self, x: Tensor) -> Tensor:
        """Â in the dtype that `x` is filtered in."""
        dtype = get_compute_dtype(x)
        if self._matrix is None or self._matrix.dtype != dtype:
            self._matrix = normalize_dense_matrix(self.adjacency.to(dtype), self.convention)
        return self._matrix

    def multiply(self, x: Tensor) -> Tensor:
        return dense.multiply(self.get_matrix(x), x)

    def _filter_table(
        self, x: Tensor, spec: FilterSpec, coefficients: Tensor, gamma: Tensor | None
    ) -> Tensor:
        if gamma is not None:
            coefficients = pcd.scale_coefficients(coefficients, gamma, spec.gamma_max)
        return dense.filter_signal(self.get_matrix(x), x, spec.expansion.table, coefficients)

    def _stack_table(self, x: Tensor, table: Tensor, gamma: Tensor | None) -> Tensor:
        return dense.stack_terms(self.get_matrix(x), x, table, gamma)

    def _sum_table(self, xs: Tensor, table: Tensor, gamma: Tensor | None) -> Tensor:
        return dense.sum_terms(self.get_matrix(xs), xs, table, gamma)

    def _needs_guard(self, expansion: Expansion) -> bool:
        if not super()._needs_guard(expansion):
            return False
        matrix = self.adjacency.detach()
        if needs_guard(None, expansion, True) or self.convention.adds_loops:
            return True
        # A matrix that the caller has normalised by rows, as softmax does, grows no more than "rw".
        return not (matrix.is_cpu and is_readable(matrix) and (matrix.abs().sum(-1) < 1.001).all())

    def _get_growth_probe(self, num_nodes: int) -> tuple[Handle | MatmulFn, int]:
        shape = self.adjacency.shape[:-1]  # A batch is measured as one block-diagonal matrix.
        return lambda y: self.multiply(y.unflatten(0, shape)).flatten(0, -2), math.prod(shape)
