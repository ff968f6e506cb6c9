import math
from contextlib import contextmanager

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch_geometric.utils import to_undirected

import jacobiconv_fast as jf
from jacobiconv_fast.data import features
from jacobiconv_fast.data.datasets import generate_graph
from jacobiconv_fast.data.splits import draw_paper_split
from jacobiconv_fast.training import MODELS, PRESETS, Settings, fit, load_data, replay
from jacobiconv_fast.training.experiment import Experiment
from jacobiconv_fast.training.results import compute_mean_and_margin
from jacobiconv_fast.training.settings import resolve_settings
from tests.oracle import DATA
from tests.targets import gpu
from tests.training.cases import assert_no_host_synchronization

NO_DROPOUT = {"input_dropout": 0, "hidden_dropout": 0, "dropout": 0}
WITH_DROPOUT = {"input_dropout": 0.5, "dropout": 0.5}
CAPTURED_CASES = [
    *((model, "accuracy", 3) for model in MODELS),
    *(("jacobiconv", metric, count) for metric in ("auc", "ap", "f1") for count in (2, 3)),
]


def assert_same(run, other, tolerance=1e-4):
    assert run[:4] == other[:4]
    actual, expected = run.classifier.parameters, other.classifier.parameters
    assert all(
        (actual[name] - expected[name]).norm() <= tolerance * actual[name].norm() for name in actual
    )


def test_loop_matches_reference_implementation(data):
    settings = resolve_settings("chameleon", patience=12, **NO_DROPOUT)
    first = fit(data, settings, seeds=[2], epochs=1, lr=0).best.parameters
    conv = jf.JacobiConv(60, 3, a=settings.a, b=settings.b, gamma_max=settings.gamma_max)
    conv.lin.load_state_dict({"weight": first["weight"].T, "bias": first["bias"][0]})
    optimizer = torch.optim.Adam(
        [
            {"params": conv.lin.parameters(), "lr": 0.05},
            {"params": conv.prop.theta, "lr": 0.01, "weight_decay": 1e-4},
            {"params": conv.prop.beta, "lr": 0.05, "weight_decay": 5e-4},
        ]
    )
    x, edges = data.x / data.x.sum(1, keepdim=True), to_undirected(data.edge_index)
    train, val, test = draw_paper_split(data.y, 2)
    epoch, best_epoch, best = 0, 0, (0.0, 0.0)
    while epoch - best_epoch < 12:
        epoch += 1
        optimizer.zero_grad()
        cross_entropy(conv(x, edges)[train], data.y[train]).backward()
        optimizer.step()
        is_correct = (conv(x, edges).argmax(1) == data.y).double()
        if is_correct[val].mean() >= best[0]:
            best_epoch, best = (
                epoch,
                (is_correct[val].mean().item(), is_correct[test].mean().item()),
            )
    assert epoch < 1000
    assert fit(data, settings, seeds=4).runs[2][:4] == pytest.approx((2, epoch, *best))


@pytest.mark.parametrize("dropout", [NO_DROPOUT, WITH_DROPOUT], ids=["dropout off", "dropout on"])
@pytest.mark.parametrize(
    "model", ["jacobiconv", "fullcoef", "learnable", "gprgnn", "chebynet", "favard", "optbasis"]
)
def test_seed_is_independent_of_group(data, model, dropout):
    options = {"model": model, "K": 3, "hidden": 8, "epochs": 40, "patience": 4, **dropout}
    group = fit(data, seeds=5, **options)
    assert len(set(group.epochs)) > 1
    for run in group.runs:
        assert_same(run, fit(data, seeds=[run.seed], **options).runs[0])


