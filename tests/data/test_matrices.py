"""Matrix Market, MATLAB, and the `.npz` layouts of other projects."""

import gzip
from unittest import mock

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch

from jacobiconv_fast.training import load_data

A = np.array([[0, 1, 1, 0], [0, 0, 1, 0], [1, 0, 0, 0], [0, 0, 0, 0]], float)
X = np.array([[0, 2, 1], [0, 0, 0], [3, 0, 0], [0, 1, 0]], float)
Y = np.array([0, 1, 1, 0])
EDGES = np.stack(A.nonzero())


def get_adjacency(data):
    weight = torch.ones(data.num_edges) if data.edge_weight is None else data.edge_weight
    shape = data.num_nodes, data.num_nodes
    return scipy.sparse.coo_array((weight.numpy(), data.edge_index.numpy()), shape).toarray()


def split_csr(prefix, matrix):
    csr = scipy.sparse.csr_array(matrix)
    return {prefix + key: getattr(csr, key) for key in ("data", "indices", "indptr", "shape")}


def check_graph(data):
    assert (get_adjacency(data).tolist(), data.edge_weight) == (A.tolist(), None)
    assert data.x.to_dense().tolist() == X.tolist()
    assert (data.y.tolist(), data.y.dtype) == (Y.tolist(), torch.int64)


@pytest.mark.parametrize("matrix", [A, A * 0.5, A + A.T], ids=["pattern", "real", "symmetric"])
def test_matrix_market(tmp_path, matrix):
    scipy.io.mmwrite(path := tmp_path / "graph.mtx", scipy.sparse.coo_array(matrix))
    (compressed := tmp_path / "graph.mtx.gz").write_bytes(gzip.compress(path.read_bytes()))
    for data in map(load_data, (path, compressed)):
        assert get_adjacency(data).tolist() == matrix.tolist()
        assert data.node_ids.tolist() == [1, 2, 3, 4]


def test_matrix_market_with_node_table(tmp_path):
    scipy.io.mmwrite(path := tmp_path / "graph.mtx", scipy.sparse.coo_array(A * 2))
    (nodes := tmp_path / "nodes.csv").write_text("id\n4\n3\n2\n1\n")
    assert get_adjacency(load_data(path, nodes=nodes)).tolist() == (2 * A[::-1, ::-1]).tolist()
    nodes.write_text("id\n0\n1\n2\n3\n")
    with pytest.raises(ValueError, match="refers to node 4"):
        load_data(path, nodes=nodes)


@pytest.mark.parametrize(
    "variables",
    [
        {"Network": scipy.sparse.csc_array(A), "Attributes": X, "Label": Y[:, None], "Class": -Y},
        {
            "network": A,
            "features": scipy.sparse.csc_array(X),
            "group": scipy.sparse.csc_array(np.eye(2)[Y]),
        },
        {"edge_index": EDGES, "node_feat": X, "label": Y.astype(float), "num_nodes": 4},
        {"edges": EDGES.T.astype(float), "X": X, "gnd": Y.astype(np.uint8)},
    ],
)
def test_matlab_keys(tmp_path, variables):
    scipy.io.savemat(tmp_path / "graph.mat", variables)
    check_graph(load_data(tmp_path / "graph.mat"))


