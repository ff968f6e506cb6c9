"""A trained model, with the preprocessing that it was trained with."""

from copy import deepcopy
from typing import Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torch_geometric.data import Data

from jacobiconv_fast.data.attributes import check_data
from jacobiconv_fast.data.edges import count_nodes, get_adjacency
from jacobiconv_fast.data.preprocessing import Scaling, read_features
from jacobiconv_fast.models import create_model
from jacobiconv_fast.training.environment import Device, reset_torch_modes, select_device
from jacobiconv_fast.training.metrics import check_logits
from jacobiconv_fast.training.pipeline import Metadata, Pipeline


class Prediction(NamedTuple):
    """For labels both are `[N, T]`. For regression `labels` holds the values, in `y`'s shape."""

    labels: Tensor  # [N], with the values that `y` had in training
    probabilities: Tensor | None  # [N, classes] in the order of `classes`; None for regression


class Classifier(Metadata, arbitrary_types_allowed=True):
    """One seed's `parameters` on the CPU, with the keys and shapes of a saved model."""

    parameters: dict[str, Tensor] = Field(repr=False)
    scaling: Scaling | None = Field(default=None, repr=False)
    custom_module: nn.Module | None = Field(default=None, repr=False)  # from `fit(model=factory)`

    __eq__, __hash__ = object.__eq__, object.__hash__  # Tensors have no Boolean equality.

    @property
    def num_parameters(self) -> int:
        """The number of trained values."""
        return sum(p.numel() for p in self.build_model().parameters() if p.requires_grad)

    def build_model(self) -> nn.Module:
        """A new copy of the trained architecture, without its preprocessing."""
        if self.custom_module is not None:
            return deepcopy(self.custom_module)
        model: Any = create_model(self.settings, self.sizes)
        for key, view in model.view_saved_tensors().items():
            view.copy_(self.parameters[key])
        if self.mutes_source_only_nodes and model.convention.degree == "in_or_out":
            model.convention = model.convention._replace(degree="in")
            model.prop.normalize = False  # The layer then uses its `Graph` as it is.
        return model  # type: ignore[no-any-return]

    @reset_torch_modes()
    def to_module(self) -> Pipeline:
        """A new module on the CPU, in evaluation mode, that includes the preprocessing.

        `module(x, edge_index, edge_weight=None)` gives logits, with a column for each of `classes`
        or each label. For regression it gives the predictions.
        """
        return Pipeline(self.build_model(), Metadata(**dict(self)), self.scaling).eval()

    def prepare_module(self, data: Data, device: Device) -> tuple[Pipeline, tuple[Any, ...]]:
        """`to_module()` on `device`, and its arguments from `data`, validated."""
        check_data(data, uses_split=False)
        device = select_device(device)
        module = self.to_module().to(device)
        module.check_same_graph(count_nodes(data, self.num_nodes) == self.num_nodes)
        x = None if module.has_embedding else read_features(data).to(device)
        return module, (x, *get_adjacency(data))

    @reset_torch_modes()
    @torch.no_grad()
    def predict(self, data: Data, device: Device = None) -> Prediction:
        """Predict `y` at each node of `data`, which is preprocessed as the training data was."""
        module, arguments = self.prepare_module(data, device)
        outputs = check_logits(module(*arguments))
        if self.task == "regression":
            return Prediction(outputs.cpu(), None)
        if self.task == "labels":
            return Prediction((outputs > 0).long().cpu(), outputs.sigmoid().cpu())
        probabilities = outputs.softmax(1).cpu()
        return Prediction(torch.tensor(self.classes)[probabilities.argmax(1)], probabilities)

    @torch.no_grad()
    def frequency_response(self, lam: Tensor) -> Tensor:
        """Each output's gain at the Laplacian's eigenvalues `lam`, as `[len(lam), outputs]`."""
        gains: Tensor = self.to_module().get_filter_model().prop.frequency_response(lam)
        return gains.expand(*gains.shape[:-1], self.sizes.out_channels).contiguous()