def test_backend_matches_reference(target):
    data, options = generate_graph(24, 3, 12), {"seeds": 2, "epochs": 2, "K": 2, **WITH_DROPOUT}
    actual = fit(data, device=target.device, **options)
    assert target.name.startswith(actual.backend)
    with jf.use_backend("reference"):
        expected = fit(data, device="cpu", **options)
    for pair in zip(actual.runs, expected.runs, strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("normalize", [True, None])
@pytest.mark.parametrize("density", [0.0, 1.0])
def test_result_is_independent_of_feature_layout(data, monkeypatch, density, normalize):
    options = {"seeds": 2, "epochs": 10, "normalize_features": normalize, **NO_DROPOUT}
    expected = fit(data, **options).runs[1]
    monkeypatch.setattr(features, "_SPARSE_DENSITY", density)
    monkeypatch.setattr(features, "_SMALL_VALUE_COUNT", 0)
    for x in (data.x.double(), data.x.bool(), data.x.to_sparse(), data.x.to_sparse_csc()):
        assert_same(fit(data.clone().update({"x": x}), **options).runs[1], expected)


def test_row_normalization_with_empty_rows(data):
    data.x = data.x * torch.randint(1, 5, data.x.shape) * (torch.arange(150)[:, None] > 2)
    divided = data.clone().update({"x": torch.nn.functional.normalize(data.x, p=1)})
    expected = fit(divided, seeds=1, epochs=10, normalize_features=False).runs[0]
    assert_same(fit(data, seeds=1, epochs=10, scale_features=False).runs[0], expected)


def test_dense_signed_features_in_both_layouts(data, monkeypatch):
    data.x = torch.randn(150, 4) + 4 * torch.eye(4)[data.y]
    result = fit(data, seeds=3, epochs=100, input_dropout=0.1)
    assert result.settings.normalize_features is False
    assert min(result.test_accuracy) > 0.85
    options = {"seeds": 3, "epochs": 100, "input_dropout": 0.1, "scale_features": False}
    expected = fit(data, **options).runs[2]
    monkeypatch.setattr(features, "_SMALL_VALUE_COUNT", 0)  # With no zeros, the masks are the same.
    assert_same(fit(data, **options).runs[2], expected)


def test_training_has_no_test_label_leakage(data):
    index = torch.arange(150)
    data.train_mask, data.val_mask = index < 90, (index >= 90) & (index < 120)
    before = fit(data, seeds=1, epochs=30).runs[0]
    data.y[120:] = -1
    after = fit(data, seeds=1, epochs=30).runs[0]
    assert math.isnan(after.test_accuracy)
    assert_same(before, after._replace(test_accuracy=before.test_accuracy), tolerance=0)


def test_weighted_directed_graph(data):
    data.edge_index = data.edge_index[:, data.edge_index[1] >= 10]  # 0 to 9 are source-only.
    data.edge_weight = torch.rand(data.num_edges)
    classifier = fit(data, seeds=1, epochs=3, symmetrize=False, normalize_features=False).best
    p = classifier.parameters
    graph = jf.Graph(data.edge_index, data.edge_weight)
    signal = data.x @ p["weight"] + p["bias"]
    logits = jf.poly_filter(signal, graph, p["beta"], jf.bases.Jacobi(), p["theta"].tanh())
    torch.testing.assert_close(classifier.predict(data).probabilities, logits.softmax(1))


@pytest.mark.parametrize(("model", "metric", "class_count"), CAPTURED_CASES)
def test_epoch_has_no_host_synchronization(data, model, metric, class_count):
    data.y %= class_count
    experiment = Experiment(
        data, resolve_settings(model=model, metric=metric).fill_dropout(), "cpu"
    )
    assert_no_host_synchronization(experiment)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("backend", ["cuda", "triton"])
@pytest.mark.parametrize(("model", "metric", "class_count"), CAPTURED_CASES)
def test_cuda_graph_replay_matches_eager(data, monkeypatch, model, metric, class_count, backend):
    data.y %= class_count
    options = {"model": model, "seeds": 4, "epochs": 150, "patience": 30, "device": "cuda"}
    options |= {"metric": metric, **WITH_DROPOUT}
    with gpu.on_gpu(backend):
        replayed = fit(data, **options)
        monkeypatch.setattr(replay, "_WARM_UP_STEPS", math.inf)
        eager = fit(data, **options)
    for pair in zip(replayed.runs, eager.runs, strict=True):
        assert_same(*pair)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_capture_disables_gc():
    count = torch.zeros((), device="cuda")

    def step():
        if torch.cuda.is_current_stream_capturing():
            earlier.clear()
            [[] for _ in range(100_000)]  # enough to start a collection
        count.add_(1)

    earlier = []
    for _ in range(2):
        cycle = replay.GraphReplay(count.device, is_capturable=True)
        cycle.itself = cycle
        for _ in range(5):
            cycle.run(step)
        earlier.append(cycle)
    assert count == 10


def test_fit_preserves_data_and_global_generator(data):
    copy, state, seen = data.clone(), torch.get_rng_state(), []
    with torch.no_grad():
        fit(data, seeds=20, epochs=7, device="cpu", on_progress=seen.append)
    assert torch.equal(state, torch.get_rng_state())
    assert all(torch.equal(value, copy[key]) for key, value in data)
    assert [(progress.done, progress.total) for progress in seen] == [
        (done, 140) for done in (50, 70, 120, 140)
    ]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"lr": 1e30, "lr_beta": 1e30}, FloatingPointError, "loss of seed 0 diverged"),
        ({"lr": 1e30, "lr_beta": 1e30, "epochs": 1}, FloatingPointError, "diverged"),
        ({"model": "mlp"}, ValueError, "must be one of jacobiconv"),
        ({"dropout": 1}, ValueError, "dropout: Input should be less than 1"),
        ({"learning_rate": 1}, ValueError, "learning_rate: there is no such field"),
        ({"a": -1, "b": -1}, ValueError, "divide by zero"),
        ({"seeds": 0}, ValueError, "seeds must be"),
        ({"seeds": [1, 1]}, ValueError, "seeds must be"),
        ({"device": "gpu"}, ValueError, "device gpu cannot be used"),
        ({"preset": "corra"}, FileNotFoundError, "neither a file nor one of actor"),
    ],
)
def test_invalid_settings(data, options, error, message):
    with pytest.raises(error, match=message):
        fit(data, **options)


