"""Invalid input raises an error that names the argument, before any kernel launch."""

import pytest
import torch

import jacobiconv_fast as jf
from jacobiconv_fast.bases import Chebyshev, Jacobi, Recurrence
from tests.launches import record_cpu_launches

X, BETA, BASIS = torch.ones(4, 2), torch.ones(4), Jacobi(1, 1)
EDGES = torch.tensor([[0, 1, 2], [1, 2, 3]])
META = X.to("meta")


def call_layer(*arguments):
    return jf.JacobiProp(2, K=3)(*arguments)


CASES = {
    "node -1, but there are 4 nodes": (IndexError, lambda: call_layer(X, EDGES - 1)),
    "node 4, but there are 4 nodes": (IndexError, lambda: call_layer(X, EDGES + 1)),
    "node 3, but there are 2 nodes": (IndexError, lambda: jf.Graph(EDGES.flip(0), num_nodes=2)),
    "edge_index holds node .* past the limit": (IndexError, lambda: jf.Graph(EDGES * 10**12)),
    r"edge_index must have shape .* edge_index\.t\(\)": (
        ValueError,
        lambda: call_layer(X, EDGES.T),
    ),
    r"edge_index must be int64 .*long\(\)": (TypeError, lambda: call_layer(X, EDGES.float())),
    "edge_index must be a .* not list": (TypeError, lambda: call_layer(X, [[0], [1]])),
    r"edge_weight must have shape \[3\]": (ValueError, lambda: call_layer(X, EDGES, torch.ones(2))),
    "edge_weight must be a tensor": (TypeError, lambda: call_layer(X, EDGES, [1, 1, 1])),
    "finite, but edge 1 has nan": (
        ValueError,
        lambda: call_layer(X, EDGES, torch.tensor([1, torch.nan, 1])),
    ),
    "finite, but edge 0 has inf": (
        ValueError,
        lambda: call_layer(X, EDGES, torch.full((3,), torch.inf, requires_grad=True)),
    ),
    "node 2 the negative degree -2": (
        ValueError,
        lambda: call_layer(X, EDGES, torch.tensor([1.0, -2, 1])),
    ),
    "edge_weight is on meta": (
        ValueError,
        lambda: call_layer(X, EDGES, torch.ones(3, device="meta")),
    ),
    "edge_weight cannot be given with a Graph": (
        ValueError,
        lambda: call_layer(X, jf.Graph(EDGES), torch.ones(3)),
    ),
    "edge_weight cannot be given with a sparse": (
        ValueError,
        lambda: call_layer(X, torch.eye(4).to_sparse(), torch.ones(4)),
    ),
    r"matrix of shape \[4, 5\]": (ValueError, lambda: call_layer(X, torch.ones(4, 5).to_sparse())),
    "the Graph has 4 nodes; build it with num_nodes=3": (
        ValueError,
        lambda: call_layer(X[:3], jf.Graph(EDGES)),
    ),
    r"the layer's prepare\(\)": (
        ValueError,
        lambda: call_layer(X, jf.Graph(EDGES, add_self_loops=True)),
    ),
    "x is on meta but the graph is on cpu": (ValueError, lambda: call_layer(META, EDGES)),
    "x is on cpu but coefficients is on meta": (
        ValueError,
        lambda: jf.poly_filter(X, EDGES, META, BASIS),
    ),
    "x has 1 channels, but the layer has 2": (ValueError, lambda: call_layer(X[:, :1], EDGES)),
    "x has 2 features, but in_channels is 3": (ValueError, lambda: jf.JacobiConv(3, 2)(X, EDGES)),
    "x has 2 features, but in_channels is 5": (
        ValueError,
        lambda: jf.JacobiConv(5, 2)(X.to_sparse(), EDGES),
    ),
    r"x must be float32.*x\.float\(\)": (TypeError, lambda: call_layer(X.long(), EDGES)),
    "x must be dense": (TypeError, lambda: call_layer(X.to_sparse(), EDGES)),
    r"x must have shape \[\.\.\., N, C\]": (ValueError, lambda: call_layer(X[:, 0], EDGES)),
    r"xs must have shape \[\.\.\., N, K\+1, C\]": (
        ValueError,
        lambda: jf.poly_sum(X, EDGES, BASIS),
    ),
    r"coefficients must .* not \[4, 3\]": (
        ValueError,
        lambda: jf.poly_filter(X, EDGES, torch.ones(4, 3), BASIS),
    ),
    r"coefficients must .* not \[0\]": (
        ValueError,
        lambda: jf.poly_filter(X, EDGES, BETA[:0], BASIS),
    ),
    r"gamma must have shape \[3\]": (
        ValueError,
        lambda: jf.poly_filter(X, EDGES, BETA, BASIS, BETA),
    ),
    "basis must be an instance": (TypeError, lambda: jf.poly_filter(X, EDGES, BETA, Jacobi)),
    "a = -1.0 and b = -1.0 .* divide by zero": (ValueError, lambda: jf.JacobiProp(2, a=-1, b=-1)),
    "a must be finite": (ValueError, lambda: Jacobi(float("nan"), 1)),
    "kind must be 1 or 2": (ValueError, lambda: Chebyshev(3)),
    "s, t and u must have one length": (ValueError, lambda: Recurrence([1], [0], [])),
    "K = 3 needs 3 values": (
        ValueError,
        lambda: jf.poly_stack(X, EDGES, 3, Recurrence([1], [0], [0])),
    ),
    "K must be from 0 to the limit .* not -1": (ValueError, lambda: jf.JacobiProp(2, K=-1)),
    "K must be from 0 to the limit of 2,048": (
        ValueError,
        lambda: jf.poly_stack(X, EDGES, 10**9, BASIS),
    ),
    "K must be an integer": (TypeError, lambda: jf.JacobiProp(2, K=2.5)),
    "num_nodes must be from 0 to the limit": (ValueError, lambda: jf.Graph(EDGES, num_nodes=2**31)),
    "number of edges must be from 0 to the limit": (
        ValueError,
        lambda: call_layer(X, EDGES[:, :1].expand(2, 2**31)),
    ),
    "normalization must be": (ValueError, lambda: jf.Graph(EDGES, normalization="row")),
    "gamma_max must be positive": (ValueError, lambda: jf.JacobiProp(2, gamma_max=0)),
    "dropout must be from 0 to 1": (ValueError, lambda: jf.JacobiConv(2, 2, dropout=2)),
}


@pytest.mark.parametrize("message", CASES)
def test_invalid_input(message):
    error, call = CASES[message]
    with record_cpu_launches() as launches, pytest.raises(error, match=message):
        call()
    assert launches == []
