import pytest
import torch
from torch_geometric.data import Data

from jacobiconv_fast.data.splits import Splitter, draw_paper_split, draw_stratified_split
from jacobiconv_fast.data.targets import read_targets
from jacobiconv_fast.training import fit
from tests.training.cases import add_masks, make_graph


def make_mask(*nodes, size=8):
    return torch.isin(torch.arange(size), torch.tensor(nodes))


def get_split_indices(seed=0, **fields):
    data = Data(**{"y": torch.tensor([0, 1, 0, 1, 0, 1, -1, 1]), **fields})
    splitter = Splitter(data, read_targets(data, 8, None), None, False)
    return [nodes.tolist() for nodes in splitter.get_split(seed)]


def test_paper_split_sizes():
    y = torch.tensor([0] * 70 + [1] * 25 + [2] * 5 + [-1] * 9)
    train, val, test = draw_paper_split(y, 3)
    assert y[train].bincount().tolist() == [20, 20, 5]
    assert len(val) == 20
    assert sorted(torch.cat([train, val, test]).tolist()) == list(range(100))
    assert not torch.equal(train, draw_paper_split(y, 4).train)


def test_paper_split_is_stable():
    split = draw_paper_split(torch.arange(10) % 2, 0)
    assert [nodes.tolist() for nodes in split] == [[8, 0, 2, 7, 9, 1], [4, 6], [5, 3]]


def test_stratified_split_divides_each_class():
    y = torch.arange(-1, 6).repeat_interleave(torch.tensor([9, 70, 25, 5, 3, 2, 1]))
    split = draw_stratified_split(y, 3)
    sizes = [y[nodes].bincount(minlength=6).tolist() for nodes in split]
    assert sizes == [[42, 15, 3, 1, 1, 1], [14, 5, 1, 1, 1, 0], [14, 5, 1, 1, 0, 0]]
    assert sorted(torch.cat(split).tolist()) == list(range(9, 115))
    assert not torch.equal(split.train, draw_stratified_split(y, 4).train)


def make_classes(*sizes):
    y = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return make_graph(torch.randn(len(y), 4), y)


@pytest.mark.parametrize("options", [{"split": "paper"}, {"preset": "cora"}])
@pytest.mark.parametrize("sizes", [(150, 50), (90, 90, 20)])
def test_paper_split_rejects_exhausted_class(sizes, options):
    with pytest.raises(ValueError, match=f'split="paper" leaves class {len(sizes) - 1} out'):
        fit(make_classes(*sizes), seeds=1, epochs=1, **options)


def test_preset_reports_untested_classes():
    data = make_classes(60, 60, 60, 10)
    result = fit(data, "cora", seeds=1, epochs=1)
    assert (result.split, result.runs[0].untested_classes) == ("paper", [3])
    with pytest.raises(ValueError, match="leaves class 3 out"):
        fit(data, split="paper", seeds=1, epochs=1)


def test_masks_override_presets_and_conflict_with_explicit_split():
    data = make_classes(50, 50)
    assert fit(data, seeds=1, epochs=1).split == "stratified"
    assert fit(data, seeds=1, epochs=1, split="paper").split == "paper"
    result = fit(add_masks(data), "cora", seeds=1, epochs=1)
    assert result.split == fit(data, seeds=1, **result.settings.model_dump()).split == "masks"
    for split in ("paper", "stratified"):
        with pytest.raises(ValueError, match="conflicts with the data's train_mask"):
            fit(data, split=split)


def test_auc_rejects_single_class_validation():
    with pytest.raises(ValueError, match='metric="auc" needs two classes'):
        fit(make_classes(50, 1))


@pytest.mark.parametrize(
    "y",
    [
        torch.arange(600) % 200,
        torch.arange(600) % 60 + 18,
        (300 / torch.arange(1, 601)).long(),
    ],
    ids=["many", "ages", "tail"],
)
def test_counts_require_explicit_task(y):
    data = make_graph(torch.randn(600, 2), y)
    with pytest.raises(ValueError, match="regression"):
        fit(data)
    assert fit(data, task="classes", seeds=1, epochs=1).best.classes == y.unique().tolist()


def test_masks_exclude_unlabelled_nodes():
    masks = {"train_mask": make_mask(0, 1, 6), "val_mask": make_mask(2, 3).long()}
    assert get_split_indices(**masks, test_mask=make_mask(4)) == [[0, 1], [2, 3], [4]]
    assert get_split_indices(**masks) == [[0, 1], [2, 3], [4, 5, 7]]


def test_seeds_cycle_through_mask_columns():
    train, val = (
        torch.stack([make_mask(0), make_mask(1)], 1),
        torch.stack([make_mask(2), make_mask(3)], 1),
    )
    splits = [
        get_split_indices(seed, train_mask=train, val_mask=val, test_mask=make_mask(7))
        for seed in range(3)
    ]
    assert splits == [[[0], [2], [7]], [[1], [3], [7]], [[0], [2], [7]]]


def test_non_consecutive_and_nan_labels():
    labels = read_targets(Data(y=torch.tensor([[7.0], [torch.nan], [2**40], [7.0]])), 4, None)
    assert labels.classes == [7, 2**40]
    assert labels.y.tolist() == [0, -1, 1, 0]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"y": None}, "has no y"),
        ({"y": torch.zeros(7)}, r"y has shape \[7\], but there are 8 nodes"),
        ({"y": torch.zeros(8)}, "at least two classes"),
        ({"y": torch.arange(8)}, "no labelled node to validate on"),
        ({"train_mask": make_mask(0)}, "no val_mask"),
        ({"train_mask": make_mask(6), "val_mask": make_mask(1)}, "no labelled node to train on"),
        ({"train_mask": make_mask(0, 1), "val_mask": make_mask(1)}, "node 1 is in more than one"),
        ({"train_mask": torch.arange(8), "val_mask": make_mask(1)}, "not a list of indices"),
    ],
)
def test_invalid_labels_and_masks(fields, message):
    with pytest.raises(ValueError, match=message):
        get_split_indices(**fields)
