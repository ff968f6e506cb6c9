"""PageRank probabilities, by iterative refinement on the filter kernel.

With d = 1 - alpha and Â = A D⁻¹, the result is y / Σy for the solution of (I - d Â) y = p; that
scaling returns the mass of dangling nodes to p. A y with the residual r gives an L1 error of at
most 2 ‖r‖₁ / (alpha Σy). Each round computes r in float64, and adds Σ_k (d Â)^k r in float32.
"""

import math

import torch
from torch import Tensor

from jacobiconv_fast._compat.tracing import is_eager
from jacobiconv_fast._utils.modes import get_widest_dtype
from jacobiconv_fast.bases import Monomial
from jacobiconv_fast.graph import Graph
from jacobiconv_fast.graph.convention import create_default_convention
from jacobiconv_fast.graph.inputs import Adjacency, read_edges
from jacobiconv_fast.ops.linear_operator import LinearOperator
from jacobiconv_fast.ops.plans import FilterSpec
from jacobiconv_fast.ops.selection import select_operator

_CONVENTION = create_default_convention("col")
_FIRST_STEPS = 16  # enough for a graph that mixes fast
_MAX_STEPS = 32  # Above this, a filter takes the precautions of `ops.high_order`.
_MIN_FLOAT32_TOLERANCE = 5e-7  # Rounding a result to float32 moves it by up to 6e-8.


@torch.no_grad()
def compute_pagerank(
    edge_index: Adjacency,
    personalization: Tensor,
    alpha: float = 0.15,
    tolerance: float = 1e-6,
    edge_weight: Tensor | None = None,
) -> Tensor:
    """The stationary probabilities of a walk that restarts with probability `alpha`.

    `personalization` is `[N]`, or `[N, C]` for C queries, and each column is scaled to sum to 1.
    The walk also restarts at a node with no outgoing edge. Each column of the result is within
    `tolerance` of the exact one in the L1 norm.
    """
    if not 0 < alpha <= 1:
        raise ValueError(f"alpha must be above 0 and at most 1, not {alpha}")
    if not 0 < tolerance < math.inf:
        raise ValueError(f"tolerance must be positive and finite, not {tolerance}")
    if not is_eager():
        raise RuntimeError(
            "compute_pagerank reads its residuals, and cannot be traced or transformed;"
            " call it beforehand"
        )
    restart = _normalize_queries(personalization)
    _check_graph(edge_index, edge_weight, len(restart))
    operator = select_operator(edge_index, edge_weight, _CONVENTION, len(restart), restart.device)
    dtype = restart.dtype
    if personalization.dtype != torch.float64 and tolerance >= _MIN_FLOAT32_TOLERANCE:
        dtype = torch.float32
    margin = min(torch.finfo(dtype).eps, tolerance / 2)  # for the rounding of the result
    x = _solve(operator, restart, alpha, tolerance - margin) if restart.numel() else restart
    return x.to(dtype).view(personalization.shape)


def _normalize_queries(personalization: Tensor) -> Tensor:
    """`personalization` as `[N, C]` probabilities in float64."""
    if not isinstance(personalization, Tensor):
        raise TypeError(f"personalization must be a tensor, not {type(personalization).__name__}")
    if personalization.is_complex() or personalization.layout != torch.strided:
        raise TypeError(f"personalization must be dense and real, not {personalization.type()}")
    if personalization.dim() not in (1, 2):
        raise ValueError(
            f"personalization must have shape [N] or [N, C], not {list(personalization.shape)}"
        )
    queries = personalization if personalization.dim() == 2 else personalization[:, None]
    dtype = get_widest_dtype(queries.device)
    queries = queries.to(dtype, copy=True, memory_format=torch.contiguous_format)
    if not queries.numel():
        return queries
    sums = queries.sum(0)
    if not (queries.amin() >= 0 and sums.amin() > 0 and sums.amax() < math.inf):
        is_valid = (queries >= 0).all(0) & (sums > 0) & sums.isfinite()
        raise ValueError(
            "personalization must be finite and non-negative with a positive sum in each column,"
            f" but column {int(is_valid.logical_not().nonzero()[0])} is not"
        )
    return queries.mul_(sums.reciprocal_())


def _check_graph(edge_index: Adjacency, edge_weight: Tensor | None, num_nodes: int) -> None:
    if isinstance(edge_index, Graph):
        if not edge_index.convention.has_same_normalization(_CONVENTION):
            raise ValueError(
                f"edge_index is a Graph prepared as {edge_index.convention}, but a random walk"
                ' needs columns that sum to 1; build it with normalization="col"'
            )
        edges = edge_index.get_edges()
    else:
        edges = read_edges(edge_index, edge_weight, num_nodes)
    if edges.shape not in (None, (num_nodes, num_nodes)):
        raise ValueError(
            f"personalization has {num_nodes} rows, but the graph has shape {edges.shape};"
            " it needs a row for each node"
        )
    weight = edges.weight
    if weight is not None and weight.is_signed() and weight.numel() and weight.amin() < 0:
        raise ValueError(
            f"edge_weight must be non-negative, but edge {int(weight.argmin())} has"
            f" {weight.amin().item():g}"
        )


def _solve(operator: LinearOperator, restart: Tensor, alpha: float, tolerance: float) -> Tensor:
    damping, steps = 1 - alpha, _FIRST_STEPS
    # The last coefficient stands for all later terms, which makes this round a power iteration.
    series = [damping**k for k in range(steps)] + [damping**steps / alpha]
    y, last_error, last_norm = _apply_polynomial(operator, restart, series), 2.0, math.inf
    while True:
        residual = _apply_polynomial(operator, y, [-1.0, damping]).add_(restart).float()
        norms, sums = residual.abs().sum(0), y.sum(0)
        error, norm = 2 / alpha * (norms / sums.abs()).amax().item(), norms.amax().item()
        if error <= tolerance:
            return y.mul_(sums.reciprocal_()).clamp_(min=0)
        if not norm < last_norm:  # In exact arithmetic each step shrinks it by `damping`.
            raise ValueError(
                f"rounding in {y.dtype} keeps the error bound at {error:.1e} for alpha = {alpha};"
                " increase tolerance"
            )
        rate = max(min((error / last_error) ** (1 / steps), damping), 1e-3)
        steps = min(math.ceil(1.1 * math.log(tolerance / error) / math.log(rate)) + 1, _MAX_STEPS)
        y += _apply_polynomial(operator, residual, [damping**k for k in range(steps)])
        last_error, last_norm = error, norm


def _apply_polynomial(operator: LinearOperator, x: Tensor, coefficients: list[float]) -> Tensor:
    """Σ_k coefficients[k] Â^k x."""
    spec = FilterSpec(Monomial().get_expansion(len(coefficients) - 1, x.device))
    return operator.filter(x, spec, x.new_tensor(coefficients), key=None)
