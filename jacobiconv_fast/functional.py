"""Polynomial filters as functions.

`x` is `[..., N, C]`. `graph` is a `Graph`, anything that `Graph` takes as its first argument, or a
dense `[B, N, N]`. `edge_weight` and `normalization` are those of `Graph`, and no loops are added.
`normalization="auto"` is a `Graph`'s own, and otherwise `"sym"`. `gamma` is `[K]` or `[K, C]`, and
gives the paper's PCD scaling g_k = gamma[0] ... gamma[k-1].
Results have the dtype of `x`.
"""

from typing import Any

from torch import Tensor

from jacobiconv_fast._compat.tracing import is_eager, needs_grad
from jacobiconv_fast._utils.checks import check_signal, check_steps
from jacobiconv_fast._utils.limits import MAX_K, check_count
from jacobiconv_fast.bases import Basis, Expansion, check_basis
from jacobiconv_fast.graph import Graph
from jacobiconv_fast.graph.convention import create_default_convention
from jacobiconv_fast.graph.inputs import Adjacency
from jacobiconv_fast.ops.learnt_basis import filter_with_basis
from jacobiconv_fast.ops.linear_operator import LinearOperator
from jacobiconv_fast.ops.plans import FilterSpec
from jacobiconv_fast.ops.selection import select_operator
from jacobiconv_fast.ops.term_storage import Destination, check_index, store_terms

__all__ = ["poly_filter", "poly_stack", "poly_sum"]

_DEFAULT = create_default_convention()


def poly_filter(
    x: Tensor,
    graph: Adjacency,
    coefficients: Tensor,
    basis: Basis,
    gamma: Tensor | None = None,
    *,
    edge_weight: Tensor | None = None,
    normalization: str | None = "auto",
) -> Tensor:
    """Σ_k coefficients[k] · g_k · P_k(Â) x, with the shape of `x`.

    Args:
        x: the signal, `[..., N, C]`.
        graph: the edges or the matrix that give Â.
        coefficients: `[K+1]`, or `[K+1, C]` for a filter in each channel.
        basis: the polynomials P_k.
        gamma: `[K]` or `[K, C]`, whose cumulative products are g_1 to g_K. By default all ones.
        edge_weight: `[E]`, for an edge list.
        normalization: `"auto"`, or a value that `Graph` takes.
    """
    check_signal("x", x)
    coefficients = check_steps("coefficients", coefficients, x)
    K = coefficients.shape[0] - 1
    gamma = _check_basis_and_gamma(x, K, basis, gamma)
    operator = _select_operator(x, x.shape[-2], graph, edge_weight, normalization)
    parameters = (coefficients,) if gamma is None else (coefficients, gamma)
    if basis.get_tensors():
        return filter_with_basis(operator, x, basis, coefficients, gamma)
    spec = FilterSpec(basis.get_expansion(K, x.device))
    return operator.filter(x, spec, *parameters, key=(basis, K, len(parameters)))


def poly_stack(
    x: Tensor,
    graph: Adjacency,
    K: int,
    basis: Basis,
    gamma: Tensor | None = None,
    *,
    edge_weight: Tensor | None = None,
    normalization: str | None = "auto",
    index: Tensor | None = None,
    out: Destination | None = None,
) -> Tensor | Any:
    """The terms g_k · P_k(Â) x for k = 0 to K, as `[..., N, K+1, C]`.

    Args:
        index: the nodes whose rows to keep, as numbers or as a mask.
        out: a tensor or a NumPy array to fill a few channels at a time, and to return. Given a
            path, the terms go to that `.npy` file, which is returned as a read-only memmap.
    """
    check_signal("x", x)
    expansion, gamma = _expand_basis(x, K, basis, gamma)
    operator = _select_operator(x, x.shape[-2], graph, edge_weight, normalization)
    if index is None and out is None:
        return operator.stack(x, expansion, gamma)
    index = check_index(index, x.shape[-2], x.device)
    has_grad = operator.has_learnt_values or any(map(needs_grad, (x, gamma, expansion.change)))
    if out is None and index is not None and (has_grad or not is_eager()):
        return operator.stack(x, expansion, gamma).index_select(-3, index)
    if has_grad:
        raise ValueError(
            "out cannot record gradients, but an input requires them; omit out, or call poly_stack"
            " under torch.no_grad()"
        )
    return store_terms(operator, x, expansion, gamma, index, out)


def poly_sum(
    xs: Tensor,
    graph: Adjacency,
    basis: Basis,
    gamma: Tensor | None = None,
    *,
    edge_weight: Tensor | None = None,
    normalization: str | None = "auto",
) -> Tensor:
    """Σ_k g_k · P_k(Â) xs[..., k, :], for `xs` of shape `[..., N, K+1, C]`."""
    check_signal("xs", xs, ("N", "K+1", "C"))
    expansion, gamma = _expand_basis(xs, xs.shape[-2] - 1, basis, gamma)
    operator = _select_operator(xs, xs.shape[-3], graph, edge_weight, normalization)
    return operator.sum(xs, expansion, gamma)


def _expand_basis(
    x: Tensor, K: int, basis: Basis, gamma: Tensor | None
) -> tuple[Expansion, Tensor | None]:
    gamma = _check_basis_and_gamma(x, K, basis, gamma)
    return basis.get_expansion(int(K), x.device), gamma


def _check_basis_and_gamma(x: Tensor, K: int, basis: Basis, gamma: Tensor | None) -> Tensor | None:
    check_count("K", K, MAX_K)
    check_basis(basis, x.shape[-1])
    return None if gamma is None else check_steps("gamma", gamma, x, K)


def _select_operator(
    x: Tensor,
    num_nodes: int,
    graph: Adjacency,
    edge_weight: Tensor | None,
    normalization: str | None,
) -> LinearOperator:
    convention = _DEFAULT
    if normalization != "auto":
        convention = create_default_convention(normalization)
        if isinstance(graph, Graph) and not any(
            convention.has_same_normalization(own)
            for own in (graph.convention, graph.get_original_convention())
        ):
            raise ValueError(
                f"normalization is {normalization!r}, but graph is a Graph prepared as"
                f" {graph.convention}; omit normalization, or pass it when building the Graph"
            )
    return select_operator(graph, edge_weight, convention, num_nodes, x.device)
