"""The replacements for PyG's layers that are sums of powers of Â."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout
from torch_geometric import EdgeIndex
from torch_geometric import nn as pyg

from jacobiconv_fast._compat.modules import is_plain
from jacobiconv_fast._compat.pyg_caches import (
    get_cached_edges,
    get_cached_features,
    set_cached_features,
)
from jacobiconv_fast._compat.tracing import needs_grad
from jacobiconv_fast._utils.checks import check_in_channels, check_probability
from jacobiconv_fast._utils.limits import MAX_K, check_count
from jacobiconv_fast._utils.modes import cache_constant
from jacobiconv_fast.backends.masks import generate_keys
from jacobiconv_fast.bases import Expansion, Monomial
from jacobiconv_fast.graph import Convention, Graph
from jacobiconv_fast.graph.inputs import Adjacency, is_edge_list, read_edges
from jacobiconv_fast.nn.dense import call_linear
from jacobiconv_fast.nn.drop_in import DropIn, mix_terms
from jacobiconv_fast.nn.normalization_cache import CachingDropIn
from jacobiconv_fast.nn.snapshot_linear import apply_weight
from jacobiconv_fast.ops.linear_operator import LinearOperator
from jacobiconv_fast.ops.pagerank import dropped_pagerank
from jacobiconv_fast.ops.plans import FilterSpec

# Propagated features are seldom sparse, and for fewer than these the test takes 15% of a pass.
_MIN_SCANNED_ELEMENTS = 2**20


@cache_constant
def get_monomial_expansion(K: int, device: torch.device) -> Expansion:
    """Â^0 to Â^K."""
    return Monomial().get_expansion(check_count("K", K, MAX_K), device)


def compute_pagerank_weights(K: int, alpha: float | Tensor, device: torch.device) -> Tensor:
    """alpha (1 - alpha)^k, and (1 - alpha)^K for the last power, in float64."""
    k = torch.arange(K + 1, dtype=torch.float64, device=device)
    teleport = torch.as_tensor(alpha, dtype=torch.float64, device=device)
    return (1 - teleport) ** k * teleport.where(k < K, 1)


def _compute_ssg_weights(K: int, alpha: float | Tensor, device: torch.device) -> Tensor:
    k = torch.arange(K + 1, device=device)
    teleport = torch.as_tensor(alpha, dtype=torch.float64, device=device)
    return teleport.where(k == 0, (1 - teleport) / max(K, 1))


def _compute_sgc_weights(K: int, alpha: None, device: torch.device) -> Tensor:
    return (torch.arange(K + 1, device=device) == K).double()


_get_cached_weights = cache_constant(lambda weights, *arguments: weights(*arguments))


def _sum_powers(
    operator: LinearOperator,
    x: Tensor,
    weights: Callable[..., Tensor],
    K: int,
    alpha: Any = None,
    key: object = None,
) -> Tensor:
    """Σ_k weights(K, alpha)[k] Â^k x. A `key` must determine `weights`, `K` and `alpha`."""
    expansion, arguments = get_monomial_expansion(K, x.device), (K, alpha, x.device)
    if isinstance(alpha, Tensor):
        return operator.filter(x, FilterSpec(expansion), weights(*arguments), key=None)
    spec = FilterSpec(expansion, coefficients=_get_cached_weights(weights, *arguments))
    return operator.filter(x, spec, key=(weights, K, alpha) if key is None else key)


def _is_array(alpha: float | Tensor) -> bool:
    return isinstance(alpha, Tensor) and alpha.numel() != 1


class APPNP(CachingDropIn, pyg.APPNP):  # type: ignore[misc]
    """PyG's `APPNP`: K steps of z ← (1 - alpha) Â z + alpha x."""

    def forward(
        self, x: Tensor, edge_index: Adjacency, edge_weight: Tensor | None = None
    ) -> Tensor:
        has_dropout = self.dropout > 0 and self.training
        convention = self.normalize, self.add_self_loops, self.flow
        aggregation = type(self.get_registries()[1].get("aggr_module")), self.node_dim
        key = type(self), self.K, self.alpha, has_dropout, convention, aggregation
        if (z := self.run_cached_plan(edge_index, edge_weight, key, x)) is not None:
            return z
        if has_dropout:
            return self._run_with_dropout(x, edge_index, edge_weight)
        if _is_array(self.alpha) or self.needs_pyg_path(x, edge_index):
            return self.run_pyg_forward(x, edge_index, edge_weight)
        operator = self.get_operator(x, edge_index, edge_weight)
        return _sum_powers(operator, x, compute_pagerank_weights, self.K, self.alpha, key)

    def _run_with_dropout(
        self, x: Tensor, edge_index: Adjacency, edge_weight: Tensor | None
    ) -> Tensor:
        """Each step drops from the original weights. PyG drops from the previous step's."""
        if not (
            isinstance(self.alpha, Tensor)
            or self.explain
            or needs_grad(edge_weight)
            or self.needs_pyg_path(x, edge_index)
        ):
            operator = self.get_operator(x, edge_index, edge_weight)
            if type(operator) is LinearOperator:
                keys = generate_keys(check_count("K", self.K, MAX_K), device=x.device)
                p = float(check_probability("dropout", self.dropout))
                return dropped_pagerank(x, keys, p, float(self.alpha), False, operator.handle)
        edge_index, edge_weight = self.to_pyg_input(x, edge_index, edge_weight)
        if self.normalize:
            cache = get_cached_edges(self, edge_index)
            if cache is None:
                cache = self.normalize_edges(x, edge_index, edge_weight)
            edge_index, edge_weight = cache if isinstance(cache, tuple) else (cache, None)
        if not is_edge_list(edge_index):
            source, target, edge_weight, _ = read_edges(edge_index)
            edge_index = torch.stack([source, target]).long()
        if edge_weight is None:
            edge_weight = x.new_ones(edge_index.shape[1])
        z = x
        for _ in range(self.K):
            z = self.propagate(edge_index, x=z, edge_weight=dropout(edge_weight, self.dropout))
            z = z * (1 - self.alpha) + self.alpha * x
        return z


