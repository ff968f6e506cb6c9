"""The replacement for PyG's `ChebConv`."""

import torch
from torch import Tensor
from torch_geometric import nn as pyg

from jacobiconv_fast._utils.limits import MAX_K, check_count
from jacobiconv_fast._utils.modes import cache_constant, is_readable
from jacobiconv_fast.bases import Chebyshev, Expansion
from jacobiconv_fast.graph import Convention, Graph
from jacobiconv_fast.graph.inputs import Adjacency, is_edge_list
from jacobiconv_fast.nn.base import get_edges
from jacobiconv_fast.nn.drop_in import DropIn, mix_terms
from jacobiconv_fast.nn.scaled_laplacian import scale_laplacian


@cache_constant
def _expand_chebyshev(steps: int, slope: float, shift: float, device: torch.device) -> Expansion:
    """T_k(slope z + shift)."""
    s, _, u = Chebyshev().table(check_count("K", steps, MAX_K)).to(device).unbind(1)
    return Expansion(torch.stack([s * slope, s * shift, u], 1))


class ChebConv(DropIn, pyg.ChebConv):  # type: ignore[misc]
    """PyG's `ChebConv`: bias + Σ_k lins[k](T_k(2 L / lambda_max - I) x).

    L is I - Â, or D - A with no normalisation. `lambda_max` is by default twice L's largest entry.
    """

    def get_convention(self, edge_index: Adjacency) -> Convention:
        # `get_laplacian` counts the degree of row 0, whichever way the messages flow.
        reverse = self.flow == "target_to_source"
        return Convention(self.normalization, "drop", "in" if reverse else "out", reverse)

    def accepts_graph(self, graph: Graph) -> bool:
        return graph.convention.equals_ignoring_source_only_nodes(self.get_convention(graph))

    def forward(
        self,
        x: Tensor,
        edge_index: Adjacency,
        edge_weight: Tensor | None = None,
        batch: Tensor | None = None,
        lambda_max: Tensor | float | None = None,
    ) -> Tensor:
        if self.needs_pyg_path(x, edge_index):
            return self.run_pyg_forward(x, edge_index, edge_weight, batch, lambda_max)
        operator, lins = self.get_operator(x, edge_index, edge_weight), list(self.lins)
        weight = edge_weight if is_edge_list(edge_index) else get_edges(edge_index, None).weight
        fixed = _read_fixed_lambda(lambda_max, weight) if self.normalization else None
        if fixed:  # The scaled Laplacian is then linear in Â, which the table can carry.
            expansion = _expand_chebyshev(len(lins) - 1, -2 / fixed, 2 / fixed - 1, x.device)
        else:
            edges = get_edges(edge_index, weight if is_edge_list(edge_index) else None)
            convention = self.get_convention(edge_index)
            operator = scale_laplacian(operator, convention, x, edges, batch, lambda_max)
            expansion = _expand_chebyshev(len(lins) - 1, 1.0, 0.0, x.device)
        return mix_terms(operator, x, expansion, lins, self.bias)


def _read_fixed_lambda(lambda_max: Tensor | float | None, weight: Tensor | None) -> float | None:
    """The lambda_max of a normalised Laplacian, if it is one number that needs no gradient."""
    if lambda_max is None:
        # Without negative weights, no entry exceeds the diagonal's 1.
        if weight is None or (is_readable(weight) and (not weight.numel() or weight.min() >= 0)):
            return 2.0
        return None
    if not isinstance(lambda_max, Tensor):
        return float(lambda_max) if isinstance(lambda_max, int | float) else None
    is_fixed = lambda_max.numel() == 1 and not lambda_max.requires_grad
    return float(lambda_max) if is_fixed and is_readable(lambda_max) else None