def test_matlab_collections(tmp_path):
    path, sparse = tmp_path / "graph.mat", scipy.sparse.csc_array(A)
    scipy.io.savemat(path, {"Problem": {"name": "a", "A": sparse}})
    assert get_adjacency(load_data(path)).tolist() == A.tolist()
    scipy.io.savemat(path, {"network": sparse, "group": scipy.sparse.csc_array(A[:, :3])})
    assert load_data(path).y.tolist() == A[:, :3].tolist()
    scipy.io.savemat(path, {"edges": [[1, 2, 3], [2, 3, 4]], "x": X})
    assert load_data(path).edge_index.tolist() == [[0, 1, 2], [1, 2, 3]]
    info = np.array([[1, 2, 2008], [1, 0, 2009], [2, 1, 2008], [1, 1, 2008]], np.uint16)
    scipy.io.savemat(path, {"A": sparse, "local_info": info})
    data = load_data(path)
    assert data.y.tolist() == [1, -1, 0, 0]
    assert data.x.to_dense().tolist() == [[1, 0, 1, 0], [1, 0, 0, 1], [0, 1, 1, 0], [1, 0, 1, 0]]


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"links": A}, "no adjacency matrix, only links"),
        ({"A": X}, "must be square"),
        ({"A": A, "y": Y[:3]}, "each of the 4 nodes"),
        ({"A": A, "y": Y, "train_idx": [0]}, "train_idx, which would be ignored"),
        ({"edges": EDGES * 3, "x": X}, "refer to node 6"),
    ],
)
def test_invalid_matlab_file(tmp_path, variables, message):
    scipy.io.savemat(tmp_path / "graph.mat", variables)
    with pytest.raises(ValueError, match=message):
        load_data(tmp_path / "graph.mat")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.mat", b"MATLAB 7.3".ljust(124) + b"\0\2IM", "save it with -v7"),
        ("a.mat", b"1,2\n", r"not a readable \.mat"),
        ("a.mtx", b"1 2\n", "not a Matrix Market file"),
        ("a.xlsx", b"PK", r"\.xlsx is not supported"),
        ("a.parquet", b"1,2\n", "not a readable Parquet"),
    ],
)
def test_unreadable_file(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load_data(tmp_path / name)


@pytest.mark.parametrize(
    "arrays",
    [
        split_csr("adj_", A) | split_csr("attr_", X) | {"labels": Y},
        split_csr("adj_", A) | {"attr_matrix": X} | split_csr("labels_", np.eye(2)[Y]),
        split_csr("adj_matrix.", A) | split_csr("attr_matrix.", X) | {"labels": Y},
    ],
)
def test_gnn_benchmark_skips_pickled_arrays(tmp_path, arrays):
    names = {"node_names": list("wxyz"), "class_names": ["cat", "dog"], "attr_names": list("abc")}
    pickled = {"idx_to_node": {0: "w"}, "metadata": {"a": 1}, "edge_attr_matrix": None}
    np.savez(tmp_path / "graph.npz", **arrays, **names, **pickled)
    with mock.patch("pickle.load", side_effect=AssertionError):
        data = load_data(tmp_path / "graph.npz")
    check_graph(data)
    assert (data.node_ids.tolist(), data.schema) == (list("wxyz"), {"class_names": ["cat", "dog"]})


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (split_csr("adj_", A) | {"adj_indices": [1, 2, 2, 9]}, "not a CSR matrix"),
        ({"adj_indptr": [0, 1]}, "not a CSR matrix"),
        ({"adj_matrix": {}}, "adj_matrix .* is pickled"),
        (split_csr("adj_", A) | {"labels": Y.astype(object)}, "labels .* is pickled"),
    ],
)
def test_invalid_gnn_benchmark_file(tmp_path, arrays, message):
    np.savez(tmp_path / "graph.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        load_data(tmp_path / "graph.npz")


def test_scipy_npz(tmp_path):
    scipy.sparse.save_npz(tmp_path / "graph.npz", scipy.sparse.csc_array(A))
    assert get_adjacency(load_data(tmp_path / "graph.npz")).tolist() == A.tolist()


def test_heterophilous_layout(tmp_path):
    parts = np.random.default_rng(0).integers(3, size=(10, 4))
    masks = {f"{name}_masks": parts == i for i, name in enumerate(["train", "val", "test"])}
    arrays = {"node_features": X, "node_labels": Y} | masks
    np.savez(tmp_path / "directed.npz", edges=EDGES.T, **arrays)
    check_graph(load_data(tmp_path / "directed.npz"))
    upper = np.triu(A) + np.diag([0, 0, 0, 1])
    np.savez(tmp_path / "graph.npz", edges=np.argwhere(upper), **arrays)
    data = load_data(tmp_path / "graph.npz")
    assert get_adjacency(data).tolist() == np.maximum(upper, upper.T).tolist()
    assert data.val_mask.tolist() == (parts.T == 1).tolist()
