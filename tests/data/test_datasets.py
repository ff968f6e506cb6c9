import shutil
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
import torch

from jacobiconv_fast.training import DATASETS, load_data
from tests.oracle import DATA


def make_csr_arrays(x):
    csr = scipy.sparse.csr_array(x)
    parts = {"indptr": csr.indptr, "indices": csr.indices, "data": csr.data, "shape": csr.shape}
    return {f"x_{key}": np.array(value) for key, value in parts.items()}


X = np.array([[0, 2.0, 1], [0, 0, 0], [3, 0, 0]])
VALID_ARRAYS = {
    "edge_index": np.array([[0, 1], [1, 2]], np.uint16),
    "y": [0, 1, 0],
    **make_csr_arrays(X),
}


def test_npz_feature_layouts(tmp_path):
    unsorted = VALID_ARRAYS | {"x_indices": [2, 1, 0], "x_data": [1, 2, 3]}
    dense = {"edge_index": VALID_ARRAYS["edge_index"], "x": np.asfortranarray(X).astype(">f8")}
    from_text = VALID_ARRAYS | {
        "edge_index": VALID_ARRAYS["edge_index"].astype(float),
        "num_nodes": 3.0,
    }
    for arrays in (VALID_ARRAYS, unsorted, dense, from_text):
        np.savez_compressed(tmp_path / "graph.npz", note="ignored", **arrays)
        data = load_data(tmp_path / "graph.npz")
        assert data.x.to_dense().tolist() == X.tolist()
        assert data.edge_index.dtype == torch.int64
        assert data.edge_index.tolist() == [[0, 1], [1, 2]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"edge_index": None}, "no key edge_index"),
        ({"x": X}, "both x and x_data"),
        ({"edge_weights": [1.0, 2.0]}, "has edge_weights, which would be ignored"),
        ({"w": [1.0, 2.0]}, "has w, which would be ignored"),
        ({"idx_train": [0]}, "has idx_train, which would be ignored"),
        ({"split": ["train", "val", "test"]}, "has split, which would be ignored"),
        ({"splits": {"train": [0]}}, "has splits, which would be ignored"),
        ({"x_shape": None}, "no key x_shape"),
        ({"x_indices": [1, 3, 0]}, "not a CSR matrix"),
        ({"x_indptr": [0, 3, 2, 3]}, "not a CSR matrix"),
        ({"x_indptr": [0, 2, 2, 10**12]}, "not a CSR matrix"),
        ({"x_data": [1.0]}, "not a CSR matrix"),
        ({"num_nodes": [3, 3]}, "num_nodes .* must be one number"),
        ({"num_nodes": 3.5}, "num_nodes .* a whole one"),
        ({"num_nodes": np.nan}, "num_nodes .* a whole one"),
        ({"y": ["a", "b", "a"]}, "y in .* must hold real numbers"),
        ({"y": np.array([{}, 1, 2], object)}, "not a readable .npz"),
    ],
)
def test_invalid_keys(tmp_path, change, message):
    np.savez(
        tmp_path / "bad.npz", **{k: v for k, v in (VALID_ARRAYS | change).items() if v is not None}
    )
    with pytest.raises(ValueError, match=message):
        load_data(tmp_path / "bad.npz")


@pytest.mark.parametrize(
    "change",
    [
        {"x": np.zeros((99, 3))},
        {"y": np.zeros(99)},
        {"train_mask": np.zeros((99, 3))},
        {"edge_weight": np.zeros(99)},
        {"edge_index": np.zeros((99, 2))},
    ],
    ids=lambda change: next(iter(change)),
)
def test_shapes_are_checked_before_decompression(tmp_path, change):
    arrays = {"x": X, "y": VALID_ARRAYS["y"], "edge_index": VALID_ARRAYS["edge_index"]} | change
    np.savez_compressed(tmp_path / "bad.npz", **arrays)
    with mock.patch("numpy.lib.format.read_array") as read, pytest.raises(ValueError, match="99"):
        load_data(tmp_path / "bad.npz")
    read.assert_not_called()


@pytest.mark.parametrize("is_zip", [True, False])
def test_torch_save_file_is_rejected(tmp_path, is_zip):
    torch.save({"x": torch.ones(2)}, tmp_path / "graph.pt", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(ValueError, match=r"written by torch\.save"):
        load_data(tmp_path / "graph.pt")


def test_damaged_and_missing_files(tmp_path):
    path = tmp_path / "graph.npz"
    with pytest.raises(FileNotFoundError, match="neither a file nor one of cora"):
        load_data(path)
    np.savez(path, **VALID_ARRAYS)
    whole = path.read_bytes()
    for content in (b"", b"a,b\n1,2\n", whole[:-40], whole[:190] + b"\xff" * 8 + whole[198:]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"not a readable \.npz"):
            load_data(path)


@pytest.mark.parametrize("name", DATASETS)
def test_download_error_message(tmp_path, name):
    dataset = DATASETS[name][0]
    owner = dataset if isinstance(dataset, type) else "torch_geometric.datasets.Actor"
    target = owner if isinstance(owner, str) else f"{owner.__module__}.{owner.__name__}"
    with (
        mock.patch(f"{target}.download", side_effect=ConnectionError("no route")),
        pytest.raises(OSError, match=f"could not download or read {name} .*no route"),
    ):
        load_data(name, tmp_path)


@pytest.mark.skipif(not (DATA / "pyg").exists(), reason="needs the data directory")
@pytest.mark.parametrize(("name", "directory"), [("Cora", "Cora"), ("texas", "texas")])
def test_named_dataset_matches_npz(tmp_path, name, directory):
    shutil.copytree(DATA / "pyg" / directory, tmp_path / directory, copy_function=shutil.copyfile)
    named, stored = load_data(name, tmp_path), load_data(DATA / f"{name.lower()}.npz")
    assert sorted(named.keys()) == ["edge_index", "x", "y"]
    assert all(torch.equal(named[key], stored[key].to_dense()) for key in ("edge_index", "x", "y"))
