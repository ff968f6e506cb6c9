"""The replacements for PyG's `LabelPropagation` and `CorrectAndSmooth`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch_geometric import nn as pyg
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import one_hot

from jacobiconv_fast._compat.tracing import is_eager
from jacobiconv_fast._utils.checks import check_signal
from jacobiconv_fast.backends.interface import Projection
from jacobiconv_fast.graph import Convention, Graph
from jacobiconv_fast.graph.inputs import Adjacency, is_edge_list, read_edges
from jacobiconv_fast.nn.drop_in import DropIn
from jacobiconv_fast.ops.iteration import run_fused_iteration, run_iteration
from jacobiconv_fast.ops.linear_operator import LinearOperator
from jacobiconv_fast.ops.selection import select_operator

_MAX_SCALE = 1000  # of `autoscale`, as in PyG


class LabelPropagation(DropIn, pyg.LabelPropagation):  # type: ignore[misc]
    """PyG's `LabelPropagation`: `num_layers` steps of z ← post_step(alpha Â z + (1 - alpha) y)."""

    def get_convention(
        self, edge_index: Adjacency, edge_weight: Tensor | None = None
    ) -> Convention:
        """PyG normalises only if there is no `edge_weight`, or a `SparseTensor` has no values."""
        if isinstance(edge_index, Graph):
            normalize = edge_index.convention.normalization is not None
        elif hasattr(edge_index, "has_value"):
            normalize = not edge_index.has_value()
        else:
            normalize = edge_weight is None
        return self.get_gcn_convention(edge_index, normalize, False)

    def prepare(
        self,
        edge_index: Adjacency,
        edge_weight: Tensor | None = None,
        num_nodes: int | None = None,
        optimize: bool = False,
    ) -> Graph:
        convention = self.get_convention(edge_index, edge_weight)
        edges = read_edges(edge_index, edge_weight, num_nodes)
        return Graph.from_edges(edges, num_nodes, convention, optimize)

    def get_operator(
        self, x: Tensor, edge_index: Adjacency, edge_weight: Tensor | None
    ) -> LinearOperator:
        if edge_weight is None or isinstance(edge_index, Graph):
            return super().get_operator(x, edge_index, edge_weight)
        check_signal("y", x)
        convention = self.get_convention(edge_index, edge_weight)
        weight = edge_weight if is_edge_list(edge_index) else None
        return select_operator(edge_index, weight, convention, x.shape[-2], x.device)

    def to_pyg_input(
        self, x: Tensor, graph: Adjacency, edge_weight: Tensor | None
    ) -> tuple[Adjacency, Tensor | None]:
        index, weight = super().to_pyg_input(x, graph, edge_weight)
        if isinstance(graph, Graph) and graph.convention.normalization is not None:
            index, weight = gcn_norm(index, weight, graph.num_nodes, add_self_loops=False)
        return index, weight

    @torch.no_grad()
    def forward(
        self,
        y: Tensor,
        edge_index: Adjacency,
        mask: Tensor | None = None,
        edge_weight: Tensor | None = None,
        post_step: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        labels = _encode_labels(y)
        # PyG's weights promote integer and half labels.
        weight_dtype = torch.get_default_dtype() if edge_weight is None else edge_weight.dtype
        out = labels.to(torch.promote_types(labels.dtype, weight_dtype))
        if (
            self.num_layers < 1
            or self.explain
            or self.flow != "source_to_target"
            or self.needs_pyg_path(out, edge_index)
        ):
            edge_index, edge_weight = self.to_pyg_input(out, edge_index, edge_weight)
            result: Tensor = super().forward(y, edge_index, mask, edge_weight, post_step)
            return result
        operator = self.get_operator(out, edge_index, edge_weight)
        if mask is not None:
            known, out = out[mask], torch.zeros_like(out)
            out[mask] = known
        step = Projection(0.0, 1.0) if post_step is None else post_step
        arguments = out, self.num_layers, self.alpha, step
        if (fused := run_fused_iteration(operator, *arguments)) is not None:
            return fused
        get_operator = partial(self.get_operator, edge_index=edge_index, edge_weight=edge_weight)
        return run_iteration(operator, *arguments, get_operator)


def _encode_labels(y: Tensor, num_classes: int | None = None) -> Tensor:
    """`y`, or its one-hot encoding if it is a vector or a column of class indices."""
    if y.dtype != torch.long or y.shape[0] != y.numel():
        return y
    encoded: Tensor = one_hot(y.flatten(), num_classes)
    return encoded


class CorrectAndSmooth(pyg.CorrectAndSmooth):  # type: ignore[misc]
    """PyG's `CorrectAndSmooth`: propagates the errors of a prediction, and then its labels."""

    def __init__(
        self,
        num_correction_layers: int,
        correction_alpha: float,
        num_smoothing_layers: int,
        smoothing_alpha: float,
        autoscale: bool = True,
        scale: float = 1.0,
    ) -> None:
        correction = num_correction_layers, correction_alpha
        super().__init__(*correction, num_smoothing_layers, smoothing_alpha, autoscale, scale)
        self.prop1.__class__ = self.prop2.__class__ = LabelPropagation

    def prepare(
        self,
        edge_index: Adjacency,
        edge_weight: Tensor | None = None,
        num_nodes: int | None = None,
        optimize: bool = False,
    ) -> Graph:
        """The `Graph` that this model needs, to pass in place of `edge_index`."""
        graph: Graph = self.prop1.prepare(edge_index, edge_weight, num_nodes, optimize)
        return graph

    def correct(
        self,
        y_soft: Tensor,
        y_true: Tensor,
        mask: Tensor,
        edge_index: Adjacency,
        edge_weight: Tensor | None = None,
    ) -> Tensor:
        """`y_soft` plus its propagated error. `y_true` holds the labels of the nodes in `mask`."""
        if not is_eager():
            out: Tensor = super().correct(y_soft, y_true, mask, edge_index, edge_weight)
            return out
        index = torch.arange(len(y_soft), device=y_soft.device)[mask]
        assert len(y_true) == len(index), f"y_true has {len(y_true)} rows, not {len(index)}"
        labels = _encode_labels(y_true, y_soft.shape[-1]).to(y_soft.dtype)
        known, error = labels - y_soft.index_select(0, index), torch.zeros_like(y_soft)
        error.index_copy_(0, index, known)
        if self.autoscale:
            step = Projection(-1.0, 1.0)
        else:
            is_labelled = index.new_zeros(len(y_soft), 1, dtype=torch.bool)
            step = Projection(is_fixed=is_labelled.index_fill_(0, index, True), fixed_values=error)
        smoothed: Tensor = self.prop1(error, edge_index, edge_weight=edge_weight, post_step=step)
        if not self.autoscale:
            return y_soft.add(smoothed * self.scale)
        scale = known.abs().sum() / len(index) / smoothed.abs().sum(1, keepdim=True)
        return y_soft.addcmul(scale.masked_fill(scale > _MAX_SCALE, 1), smoothed)
