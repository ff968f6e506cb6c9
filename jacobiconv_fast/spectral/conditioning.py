"""The Hessian of equation 6, which is the Gram matrix of the terms P_k(Â) x, in every basis."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from jacobiconv_fast._utils.limits import check_count
from jacobiconv_fast.bases import Basis, Jacobi, check_basis
from jacobiconv_fast.graph.inputs import Adjacency
from jacobiconv_fast.spectral.chebyshev import expand_in_chebyshev
from jacobiconv_fast.spectral.operator import SymmetricOperator, prepare_operator
from jacobiconv_fast.spectral.signals import check_energy, check_features, split_channels

MAX_ANALYSIS_K = 128
_MAX_CONDITION = 1e14

# A Gram matrix from moments is good to about 1e-15 of its norm, so to six digits at this condition.
_MAX_MOMENTS_CONDITION = 1e9
# Terms this close to dependent are so within rounding: the channel has at most K frequencies.
_RANK_TOLERANCE = 1e-13

_SEARCH_RANGE = math.log(1e-3), math.log(101)  # of log(1 + a) and log(1 + b)
_GRID_SIZE = 11
_MIN_STEP = 0.01


class Hessian:
    """The Hessian of a filter's squared error, H[j, k] = (P_j(Â) x)ᵀ P_k(Â) x, for any basis P.

    It takes one pass over the graph, after which a basis is evaluated in small dense arithmetic.
    Each channel of `x` has its own Hessian, or with `shared_filter` there is one, their sum.
    """

    def __init__(self, x: Tensor, graph: Adjacency, K: int, *, shared_filter: bool = False) -> None:
        check_features(x)
        self.K = check_count("K", K, MAX_ANALYSIS_K)
        operator = prepare_operator(x, graph)
        blocks = split_channels(x)
        roots = torch.cat([_factor_gram(operator, block, self.K) for block in blocks])
        if shared_filter:
            roots = torch.linalg.qr(roots.flatten(0, 1), mode="r").R[None]
        singular_values = torch.linalg.svdvals(roots)
        self._is_regular = singular_values[:, -1] > _RANK_TOLERANCE * singular_values[:, 0]
        self._roots = roots[self._is_regular]
        self._device = x.device

    @property
    def is_singular(self) -> bool:
        """Whether every channel has K frequencies or fewer, so that every basis is singular."""
        return len(self._roots) == 0

    @torch.no_grad()
    def condition(self, basis: Basis) -> Tensor:
        """The `[C]` condition numbers with terms of norm 1. Those past 1e14 are infinite."""
        conditions = self._compute_conditions(expand_in_chebyshev(check_basis(basis), self.K))
        result = conditions.new_full(self._is_regular.shape, math.inf)
        result[self._is_regular] = conditions.where(conditions <= _MAX_CONDITION, math.inf)
        return result.to(self._device)

    def best_ab(self) -> tuple[float, float]:
        """The a and b in [-0.999, 100] with the least geometric mean of condition numbers.

        Channels that are singular in every basis are left out.
        """
        if self.is_singular:
            raise ValueError(
                f"no channel of x has the {self.K + 1} frequencies that K = {self.K} needs, so"
                " every basis is singular; lower K"
            )
        if self.K == 0:
            return 0.0, 0.0
        axis = torch.linspace(*_SEARCH_RANGE, _GRID_SIZE, dtype=torch.float64, device="cpu")
        step = float(axis[1] - axis[0]) / 2
        best, min_cost = self._find_best_point(torch.cartesian_prod(axis, axis))
        # The cost is not smooth where singular values cross, so the search uses no gradients.
        angles = torch.arange(16, dtype=torch.float64, device="cpu") * (math.pi / 8)
        directions = torch.stack([angles.cos(), angles.sin()], 1)
        while step > _MIN_STEP:
            point, cost = self._find_best_point((best + step * directions).clamp(*_SEARCH_RANGE))
            if cost < min_cost - 1e-4:
                best, min_cost = point, cost
            else:
                step /= 2
        a, b = (round(value, 3) for value in best.expm1().tolist())
        return a, b

    def _find_best_point(self, points: Tensor) -> tuple[Tensor, float]:
        """The best of some (log(1 + a), log(1 + b)), and its mean log condition number."""
        changes = torch.vmap(lambda ab: expand_in_chebyshev(Jacobi(*ab), self.K))(points.expm1())
        costs = torch.stack([self._compute_conditions(change).log().mean() for change in changes])
        return points[costs.argmin()], float(costs.min())

    def _compute_conditions(self, change: Tensor) -> Tensor:
        terms = self._roots @ change
        terms = (terms / torch.linalg.vector_norm(terms, dim=1, keepdim=True)).nan_to_num(0, 0, 0)
        singular_values = torch.linalg.svdvals(terms)
        conditions: Tensor = (singular_values[:, 0] / singular_values[:, -1]).square()
        return conditions


def hessian_condition(
    x: Tensor, graph: Adjacency, K: int, basis: Basis, *, shared_filter: bool = False
) -> Tensor:
    """The `[C]` condition numbers of `Hessian` in `basis`, with the terms scaled to norm 1.

    One is infinite past 1e14, and for a channel that has K frequencies or fewer.
    """
    check_basis(basis)
    return Hessian(x, graph, K, shared_filter=shared_filter).condition(basis)


def suggest_ab(
    x: Tensor, graph: Adjacency, K: int = 10, *, shared_filter: bool = False
) -> tuple[float, float]:
    """The (a, b) of the Jacobi basis that is best conditioned for `x`, over all its channels.

    That speeds up a least-squares fit. A classifier may do better with another: docs/spectral.md.
    """
    return Hessian(x, graph, K, shared_filter=shared_filter).best_ab()


def _factor_gram(operator: SymmetricOperator, x: Tensor, K: int) -> Tensor:
    """For each channel, an R on the CPU such that Rᵀ R is the Gram matrix of T_k(Â) x."""
    moments = check_energy(operator.compute_moments(x, 2 * K + 1).T.cpu())
    k = torch.arange(K + 1, device="cpu")
    gram = (moments[:, k[:, None] + k] + moments[:, (k[:, None] - k).abs()]) / 2  # T_i T_j
    values, vectors = torch.linalg.eigh(gram)
    roots: Tensor = values.clamp(min=0).sqrt()[..., None] * vectors.mT
    # Moments square the rounding error. Where that matters, factor the terms themselves.
    is_inaccurate = values[:, 0] * _MAX_MOMENTS_CONDITION < values[:, -1]
    if is_inaccurate.any():
        terms = operator.compute_terms(x[..., is_inaccurate.to(x.device)], K)
        terms = terms.movedim(-1, 0).flatten(1, -2)
        exact = torch.stack([torch.linalg.qr(channel, mode="r").R for channel in terms]).cpu()
        roots[is_inaccurate] = pad(exact, (0, 0, 0, K + 1 - exact.shape[1]))
    return roots
