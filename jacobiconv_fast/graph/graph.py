"""`Graph`: the prepared operator that users hold."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from jacobiconv_fast._compat.tracing import is_eager, needs_grad
from jacobiconv_fast._utils.checks import check_signal
from jacobiconv_fast._utils.limits import MAX_NODES, check_count
from jacobiconv_fast._utils.modes import is_capturing, needs_tensor_path
from jacobiconv_fast.graph.bipartite import read_bipartite_edges
from jacobiconv_fast.graph.convention import Convention, create_default_convention
from jacobiconv_fast.graph.handles import to_device_handle, to_handle
from jacobiconv_fast.graph.inputs import Adjacency, Edges, check_square_size, read_edges
from jacobiconv_fast.graph.matrix import Matrix
from jacobiconv_fast.graph.prepare import find_or_prepare, has_equal_content

_CAPTURING_DEVICES = ("cuda",)
_MATMUL_NAMES = ("matmul", "__matmul__", "__rmatmul__")


class Graph:
    """A snapshot of a graph as the operator Â, ready for every dtype.

    Args:
        edge_index: a `[2, E]` edge list whose messages flow from row 0 to row 1, or a matrix
            (PyTorch, `torch_sparse` or SciPy) whose rows are the targets. The edges of a dense
            matrix are its nonzero entries.
        edge_weight: `[E]`. Weights that require gradients get them, until they change.
        num_nodes: by default the matrix's size, or the largest index plus one.
        normalization: `"sym"` for D^-1/2 A D^-1/2, `"rw"` for D^-1 A, `"col"` for A D^-1, or None.
            D is the weighted in-degree, and under `"col"` the out-degree. Under `"sym"`, a node
            whose in-degree is zero takes its out-degree.
        add_self_loops: give a loop of weight 1 to each node that has none.
        optimize: spend longer on the layout, for a graph that is used thousands of times.
    """

    is_transposed = False  # It comes from `t`, and `convention` describes the transpose.
    _is_format_1 = False  # It was pickled before source-only nodes sent messages.
    _other_degree: "Graph | None" = None
    _transpose: "Graph | None" = None

    def __init__(
        self,
        edge_index: Adjacency,
        edge_weight: Tensor | None = None,
        num_nodes: int | None = None,
        *,
        normalization: str | None = "sym",
        add_self_loops: bool = False,
        optimize: bool = False,
    ) -> None:
        convention = create_default_convention(normalization, add_self_loops)
        self._prepare(
            read_edges(edge_index, edge_weight, num_nodes), num_nodes, convention, optimize
        )

    @classmethod
    def from_edges(
        cls, edges: Edges, num_nodes: int | None, convention: Convention, optimize: bool
    ) -> "Graph":
        """A graph under any convention. Layers call this from `prepare`."""
        graph = cls.__new__(cls)
        graph._prepare(edges, num_nodes, convention, optimize)
        return graph

    @classmethod
    def from_bipartite(
        cls,
        edge_index: Tensor,
        size: tuple[int, int],
        edge_weight: Tensor | None = None,
        *,
        normalization: str | None = "sym",
        add_self_loops: bool = False,
        optimize: bool = False,
    ) -> "Graph":
        """The undirected graph on `size[0] + size[1]` nodes, with the second set last.

        Row 0 of `edge_index` counts the first set from 0, and row 1 the second.
        """
        convention = create_default_convention(normalization, add_self_loops)
        edges = read_bipartite_edges(edge_index, size, edge_weight)
        return cls.from_edges(edges, None, convention, optimize)

    def _prepare(
        self, edges: Edges, num_nodes: int | None, convention: Convention, optimize: bool
    ) -> None:
        size = _count_nodes(edges) if num_nodes is None else num_nodes
        size = check_square_size(edges, check_count("num_nodes", size, MAX_NODES))
        self.num_nodes = size
        self.num_edges = edges.source.shape[0]
        self.device = edges.source.device
        self.convention = convention
        self.optimize = optimize
        source, target, weight, _ = edges
        learnable = weight is not None and (weight.requires_grad or needs_grad(weight))
        self._given_weight = weight if learnable else None
        weight = self._expand_weight(weight)
        # Inside a trace or a transform the edges cannot be read, so each call looks them up.
        # On the tensor path there is nothing to prepare.
        self.is_deferred = not is_eager() or needs_tensor_path(self.device)
        self.fixed_matrix: Matrix | None = None  # the operator, if a call need not check it
        self.device_handle: Tensor | None = None
        self._has_source_only_nodes = True  # or that is not known
        if self.is_deferred:
            weight = None if weight is None else weight.detach().clone()
            self._snapshot = Edges(source.clone(), target.clone(), weight, (size, size))
            return
        self._set_matrix(matrix := self._build_matrix(Edges(source, target, weight, None)))
        self._has_source_only_nodes = matrix.has_source_only_nodes
        source, target = matrix.pattern.edges
        self._snapshot = Edges(source, target, matrix.edge_weight, (size, size))

    def _set_matrix(self, matrix: Matrix) -> None:
        self.matrix, self.handle = matrix, to_handle(matrix)
        if self._given_weight is None:
            self.fixed_matrix = matrix
            if self.device.type in _CAPTURING_DEVICES:
                self.device_handle = to_device_handle(matrix, self.device)

    def _expand_weight(self, weight: Tensor | None) -> Tensor | None:
        """A weight for each edge. A bipartite graph is given one for each pair of edges."""
        return weight if weight is None or weight.shape[0] == self.num_edges else weight.repeat(2)

    @property
    def learnable_weight(self) -> Tensor | None:
        """The caller's current weight of each edge, if it requires gradients."""
        return self._expand_weight(self._given_weight)

    def _build_matrix(self, edges: Edges) -> Matrix:
        shape = self.num_nodes, self.num_nodes
        return find_or_prepare(*edges[:3], shape, self.convention, optimize=self.optimize)

    @cached_property
    def matrix(self) -> Matrix:
        """The operator. Only a deferred graph has yet to build it."""
        return self._build_matrix(self._snapshot)

    def get_edges(self) -> Edges:
        """The edges that this graph was built from. They are its own: do not edit them."""
        return self._replace_weight(self.learnable_weight)

    def _replace_weight(self, learnable_weight: Tensor | None) -> Edges:
        source, target, weight, shape = self._snapshot
        return Edges(
            source, target, weight if learnable_weight is None else learnable_weight, shape
        )

    def get_original_convention(self) -> Convention:
        """The convention that this graph was built under, before any call of `t`."""
        return self.convention.transpose() if self.is_transposed else self.convention

    def t(self) -> "Graph":
        """The transposed operator Âᵀ, which shares this graph's layouts."""
        if self._transpose is not None:
            return self._transpose
        convention = self.convention.transpose()
        if self.is_deferred or not is_eager():
            other = self.rebuild(convention, self.optimize)
        else:
            other = Graph.__new__(Graph)
            vars(other).update(vars(self), convention=convention, _other_degree=None)
            if not self.matrix.is_symmetric or self._given_weight is not None:
                other._set_matrix(self.matrix.create_transposed_view())
            self._transpose = other
        other.is_transposed, other._is_format_1 = not self.is_transposed, self._is_format_1
        return other

    def __matmul__(self, x: Tensor) -> Tensor:
        """Â x, for `x` of shape `[..., N, C]`."""
        # The only import that points up the layers; pyproject.toml declares it.
        from jacobiconv_fast.ops.selection import select_operator

        check_signal("x", x)
        return select_operator(self, None, self.convention, x.shape[-2], x.device).multiply(x)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Serve `torch.matmul(graph, x)`, and `graph @ x` under TorchDynamo."""
        if getattr(func, "__name__", None) in _MATMUL_NAMES and len(args) == 2 and not kwargs:
            if isinstance(args[0], Graph):
                return args[0].__matmul__(args[1])
            # TorchDynamo moves the tensor to the left. A call that may have been `x @ graph` is
            # declined, and so runs eagerly.
            if torch.compiler.is_dynamo_compiling() and args[0].shape[-1:] != (args[1].num_nodes,):
                return args[1].__matmul__(args[0])
        return NotImplemented

    def rebuild(self, convention: Convention, optimize: bool) -> "Graph":
        """The graph of the same edges under `convention`."""
        self.check_weights_unchanged()
        return Graph.from_edges(
            self._replace_weight(self._given_weight), None, convention, optimize
        )

    def with_degree(self, degree: str) -> "Graph":
        """This graph under the other rule for source-only nodes, if `Convention.degree` differs.

        A graph of format 1 stays the operator that it was stored as.
        """
        if degree == self.convention.degree or self._is_format_1 or not self._has_source_only_nodes:
            return self
        convention = self.convention._replace(degree=degree)
        if convention.counts_out_degree != self.convention.counts_out_degree:
            return self.with_degree(convention.transpose().degree)  # `degree` is the original's.
        if self._other_degree is not None:
            return self._other_degree
        other = self.rebuild(convention, self.optimize)
        other.is_transposed = self.is_transposed
        if not (other.is_deferred or self.is_deferred):
            self._other_degree = other
        return other

    def check_weights_unchanged(self) -> None:
        """Raise if the learnable weights have changed, where they can be read."""
        if self._given_weight is not None and is_eager() and not needs_tensor_path(self.device):
            check_weights_unchanged(self.matrix, self.learnable_weight)

    def to(self, device: torch.device | str | int) -> "Graph":
        """This graph on `device`."""
        if torch.empty(0, device=device).device == self.device:
            return self
        self.check_weights_unchanged()
        source, target, weight, shape = self._replace_weight(self._given_weight)
        weight = None if weight is None else weight.to(device)
        edges = Edges(source.to(device), target.to(device), weight, shape)
        moved = Graph.from_edges(edges, None, self.convention, self.optimize)
        moved.is_transposed, moved._is_format_1 = self.is_transposed, self._is_format_1
        return moved

    def __getstate__(self) -> dict[str, Any]:
        self.check_weights_unchanged()
        return {
            "edges": self._replace_weight(self._given_weight)._asdict(),
            "convention": self.convention._asdict(),
            "optimize": self.optimize,
            "format": 1 if self._is_format_1 else 2,
            "transposed": self.is_transposed,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        edges, convention = Edges(**state["edges"]), Convention(**state["convention"])
        self._prepare(edges, None, convention, state["optimize"])
        self._is_format_1 = state.get("format", 1) == 1
        self.is_transposed = state.get("transposed", False)

    def __repr__(self) -> str:
        settings = ", ".join(f"{key}={value!r}" for key, value in self.convention._asdict().items())
        return f"Graph(num_nodes={self.num_nodes}, num_edges={self.num_edges}, {settings})"


def check_weights_unchanged(matrix: Matrix, learnable_weight: Tensor | None) -> None:
    """Raise if the learnable weights behind a graph no longer equal its snapshot."""
    if learnable_weight is None or is_capturing(learnable_weight):
        return
    if not has_equal_content(matrix.edge_weight, learnable_weight):
        raise ValueError(
            "edge_weight has changed since this Graph was built from it; build the Graph again,"
            " or pass edge_index and edge_weight to the layer"
        )


def _count_nodes(edges: Edges) -> int:
    if edges.shape is not None:
        return edges.shape[0]
    if edges.source.numel() == 0:
        return 0
    largest = int(torch.maximum(edges.source.max(), edges.target.max()))
    if largest >= MAX_NODES:
        raise IndexError(
            f"edge_index holds node {largest:,}, past the limit of {MAX_NODES:,} nodes;"
            " number the nodes from 0"
        )
    return max(largest + 1, 0)
