"""FullCoef JacobiConv, from the paper's appendix J."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch_geometric.nn import Linear

from jacobiconv_fast._compat.modules import is_plain
from jacobiconv_fast._utils.checks import check_steps
from jacobiconv_fast.bases import check_basis, pcd
from jacobiconv_fast.graph.inputs import Adjacency
from jacobiconv_fast.nn.base import to_adjacency_eigenvalues
from jacobiconv_fast.nn.jacobi import JacobiConv
from jacobiconv_fast.nn.jacobi_terms import JacobiTerms
from jacobiconv_fast.ops.high_order import MAX_LOW_ORDER


class JacobiSum(JacobiTerms):
    """z = Σ_k gamma_1 ⋯ gamma_k · P_k^(a,b)(Â) x_k, for x_0 to x_K side by side in `x`."""

    def forward(
        self, x: Tensor, edge_index: Adjacency, edge_weight: Tensor | None = None
    ) -> Tensor:
        operator = self.get_operator(x, edge_index, edge_weight)
        xs = x.unflatten(-1, (self.K + 1, x.shape[-1] // (self.K + 1)))
        gamma = pcd.compute_factors(check_steps("theta", self.theta, x, self.K), self.gamma_max)
        expansion = check_basis(self.basis, xs.shape[-1]).get_expansion(self.K, x.device)
        if self.K > MAX_LOW_ORDER:  # gamma_1 ⋯ gamma_k alone may be outside the range of x's dtype.
            return operator.sum(xs, expansion, gamma)
        return operator.sum(xs * pcd.compute_scales(gamma).to(x.dtype), expansion)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(K={self.K}, basis={self.basis})"


class FullCoefConv(JacobiConv):
    """z = Σ_k gamma_1 ⋯ gamma_k · P_k^(a,b)(Â) (x W_k + b_k): a filter for each pair of channels.

    It takes the arguments of `JacobiConv`, except `shared_filter`. `lin` holds W_0 to W_K one after
    another, so its weight is `[(K+1) · out_channels, in_channels]`, and there is no `beta`. With
    `init="identity"`, W_k and b_k start at zero for k > 0.
    """

    def _create_children(
        self, bias: bool, K: int, a: float, b: float, **kwargs: Any
    ) -> tuple[Linear, Any]:
        prop = JacobiSum(None, K, a, b, **kwargs)
        lin = Linear(self.in_channels, (K + 1) * self.out_channels, bias=bias)
        self._apply_init(lin, prop.init)
        return lin, prop

    @torch.no_grad()
    def _apply_init(self, lin: Linear, init: str) -> None:
        if init == "identity" and not any(map(is_lazy, lin.parameters(recurse=False))):
            for parameter in (lin.weight, lin.bias):
                if parameter is not None:
                    parameter[self.out_channels :] = 0

    def _materialize_lin(self, x: Tensor) -> None:
        """Give a lazy `lin` its size now, so that `init` applies before its first product."""
        if self.in_channels <= 0 and any(map(is_lazy, self.lin.parameters(recurse=False))):
            self.lin.initialize_parameters(self.lin, (x,))
            self._apply_init(self.lin, self.prop.init)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._apply_init(self.lin, self.prop.init)

    def forward(
        self, x: Tensor, edge_index: Adjacency, edge_weight: Tensor | None = None
    ) -> Tensor:
        if isinstance(x, Tensor):
            self._materialize_lin(x)
        return super().forward(x, edge_index, edge_weight)

    def _project_terms(self, features: Tensor, ones: Tensor) -> Tensor:
        self._materialize_lin(features)
        lin, blocks = self.lin, (self.prop.K + 1, self.out_channels)
        if not is_plain(lin):  # It applies every W_j to each term k, and j = k is needed.
            products: Tensor = super()._project_terms(features, ones).unflatten(-1, blocks)
            return products.diagonal(0, -3, -2).mT
        hidden = torch.einsum("...ki,koi->...ko", features, lin.weight.unflatten(0, blocks))
        return hidden if lin.bias is None else hidden.addcmul(ones, lin.bias.view(blocks))

    def frequency_response(self, lam: Tensor) -> Tensor:
        """The gain from each input to each output: `[len(lam), in_channels, out_channels]`."""
        prop, weight = self.prop, self.lin.weight
        z = to_adjacency_eigenvalues(lam, weight.device)
        terms = prop.basis.evaluate(z, prop.K)
        terms = terms if terms.dim() > z.dim() + 1 else terms[..., None]
        terms = terms * pcd.compute_scales(prop.theta, prop.gamma_max)
        weights = weight.to(z.dtype).unflatten(0, (prop.K + 1, self.out_channels))
        return torch.einsum("...ko,koi->...io", terms, weights).to(weight.dtype)