def test_settings_precedence(tmp_path):
    path = tmp_path / "mine.json"
    path.write_text('{"model": "SGC", "lr": 0.3, "epochs": 9}', encoding="utf-8-sig")
    settings = resolve_settings(path, epochs=5, patience=None)
    assert (settings.K, settings.lr, settings.epochs, settings.patience) == (2, 0.3, 5, 200)
    assert len(PRESETS) == 19
    assert all(resolve_settings(name) != Settings() for name in PRESETS)


@pytest.mark.parametrize("name", [name for name in PRESETS if name.startswith("best-")])
def test_best_preset_trains_under_the_papers_protocol(data, name):
    result = fit(data, name, seeds=1, epochs=2)
    assert (result.split, result.settings.scale_features) == ("paper", False)
    assert name.removeprefix("best-") in PRESETS


def test_whole_numbers_accept_exponent_notation(tmp_path):
    path = tmp_path / "mine.json"
    path.write_text('{"epochs": 1e3, "K": 4.0, "hidden": 1e1}')
    settings = resolve_settings(path, patience=2e2)
    values = settings.epochs, settings.K, settings.hidden, settings.patience
    assert [repr(value) for value in values] == ["1000", "4", "10", "200"]
    with pytest.raises(ValueError, match="bad setting epochs"):
        resolve_settings(epochs=2.5)


@contextmanager
def use_float64_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "mode",
    [use_float64_default, torch.inference_mode, lambda: torch.autocast("cpu")],
    ids=["float64", "inference", "autocast"],
)
def test_caller_modes_do_not_change_results(data, model, mode):
    data.x, data.y = torch.randn(150, 4), data.y % 2
    data.edge_weight = torch.rand(data.num_edges)
    options = {"model": model, "seeds": 2, "epochs": 3, "K": 2, "normalize_features": False}
    expected = fit(data, **options)
    with mode():
        copy = data.clone()  # In inference mode, these are inference tensors.
        result = fit(copy, **options)
        probabilities = result.best.predict(copy).probabilities
    assert result.test_score == expected.test_score
    assert probabilities.dtype == torch.float32
    assert probabilities.equal(expected.best.predict(data).probabilities)


def test_bootstrap_margin_matches_standard_error():
    values = torch.randn(400, dtype=torch.float64)
    mean, margin = compute_mean_and_margin(values.tolist())
    assert mean == pytest.approx(values.mean().item())
    assert margin == pytest.approx(1.96 * values.std().item() / 20, rel=0.1)


@pytest.mark.skipif(not (DATA / "cora.npz").exists(), reason="needs the data directory")
def test_cora_accuracy():
    assert sum(fit(load_data(DATA / "cora.npz"), "cora").test_accuracy) / 10 >= 0.876
