"""Design a filter, see a signal's spectrum, and choose a basis from the data.

λ is the eigenvalue of the Laplacian I - Â, in [0, 2], and Â must be symmetric. `graph` is anything
that `poly_filter` takes. The signal `x` of an analysis is a dense `[..., N, C]` or a sparse
`[N, C]`. The plots are in `spectral.plots`, which needs Matplotlib.
"""

from jacobiconv_fast.spectral.conditioning import Hessian, hessian_condition, suggest_ab
from jacobiconv_fast.spectral.density import Density, chebyshev_moments, signal_density
from jacobiconv_fast.spectral.design import filter_bank, fit_filter
from jacobiconv_fast.spectral.eigenspaces import MAX_DENSE_NODES, Universality, universality
from jacobiconv_fast.spectral.lanczos import orthonormal_basis
from jacobiconv_fast.spectral.pagerank import compute_pagerank
from jacobiconv_fast.spectral.responses import (
    band_pass,
    band_reject,
    comb,
    heat_kernel,
    high_pass,
    low_pass,
    personalized_pagerank,
)

__all__ = [
    "MAX_DENSE_NODES",
    "Density",
    "Hessian",
    "Universality",
    "band_pass",
    "band_reject",
    "chebyshev_moments",
    "comb",
    "compute_pagerank",
    "filter_bank",
    "fit_filter",
    "heat_kernel",
    "hessian_condition",
    "high_pass",
    "low_pass",
    "orthonormal_basis",
    "personalized_pagerank",
    "signal_density",
    "suggest_ab",
    "universality",
]
