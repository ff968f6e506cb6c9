"""`fit(data, model=factory)`."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, dropout
from torch_geometric.nn import GCNConv, Linear
from torch_geometric.utils import to_undirected

import jacobiconv_fast as jf
from jacobiconv_fast.training import fit, save_model
from jacobiconv_fast.training.tuning import tune
from tests.training.cases import add_masks


class Network(nn.Module):
    """Has lazy parameters, buffers and dropout."""

    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.lin, self.norm, self.conv = Linear(-1, 8), nn.BatchNorm1d(8), GCNConv(8, out_channels)

    def forward(self, x, edge_index, edge_weight=None):
        hidden = dropout(self.norm(self.lin(x)).relu(), 0.3, self.training)
        return self.conv(hidden, edge_index, edge_weight)


def test_training_equals_plain_loop(data):
    def build_conv(in_channels, out_channels):
        conv = jf.JacobiConv(in_channels, out_channels, K=3)
        conv.lin.load_state_dict({"weight": weight, "bias": torch.zeros(3)})
        return conv

    weight, data = torch.randn(3, 60) / 8, add_masks(data)
    result = fit(data, model=build_conv, seeds=1, epochs=20, lr_beta=0.03, device="cpu")
    conv, train_x = build_conv(60, 3), data.x[data.train_mask]
    x, edges = (
        (data.x - train_x.mean(0)) / train_x.std(0, correction=0),
        to_undirected(data.edge_index),
    )
    rates = [(conv.lin.parameters(), 0.05), (conv.prop.theta, 0.01), (conv.prop.beta, 0.03)]
    optimizer = torch.optim.Adam([{"params": p, "lr": lr} for p, lr in rates], weight_decay=1e-4)
    best_score = 0
    for _ in range(20):
        optimizer.zero_grad()
        cross_entropy(conv(x, edges)[data.train_mask], data.y[data.train_mask]).backward()
        optimizer.step()
        logits = conv(x, edges).detach()
        if (score := (logits.argmax(1) == data.y)[data.val_mask].double().mean()) >= best_score:
            best_score, expected = score, logits
    assert result.val_score == [best_score]
    torch.testing.assert_close(result.best.predict(data).probabilities, expected.softmax(1))


@pytest.mark.parametrize("is_weighted", [False, True])
def test_module_receives_dense_features_and_edge_list(data, is_weighted):
    def build_network(*sizes):
        network = Network(*sizes)
        network.register_forward_pre_hook(lambda _, arguments: calls.append(arguments))
        return network

    calls, expected_x = [], data.x / data.x.sum(1, keepdim=True)
    data.x, data.edge_weight = (
        data.x.to_sparse(),
        torch.rand(data.num_edges) if is_weighted else None,
    )
    options = {"scale_features": False, "symmetrize": False, "device": "cpu"}
    fit(data, model=build_network, seeds=1, epochs=1, **options).best.predict(data, "cpu")
    expected = (expected_x, data.edge_index, data.edge_weight)[: 2 + is_weighted]
    for arguments in (calls[0], calls[-1]):
        torch.testing.assert_close(arguments, expected)


def test_seed_determines_result_and_global_generator_is_unchanged(data):
    state = torch.get_rng_state()
    result = fit(data, model=Network, seeds=3, epochs=12)
    assert torch.get_rng_state().equal(state)
    other = fit(data, model=Network, seeds=[2], epochs=12, on_progress=lambda _: torch.rand(1))
    torch.testing.assert_close(other.best.parameters, result.runs[2].classifier.parameters)
    assert len({run.classifier.parameters["lin.weight"].sum().item() for run in result.runs}) == 3


def test_best_epoch_restores_buffers(data):
    run = fit(add_masks(data), model=Network, seeds=1, epochs=200, patience=5).runs[0]
    assert run.classifier.to_module().model.norm.num_batches_tracked == run.epochs - 5
    is_correct = (run.classifier.predict(data).labels == data.y).double()
    assert is_correct[data.val_mask].mean() == run.val_score
    assert is_correct[data.test_mask].mean() == run.test_score


def test_invalid_use_is_rejected(data, tmp_path):
    network = Network(60, 3)
    for model, error, message in [
        (network, TypeError, "not a module"),
        (lambda *sizes: None, TypeError, "must return a torch.nn.Module"),
        (lambda *sizes: network, ValueError, "returned a module twice"),
        (lambda *sizes: Network(60, 4), ValueError, r"logits of shape \(150, 3\)"),
    ]:
        with pytest.raises(error, match=message):
            fit(data, model=model, seeds=2, epochs=1)
    with pytest.raises(ValueError, match="custom module cannot be saved"):
        save_model(fit(data, model=Network, seeds=1, epochs=1).best, tmp_path)
    with pytest.raises(TypeError, match="a name in MODELS"):
        tune(data, model=Network)
