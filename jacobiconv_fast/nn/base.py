"""What every filter layer shares: its operator, and how that is prepared and selected."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from jacobiconv_fast._compat.modules import GenericMessagePassing
from jacobiconv_fast._utils.checks import check_signal
from jacobiconv_fast._utils.modes import get_widest_dtype
from jacobiconv_fast.graph import Convention, Graph
from jacobiconv_fast.graph.inputs import Adjacency, Edges, is_dense_matrix, is_edge_list, read_edges
from jacobiconv_fast.ops.dense_operator import DenseOperator
from jacobiconv_fast.ops.linear_operator import LinearOperator
from jacobiconv_fast.ops.plans import run_cached_plan
from jacobiconv_fast.ops.selection import select_operator


class FilterLayer(GenericMessagePassing):
    """A `MessagePassing`, so that PyG's explainers find it, which runs on the fused kernels."""

    # Such a layer can fall back on PyG's code, which has no dense matrix and no `Graph.t`.
    has_pyg_parent = True

    def get_convention(self, edge_index: Adjacency) -> Convention:
        """The operator that this layer builds from this kind of input."""
        raise NotImplementedError

    def accepts_graph(self, graph: Graph) -> bool:
        """Whether `graph` is the operator that this layer needs."""
        required = self.get_convention(graph)
        if required.normalization is None or graph.convention.equals_ignoring_source_only_nodes(
            required
        ):
            return True
        original = graph.get_original_convention()
        return not self.has_pyg_parent and original.equals_ignoring_source_only_nodes(required)

    def prepare(
        self,
        edge_index: Adjacency,
        edge_weight: Tensor | None = None,
        num_nodes: int | None = None,
        optimize: bool = False,
    ) -> Graph:
        """The `Graph` that this layer needs, to pass in place of `edge_index`.

        The arguments are those of `Graph`. Given a `Graph`, it prepares that one's edges again.
        """
        convention = self.get_convention(edge_index)
        if not isinstance(edge_index, Graph):
            edges = read_edges(edge_index, edge_weight, num_nodes)
            return Graph.from_edges(edges, num_nodes, convention, optimize)
        if edge_weight is not None or num_nodes not in (None, edge_index.num_nodes):
            raise ValueError("a Graph has its own edge_weight and num_nodes; pass it alone")
        graph = edge_index.rebuild(convention, optimize)
        return graph.t() if edge_index.is_transposed else graph

    def run_cached_plan(
        self, edge_index: Adjacency, edge_weight: Tensor | None, key: object, *tensors: Any
    ) -> Tensor | None:
        """The result of a call like an earlier one on the same `Graph`, or None for any other.

        This skips validation, so `key` must hold every attribute that the earlier call read.
        """
        if (
            is_dynamo_compiling()
            or type(edge_index) is not Graph
            or (matrix := edge_index.fixed_matrix) is None
            or edge_weight is not None
            or getattr(tensors[0], "is_nested", True)  # A guard would abort on its strides.
            or self.explain
            or self.has_custom_messages()
        ):
            return None
        return run_cached_plan(matrix, key, *tensors)

    def get_operator(
        self, x: Tensor, edge_index: Adjacency, edge_weight: Tensor | None
    ) -> LinearOperator:
        """Â for one call, scaled by an explainer's mask if there is one."""
        check_signal("x", x)
        if isinstance(edge_index, Graph):
            if (required := self.get_convention(edge_index)) != edge_index.convention:
                self.check_graph(edge_index)
                if required.normalization == "sym":
                    edge_index = edge_index.with_degree(required.degree)
            convention = edge_index.convention
        else:
            convention = self.get_convention(edge_index)
            if self.has_pyg_parent and is_dense_matrix(edge_index):
                advice = "[0].to_sparse() and so on" if edge_index.dim() == 3 else ".to_sparse()"
                raise TypeError(
                    f"{type(self).__name__} takes no dense matrix, as in PyG;"
                    f" pass edge_index{advice}"
                )
        mask = self.get_edge_mask()
        operator = select_operator(edge_index, edge_weight, convention, x.shape[-2], x.device, mask)
        if not self.has_custom_messages():
            return operator
        if isinstance(operator, DenseOperator):  # Each entry is an edge, in row-major order.
            nodes = torch.arange(x.shape[-2], device=x.device)
            index = torch.cartesian_prod(nodes, nodes).T.flip(0)
            values = operator.get_matrix(x).flatten(-2)
        else:
            index, values = list_weighted_entries(get_edges(edge_index, edge_weight), convention, x)
        index = index.flip(0) if self.flow == "target_to_source" else index
        return operator.replace_matmul(lambda y: self.propagate(index, x=y, edge_weight=values))

    def check_graph(self, graph: Graph) -> None:
        """Raise if `graph` was prepared as another operator."""
        if self.accepts_graph(graph):
            return
        if graph.is_transposed and self.has_pyg_parent:
            advice = "for the reversed edges, pass the layer's prepare(edge_index.flip(0))"
        else:
            advice = "build it with the layer's prepare(), which takes this Graph too"
        raise ValueError(
            f"edge_index is a Graph prepared as {graph.convention}, but this"
            f" {type(self).__name__} needs {self.get_convention(graph)}; {advice}"
        )


class WeightedMessages:
    """The messages of a layer with no parent in PyG, for the calls that a hook takes part in."""

    has_pyg_parent = False

    def message(self, x_j: Tensor, edge_weight: Tensor) -> Tensor:
        return edge_weight.unsqueeze(-1) * x_j


def to_adjacency_eigenvalues(lam: Tensor, device: torch.device) -> Tensor:
    """z = 1 - `lam`, in the widest dtype of `device`."""
    return 1 - torch.as_tensor(lam, dtype=get_widest_dtype(device), device=device)


def get_edges(edge_index: Adjacency, edge_weight: Tensor | None) -> Edges:
    """The edges of a layer's input, before any convention."""
    if isinstance(edge_index, Graph):
        return edge_index.get_edges()
    return read_edges(edge_index, edge_weight)


def list_weighted_entries(edges: Edges, convention: Convention, x: Tensor) -> tuple[Tensor, Tensor]:
    """Â as PyG's normalised `edge_index` and `edge_weight`, for the signal `x`."""
    source, target, num_nodes = edges.source.long(), edges.target.long(), x.shape[-2]
    index = torch.stack(convention.list_entries(source, target, num_nodes)[::-1])
    values = convention.compute_values(source, target, edges.weight, num_nodes).to(x.dtype)
    if not convention.drops_loops:
        return index, values
    kept = torch.nn.functional.pad(source != target, (0, len(values) - len(source)), value=True)
    return index[:, kept], values[kept]


def get_gcn_loop_rule(edge_index: Adjacency) -> str:
    """How PyG's `gcn_norm` adds loops to this kind of input, as `Convention.loops`."""
    if is_edge_list(edge_index):
        return "fill"
    if isinstance(edge_index, Graph):
        return edge_index.convention.loops if edge_index.convention.adds_loops else "fill"
    return "reset" if hasattr(edge_index, "sparse_sizes") else "add"
