"""The two conditions of Theorem 4.1, counted as in Table 7. This alone needs eigenvectors."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from jacobiconv_fast.graph.inputs import Adjacency
from jacobiconv_fast.spectral.operator import prepare_operator
from jacobiconv_fast.spectral.signals import check_energy, check_features, split_channels

MAX_DENSE_NODES = 10_000  # where the decomposition holds 4 GB


class Universality(NamedTuple):
    """The violations of the conditions under which a linear GNN can produce any prediction."""

    missing: int  # N_miss: eigenvectors in the eigenspaces where x has no component
    multiple: int  # distinct eigenvalues that occur more than once
    distinct: int

    @property
    def multiple_share(self) -> float:
        """R_multi, from 0 to 1."""
        return self.multiple / self.distinct


def universality(
    x: Tensor, graph: Adjacency, *, tolerance: float = 1e-9, threshold: float = 1e-7
) -> Universality:
    """Missing frequencies and multiple eigenvalues, for up to `MAX_DENSE_NODES` nodes.

    Args:
        tolerance: neighbouring eigenvalues this close are one.
        threshold: a frequency is missing if it holds at most this fraction of each channel's norm.
            The default is just above the rounding of a float32 `x`.
    """
    check_features(x)
    num_nodes = x.shape[-2]
    if num_nodes > MAX_DENSE_NODES:
        raise ValueError(
            f"universality needs a dense eigendecomposition, and {num_nodes:,} nodes exceed its"
            f" limit of {MAX_DENSE_NODES:,}; signal_density works at any size"
        )
    for name, value in (("tolerance", tolerance), ("threshold", threshold)):
        if not 0 <= value < 1:
            raise ValueError(f"{name} must be at least 0 and under 1, not {value}")
    check_energy(torch.stack([block.norm() for block in split_channels(x)]))
    matrix = prepare_operator(x, graph).context.matrix
    entries = matrix.pattern.rows, matrix.pattern.cols
    values = matrix.compute_entry_values().double()
    adjacency = values.new_zeros(num_nodes, num_nodes).index_put_(entries, values, accumulate=True)
    # NumPy's LAPACK took 0.57 of the time of PyTorch's, on Cora and an AMD EPYC.
    eigenvalues, vectors = map(torch.from_numpy, np.linalg.eigh(adjacency.cpu().numpy()))

    # Whole eigenspaces are tested, because the choice of vectors within one is arbitrary.
    space = pad(eigenvalues.diff() > tolerance, (1, 0)).cumsum(0)
    multiplicity = space.bincount()
    is_present = torch.zeros_like(multiplicity, dtype=torch.bool)
    for block in split_channels(x):
        channels = normalize(block.cpu().movedim(-2, 0).flatten(1), dim=0, eps=1e-300)
        energy = channels.new_zeros(len(multiplicity), channels.shape[1])
        energy.index_add_(0, space, (vectors.T @ channels).square())
        is_present |= energy.amax(1) > threshold**2
    missing = int(multiplicity[~is_present].sum())
    return Universality(missing, int((multiplicity > 1).sum()), len(multiplicity))
