"""Plots of filters and bases. Each function returns a figure to show or to `savefig`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from jacobiconv_fast.bases import Basis, Chebyshev, Jacobi, Legendre, check_basis
from jacobiconv_fast.spectral.density import Density
from jacobiconv_fast.spectral.responses import Response

try:
    from matplotlib import colormaps
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
except ImportError as error:
    raise ImportError("plots need Matplotlib; run `pip install matplotlib`") from error

_PANEL_SIZE = 2.7, 2.1  # inches
_COLUMN_COUNT = 5
_DECADES = 4  # of density that are shown; most signals have a spike that would hide the rest
# A weight function may be infinite at 0 and 2 themselves.
_FREQUENCIES = torch.linspace(0.001, 1.999, 500, dtype=torch.float64, device="cpu")


def plot_responses(
    response: Response, density: Density, classes: Sequence[int] | None = None
) -> Figure:
    """Each channel's gain over its signal density, a panel for each.

    `response` is a function such as a layer's `frequency_response`. If `density` has another
    number of channels, every panel shows their sum. `classes` labels the panels.
    """
    lam = _FREQUENCIES.clone()
    with torch.no_grad():
        gains = response(lam).double().cpu().reshape(len(lam), -1)
    channels = gains.shape[1]
    densities = density.density.cpu()
    if densities.shape[1] != channels:
        densities = densities.sum(1, keepdim=True).expand(-1, channels)
    rows = math.ceil(channels / max(_COLUMN_COUNT, math.isqrt(channels)))
    columns = math.ceil(channels / rows)
    figure = _create_figure(rows, columns)
    for channel in range(channels):
        density_axes = figure.add_subplot(rows, columns, channel + 1)
        _plot_density(density_axes, density.lam.cpu(), densities[:, channel])
        label = channel if classes is None else classes[channel]
        density_axes.set(title=f"class {label}", yticks=[])
        density_axes.minorticks_off()
        gain_axes = density_axes.twinx()
        gain_axes.yaxis.tick_left()
        gain_axes.axhline(0, color="0.5", linewidth=0.5)
        gain_axes.plot(lam, gains[:, channel])
    figure.supylabel("gain", fontsize="medium")
    figure.supxlabel("λ (grey: signal density, on a log scale)", fontsize="medium")
    return figure


def plot_bases(bases: Sequence[Basis], K: int, density: Density | None = None) -> Figure:
    """A column for each basis: its terms, scaled to a peak of 1, and below its weight function.

    A basis suits a signal whose density, drawn in grey, follows the weight function.
    """
    if not isinstance(bases, Sequence) or not bases:
        raise TypeError(f"bases must be a list of one or more bases, not {bases!r}")
    lam, figure = _FREQUENCIES, _create_figure(2, len(bases))
    panels = figure.subplots(2, len(bases), sharex=True, sharey="row", squeeze=False)
    for basis, top_axes, bottom_axes in zip(bases, *panels, strict=True):
        terms = check_basis(basis).evaluate(1 - lam, K).detach()
        top_axes.set_prop_cycle(color=colormaps["viridis"](torch.linspace(0, 0.9, K + 1).numpy()))
        top_axes.plot(lam, terms / terms.abs().amax(0), linewidth=0.9)
        title, exponents = _describe_basis(basis)
        top_axes.set_title(title)
        bottom_axes.set(xlim=(0, 2), yscale="log")
        if density is not None:
            _plot_density(bottom_axes, density.lam.cpu(), density.density.sum(1).cpu())
        if exponents is not None and min(exponents) > -1:  # λ^a (2 - λ)^b, with an area of 1
            weight = torch.distributions.Beta(*lam.new_tensor(exponents) + 1).log_prob(lam / 2)
            bottom_axes.plot(lam, weight.exp() / 2, color="C3")
        else:
            transform = bottom_axes.transAxes
            bottom_axes.text(0.5, 0.88, "no weight function", ha="center", transform=transform)
    panels[0, 0].set_ylabel(f"terms 0 to {K}")
    panels[1, 0].set_ylabel("weight" if density is None else "weight, signal density")
    figure.supxlabel("λ", fontsize="medium")
    return figure


def _create_figure(rows: int, columns: int) -> Figure:
    size = _PANEL_SIZE[0] * columns + 0.6, _PANEL_SIZE[1] * rows + 0.4
    return Figure(figsize=size, dpi=110, layout="constrained")


def _plot_density(axes: Axes, lam: Tensor, density: Tensor) -> None:
    """Draw a density, scaled to enclose an area of 1."""
    axes.set(xlim=(0, 2), yscale="log")
    if density.any():
        density = density / (2 * density.mean())
        top = 2 * float(density.max())
        axes.fill_between(lam, density, color="0.85", linewidth=0)
        axes.set_ylim(top / 10**_DECADES, top)


def _describe_basis(basis: Basis) -> tuple[str, tuple[float, float] | None]:
    """A title, and (a, b) if `basis` is a scaling of the Jacobi polynomials."""
    name = type(basis).__name__
    if isinstance(basis, Jacobi):
        a, b = (x.item() if isinstance(x, Tensor) else x for x in (basis.a, basis.b))
        return f"{name}({a:.3g}, {b:.3g})", (a, b) if type(basis) is Jacobi else None
    if isinstance(basis, Chebyshev):
        return name, (basis.kind - 1.5, basis.kind - 1.5)
    return name, (0.0, 0.0) if isinstance(basis, Legendre) else None
