"""Design a filter from its frequency response, and denoise a signal on a grid with it."""

import torch
from torch_geometric.utils import grid, remove_self_loops

import jacobiconv_fast as jf

SIDE = 64

torch.manual_seed(0)
edge_index, positions = grid(SIDE, SIDE)
graph = jf.Graph(remove_self_loops(edge_index)[0])
clean = (positions / 6).sin().prod(1, keepdim=True)  # [N, 1]
noisy = clean + 0.5 * torch.randn_like(clean)


def compute_error(signal):
    return ((signal - clean).norm() / clean.norm()).item()


def compute_gain(lam, cutoff=0.15):
    """A Butterworth low-pass response, at eigenvalues `lam` of the Laplacian I - Â."""
    return 1 / (1 + (lam / cutoff) ** 4)


# The density shows where to cut: the signal is near 0, and the noise is spread over all of [0, 2].
lam, density = jf.spectral.signal_density(torch.cat([clean, noisy - clean], 1), graph)
signal_share, noise_share = density[lam < 0.15].sum(0) / density.sum(0)
print(f"energy below 0.15: {signal_share:.0%} of the signal, {noise_share:.0%} of the noise")

# `fit_filter` selects the lowest degree that meets the tolerance. No eigenvectors are computed.
basis = jf.bases.Chebyshev()
coefficients = jf.spectral.fit_filter(compute_gain, basis=basis, tolerance=1e-3)
denoised = jf.poly_filter(noisy, graph, coefficients, basis)
input_error, output_error = compute_error(noisy), compute_error(denoised)
print(f"degree {len(coefficients) - 1}: relative error {input_error:.2f} -> {output_error:.2f}")

# A bank applies several responses in one kernel launch.
times = [1, 4, 16, 64]
bank = jf.spectral.filter_bank(noisy, graph, [jf.spectral.heat_kernel(t) for t in times])
for t, smoothed in zip(times, bank, strict=True):
    print(f"heat kernel, t = {t}: relative error {compute_error(smoothed):.2f}")
