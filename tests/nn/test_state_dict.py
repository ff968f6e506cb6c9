"""A state dict records the filter's configuration, and loading validates it."""

import io

import numpy as np
import pytest
import torch
from torch.nn import Parameter
from torch.testing import assert_close

import jacobiconv_fast as jf
from jacobiconv_fast.bases import Chebyshev, FlippedJacobi, Jacobi, Legendre, Recurrence


def save_and_load(layer):
    torch.save(layer.state_dict(), file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("layer", [jf.JacobiConv, jf.FullCoefConv])
@pytest.mark.parametrize(
    ("stored", "current", "message"),
    [
        ({"gamma_max": 0.5}, {}, "gamma_max is 0.5 in the state dict and 1.0 in the layer"),
        ({"a": np.float64(2), "b": 0}, {}, "a is 2.0 .*; b is 0.0"),
        ({"add_self_loops": True}, {}, "add_self_loops is True"),
        ({"normalize": False}, {}, "normalize is False"),
        ({"basis": FlippedJacobi(1, 1)}, {}, "basis is 'FlippedJacobi'"),
        ({"basis": Chebyshev(2)}, {"basis": Chebyshev()}, "kind is 2"),
        ({"basis": Jacobi(torch.tensor(3.0), 1)}, {}, "a is 3.0"),
        ({"a": 2.0}, {"learn_ab": True}, "a is 2.0"),
        (
            {"basis": Recurrence([1, 2], [0, 0], [0, 1])},
            {"basis": Recurrence([1, 2], [0, 1], [0, 1])},
            r"t is \[0.0, 0.0\]",
        ),
    ],
)
def test_filter_mismatch_is_rejected(layer, stored, current, message):
    source = torch.nn.ModuleDict({"conv": layer(4, 2, 2, **stored)})
    target = torch.nn.ModuleDict({"conv": layer(4, 2, 2, **current)})
    source.conv.prop.theta.data.fill_(7)
    state = save_and_load(source)
    with pytest.raises(RuntimeError, match=rf"conv.prop: .*{message}.* dict\(state_dict\)"):
        target.load_state_dict(state, strict=False)
    assert (target.conv.prop.theta != 7).all()
    target.load_state_dict(dict(state), strict=False)
    assert (target.conv.prop.theta == 7).all()


def test_basis_mismatch_with_equal_keys_is_rejected():
    for other in (jf.GPRProp(3, 0.1), jf.ChebIIProp(3)):
        with pytest.raises(RuntimeError, match="basis is 'Bernstein'"):
            other.load_state_dict(save_and_load(jf.BernProp(3)))


@pytest.mark.parametrize(
    ("stored", "current"),
    [
        ({"a": 2.0, "learn_ab": True}, {"learn_ab": True}),
        (
            {"basis": Jacobi(Parameter(torch.tensor(2.0)), 0)},
            {"basis": Jacobi(Parameter(torch.tensor(1.0)), 0)},
        ),
        ({"basis": Legendre()}, {"a": 0, "b": 0}),
        ({"basis": Jacobi(torch.tensor(0.3), 1)}, {"a": 0.3}),
        ({"pcd": False}, {}),
    ],
)
def test_equal_filter_loads(stored, current):
    source, target = jf.JacobiConv(4, 2, **stored), jf.JacobiConv(4, 2, **current)
    target.load_state_dict(save_and_load(source))
    lam = torch.linspace(0, 2, 9)
    assert_close(target.frequency_response(lam), source.frequency_response(lam))