class _SGConvBase(DropIn):
    """`lin` of a fixed sum of powers."""

    def get_convention(self, edge_index: Adjacency) -> Convention:
        return self.get_gcn_convention(edge_index, True, self.add_self_loops)

    def _apply_filter(self, operator: LinearOperator, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _forward_cached(self, features: Tensor) -> Tensor:
        is_small = features.numel() < _MIN_SCANNED_ELEMENTS
        out: Tensor = self.lin(features) if is_small else call_linear(self.lin, features)
        return out

    def _forward_uncached(self, operator: LinearOperator, x: Tensor) -> Tensor:
        lin = self.lin
        if is_plain(lin):
            weight, bias = lin.weight, lin.bias
            check_in_channels(x, weight.shape[1])
            if weight.shape[0] < weight.shape[1]:
                out = self._apply_filter(operator, apply_weight(x, weight))
                return out if bias is None else out + bias.to(out.dtype)
        return call_linear(lin, self._apply_filter(operator, x))


class SGConv(_SGConvBase, pyg.SGConv):  # type: ignore[misc]
    """PyG's `SGConv`: lin(Â^K x)."""

    def _apply_filter(self, operator: LinearOperator, x: Tensor) -> Tensor:
        if self.K == 1:
            return operator.multiply(x)
        return _sum_powers(operator, x, _compute_sgc_weights, self.K)

    def forward(
        self, x: Tensor, edge_index: Adjacency, edge_weight: Tensor | None = None
    ) -> Tensor:
        if (features := get_cached_features(self)) is not None:
            features = features.detach()
        elif self.needs_pyg_path(x, edge_index):
            return self.run_pyg_forward(x, edge_index, edge_weight)
        elif self.cached and self.K > 0:
            features = self._apply_filter(self.get_operator(x, edge_index, edge_weight), x)
            set_cached_features(self, features)
        else:
            return self._forward_uncached(self.get_operator(x, edge_index, edge_weight), x)
        return self._forward_cached(features)


class SSGConv(_SGConvBase, pyg.SSGConv):  # type: ignore[misc]
    """PyG's `SSGConv`: lin(alpha x + (1 - alpha) (Â x + ... + Â^K x) / K)."""

    def _apply_filter(self, operator: LinearOperator, x: Tensor) -> Tensor:
        return _sum_powers(operator, x, _compute_ssg_weights, self.K, self.alpha)

    def forward(
        self, x: Tensor, edge_index: Adjacency, edge_weight: Tensor | None = None
    ) -> Tensor:
        if (features := get_cached_features(self)) is not None:
            features = features.detach()
        elif _is_array(self.alpha) or self.needs_pyg_path(x, edge_index):
            return self.run_pyg_forward(x, edge_index, edge_weight)
        elif self.cached:
            features = self._apply_filter(self.get_operator(x, edge_index, edge_weight), x)
            set_cached_features(self, features)
        else:
            return self._forward_uncached(self.get_operator(x, edge_index, edge_weight), x)
        return self._forward_cached(features)


class TAGConv(DropIn, pyg.TAGConv):  # type: ignore[misc]
    """PyG's `TAGConv`: bias + Σ_k lins[k](Â^k x)."""

    def get_convention(self, edge_index: Adjacency) -> Convention:
        return self.get_gcn_convention(edge_index, self.normalize, False)

    def forward(
        self, x: Tensor, edge_index: Adjacency, edge_weight: Tensor | None = None
    ) -> Tensor:
        if self.needs_pyg_path(x, edge_index):
            return self.run_pyg_forward(x, edge_index, edge_weight)
        operator, lins = self.get_operator(x, edge_index, edge_weight), list(self.lins)
        return mix_terms(
            operator, x, get_monomial_expansion(len(lins) - 1, x.device), lins, self.bias
        )


class LGConv(DropIn, pyg.LGConv):  # type: ignore[misc]
    """PyG's `LGConv`: Â x."""

    def get_convention(self, edge_index: Adjacency) -> Convention:
        return self.get_gcn_convention(edge_index, self.normalize, False)

    def forward(
        self, x: Tensor, edge_index: Adjacency, edge_weight: Tensor | None = None
    ) -> Tensor:
        if self.needs_pyg_path(x, edge_index) or (not self.normalize and _is_bipartite(edge_index)):
            return self.run_pyg_forward(x, edge_index, edge_weight)
        return self.get_operator(x, edge_index, edge_weight).multiply(x)


def _is_bipartite(edge_index: Adjacency) -> bool:
    if isinstance(edge_index, EdgeIndex):
        return len(set(edge_index.sparse_size()) - {None}) > 1
    if isinstance(edge_index, Graph) or is_edge_list(edge_index):
        return False
    shape = read_edges(edge_index).shape
    return shape is not None and shape[0] != shape[1]
