"""Filters whose table is `[K, 3, C]`: a basis for each channel.

On a normalised graph each channel's polynomials are rewritten in Chebyshev's, so that one fused
launch serves all channels. That basis may be worse conditioned than a channel's own, so an eager
call on the CPU runs it in float64. On other graphs the recurrence runs as K products.
"""

from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import pad

from jacobiconv_fast._compat.tracing import is_eager
from jacobiconv_fast._utils.modes import get_compute_dtype, to_widest_dtype
from jacobiconv_fast.bases import Chebyshev, Expansion, pcd
from jacobiconv_fast.bases.recurrence import iterate_terms, multiply_by_z, sum_series
from jacobiconv_fast.ops.plans import FilterSpec

if TYPE_CHECKING:
    from jacobiconv_fast.ops.linear_operator import LinearOperator


def filter_channels(operator: "LinearOperator", x: Tensor, table: Tensor, alpha: Tensor) -> Tensor:
    """The sum over k of alpha[k] P_k(Â) x."""
    if not operator.supports_order(len(table), False):
        signal = to_widest_dtype(x)
        return sum_series([signal * row for row in alpha], operator.multiply, table).to(x.dtype)
    chebyshev, change = _expand_in_chebyshev(table)
    mixed = (change * alpha[:, None]).sum(0)
    return operator.filter(_upcast(x), FilterSpec(chebyshev), mixed, key=None).to(x.dtype)


def stack_channels(operator: "LinearOperator", x: Tensor, table: Tensor) -> Tensor:
    """The terms P_k(Â) x, in float64."""
    if not operator.supports_order(len(table), False):
        return torch.stack([*iterate_terms(to_widest_dtype(x), operator.multiply, table)], -2)
    chebyshev, change = _expand_in_chebyshev(table)
    terms = to_widest_dtype(operator.stack(_upcast(x), chebyshev))
    return torch.einsum("kjc,...jc->...kc", change, terms).contiguous()


def sum_channels(
    operator: "LinearOperator", xs: Tensor, table: Tensor, gamma: Tensor | None
) -> Tensor:
    """The sum over k of g_k P_k(Â) xs[..., k, :]."""
    scaled = to_widest_dtype(pcd.scale_terms(xs, gamma))
    if not operator.supports_order(len(table), False):
        return sum_series(scaled.unbind(-2), operator.multiply, table).to(xs.dtype)
    chebyshev, change = _expand_in_chebyshev(table)
    mixed = torch.einsum("kjc,...kc->...jc", change, scaled)
    return operator.sum(mixed.to(_upcast(xs[..., :0]).dtype), chebyshev).to(xs.dtype)


def _upcast(x: Tensor) -> Tensor:
    return to_widest_dtype(x) if x.is_cpu and is_eager() else x.to(get_compute_dtype(x))


def _expand_in_chebyshev(table: Tensor) -> tuple[Expansion, Tensor]:
    """Chebyshev's expansion, and the coefficient of T_j in each channel's P_k, as `[k, j, C]`."""
    chebyshev = Chebyshev().get_expansion(len(table), table.device)
    one = pad(table.new_ones(table.shape[2], 1), (0, len(table)))
    terms = iterate_terms(one, partial(multiply_by_z, chebyshev.table), table[..., None])
    return chebyshev, torch.stack(list(terms)).mT
