"""How the models create their linear layers, and `poly_sum` as a layer."""

import torch
from torch import Tensor, nn

from jacobiconv_fast.bases import Basis
from jacobiconv_fast.functional import poly_sum
from jacobiconv_fast.graph import Graph
from jacobiconv_fast.nn.dropout_linear import DropoutLinear


def create_linear(
    in_channels: int, out_channels: int, input_dropout: float | None = None, bias: bool = True
) -> nn.Linear:
    """An uninitialized layer, which uses no generator. Only the first has an `input_dropout`."""
    cls, device = nn.Linear if input_dropout is None else DropoutLinear, torch.get_default_device()
    options = {"bias": bias} if input_dropout is None else {"bias": bias, "p": input_dropout}
    layer: nn.Linear = nn.utils.skip_init(cls, in_channels, out_channels, device=device, **options)
    return layer


class PolySum(nn.Module):
    """`poly_sum` of x_0 to x_K, concatenated along the channels. `gamma_max` enables PCD."""

    def __init__(self, K: int, basis: Basis, gamma_max: float | None = None) -> None:
        super().__init__()
        self.K, self.basis, self.gamma_max = K, basis, gamma_max
        if gamma_max is not None:
            self.theta = nn.Parameter(torch.full((K,), min(1 / gamma_max, 1.0)))

    def forward(self, x: Tensor, graph: Graph) -> Tensor:
        gamma = None if self.gamma_max is None else self.gamma_max * self.theta.tanh()
        return poly_sum(x.unflatten(-1, (self.K + 1, -1)), graph, self.basis, gamma)
