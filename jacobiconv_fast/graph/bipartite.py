"""Numbers the two node sets of a bipartite graph as one."""

import torch
from torch import Tensor

from jacobiconv_fast._utils.limits import MAX_NODES, check_count
from jacobiconv_fast._utils.modes import is_readable
from jacobiconv_fast.graph.inputs import Edges, is_edge_list, read_edges


def read_bipartite_edges(
    edge_index: Tensor, size: tuple[int, int], edge_weight: Tensor | None
) -> Edges:
    """Each edge, then each edge reversed. The weight stays the caller's, with one for each pair."""
    if not isinstance(size, tuple | list) or len(size) != 2:
        raise TypeError(f"size must be the node counts of the two sets, not {size!r}")
    counts = [check_count(f"size[{row}]", size[row], MAX_NODES) for row in range(2)]
    if not is_edge_list(edge_index):
        raise TypeError(
            "edge_index must be a [2, E] integer tensor, with a row for each set, not"
            f" {getattr(edge_index, 'dtype', 'a')} {type(edge_index).__name__}"
        )
    first, second, weight, _ = read_edges(edge_index, edge_weight)
    first, second = _offset_nodes(first, 0, counts), _offset_nodes(second, 1, counts)
    shape = sum(counts), sum(counts)
    return Edges(torch.cat([first, second]), torch.cat([second, first]), weight, shape)


def _offset_nodes(nodes: Tensor, row: int, counts: list[int]) -> Tensor:
    is_invalid = (nodes < 0) | (nodes >= counts[row])
    if is_readable(nodes) and is_invalid.any():
        raise IndexError(
            f"edge_index[{row}] holds node {int(nodes[is_invalid][0])}, but size[{row}] is"
            f" {counts[row]}; count each set's nodes from 0"
        )
    # In a trace, preparation rejects the -1.
    return (nodes + row * counts[0]).masked_fill(is_invalid, -1)
