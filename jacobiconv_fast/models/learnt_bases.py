"""FavardGNN and OptBasisGNN (Guo and Wei, 2023), which filter the hidden units."""

from typing import Any

from torch import Tensor, nn

from jacobiconv_fast.graph import Graph
from jacobiconv_fast.models.base import BETA_SETTINGS, THETA_SETTINGS, Model, ModelSettings, Sizes
from jacobiconv_fast.models.layers import create_linear
from jacobiconv_fast.nn import FavardProp, OptBasisProp


class OptBasisNet(Model):
    """A linear layer, ReLU, a filter for each hidden unit, and a linear layer."""

    filter_class: type[FavardProp | OptBasisProp] = OptBasisProp
    tunable = (*Model.tunable, "dropout", "hidden_dropout", *BETA_SETTINGS, "K")

    def __init__(self, settings: ModelSettings, sizes: Sizes) -> None:
        super().__init__()
        self.lin = create_linear(sizes.in_channels, settings.hidden, settings.input_dropout)
        self.dropout = nn.Dropout(settings.dropout or 0.0)
        self.prop = self.filter_class(settings.hidden, settings.K)
        self.hidden_dropout = nn.Dropout(settings.hidden_dropout)
        self.lin2 = create_linear(settings.hidden, sizes.out_channels)

    def forward(self, x: Tensor, graph: Graph) -> Any:
        return self.lin2(self.hidden_dropout(self.prop(self.dropout(self.lin(x).relu()), graph)))


class FavardNet(OptBasisNet):
    """The recurrence's `shift` and `scale` use the learning rate and weight decay of `theta`."""

    filter_class = FavardProp
    tunable = (*OptBasisNet.tunable, *THETA_SETTINGS)
