"""The basis that is orthonormal for a signal, whose Hessian is the identity (section 5.1)."""

import torch
from torch import Tensor

from jacobiconv_fast._utils.limits import check_count
from jacobiconv_fast.bases import Recurrence
from jacobiconv_fast.graph.inputs import Adjacency
from jacobiconv_fast.spectral.conditioning import MAX_ANALYSIS_K
from jacobiconv_fast.spectral.operator import prepare_operator
from jacobiconv_fast.spectral.signals import check_energy, check_features

# A three-term recurrence loses orthogonality by about 1e-16 over this residual (Paige's theorem).
_MIN_RESIDUAL = 1e-9


def orthonormal_basis(x: Tensor, graph: Adjacency, K: int) -> Recurrence:
    """The basis whose terms P_k(Â) x are orthogonal, each with the norm of `x`, by Lanczos.

    The channels of `x` count as one signal; pass `x[:, [c]]` for one channel's own basis.
    """
    check_features(x)
    K = check_count("K", K, MAX_ANALYSIS_K)
    operator = prepare_operator(x, graph)
    term = x.detach().to_dense().double().contiguous()
    if (norm := check_energy(term.norm())) == 0:
        raise ValueError("x is all zeros, so no basis is orthonormal for it")
    term = term / norm
    previous = torch.zeros_like(term)
    alphas: list[float] = []
    betas = [0.0]
    for k in range(K):
        residual = operator.multiply(term).sub_(previous, alpha=betas[-1])
        alphas.append(float(residual.flatten() @ term.flatten()))
        betas.append(float(residual.sub_(term, alpha=alphas[-1]).norm()))
        if _compute_min_residual(alphas, betas[1:]) < _MIN_RESIDUAL:
            raise ValueError(
                f"x has orthonormal terms only up to degree {k} on this graph: beyond it the"
                f" Krylov space is exhausted and rounding dominates; lower K from {K} to {k}"
            )
        previous, term = term, residual.div_(betas[-1])
    s = [1 / beta for beta in betas[1:]]
    return Recurrence(s, [-alphas[k] * s[k] for k in range(K)], [betas[k] * s[k] for k in range(K)])


def _compute_min_residual(alphas: list[float], betas: list[float]) -> float:
    """The smallest residual norm of the Ritz vectors."""
    diagonal, off_diagonal = torch.tensor([alphas, betas], dtype=torch.float64, device="cpu")
    vectors = torch.linalg.eigh(diagonal.diag() + off_diagonal[:-1].diag(-1)).eigenvectors
    return betas[-1] * float(vectors[-1].abs().min())
