"""JacobiConv (Wang and Zhang, 2022), and the variants in the paper's ablations."""

from typing import Any

import torch
from torch import Generator, Tensor, nn

from jacobiconv_fast import bases
from jacobiconv_fast.models.base import (
    BETA_SETTINGS,
    THETA_SETTINGS,
    FilterModel,
    ModelSettings,
    Sizes,
)
from jacobiconv_fast.models.layers import PolySum, create_linear
from jacobiconv_fast.nn import FullCoefConv, JacobiConv, JacobiProp

_FILTER_OPTIONS: dict[str, dict[str, Any]] = {
    "unifilter": {"shared_filter": True},
    "monomial": {"basis": bases.Monomial()},
    "chebyshev": {"basis": bases.Chebyshev(kind=2)},  # as in the paper's released code
    "bernstein": {"basis": bases.Bernstein()},
}


class JacobiNet(FilterModel):
    """Equation 12: a linear layer, then a Jacobi filter for each class, with PCD."""

    tunable = (*FilterModel.tunable, *BETA_SETTINGS, "gamma_max", "a", "b", *THETA_SETTINGS)
    conv_class: type[JacobiConv] | None = JacobiConv

    def get_filter_options(self, settings: ModelSettings) -> dict[str, Any]:
        options = super().get_filter_options(settings) | {"pcd": "lr_theta" in self.tunable}
        return options | _FILTER_OPTIONS.get(settings.model, {})

    def create_filter(self, settings: ModelSettings, channels: int) -> JacobiProp:
        return JacobiProp(channels, **self.get_filter_options(settings))


class NoPcdNet(JacobiNet):
    tunable = tuple(name for name in JacobiNet.tunable if name not in THETA_SETTINGS)


class OtherBasisNet(JacobiNet):
    tunable = tuple(name for name in NoPcdNet.tunable if name not in ("a", "b"))


class NonLinearNet(JacobiNet):
    """A two-layer network, as wide as the output, in place of the linear layer."""

    conv_class = None

    def create_encoder(self, settings: ModelSettings, sizes: Sizes) -> None:
        super().create_encoder(settings, sizes)
        self.lin2 = create_linear(sizes.out_channels, sizes.out_channels)

    def encode(self, x: Tensor) -> Any:
        return self.lin2(self.lin(x).relu())


class ResidualNet(NonLinearNet):
    def encode(self, x: Tensor) -> Any:
        hidden = self.lin(x)
        return self.lin2(hidden.relu()) + hidden


class EmbeddingNet(JacobiNet):
    """A trained signal for each class, initially standard normal, in place of the features.

    `lin` is frozen at the identity. Only a saved model can hold another matrix.
    """

    has_embedding = True
    conv_class = None

    def create_encoder(self, settings: ModelSettings, sizes: Sizes) -> None:
        embedding = torch.empty(sizes.num_nodes, sizes.out_channels)
        self.embedding = nn.Parameter(embedding, requires_grad="lr" in self.tunable)
        self.input_dropout = nn.Dropout(settings.input_dropout or 0.0)
        self.lin = create_linear(sizes.out_channels, sizes.out_channels).requires_grad_(False)

    def initialize_weights(self, generator: Generator) -> None:
        nn.init.normal_(self.embedding, generator=generator)
        nn.init.eye_(self.lin.weight)
        nn.init.zeros_(self.lin.bias)

    def encode(self, x: Tensor) -> Any:
        return self.lin(self.input_dropout(self.embedding))


class RandomEmbeddingNet(EmbeddingNet):
    tunable = tuple(name for name in JacobiNet.tunable if name not in ("lr", "weight_decay"))


class FullCoefNet(FilterModel):
    """A filter for each pair of a feature and a class, as in `FullCoefConv`."""

    tunable = tuple(name for name in JacobiNet.tunable if name not in BETA_SETTINGS)
    conv_class = FullCoefConv

    def create_encoder(self, settings: ModelSettings, sizes: Sizes) -> None:
        width = (settings.K + 1) * sizes.out_channels
        self.lin = create_linear(sizes.in_channels, width, settings.input_dropout)

    def create_filter(self, settings: ModelSettings, channels: int) -> PolySum:
        return PolySum(settings.K, bases.Jacobi(settings.a, settings.b), settings.gamma_max)
