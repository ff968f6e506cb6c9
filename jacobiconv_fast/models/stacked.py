"""Runs a `Model` for several seeds at once, by giving its layers a seed dimension.

Each parameter is `[rows, seeds, columns]` and each signal is `[N, seeds, C]`, so one kernel launch
serves all the seeds, and no seed affects another.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor, nn

from jacobiconv_fast.data.features import FeatureMatrix, StackedScaling
from jacobiconv_fast.data.preprocessing import Scaling
from jacobiconv_fast.graph import Graph
from jacobiconv_fast.models.base import SAVED_KEYS, Model
from jacobiconv_fast.models.layers import PolySum
from jacobiconv_fast.nn.dropout_linear import DropoutLinear
from jacobiconv_fast.ops.dropout import dropout

DROPOUTS = ("input_dropout", "hidden_dropout", "dropout")


@dataclass
class _ForwardContext:
    features: FeatureMatrix
    scaling: StackedScaling | None
    keys: Tensor | None = None  # `[len(DROPOUTS), seeds]`, or None in evaluation


class _StackedLinear(nn.Module):
    weight: Tensor
    bias: Tensor | None

    def __init__(self, layer: nn.Linear, context: _ForwardContext) -> None:
        super().__init__()
        self.register_parameter("bias", None)
        self.context = context
        self.input_dropout = layer.p if isinstance(layer, DropoutLinear) else None

    def forward(self, x: Tensor) -> Tensor:
        context, bias = self.context, self.bias
        if self.input_dropout is None:
            # Transposed, because the CPU's product is ten times slower when its result is narrow.
            out = torch.bmm(self.weight.permute(1, 2, 0), x.permute(1, 2, 0))
            out = out.permute(2, 0, 1).contiguous()
        else:
            keys = None if context.keys is None else context.keys[0]
            out = context.features.multiply(self.weight, context.scaling, keys, self.input_dropout)
        return out if bias is None else out + bias


class _StackedDropout(nn.Module):
    def __init__(self, name: str, p: float, context: _ForwardContext) -> None:
        super().__init__()
        self.key_index, self.p, self.context = DROPOUTS.index(name), p, context

    def forward(self, x: Tensor) -> Any:
        keys = self.context.keys
        if keys is None or not self.p:
            return x
        return dropout(x, keys[self.key_index], self.p, self.context.features.context)


class _StackedFilter(nn.Module):
    """Calls `layer` on the channels of all seeds, with each parameter broadcast to its seed's."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer, self.names = layer, [name for name, _ in layer.named_parameters()]
        self.term_count = layer.K + 1 if isinstance(layer, PolySum) else 1
        for name in self.names:
            delattr(layer, name)

    def forward(self, x: Tensor, graph: Graph) -> Any:
        node_count, seed_count, width = x.shape
        layer, channels = self.layer, width // self.term_count
        if self.term_count > 1:
            x = x.unflatten(2, (self.term_count, channels)).transpose(1, 2)
        # `torch.func.functional_call` does the same, but costs as much as a small kernel.
        attributes = vars(layer)
        attributes["channels"] = seed_count * channels
        for name in self.names:
            attributes[name] = getattr(self, name).expand(-1, seed_count, channels).flatten(1)
        return layer(x.flatten(1), graph).view(node_count, seed_count, channels)


class StackedModel:
    """`model`, converted in place, with a seed for each of `generators` and `scalings`."""

    def __init__(
        self,
        model: Model,
        generators: list[Generator],
        features: FeatureMatrix,
        scalings: list[Scaling | None],
        graph: Graph,
    ) -> None:
        self._scalings, self._model, self._graph = scalings, model, graph
        self.is_capturable = features.context.backend.is_capturable
        self._context = context = _ForwardContext(features, features.stack_scalings(scalings))
        self._requires_grad = {name: p.requires_grad for name, p in model.named_parameters()}
        states: dict[str, list[Tensor]] = defaultdict(list)
        for generator in generators:
            model.initialize_weights(generator)
            for key, view in model.view_saved_tensors().items():
                states[key].append(view.to(features.device, copy=True).contiguous())
        self._best = {key: torch.stack(tensors, 1) for key, tensors in states.items()}
        for name, layer in list(model.named_children()):
            if isinstance(layer, nn.Linear):
                setattr(model, name, _StackedLinear(layer, context))
            elif isinstance(layer, nn.Dropout):
                setattr(model, name, _StackedDropout(name, layer.p, context))
            else:
                setattr(model, name, _StackedFilter(layer))
        self._set_parameters({key: tensor.clone() for key, tensor in self._best.items()})

    def compute_logits(self, keys: Tensor | None) -> Any:
        """`[N, seeds, classes]`, with the dropout masks of `keys`, or in evaluation mode."""
        self._context.keys = keys
        return self._model(None, self._graph)

    def record_best(self, is_best: Tensor) -> None:
        """Copy the parameters of the seeds where `is_best` holds. This does not synchronize."""
        is_best = is_best[:, None]
        for key, parameter in self.parameters.items():
            if parameter.requires_grad:
                torch.where(is_best, parameter, self._best[key], out=self._best[key])

    def restore_best(self, index: int) -> dict[str, Tensor]:
        """Load one seed's recorded parameters, and return them as a saved model holds them."""
        for key, parameter in self.parameters.items():
            parameter.detach()[:, index] = self._best[key][:, index]
        return {key: best[:, index].to("cpu", copy=True) for key, best in self._best.items()}

    def select_seeds(self, indices: list[int]) -> None:
        """Keep only the seeds at `indices`."""
        self._scalings = [self._scalings[index] for index in indices]
        self._context.scaling = self._context.features.stack_scalings(self._scalings)
        self._best = {key: tensor[:, indices] for key, tensor in self._best.items()}
        self._set_parameters({key: p.detach()[:, indices] for key, p in self.parameters.items()})

    def _set_parameters(self, tensors: dict[str, Tensor]) -> None:
        self.parameters: dict[str, nn.Parameter] = {}
        for name, requires_grad in self._requires_grad.items():
            key, (owner, _, attribute) = SAVED_KEYS.get(name, name), name.rpartition(".")
            self.parameters[key] = nn.Parameter(tensors[key], requires_grad)
            self._model.get_submodule(owner).register_parameter(attribute, self.parameters[key])
