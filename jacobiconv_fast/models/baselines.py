"""The models that the paper compares with."""

from typing import Any

import torch
from torch import Tensor, nn

from jacobiconv_fast.bases import Chebyshev
from jacobiconv_fast.graph import Convention, Graph
from jacobiconv_fast.graph.convention import LAPLACIAN_CONVENTION
from jacobiconv_fast.models.base import BETA_SETTINGS, FilterModel, Model, ModelSettings, Sizes
from jacobiconv_fast.models.layers import PolySum, create_linear
from jacobiconv_fast.nn import APPNP, BernProp, GPRProp

_GCN_CONVENTION = Convention(loops="fill")  # PyG's `gcn_norm`


class SGC(FilterModel):
    """Â^K after a linear layer, and then the bias (Wu et al., 2019)."""

    convention = _GCN_CONVENTION

    def create_encoder(self, settings: ModelSettings, sizes: Sizes) -> None:
        self.lin = create_linear(*sizes[1:], settings.input_dropout, bias=False)
        self.bias = nn.Parameter(torch.empty(sizes.out_channels))

    def create_filter(self, settings: ModelSettings, channels: int) -> Any:
        return GPRProp(settings.K, settings.K, Init="SGC").requires_grad_(False)

    def forward(self, x: Tensor, graph: Graph) -> Any:
        return super().forward(x, graph) + self.bias


class GPRGNN(FilterModel):
    """A two-layer network, then monomials with PageRank's initial weights (Chien et al., 2021)."""

    convention = _GCN_CONVENTION
    tunable = (*FilterModel.tunable, "hidden_dropout", "alpha", *BETA_SETTINGS)

    def create_encoder(self, settings: ModelSettings, sizes: Sizes) -> None:
        super().create_encoder(settings, sizes._replace(out_channels=settings.hidden))
        self.hidden_dropout = nn.Dropout(settings.hidden_dropout)
        self.lin2 = create_linear(settings.hidden, sizes.out_channels)

    def create_filter(self, settings: ModelSettings, channels: int) -> Any:
        return GPRProp(settings.K, settings.alpha)

    def encode(self, x: Tensor) -> Any:
        return self.lin2(self.hidden_dropout(self.lin(x).relu()))


class APPNPNet(GPRGNN):
    """`GPRGNN` with PageRank's weights frozen (Gasteiger et al., 2019)."""

    tunable = (*FilterModel.tunable, "hidden_dropout", "alpha")

    def create_filter(self, settings: ModelSettings, channels: int) -> Any:
        return super().create_filter(settings, channels).requires_grad_(False)


class BernNet(GPRGNN):
    """A two-layer network, then Bernstein terms with non-negative weights (He et al., 2021)."""

    convention = LAPLACIAN_CONVENTION
    tunable = (*FilterModel.tunable, "hidden_dropout", *BETA_SETTINGS)

    def create_filter(self, settings: ModelSettings, channels: int) -> Any:
        return BernProp(settings.K)


class GCN(Model):
    """Two graph convolutions (Kipf and Welling, 2017)."""

    convention = _GCN_CONVENTION
    tunable = (*Model.tunable, "hidden_dropout")

    def __init__(self, settings: ModelSettings, sizes: Sizes) -> None:
        super().__init__()
        self.prop, term_count = self.create_filter(settings)
        width = term_count * settings.hidden
        self.lin = create_linear(sizes.in_channels, width, settings.input_dropout, bias=False)
        self.bias = nn.Parameter(torch.empty(settings.hidden))
        self.hidden_dropout = nn.Dropout(settings.hidden_dropout)
        self.lin2 = create_linear(settings.hidden, term_count * sizes.out_channels, bias=False)
        self.bias2 = nn.Parameter(torch.empty(sizes.out_channels))

    def create_filter(self, settings: ModelSettings) -> tuple[nn.Module, int]:
        """The propagation of both convolutions, and the number of weight matrices of each."""
        return APPNP(K=1, alpha=0.0), 1  # Â x

    def forward(self, x: Tensor, graph: Graph) -> Any:
        hidden = self.prop(self.lin(x), graph) + self.bias
        return self.prop(self.lin2(self.hidden_dropout(hidden.relu())), graph) + self.bias2


class ChebyNet(GCN):
    """Two Chebyshev convolutions of degree K (Defferrard et al., 2016)."""

    convention = LAPLACIAN_CONVENTION

    def create_filter(self, settings: ModelSettings) -> tuple[nn.Module, int]:
        return PolySum(settings.K, Chebyshev()), settings.K + 1
