"""`cached=True` for the drop-ins whose PyG layer stores the result of `gcn_norm`."""

from typing import Any

from torch import Tensor
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.typing import SparseTensor

from jacobiconv_fast._compat.pyg_caches import get_cached_edges, set_cached_edges
from jacobiconv_fast._compat.tracing import is_eager
from jacobiconv_fast._utils.checks import check_signal
from jacobiconv_fast.graph import Convention, Graph
from jacobiconv_fast.graph.inputs import Adjacency, is_edge_list, read_edges
from jacobiconv_fast.nn.drop_in import DropIn
from jacobiconv_fast.ops.linear_operator import LinearOperator
from jacobiconv_fast.ops.selection import select_operator


class CachingDropIn(DropIn):
    """A drop-in with PyG's options `normalize`, `add_self_loops` and `cached`."""

    improved = False  # an option of `GCNConv` alone
    # A value of PyG's cache, and its operator, which is valid while PyG's cache is that object.
    _cached_graph: tuple[Any, Graph | None] = None, None

    def get_convention(self, edge_index: Adjacency) -> Convention:
        return self.get_gcn_convention(edge_index, self.normalize, self.add_self_loops)

    def uses_cache(self, edge_index: Adjacency) -> bool:
        """Whether this call reads or fills PyG's cache. A `Graph` bypasses it."""
        return bool(
            self.normalize
            and isinstance(edge_index, (Tensor, SparseTensor))
            and (self.cached or get_cached_edges(self, edge_index) is not None)
        )

    def needs_pyg_path(self, x: Any, edge_index: Adjacency) -> bool:
        if self.explain and self.uses_cache(edge_index):
            return True
        return super().needs_pyg_path(x, edge_index)

    def get_operator(
        self, x: Tensor, edge_index: Adjacency, edge_weight: Tensor | None
    ) -> LinearOperator:
        if not self.uses_cache(edge_index):
            return super().get_operator(x, edge_index, edge_weight)
        check_signal("x", x)
        num_nodes = x.shape[-2]
        cache = get_cached_edges(self, edge_index)
        if cache is None:
            cache = self._fill_cache(
                x, edge_index, edge_weight if is_edge_list(edge_index) else None
            )
        index, values = cache if isinstance(cache, tuple) else (cache, None)
        convention = self.get_gcn_convention(edge_index, False, False)
        if not is_eager():
            return select_operator(index, values, convention, num_nodes, x.device)
        if self._cached_graph[0] is not cache:
            edges = read_edges(index, values, num_nodes)
            self._cached_graph = cache, Graph.from_edges(edges, num_nodes, convention, False)
        return select_operator(self._cached_graph[1], None, convention, num_nodes, x.device)

    def normalize_edges(self, x: Tensor, edge_index: Adjacency, edge_weight: Tensor | None) -> Any:
        """The result of `gcn_norm`, which is stored in PyG's cache if `cached` is set."""
        if isinstance(edge_index, Tensor) and not is_edge_list(edge_index):
            # `gcn_norm` refuses CSC, and has no gradient for COO.
            edge_index = edge_index.to_sparse_coo().coalesce().to_sparse_csr()
        elif edge_weight is not None:
            edge_weight = edge_weight.flatten()
        options = self.improved, self.add_self_loops, self.flow, x.dtype
        normalized = gcn_norm(edge_index, edge_weight, x.size(self.node_dim), *options)
        if self.cached:
            set_cached_edges(self, normalized)
        return normalized

    def _fill_cache(self, x: Tensor, edge_index: Adjacency, edge_weight: Tensor | None) -> Any:
        # This validates the edges, and makes a faster operator than normalised values do.
        graph = self.prepare(edge_index, edge_weight, x.shape[-2]) if is_eager() else None
        cache = self.normalize_edges(x, edge_index, edge_weight)
        if graph is not None and graph.learnable_weight is None and not self.improved:
            self._cached_graph = cache, graph
        return cache
