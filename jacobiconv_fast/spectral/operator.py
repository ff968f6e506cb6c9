"""Â for analysis, checked to be symmetric with its eigenvalues in [-1, 1]."""

from typing import NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from jacobiconv_fast._native.abi import FILTER_BACKWARD, PRODUCT, STACK
from jacobiconv_fast.bases import Chebyshev
from jacobiconv_fast.graph import Convention, Graph, Matrix
from jacobiconv_fast.graph.inputs import Adjacency, is_dense_matrix
from jacobiconv_fast.ops.dispatch import DispatchContext
from jacobiconv_fast.ops.selection import select_operator

# A row and its column may differ by this fraction of their norm, which lets float32 weights pass.
_ASYMMETRY = 1e-5
# With fewer, one row in a million would sometimes have probes that nearly cancel.
_PROBE_COUNT = 8
# T_k is at most 1 on [-1, 1], and T_128 is 150 at 1.001 and 4e7 at 1.01.
_RANGE_DEGREE = 128

_validated: WeakSet[Matrix] = WeakSet()  # a Matrix never changes, so it is checked once


class SymmetricOperator(NamedTuple):
    """The kernels that the analysis uses, with no autograd. Signals are float64."""

    context: DispatchContext

    def multiply(self, x: Tensor, transposed: bool = False) -> Tensor:
        """Â x."""
        return self.context.launch(transposed, PRODUCT, x)[0]

    def compute_terms(self, x: Tensor, K: int) -> Tensor:
        """T_0(Â) x to T_K(Â) x, as `[..., N, K+1, C]`."""
        return self.context.launch(False, STACK, x, _get_table(K, x))[0]

    def compute_moments(self, x: Tensor, count: int) -> Tensor:
        """xᵀ T_k(Â) x for k < `count`, as `[count, C]`, with batches added up."""
        # They are the gradient of xᵀ filter(x) in the coefficients: one launch, and O(N·C) memory.
        params = FILTER_BACKWARD, x, _get_table(count - 1, x), x.new_zeros(count, x.shape[-1])
        dots: Tensor = self.context.launch(False, *params, None, None, x)[1]
        return dots


@torch.no_grad()
def prepare_operator(x: Tensor, graph: Adjacency) -> SymmetricOperator:
    """Â for the signal `x`, from whatever `poly_filter` takes as its graph."""
    graph = Graph(graph.detach()) if is_dense_matrix(graph) else graph
    handle = select_operator(graph, None, Convention(), x.shape[-2], x.device).handle
    if not isinstance(handle, DispatchContext):
        raise RuntimeError(
            "the spectral tools read the graph's values, and cannot be traced or transformed;"
            " call fit_filter beforehand, and poly_filter here"
        )
    operator, matrix = SymmetricOperator(handle), handle.matrix
    if matrix not in _validated and len(matrix.pattern.rows):
        if not matrix.is_symmetric:
            _check_symmetry(operator, x)
        # Normalised weights that are not negative are similar to a random walk, which is in range.
        is_raw = isinstance(graph, Graph) and graph.convention.normalization is None
        if is_raw or (matrix.values is not None and matrix.values.min() < 0):
            _check_spectral_radius(operator, _create_probes(x, 1))
        _validated.add(matrix)
    return operator


def _get_table(K: int, x: Tensor) -> Tensor:
    return Chebyshev().get_expansion(K, x.device).table


def _create_probes(x: Tensor, count: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    probes = torch.randn(x.shape[-2], count, generator=generator, device="cpu")
    return probes.to(x.device, torch.float64)


def _check_symmetry(operator: SymmetricOperator, x: Tensor) -> None:
    # For random V, it suffices that Vᵀ Â V is symmetric to rounding, which needs no transpose.
    products = operator.multiply(probes := _create_probes(x, 4))
    if ((forms := probes.T @ products) - forms.T).norm() <= 1e-12 * products.norm():
        return
    # Otherwise compare Â V with Âᵀ V by rows, where one wrong edge outweighs rounding.
    probes = _create_probes(x, _PROBE_COUNT)
    forward = operator.multiply(probes)
    differences = operator.multiply(probes, transposed=True).sub_(forward).norm(dim=1)
    norms = forward.norm(dim=1)
    # The second term allows for duplicate edges whose weights cancel.
    differs = differences > _ASYMMETRY * norms + 1e-14 * norms.max()
    if differs.any():
        raise ValueError(
            "graph must be a symmetric operator, but the row and the column of node"
            f" {int(differs.nonzero()[0])} differ; list each edge both ways with one weight"
            ' (torch_geometric.utils.to_undirected), and normalise with "sym"'
        )


def _check_spectral_radius(operator: SymmetricOperator, probe: Tensor) -> None:
    moments = operator.compute_moments(probe, _RANGE_DEGREE + 1)
    # The margin is for weights that were normalised in float32.
    if not (moments.abs() <= 1.01 * moments[0]).all():
        raise ValueError(
            "graph has eigenvalues outside [-1, 1], so its frequencies are not in [0, 2];"
            ' make the weights non-negative, and normalise with "sym"'
        )
