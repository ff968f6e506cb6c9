"""Each trained model, against the same architecture written with independent layers."""

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.utils import to_undirected

import jacobiconv_fast as jf
from jacobiconv_fast.data.splits import draw_stratified_split
from jacobiconv_fast.training import MODELS, fit, load_model, save_model
from jacobiconv_fast.training.spectrum import compute_signal

K, A, B, GAMMA_MAX, ALPHA = 3, 0.5, 1.5, 1.5, 0.2
SETTINGS = {"K": K, "a": A, "b": B, "gamma_max": GAMMA_MAX, "alpha": ALPHA, "hidden": 5}


def apply_linear(x, p, suffix=""):
    return x @ p["weight" + suffix] + p["bias" + suffix]


def apply_mlp(x, p):
    return apply_linear(apply_linear(x, p).relu(), p, "2")


def apply_layer(layer, x, edges, **state):
    layer.load_state_dict({name.replace("__", "."): value for name, value in state.items()})
    return layer(x, edges)


def make_jacobi_reference(encode=apply_linear, **options):
    def compute_logits(x, edges, p):
        layer = jf.JacobiProp(3, K, A, B, gamma_max=GAMMA_MAX, **options)
        return apply_layer(layer, encode(x, p), edges, beta=p["beta"], theta=p["theta"][:, 0])

    return compute_logits


def apply_with_linear(layer, x, edges, p, **state):
    return apply_layer(layer, x, edges, lin__weight=p["weight"].T, lin__bias=p["bias"][0], **state)


def apply_gcn_conv(x, edges, weight, bias):
    return apply_layer(pyg.GCNConv(*weight.shape), x, edges, lin__weight=weight.T, bias=bias[0])


def apply_cheb_conv(x, edges, weight, bias):
    # PyG's polynomials are in -Â, which negates the odd terms.
    parts = enumerate(weight.chunk(K + 1, 1))
    state = {f"lins__{k}__weight": (-1) ** k * part.T for k, part in parts}
    return apply_layer(
        pyg.ChebConv(len(weight), bias.shape[1], K + 1), x, edges, bias=bias[0], **state
    )


def make_two_layer_reference(layer):
    def compute_logits(x, edges, p):
        hidden = layer(x, edges, p["weight"], p["bias"]).relu()
        return layer(hidden, edges, p["weight2"], p["bias2"])

    return compute_logits


def apply_hidden_filter(layer, x, edges, p, **state):
    hidden = apply_layer(layer, apply_linear(x, p).relu(), edges, alpha=p["beta"], **state)
    return apply_linear(hidden, p, "2")


OPTIONS = {"K": K, "a": A, "b": B, "gamma_max": GAMMA_MAX}
EXPECTED = {
    "jacobiconv": make_jacobi_reference(),
    "monomial": make_jacobi_reference(basis=jf.bases.Monomial()),
    "chebyshev": make_jacobi_reference(basis=jf.bases.Chebyshev(2)),
    "bernstein": make_jacobi_reference(basis=jf.bases.Bernstein()),
    "jacobi": make_jacobi_reference(),
    "no-pcd": make_jacobi_reference(),
    "unifilter": make_jacobi_reference(shared_filter=True),
    "nl": make_jacobi_reference(apply_mlp),
    "nl-res": make_jacobi_reference(lambda x, p: apply_mlp(x, p) + apply_linear(x, p)),
    "random": make_jacobi_reference(lambda x, p: apply_linear(p["embedding"], p)),
    "learnable": make_jacobi_reference(lambda x, p: apply_linear(p["embedding"], p)),
    "fullcoef": lambda x, e, p: apply_with_linear(
        jf.FullCoefConv(60, 3, **OPTIONS), x, e, p, prop__theta=p["theta"][:, 0]
    ),
    "gcn": make_two_layer_reference(apply_gcn_conv),
    "chebynet": make_two_layer_reference(apply_cheb_conv),
    "sgc": lambda x, e, p: apply_with_linear(pyg.SGConv(60, 3, K), x, e, p),
    "appnp": lambda x, e, p: pyg.APPNP(K, ALPHA)(apply_mlp(x, p), e),
    "gprgnn": lambda x, e, p: apply_layer(
        jf.GPRProp(K, ALPHA), apply_mlp(x, p), e, temp=p["beta"][:, 0]
    ),
    "bernnet": lambda x, e, p: apply_layer(
        jf.BernProp(K), apply_mlp(x, p), e, temp=p["beta"][:, 0]
    ),
    "favard": lambda x, e, p: apply_hidden_filter(
        jf.FavardProp(5, K), x, e, p, shift=p["basis_shift"], scale=p["basis_scale"]
    ),
    "optbasis": lambda x, e, p: apply_hidden_filter(jf.OptBasisProp(5, K), x, e, p),
}


@pytest.mark.parametrize("model", MODELS)
def test_model_matches_reference_layers(data, model):
    classifier = fit(data, model=model, seeds=2, epochs=8, **SETTINGS).runs[1].classifier
    train_x = data.x[draw_stratified_split(data.y, 1).train]
    x = (data.x - train_x.mean(0)) / train_x.std(0, correction=0)
    expected = EXPECTED[model](x, to_undirected(data.edge_index), classifier.parameters)
    torch.testing.assert_close(classifier.predict(data).probabilities, expected.softmax(1).detach())


@pytest.mark.parametrize("model", MODELS)
def test_only_frozen_parameters_are_unchanged(data, model):
    early, late = (
        fit(data, model=model, seeds=1, epochs=1, lr=lr, lr_beta=lr, lr_theta=lr).best.parameters
        for lr in (0.0, 0.1)
    )
    frozen = {
        **{name: ["theta"] for name in ("monomial", "chebyshev", "bernstein", "jacobi", "no-pcd")},
        **{"sgc": ["beta"], "appnp": ["beta"]},
        "favard": ["basis_shift"],  # Its gradient is zero until alpha has moved.
        **{"learnable": ["weight", "bias"], "random": ["embedding", "weight", "bias"]},
    }
    assert [name for name in early if early[name].equal(late[name])] == frozen.get(model, [])


def test_random_embedding_is_standard_normal(data):
    classifier = fit(data, model="random", seeds=1, epochs=5).best
    signal = compute_signal(data, classifier, "cpu")[0]
    assert signal.equal(classifier.parameters["embedding"])
    assert signal.std().item() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("model", ["learnable", "random"])
def test_saved_embedding_keeps_linear_layer(data, tmp_path, model):
    classifier = fit(data, model=model, seeds=1, epochs=8, **SETTINGS).best
    classifier.parameters.update(weight=torch.randn(3, 3), bias=torch.randn(1, 3))
    save_model(classifier, tmp_path)
    expected = EXPECTED[model](data.x, to_undirected(data.edge_index), classifier.parameters)
    probabilities = load_model(tmp_path).predict(data).probabilities
    torch.testing.assert_close(probabilities, expected.softmax(1).detach())


def test_frequency_response_matches_layer(data):
    classifier = fit(data, seeds=1, epochs=5, **SETTINGS).best
    layer, lam = jf.JacobiProp(3, **OPTIONS), torch.linspace(0, 2, 9)
    layer.beta.data = classifier.parameters["beta"]
    layer.theta.data = classifier.parameters["theta"][:, 0]
    torch.testing.assert_close(classifier.frequency_response(lam), layer.frequency_response(lam))
    with pytest.raises(ValueError, match="no single filter"):
        fit(data, model="gcn", seeds=1, epochs=1).best.frequency_response(lam)
