import importlib
import sys

import numpy as np
import pytest
import torch
from scipy.special import beta

import jacobiconv_fast as jf
from jacobiconv_fast import bases, spectral
from jacobiconv_fast.spectral import plots
from tests.spectral.cases import make_ring


@pytest.mark.parametrize("signals", [1, 5])
def test_plot_responses_panels(signals, tmp_path):
    layer, x = jf.JacobiProp(5, K=3), torch.randn(40, signals) * torch.arange(signals)
    torch.nn.init.normal_(layer.beta)
    figure = plots.plot_responses(
        layer.frequency_response, spectral.signal_density(x, make_ring(40))
    )
    curves = [axes.lines[-1] for axes in figure.axes if axes.lines]
    expected = layer.frequency_response(torch.tensor(curves[0].get_xydata()[:, 0])).detach()
    np.testing.assert_allclose([curve.get_xydata()[:, 1] for curve in curves], expected.T)
    figure.savefig(tmp_path / "responses.png")


def test_plot_bases_weight_functions(tmp_path):
    exponents = {
        bases.Jacobi(1.5, -0.25): (1.5, -0.25),
        bases.Chebyshev(): (-0.5, -0.5),
        bases.Chebyshev(2): (0.5, 0.5),
        bases.Legendre(): (0, 0),
        bases.Jacobi(-1, 0.5): None,
        bases.FlippedJacobi(1, 0): None,
        bases.Bernstein(): None,
    }
    density = spectral.signal_density(torch.randn(40, 2), make_ring(40))
    figure = plots.plot_bases(list(exponents), 4, density)
    above, below = np.reshape(figure.axes, (2, -1))
    assert {len(axes.lines) for axes in above} == {5}
    for axes, pair in zip(below, exponents.values(), strict=True):
        assert len(axes.lines) == (pair is not None)
        if pair is not None:
            (a, b), (lam, weight) = pair, axes.lines[0].get_xydata().T
            area = 2 ** (a + b + 1) * beta(a + 1, b + 1)
            np.testing.assert_allclose(weight, lam**a * (2 - lam) ** b / area)
    figure.savefig(tmp_path / "bases.png")


def test_missing_matplotlib_error_message(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, plots.__name__)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        importlib.import_module(plots.__name__)
