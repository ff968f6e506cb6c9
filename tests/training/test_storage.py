import json
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.utils import to_torch_csr_tensor

from jacobiconv_fast.data.splits import draw_stratified_split
from jacobiconv_fast.training import MODELS, fit, load_model, save_model


def train_classifier(data, **options):
    return fit(data, **{"seeds": 1, "epochs": 3, **options}).best


@pytest.mark.parametrize("model", MODELS)
def test_loaded_model_reproduces_test_accuracy(data, tmp_path, model):
    data.y = data.y * 10 + 1
    run = fit(data, model=model, seeds=1, epochs=10).runs[0]
    save_model(run.classifier, tmp_path)
    is_correct = load_model(tmp_path).predict(data).labels == data.y
    assert (
        is_correct[draw_stratified_split(data.y // 10, 0).test].double().mean() == run.test_accuracy
    )


def test_predict_uses_saved_preprocessing(data, tmp_path):
    save_model(train_classifier(data, scale_features=False), tmp_path)
    data.x += 1  # Features this dense would not be normalised in training.
    scaled = data.clone().update({"x": data.x * 7})
    predictions = (load_model(tmp_path).predict(graph).probabilities for graph in (data, scaled))
    torch.testing.assert_close(*predictions)


def test_save_requires_overwrite(data, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    save_model(train_classifier(data, K=1), tmp_path)
    with pytest.raises(FileExistsError, match="overwrite"):
        save_model(train_classifier(data, K=2), tmp_path)
    assert load_model(tmp_path).settings.K == 1
    save_model(train_classifier(data, K=2), tmp_path, overwrite=True)
    assert load_model(tmp_path).settings.K == 2
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".safetensors", ".txt"]


@pytest.mark.parametrize("writes", [0, 1])
def test_save_is_atomic(data, tmp_path, writes):
    save_model(train_classifier(data, K=1), tmp_path)
    with (
        mock.patch("os.fsync", side_effect=[None] * writes + [KeyboardInterrupt]),
        pytest.raises(KeyboardInterrupt),
    ):
        save_model(train_classifier(data, K=2), tmp_path, overwrite=True)
    assert load_model(tmp_path).settings.K == 1
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3, "settings": 0}, "format version 3"),
        ({"weights": "../other.safetensors"}, "damaged: weights"),
        ({"num_features": 61}, "does not hold the model"),
        ({"settings": {"model": "gcn"}}, "does not hold the model"),
    ],
)
def test_invalid_model_json_is_rejected(data, tmp_path, change, message):
    save_model(train_classifier(data), tmp_path)
    path = tmp_path / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path)


@pytest.mark.parametrize("pattern", ["*.json", "*.safetensors"])
def test_truncated_file_is_rejected(data, tmp_path, pattern):
    save_model(train_classifier(data), tmp_path)
    (path,) = tmp_path.glob(pattern)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="is damaged"):
        load_model(tmp_path)


def test_scaling_and_calibration_are_saved(data, tmp_path):
    data.x, data.y = 1e4 + 100 * torch.randn(150, 3), data.y % 2
    classifier = train_classifier(data)
    save_model(classifier, tmp_path)
    expected = classifier.predict(data).probabilities
    data.x = torch.cat([data.x, 1e4 + 500 * torch.rand(200, 3)])  # isolated, with other statistics
    torch.testing.assert_close(load_model(tmp_path).predict(data).probabilities[:150], expected)


def test_weighted_model_requires_edge_weight(data, tmp_path):
    weight = torch.rand(data.num_edges)
    adj_t = to_torch_csr_tensor(data.edge_index.flip(0), weight, 150)
    for graph in ({"adj_t": adj_t}, {"edge_index": data.edge_index, "edge_weight": weight}):
        save_model(train_classifier(Data(x=data.x, y=data.y, **graph)), tmp_path, overwrite=True)
        assert len(load_model(tmp_path).predict(Data(x=data.x, **graph)).labels) == 150
        with pytest.raises(ValueError, match="trained with edge_weight"):
            load_model(tmp_path).predict(data)


@pytest.mark.parametrize("model", ["learnable", "random"])
def test_embedding_model_needs_no_features_and_rejects_other_graph(data, tmp_path, model):
    edge_index = data.edge_index
    expected = train_classifier(data, model=model).predict(data).probabilities
    save_model(train_classifier(Data(edge_index=edge_index, y=data.y), model=model), tmp_path)
    classifier = load_model(tmp_path)
    reordered = Data(edge_index=edge_index.flip(1).int())
    torch.testing.assert_close(classifier.predict(reordered).probabilities, expected)
    for other in (
        Data(edge_index=torch.randperm(150)[edge_index]),
        Data(edge_index=edge_index[:, 5:]),
        Data(edge_index=edge_index + 1),
        Data(edge_index=edge_index, num_nodes=151),
        Data(edge_index=edge_index, edge_weight=torch.rand(data.num_edges)),
    ):
        with pytest.raises(ValueError, match="another graph"):
            classifier.predict(other)


def test_concurrent_saves_and_loads_are_consistent(data, tmp_path):
    classifiers = [train_classifier(data, K=K) for K in (1, 2, 3)]
    save_model(classifiers[0], tmp_path)

    def save_and_load(classifier):
        save_model(classifier, tmp_path, overwrite=True)
        return load_model(tmp_path).settings.K

    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(save_and_load, classifiers * 30)) <= {1, 2, 3}
    assert len(list(tmp_path.iterdir())) == 2


def test_only_one_concurrent_save_succeeds_without_overwrite(data, tmp_path):
    barrier = threading.Barrier(4)

    def save_together(classifier):
        barrier.wait()
        save_model(classifier, tmp_path)

    classifiers = [train_classifier(data, K=K) for K in range(4)]
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(save_together, classifier) for classifier in classifiers]
    (winner,) = (K for K, future in enumerate(futures) if future.exception() is None)
    assert winner == load_model(tmp_path).settings.K


def test_overwrite_keeps_modes_and_follows_symlinks(data, tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    save_model(train_classifier(data, K=1), target)
    for path in target.iterdir():
        path.chmod(0o600)
    link.mkdir()
    (link / "model.json").symlink_to(target / "model.json")
    save_model(train_classifier(data, K=2), link, overwrite=True)
    assert (link / "model.json").is_symlink()
    assert load_model(link).settings.K == load_model(target).settings.K == 2
    assert [path.stat().st_mode & 0o777 for path in target.iterdir()] == [0o600, 0o600]


def test_feature_count_mismatch_is_rejected(data):
    with pytest.raises(ValueError, match="x has 59 features, but the model was trained on 60"):
        train_classifier(data).predict(data.clone().update({"x": data.x[:, 1:]}))


def test_schema_is_saved(data, tmp_path):
    data.schema = {"class_names": ["a", "b", "ç"], "columns": [{"name": "age", "fill": 0.1}]}
    save_model(train_classifier(data), tmp_path)
    classifier = load_model(tmp_path)
    assert (classifier.data_schema, classifier.task) == (data.schema, "classes")
    for schema in ({"values": {1, 2}}, "name"):
        data.schema = schema
        with pytest.raises(TypeError, match="schema must be"):
            train_classifier(data)
