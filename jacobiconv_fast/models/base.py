"""The base classes of the architectures, and the layout of their parameters in a saved model."""

from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from torch import Generator, Tensor, nn

from jacobiconv_fast._utils.limits import MAX_K
from jacobiconv_fast.data.preprocessing import WORD_DROPOUT
from jacobiconv_fast.graph import Graph
from jacobiconv_fast.graph.convention import create_default_convention
from jacobiconv_fast.models.layers import create_linear
from jacobiconv_fast.nn import JacobiConv

# The key of each parameter in a saved model. Any other parameter is saved under its own name.
SAVED_KEYS = {
    "lin.weight": "weight",
    "lin.bias": "bias",
    "lin2.weight": "weight2",
    "lin2.bias": "bias2",
    "prop.beta": "beta",
    "prop.temp": "beta",
    "prop.alpha": "beta",
    "prop.theta": "theta",
    "prop.shift": "basis_shift",
    "prop.scale": "basis_scale",
}
# The suffix of a parameter's `lr` and `weight_decay` settings, by the last part of its key.
SETTING_SUFFIXES = {"beta": "_beta"} | dict.fromkeys(
    ("theta", "basis_shift", "basis_scale"), "_theta"
)
THETA_SETTINGS = ("lr_theta", "weight_decay_theta")
BETA_SETTINGS = ("lr_beta", "weight_decay_beta")


def _convert_whole_number(value: Any) -> Any:
    """JSON and Python both read 1e3 as a float."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Probability = Annotated[float, Field(ge=0, lt=1)]
Count = Annotated[int, Field(ge=1, lt=2**31), BeforeValidator(_convert_whole_number)]


class ModelSettings(BaseModel):
    """The settings that define an architecture. docs/training.md describes each."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", allow_inf_nan=False)

    model: str = "jacobiconv"
    K: Annotated[int, Field(ge=0, le=MAX_K), BeforeValidator(_convert_whole_number)] = 10
    a: float = 1.0
    b: float = 1.0
    gamma_max: Annotated[float, Field(gt=0)] = 1.0
    alpha: Annotated[float, Field(ge=0, le=1)] = 0.1
    hidden: Count = 64
    input_dropout: Probability | None = None
    hidden_dropout: Probability = 0.5
    dropout: Probability | None = None

    def fill_dropout(self, rates: tuple[float, float] = WORD_DROPOUT) -> Self:
        """A copy with `rates` for `input_dropout` and `dropout`, where those are None."""
        pairs = zip(("input_dropout", "dropout"), rates, strict=True)
        return self.model_copy(update={key: p for key, p in pairs if getattr(self, key) is None})


class Sizes(NamedTuple):
    num_nodes: int
    in_channels: int
    out_channels: int


class Model(nn.Module):
    """An architecture for one seed, which maps x and a `Graph` to `[N, out_channels]` logits.

    `stacked.StackedModel` runs the same `forward` on `[N, seeds, C]` signals. For that, each layer
    is a direct child, and each `Dropout` is named after the setting that holds its rate.
    """

    convention = create_default_convention()  # of the `Graph`
    has_embedding = False  # It has a row for each node, and does not read x.
    tunable: tuple[str, ...] = ("lr", "weight_decay", "input_dropout")  # searched by `tune`
    conv_class: type[JacobiConv] | None = None  # the layer that it equals, for `batch_size`

    def get_filter_options(self, settings: ModelSettings) -> dict[str, Any]:
        """The keywords of `conv_class` that define the filter."""
        return settings.model_dump(include={"K", "a", "b", "gamma_max"})

    def initialize_weights(self, generator: Generator) -> None:
        """Draw each weight and its bias from the distribution that `torch.nn.Linear` uses."""
        tensors = self.view_saved_tensors()
        for key in (key for key in tensors if key.endswith(("weight", "weight2"))):
            bound = len(tensors[key]) ** -0.5
            for tensor in (tensors[key], tensors.get(key.replace("weight", "bias"))):
                if tensor is not None:
                    values = tensor.new_empty(tensor.shape)
                    tensor.copy_(values.uniform_(-bound, bound, generator=generator))

    def view_saved_tensors(self) -> dict[str, Tensor]:
        """A writable `[rows, columns]` view of each parameter, by its key in a saved model."""
        views = {}
        for name, parameter in self.named_parameters():
            view = parameter.detach().T if name.endswith("weight") else parameter.detach()
            if view.dim() == 1:
                view = view[None] if "bias" in name else view[:, None]
            views[SAVED_KEYS.get(name, name)] = view
        return views


class FilterModel(Model):
    """An encoder of the features, dropout, and one polynomial filter, `prop`."""

    tunable: tuple[str, ...] = (*Model.tunable, "dropout")

    def __init__(self, settings: ModelSettings, sizes: Sizes) -> None:
        super().__init__()
        self.create_encoder(settings, sizes)
        self.dropout = nn.Dropout(settings.dropout or 0.0)
        self.prop = self.create_filter(settings, sizes.out_channels)

    def create_encoder(self, settings: ModelSettings, sizes: Sizes) -> None:
        self.lin = create_linear(*sizes[1:], settings.input_dropout)

    def create_filter(self, settings: ModelSettings, channels: int) -> Any:
        raise NotImplementedError

    def encode(self, x: Tensor) -> Any:
        """The signal that `prop` filters."""
        return self.lin(x)

    def forward(self, x: Tensor, graph: Graph) -> Any:
        return self.prop(self.dropout(self.encode(x)), graph)
