import pytest
import torch
from torch_geometric.data import HeteroData
from torch_geometric.utils import to_torch_csr_tensor

from jacobiconv_fast.training import fit
from tests.training.cases import add_masks

SPLIT_KEYS = ["train_idx", "idx_val", "valid_index", "testMask", "train_masks", "split", "fold"]


@pytest.mark.parametrize("key", SPLIT_KEYS)
def test_split_under_another_name_is_rejected(data, key):
    classifier = fit(data, seeds=1, epochs=1).best
    data[key] = torch.arange(20)
    with pytest.raises(ValueError, match=f"has {key}, which would be ignored"):
        fit(data)
    assert len(classifier.predict(data).labels) == 150
    assert fit(add_masks(data), seeds=1, epochs=1).split == "masks"


@pytest.mark.parametrize("key", ["edge_attr", "edge_weights", "weight", "edge_type", "distance"])
def test_edge_attribute_is_rejected(data, key):
    classifier = fit(data, seeds=1, epochs=1).best
    data[key] = torch.rand(data.num_edges)
    for function in (fit, classifier.predict):
        with pytest.raises(ValueError, match=f"has {key}, which would be ignored"):
            function(data)


def test_weighted_adj_t_beside_edge_index_is_rejected(data):
    data.adj_t = to_torch_csr_tensor(data.edge_index, torch.rand(data.num_edges), 150)
    with pytest.raises(ValueError, match="both edge_index and adj_t"):
        fit(data)


def test_unrelated_attributes_are_accepted(data):
    expected = fit(data, seeds=1, epochs=2).test_score
    data.update({"pos": torch.rand(150, 2), "name": "mine", "e_id": torch.arange(data.num_edges)})
    data.update({"constraint": torch.rand(150), "value": torch.rand(150), "test_size": 0.2})
    assert fit(data, seeds=1, epochs=2).test_score == expected


def test_other_containers_are_rejected(data):
    for other in ([data, data], data.to_dict(), HeteroData(), "cora"):
        with pytest.raises(TypeError, match=f"data must be one .* not {type(other).__name__}"):
            fit(other)
