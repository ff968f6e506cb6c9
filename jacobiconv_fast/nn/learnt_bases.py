"""The two filters of Guo and Wei, 2023, which have an orthonormal basis for each channel."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from jacobiconv_fast._native.abi import FAVARD
from jacobiconv_fast._utils.checks import check_channel_count, check_steps
from jacobiconv_fast._utils.limits import MAX_K, MAX_NODES, check_count
from jacobiconv_fast._utils.modes import to_widest_dtype
from jacobiconv_fast.bases import Expansion
from jacobiconv_fast.bases.recurrence import iterate_terms
from jacobiconv_fast.graph import Convention
from jacobiconv_fast.graph.convention import create_default_convention
from jacobiconv_fast.graph.inputs import Adjacency
from jacobiconv_fast.nn.base import FilterLayer, WeightedMessages, to_adjacency_eigenvalues
from jacobiconv_fast.nn.filter_record import RecordedFilter
from jacobiconv_fast.ops.lanczos import filter_with_lanczos
from jacobiconv_fast.ops.learnt_basis import filter_with_family
from jacobiconv_fast.ops.plans import FilterSpec

_MIN_SCALE = 0.01


class _ChannelBasisFilter(WeightedMessages, RecordedFilter, FilterLayer):
    """Σ_k alpha[k] h_k, where `alpha` is `[K+1, channels]` and starts at (1, 0, ..., 0)."""

    def __init__(
        self,
        channels: int,
        K: int = 10,
        *,
        add_self_loops: bool = False,
        normalization: str | None = "sym",
        flow: str = "source_to_target",
    ) -> None:
        super().__init__(aggr="add", flow=flow)
        self.channels = check_count("channels", channels, MAX_NODES)
        self.K = check_count("K", K, MAX_K)
        self.add_self_loops, self.normalization = add_self_loops, normalization
        self.get_convention(None)  # Rejects an unknown `normalization` before the first call.
        self.create_parameters()
        self.reset_parameters()

    def create_parameters(self) -> None:
        self.alpha = Parameter(torch.empty(self.K + 1, self.channels))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.alpha.zero_()[0] = 1

    def get_convention(self, edge_index: Adjacency) -> Convention:
        reverse = self.flow == "target_to_source"
        return create_default_convention(self.normalization, self.add_self_loops, reverse)

    def get_filter_settings(self) -> dict[str, Any]:
        loops = bool(self.add_self_loops)
        return {
            "add_self_loops": loops,
            "normalization": str(self.normalization),
            "flow": self.flow,
        }

    def _check_alpha(self, x: Tensor) -> Tensor:
        check_channel_count(x.shape[-1], self.channels)
        return check_steps("alpha", self.alpha, x, self.K + 1)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.channels}, K={self.K})"


class FavardProp(_ChannelBasisFilter):
    """Σ_k alpha[k] h_k, with a learnt three-term recurrence in each channel.

    h_0 = x / scale[0], and h_k = ((Â - shift[k-1]) h_(k-1) - scale[k-1] h_(k-2)) / scale[k].
    `shift` is `[K, channels]` and starts at zeros. `scale` is `[K+1, channels]`, starts at ones,
    and counts as at least 0.01. `x` and the result are `[..., N, channels]`.

    `alpha` is `[K+1, channels]` and starts at (1, 0, ..., 0). `add_self_loops`, `normalization` and
    `flow` are those of `JacobiProp`.
    """

    def create_parameters(self) -> None:
        super().create_parameters()
        self.shift = Parameter(torch.empty(self.K, self.channels))
        self.scale = Parameter(torch.empty(self.K + 1, self.channels))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.shift.zero_()
        self.scale.fill_(1)

    def forward(
        self, x: Tensor, edge_index: Adjacency, edge_weight: Tensor | None = None
    ) -> Tensor:
        operator = self.get_operator(x, edge_index, edge_weight)
        alpha, shift = self._check_alpha(x), check_steps("shift", self.shift, x, self.K)
        scale = check_steps("scale", self.scale, x, self.K + 1)

        def run_unfused(x: Tensor, *inputs: Any) -> Tensor:
            table, first_scale = _compute_table(*inputs[:2])
            spec = FilterSpec(Expansion(table))
            return operator.filter(x, spec, inputs[3] / first_scale, key=None)

        inputs = shift, scale, None, alpha, None
        return filter_with_family(operator, FAVARD, False, x, inputs, None, run_unfused)

    def frequency_response(self, lam: Tensor) -> Tensor:
        """Each channel's gain at the Laplacian's eigenvalues `lam`, as `[len(lam), channels]`."""
        table, first_scale = _compute_table(self.shift, self.scale)
        z = to_adjacency_eigenvalues(lam, table.device)[..., None]
        terms = iterate_terms(torch.ones_like(z) / first_scale, z.mul, table)
        return (torch.stack(list(terms), -2) * self.alpha).sum(-2).to(self.alpha.dtype)


def _compute_table(shift: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """The `[K, 3, C]` table of scale[0] h_k, and scale[0]."""
    scale = to_widest_dtype(scale).clamp(min=_MIN_SCALE)
    return torch.stack([1 / scale[1:], -shift / scale[1:], scale[:-1] / scale[1:]], 1), scale[0]


class OptBasisProp(_ChannelBasisFilter):
    """Σ_k alpha[k] h_k, where in each channel the h_k are orthonormal vectors that depend on x.

    h_0 = x / ‖x‖, and h_k is Â h_(k-1) made orthogonal to h_(k-1) and h_(k-2), at unit length. From
    a residual under √ε on, a channel's terms are zero. `x` and the result are `[..., N, channels]`.

    `alpha` is `[K+1, channels]` and starts at (1, 0, ..., 0). `add_self_loops`, `normalization` and
    `flow` are those of `JacobiProp`.
    """

    def forward(
        self, x: Tensor, edge_index: Adjacency, edge_weight: Tensor | None = None
    ) -> Tensor:
        operator = self.get_operator(x, edge_index, edge_weight)
        return filter_with_lanczos(operator, x, self._check_alpha(x).expand(-1, x.shape[-1]))
