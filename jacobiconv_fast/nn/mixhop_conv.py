"""The replacement for PyG's `MixHopConv`."""

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch_geometric import nn as pyg

from jacobiconv_fast._compat.modules import is_plain
from jacobiconv_fast._utils.checks import check_in_channels
from jacobiconv_fast._utils.modes import cache_constant
from jacobiconv_fast.graph import Convention
from jacobiconv_fast.graph.inputs import Adjacency
from jacobiconv_fast.nn.dense import apply_affine, apply_linear
from jacobiconv_fast.nn.drop_in import DropIn
from jacobiconv_fast.nn.powers import get_monomial_expansion
from jacobiconv_fast.nn.snapshot_linear import apply_weight
from jacobiconv_fast.ops.block_linear import accumulate
from jacobiconv_fast.ops.linear_operator import LinearOperator
from jacobiconv_fast.ops.plans import FilterSpec


class MixHopConv(DropIn, pyg.MixHopConv):  # type: ignore[misc]
    """PyG's `MixHopConv`: bias + the concatenation of lins[p](Â^p x) over p in `powers`."""

    def get_convention(self, edge_index: Adjacency) -> Convention:
        return self.get_gcn_convention(edge_index, True, self.add_self_loops)

    def forward(
        self, x: Tensor, edge_index: Adjacency, edge_weight: Tensor | None = None
    ) -> Tensor:
        if self.needs_pyg_path(x, edge_index):
            return self.run_pyg_forward(x, edge_index, edge_weight)
        operator, lins = self.get_operator(x, edge_index, edge_weight), list(self.lins)
        if all(p >= 0 and is_plain(lins[p]) and lins[p].bias is None for p in self.powers):
            weights = [lins[p].weight for p in self.powers]
            return _mix_hops(operator, x, tuple(self.powers), weights, self.bias)
        terms = operator.stack(x, get_monomial_expansion(len(lins) - 1, x.device)).unbind(-2)
        outs = [lins[0](x), *map(_apply_without_hooks, lins[1:], terms[1:])]
        return accumulate(torch.cat([outs[p] for p in self.powers], -1), self.bias)


def _mix_hops(
    operator: LinearOperator,
    x: Tensor,
    exponents: tuple[int, ...],
    weights: list[Tensor],
    bias: Tensor | None,
) -> Tensor:
    """bias + the concatenated Â^exponents[i] x weights[i]ᵀ, in one launch on the narrower side."""
    out_channels, in_channels = weights[0].shape
    check_in_channels(x, in_channels)
    K = max(exponents)
    expansion = get_monomial_expansion(K, x.device)
    if len(exponents) * out_channels < in_channels:
        # PyG's backward pass reads x only for power 0, so without it x may be overwritten.
        hidden = (apply_linear if 0 in exponents else apply_weight)(x, torch.cat(weights))
        selector = _build_selector(exponents, out_channels, x.device)
        spec = FilterSpec(expansion, coefficients=selector)
        return accumulate(
            operator.filter(hidden, spec, key=(MixHopConv, exponents, out_channels)), bias
        )
    stacked = operator.stack(x, expansion)
    if exponents != tuple(range(K + 1)):
        stacked = torch.stack([stacked[..., p, :] for p in exponents], -2)
    return apply_affine(stacked.flatten(-2), torch.stack(weights), bias)


@cache_constant
def _build_selector(exponents: tuple[int, ...], width: int, device: torch.device) -> Tensor:
    """`[K+1, len(exponents) * width]` coefficients that give block i the power exponents[i]."""
    rows = [[float(k == p) for p in exponents] for k in range(max(exponents) + 1)]
    return torch.tensor(rows, dtype=torch.float64, device=device).repeat_interleave(width, 1)


def _apply_without_hooks(lin: torch.nn.Module, x: Tensor) -> Tensor:
    """`lin.forward(x)`, as PyG calls it. A lazy `lin` needs the hook that initialises it."""
    out: Tensor = lin(x) if any(map(is_lazy, lin.parameters())) else lin.forward(x)
    return out
