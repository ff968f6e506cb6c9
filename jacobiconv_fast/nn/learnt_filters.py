"""The layers of GPR-GNN, BernNet and ChebNetII, with their authors' names for the arguments."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Parameter

from jacobiconv_fast._utils.checks import check_steps
from jacobiconv_fast._utils.limits import MAX_K, check_count
from jacobiconv_fast.bases import Basis, Bernstein, ChebyshevInterpolation, Monomial
from jacobiconv_fast.graph import Convention
from jacobiconv_fast.graph.convention import LAPLACIAN_CONVENTION
from jacobiconv_fast.graph.inputs import Adjacency
from jacobiconv_fast.nn.base import (
    FilterLayer,
    WeightedMessages,
    get_gcn_loop_rule,
    to_adjacency_eigenvalues,
)
from jacobiconv_fast.nn.filter_record import RecordedFilter, describe_basis
from jacobiconv_fast.nn.powers import compute_pagerank_weights
from jacobiconv_fast.ops.plans import FilterSpec


class _LearntFilter(WeightedMessages, RecordedFilter, FilterLayer):
    """Σ_k weights[k] · P_k(Â) x, with one filter for all channels, learnt in `temp`."""

    basis: ClassVar[Basis]
    rectify: ClassVar[bool] = True  # The weights are relu(temp), or else temp.

    def __init__(self, K: int) -> None:
        super().__init__(aggr="add")
        self.K = check_count("K", K, MAX_K)
        self.temp = Parameter(torch.empty(K + 1))

    def compute_initial_values(self) -> Tensor:
        """What `temp` starts at."""
        return torch.ones(self.K + 1)

    def get_convention(self, edge_index: Adjacency) -> Convention:
        return LAPLACIAN_CONVENTION

    def get_filter_settings(self) -> dict[str, Any]:
        return describe_basis(self.basis)  # It also determines the operator.

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.temp.copy_(self.compute_initial_values())

    def forward(
        self, x: Tensor, edge_index: Adjacency, edge_weight: Tensor | None = None
    ) -> Tensor:
        key = type(self), self.K
        temp = self.get_registries()[0].get("temp")
        z = self.run_cached_plan(edge_index, edge_weight, key, x, temp)
        if z is not None:
            return z
        operator = self.get_operator(x, edge_index, edge_weight)
        temp = check_steps("temp", self.temp, x, self.K + 1)
        spec = FilterSpec(self.basis.get_expansion(self.K, x.device), rectify=self.rectify)
        return operator.filter(x, spec, temp, key=key)

    def frequency_response(self, lam: Tensor) -> Tensor:
        """The gain at the Laplacian's eigenvalues `lam`, as `[len(lam), 1]`."""
        z = to_adjacency_eigenvalues(lam, self.temp.device)
        weights = self.temp.relu() if self.rectify else self.temp
        return (self.basis.evaluate(z, self.K) @ weights.to(z.dtype)[:, None]).to(self.temp)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(K={self.K})"


class GPRProp(_LearntFilter):
    """Σ_k temp[k] Â^k x, where Â has self-loops (Chien et al., 2021).

    Args:
        Init: what `temp` starts at. `"PPR"`: alpha (1 - alpha)^k, the last (1 - alpha)^K.
            `"NPPR"`: alpha^k, and `"Random"`: uniform about 0, both scaled to absolute sum 1.
            `"SGC"`: a one at index alpha. `"WS"`: `Gamma`.
    """

    basis = Monomial()
    rectify = False

    def __init__(
        self,
        K: int,
        alpha: float,
        Init: str = "PPR",
        Gamma: Sequence[float] | Tensor | None = None,
    ) -> None:
        super().__init__(K)
        if Init not in ("PPR", "NPPR", "Random", "SGC", "WS"):
            raise ValueError(f'Init must be "PPR", "NPPR", "Random", "SGC" or "WS", not {Init!r}')
        if Init == "SGC" and alpha not in range(K + 1):
            raise ValueError(f'with Init="SGC", alpha must be an index from 0 to {K}, not {alpha}')
        start = None if Gamma is None else torch.as_tensor(Gamma, dtype=torch.float64, device="cpu")
        if Init == "WS" and (start is None or start.shape != (K + 1,)):
            raise ValueError(f'with Init="WS", Gamma must have K+1 = {K + 1} values, not {Gamma}')
        self.alpha, self.Init = alpha, Init
        self.Gamma = None if start is None else start.tolist()
        self.reset_parameters()

    def compute_initial_values(self) -> Tensor:
        k = torch.arange(self.K + 1, dtype=torch.float64, device="cpu")
        if self.Init == "PPR":
            return compute_pagerank_weights(self.K, self.alpha, k.device)
        if self.Init == "SGC":
            return k == self.alpha
        if self.Init == "WS":
            return k.new_tensor(self.Gamma)
        values = self.alpha**k if self.Init == "NPPR" else torch.empty_like(k).uniform_(-1, 1)
        return values / values.abs().sum()

    def get_convention(self, edge_index: Adjacency) -> Convention:
        return Convention("sym", get_gcn_loop_rule(edge_index))


class BernProp(_LearntFilter):
    """Σ_k relu(temp[k]) C(K, k) 2^-K (2I - L)^(K-k) L^k x in K products (He et al., 2021)."""

    basis = Bernstein()

    def __init__(self, K: int) -> None:
        super().__init__(K)
        self.reset_parameters()


class ChebIIProp(_LearntFilter):
    """p(L - I) x, where p(x_j) = relu(temp[j]) at x_j = cos((K - j + 1/2) pi / (K + 1)).

    From He et al., 2022. `temp` starts at ones, or at x_j² with `Init`.
    """

    basis = ChebyshevInterpolation()  # L - I is -Â, and -x_j is this basis's z_j.

    def __init__(self, K: int, Init: bool = False) -> None:
        super().__init__(K)
        self.Init = Init
        self.reset_parameters()

    def compute_initial_values(self) -> Tensor:
        if not self.Init:
            return super().compute_initial_values()
        j = torch.arange(self.K + 1, dtype=torch.float64, device="cpu")
        return ((j + 0.5) * (math.pi / (self.K + 1))).cos().square()
