"""Reads, symmetrizes and hashes the graph of a `Data`."""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import coalesce, to_undirected

from jacobiconv_fast.graph import Graph
from jacobiconv_fast.graph.inputs import Adjacency, read_edges

EdgeList = tuple[Tensor, Tensor | None]  # `edge_index` and `edge_weight`


def count_nodes(data: Data, default: int | None = None) -> int:
    """From `x`, `num_nodes` or `y`; otherwise `default`, or the number that the edges imply."""
    count = data.num_nodes if "num_nodes" in data else None
    x, y = data.get("x"), data.get("y")
    if isinstance(x, Tensor) and x.dim():
        if count not in (None, len(x)):
            raise ValueError(f"x has {len(x)} rows, but num_nodes is {count}")
        return len(x)
    if count is None:
        count = len(y) if isinstance(y, Tensor) and y.dim() else default
    return Graph(get_adjacency(data)[0]).num_nodes if count is None else int(count)


def get_adjacency(data: Data) -> tuple[Adjacency, Tensor | None]:
    """`edge_index`, or else `adj_t`, and the detached `edge_weight`."""
    adjacency, weight = data.get("edge_index", data.get("adj_t")), data.get("edge_weight")
    if adjacency is None:
        raise ValueError("the data has no edge_index")
    if "edge_index" in data and "adj_t" in data:
        edge_counts = {len(read_edges(value).source) for value in (adjacency, data.adj_t)}
        if len(edge_counts) > 1 or (weight is None and has_weights(data.adj_t, None)):
            raise ValueError("the data has both edge_index and adj_t, which differ; remove one")
    return adjacency, weight.detach() if isinstance(weight, Tensor) else weight


def has_weights(adjacency: Adjacency, edge_weight: Tensor | None) -> bool:
    """Whether there is an `edge_weight`, or a sparse matrix with a value other than 1."""
    if edge_weight is not None:
        return True
    values = read_edges(adjacency).weight
    return values is not None and bool((values != 1).any())


def preprocess_edges(
    adjacency: Adjacency,
    edge_weight: Tensor | None,
    num_nodes: int,
    symmetrize: bool,
    device: torch.device,
) -> EdgeList:
    """An int64 edge list and float64 weights. `symmetrize` averages a pair's two weights."""
    # `Graph` validates every index and weight.
    source, target, weight, _ = Graph(
        adjacency, edge_weight, num_nodes, normalization=None
    ).get_edges()
    edge_index = torch.stack([source, target]).to(device, torch.int64)
    weight = None if weight is None else weight.to(device, torch.float64)
    if not symmetrize:
        return edge_index, weight
    if weight is not None:
        edge_index, weight = coalesce(edge_index, weight, num_nodes)
    edges: EdgeList = to_undirected(edge_index, weight, num_nodes, "mean")
    return edges


def hash_graph(edge_index: Tensor, edge_weight: Tensor | None, num_nodes: int) -> str:
    """A digest of the adjacency matrix, which does not depend on the order of the edges."""
    weight = torch.ones_like(edge_index[0]) if edge_weight is None else edge_weight
    edge_index, weight = coalesce(edge_index.cpu(), weight.cpu().double(), num_nodes)
    return hash_tensors(str(num_nodes), [("edges", edge_index), ("weight", weight.float())])


def hash_tensors(prefix: str, tensors: Iterable[tuple[str, Tensor]]) -> str:
    """A digest of `prefix` and of named dense or sparse tensors. Stored files hold its results."""
    digest = hashlib.sha256(prefix.encode())
    for name, tensor in tensors:
        digest.update(f"{name} {list(tensor.shape)}".encode())
        parts = [tensor]
        if tensor.layout != torch.strided:
            coo = tensor.to_sparse_coo().coalesce()
            parts = [coo.indices(), coo.values()]
        for part in parts:
            flat = part.detach().cpu().contiguous().view(-1)
            digest.update(flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
