"""A trained model with its preprocessing and calibration, as one `torch.nn.Module`."""

import math
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from jacobiconv_fast.data.edges import has_weights, hash_graph, preprocess_edges
from jacobiconv_fast.data.preprocessing import Scaling, transform_features
from jacobiconv_fast.graph import Graph
from jacobiconv_fast.graph.inputs import Adjacency, read_edges
from jacobiconv_fast.models.base import Count, FilterModel, Model, Sizes
from jacobiconv_fast.models.custom import get_custom_arguments
from jacobiconv_fast.models.layers import PolySum
from jacobiconv_fast.training.calibration import Calibration
from jacobiconv_fast.training.settings import Settings


class Metadata(BaseModel):
    """Everything about a trained model except its tensors. `model.json` stores these fields."""

    num_nodes: Count  # in training; only a model with an embedding is tied to it
    num_features: Count
    classes: list[int]  # empty for the other tasks
    settings: Settings
    calibration: Calibration | None = None  # for regression, the map to the units of `y`
    target_shape: tuple[Count] | tuple[()] = ()  # of a row of `y`, if that is not a class
    predicts_float64: bool = False  # for regression, if float32 could not hold `y`
    is_weighted: bool = False  # It was trained with edge weights.
    graph_hash: str | None = None  # of the training graph, for a model with an embedding
    mutes_source_only_nodes: bool = False  # as in format 1
    data_schema: dict[str, Any] | None = None  # `schema` of the training data

    @property
    def task(self) -> str:
        """One of "classes", "labels" and "regression"."""
        return self.settings.task or "classes"

    @property
    def sizes(self) -> Sizes:
        out_channels = len(self.classes) or math.prod(self.target_shape)
        return Sizes(self.num_nodes, self.num_features, out_channels)


class Pipeline(nn.Module):
    """Maps raw features and edges to logits or predicted values, through the module `model`."""

    def __init__(self, model: nn.Module, metadata: Metadata, scaling: Scaling | None) -> None:
        super().__init__()
        self.model, self.metadata = model, metadata
        self.has_embedding = isinstance(model, Model) and model.has_embedding
        self.scaling = None if scaling is None else nn.Buffer(torch.stack(scaling))

    def forward(self, x: Any, edge_index: Adjacency, edge_weight: Tensor | None = None) -> Tensor:
        logits: Tensor = self.model(*self.preprocess(x, edge_index, edge_weight))
        metadata, dtype = self.metadata, logits.dtype
        if metadata.calibration is not None:
            logits = metadata.calibration.transform_logits(logits)
        if not metadata.classes:
            logits = logits.reshape(len(logits), *metadata.target_shape)
        return logits if metadata.predicts_float64 else logits.to(dtype)

    def preprocess(self, x: Any, adjacency: Adjacency, weight: Tensor | None) -> tuple[Any, ...]:
        """The arguments of `model`. Raise if the trained model does not apply to this input."""
        metadata, parameter = self.metadata, next(self.parameters())
        num_nodes, settings, expected = metadata.num_nodes, metadata.settings, metadata.num_features
        if not self.has_embedding:
            if not isinstance(x, Tensor) or x.dim() != 2:
                raise ValueError(f"x must be a tensor of shape [N, {expected}]")
            num_nodes, count = x.shape
            if count != expected:
                raise ValueError(f"x has {count} features, but the model was trained on {expected}")
            scaling = None if self.scaling is None else Scaling(*self.scaling)
            x = transform_features(x, settings.normalize_features, scaling, parameter.dtype)
        device, is_weighted = parameter.device, metadata.is_weighted
        try:
            edges = preprocess_edges(adjacency, weight, num_nodes, settings.symmetrize, device)
        except IndexError:
            self.check_same_graph(False)
            raise
        if is_weighted and edges[1] is None:
            raise ValueError("the model was trained with edge_weight, but the data has none")
        if metadata.graph_hash is not None:
            self.check_same_graph(hash_graph(*edges, num_nodes) == metadata.graph_hash)
        if isinstance(self.model, Model):
            return x, Graph.from_edges(read_edges(*edges), num_nodes, self.model.convention, False)
        return get_custom_arguments(x, edges, is_weighted or has_weights(adjacency, weight))

    def get_filter_model(self) -> FilterModel:
        if not isinstance(self.model, FilterModel) or isinstance(self.model.prop, PolySum):
            raise ValueError(f"{self.metadata.settings.model} has no single filter for each class")
        return self.model

    def check_same_graph(self, is_same: bool) -> None:
        """Raise if the model has an embedding and the input is not the training graph."""
        if self.has_embedding and not is_same:
            raise ValueError(
                f"the model has a row for each of the {self.metadata.num_nodes} nodes of the graph"
                " that it was trained on, and the data is another graph; train a model on it"
            )
