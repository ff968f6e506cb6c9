"""`Classifier.to_module`. tests/models compares each architecture with independent layers."""

import copy

import pytest
import torch
from torch.nn.functional import cross_entropy

import jacobiconv_fast as jf
from jacobiconv_fast.training import MODELS, fit
from jacobiconv_fast.training.experiment import Experiment


def compute_training_logits(data, **settings):
    """The logits of seed 1, from the stacked model that trains two seeds."""
    experiment = Experiment(data, None, "cpu", **settings)
    group = experiment.create_group(experiment.settings, [0, 1])
    group.train(settings["epochs"])
    return group.pop_finished()[1].logits


def assert_matches_training(data, **settings):
    settings |= {"K": 3, "hidden": 8, "epochs": 4}
    module = fit(data, seeds=2, device="cpu", **settings).runs[1].classifier.to_module()
    logits, expected = (
        module(data.x, data.edge_index, data.edge_weight),
        compute_training_logits(data, **settings),
    )
    assert (logits - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("model", MODELS)
def test_module_matches_training_for_each_model(data, model):
    data.edge_weight = torch.rand(data.num_edges)
    assert_matches_training(data, model=model, symmetrize=False)


@pytest.mark.parametrize("layout", [torch.strided, torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("settings", [{}, {"scale_features": False}, {"normalize_features": False}])
def test_module_matches_training_for_each_preprocessing(data, layout, settings):
    offset = 1e9 if not settings else 0
    data.x = torch.cat([data.x, torch.zeros(150, 60), offset + torch.rand(150, 1).double()], 1)
    data.x = data.x if layout == torch.strided else data.x.to_sparse(layout=layout)
    assert_matches_training(data, **settings)


def test_module_includes_calibration(data):
    data.y %= 2
    classifier = fit(data, seeds=1, epochs=5).best
    assert classifier.calibration is not None
    logits = classifier.to_module()(data.x, data.edge_index)
    torch.testing.assert_close(logits.softmax(1), classifier.predict(data).probabilities)


def test_module_is_an_independent_trainable_copy(data):
    classifier, state = fit(data, seeds=1, epochs=3).best, torch.get_rng_state()
    module, expected = classifier.to_module(), classifier.predict(data).probabilities
    assert torch.get_rng_state().equal(state)
    assert not module.training
    assert type(module.model.prop) is jf.JacobiProp
    x = data.x.clone().requires_grad_()
    cross_entropy(module.train()(x, data.edge_index), data.y).backward()
    assert all(tensor.grad.any() for tensor in (x, *module.parameters()))
    torch.optim.SGD(module.parameters(), 1.0).step()
    assert classifier.predict(data).probabilities.equal(expected)

    other = classifier.to_module()
    other.load_state_dict(module.state_dict())
    logits = module.eval()(data.x, data.edge_index)
    assert other(data.x, data.edge_index).equal(logits)
    in_float64 = copy.deepcopy(module).double()(data.x, data.edge_index)
    assert (in_float64 - logits).norm() < 1e-5 * logits.norm()
