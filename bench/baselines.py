"""The filter without a fused kernel. docs/benchmarks.md describes each baseline."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import spmm

from jacobiconv_fast.bases import Jacobi

# out = beta * out + alpha * (matrix @ x), in place
Product = Callable[[Tensor, Tensor, Tensor, float, float], Tensor]
PRODUCTS: dict[str, Product] = {
    "addmm": lambda out, matrix, x, beta, alpha: out.addmm_(matrix, x, beta=beta, alpha=alpha),
    "reduce": lambda out, matrix, x, beta, alpha: out.mul_(beta).add_(
        torch.sparse.mm(matrix, x, "sum"), alpha=alpha
    ),
}


def to_csr(edge_index: Tensor, values: Tensor, num_nodes: int) -> Tensor:
    """`adj_t` with the int32 indices that MKL and cuSPARSE take without a copy."""
    size = num_nodes, num_nodes
    csr = torch.sparse_coo_tensor(edge_index.flip(0), values, size).to_sparse_csr()
    crow, col = csr.crow_indices().int(), csr.col_indices().int()
    return torch.sparse_csr_tensor(crow, col, csr.values(), size)


def normalize_adjacency(
    edge_index: Tensor, weight: Tensor | None, num_nodes: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Â and its transpose, which are one tensor if they are equal."""
    edge_index, values = gcn_norm(edge_index, weight, num_nodes, add_self_loops=False, dtype=dtype)
    matrix, transpose = (to_csr(e, values, num_nodes) for e in (edge_index, edge_index.flip(0)))
    accessors = (Tensor.crow_indices, Tensor.col_indices, Tensor.values)
    is_symmetric = all(torch.equal(accessor(matrix), accessor(transpose)) for accessor in accessors)
    return matrix, matrix if is_symmetric else transpose


class _Cumprod(torch.autograd.Function):
    """Requires nonzero factors. PyTorch's backward pass synchronizes a GPU to check for zeros."""

    @staticmethod
    def forward(ctx: Any, factors: Tensor) -> Tensor:
        ctx.save_for_backward(factors, products := factors.cumprod(0))
        return products

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        factors, products = ctx.saved_tensors
        return (grad * products).flip(0).cumsum(0).flip(0) / factors


class TensorJacobi(torch.nn.Module):
    """The parameters of `JacobiProp`, on a matrix and a transpose that were prepared once."""

    def __init__(
        self,
        matrices: tuple[Tensor, Tensor],
        channels: int,
        K: int = 10,
        a: float = 1.0,
        b: float = 1.0,
        gamma_max: float = 1.0,
    ) -> None:
        super().__init__()
        self.matrix, self.transpose = matrices
        self.table = Jacobi(a, b).table(K).tolist()
        self.gamma_max = gamma_max
        self.beta = Parameter(torch.ones(K + 1, channels))
        self.theta = Parameter(torch.full((K,), min(1 / gamma_max, 1.0)))

    def compute_alpha(self) -> Tensor:
        gamma = torch.nn.functional.pad(self.gamma_max * self.theta.tanh(), (1, 0), value=1.0)
        return self.beta * (_Cumprod.apply(gamma) if gamma.is_cuda else gamma.cumprod(0))[:, None]


class _Clenshaw(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, alpha: Tensor, layer: "Unfused") -> Tensor:
        ctx.save_for_backward(x, alpha)
        ctx.layer, rows = layer, alpha.unbind()
        total, previous, previous_u = x * rows[-1], torch.zeros_like(x), 0.0
        for k in reversed(range(len(layer.table))):
            s, t, u = layer.table[k]
            layer.product(previous, layer.matrix, total, -previous_u, s).addcmul_(x, rows[k])
            total, previous, previous_u = previous.add_(total, alpha=t) if t else previous, total, u
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        (x, alpha), layer = ctx.saved_tensors, ctx.layer
        rows, dots = alpha.unbind(), torch.empty_like(alpha)
        term, previous, scratch = grad.clone(), torch.zeros_like(x), torch.empty_like(x)
        grad_x = term * rows[0]
        torch.sum(torch.mul(term, x, out=scratch), 0, out=dots[0])
        for k, (s, t, u) in enumerate(layer.table, 1):
            layer.product(previous, layer.transpose, term, -u, s)
            term, previous = previous.add_(term, alpha=t) if t else previous, term
            grad_x.addcmul_(term, rows[k])
            torch.sum(torch.mul(term, x, out=scratch), 0, out=dots[k])
        return grad_x, dots, None


class Unfused(TensorJacobi):
    """The vendor's product in place, Clenshaw forward, and a hand-written backward pass."""

    def __init__(self, *arguments: Any, product: str = "addmm", **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.product = PRODUCTS[product]

    def forward(self, x: Tensor) -> Tensor:
        return _Clenshaw.apply(x, self.compute_alpha(), self)


class SparseProduct(torch.autograd.Function):
    """matrix @ x, with a transpose that was prepared once."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, transpose: Tensor) -> Tensor:
        ctx.transpose = transpose
        return matrix @ x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose @ grad.contiguous(), None, None


class Plain(TensorJacobi):
    """K sparse products under autograd, stacked and summed."""

    def forward(self, x: Tensor) -> Tensor:
        terms = [x]
        for s, t, u in self.table:
            term = s * SparseProduct.apply(terms[-1], self.matrix, self.transpose) + t * terms[-1]
            terms.append(term - u * terms[-2] if len(terms) > 1 else term)
        return (torch.stack(terms) * self.compute_alpha()[:, None]).sum(0)


class _Propagation(MessagePassing):
    """PyG's message passing on a normalised edge list, or on a sparse `adj_t`."""

    def __init__(self, K: int) -> None:
        super().__init__(aggr="add")
        self.K = K
        self.temp = Parameter(torch.ones(K + 1))

    def matmul(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None) -> Tensor:
        # propagate_type: (x: Tensor, edge_weight: Tensor | None)
        return self.propagate(edge_index, x=x, edge_weight=edge_weight)

    def message(self, x_j: Tensor, edge_weight: Tensor) -> Tensor:
        return edge_weight.view(-1, 1) * x_j

    def message_and_aggregate(self, adj_t: Tensor, x: Tensor) -> Tensor:
        return spmm(adj_t, x, reduce="sum")


class GPRGNN(_Propagation):
    """Σ_k temp[k] Â^k x (Chien et al., 2021). Takes Â with its self-loops."""

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        z = self.temp[0] * x
        for k in range(1, self.K + 1):
            x = self.matmul(x, edge_index, edge_weight)
            z = z + self.temp[k] * x
        return z


class BernNet(_Propagation):
    """Σ_k relu(temp[k]) C(K, k) 2^-K L^k (2I - L)^(K-k) x (He et al., 2021). Takes Â = I - L."""

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        low_pass_terms = [x]
        for _ in range(self.K):
            low_pass_terms.append(
                low_pass_terms[-1] + self.matmul(low_pass_terms[-1], edge_index, edge_weight)
            )
        z, weights = torch.zeros_like(x), self.temp.relu()
        for k, term in enumerate(reversed(low_pass_terms)):
            for _ in range(k):
                term = term - self.matmul(term, edge_index, edge_weight)
            z = z + math.comb(self.K, k) / 2**self.K * weights[k] * term
        return z
