import pytest
import torch
from torch import nan
from torch_geometric.data import Data

from jacobiconv_fast.data.targets import read_targets


def read_values(values, task=None, **fields):
    return read_targets(Data(y=torch.tensor(values), **fields), len(values), task)


@pytest.mark.parametrize(
    ("values", "task", "is_labelled"),
    [
        ([0, 1, -1], "classes", [True, True, False]),
        ([0.0, 2.0, nan], "classes", [True, True, False]),
        ([0.5, -1.0, nan], "regression", [True, True, False]),
        ([[0.5, nan], [nan, nan]], "regression", [True, False]),
        ([[1, 1], [0, 1], [-1, -1]], "labels", [True, True, False]),
        ([[True, True], [False, True]], "labels", [True, True]),
        ([[1.0, 1.0], [0.0, nan], [nan, nan]], "labels", [True, True, False]),
    ],
)
def test_task_inference(values, task, is_labelled):
    targets = read_values(values)
    assert (targets.task, targets.is_labelled.tolist()) == (task, is_labelled)


@pytest.mark.parametrize(
    ("values", "task", "message"),
    [
        (list(range(300)), None, 'ambiguous; set task="regression" or task="classes"'),
        ([-3, -2, -1, 0, 1], None, "ambiguous"),
        ([[1, 0], [0, 1]], None, 'set task="classes" if the rows are one-hot'),
        ([[1, 5], [0, 1]], None, 'set task="regression" if they are quantities'),
        ([[1, 1], [-1, 1]], None, "encode absent labels as 0"),
        ([0.5, torch.inf], None, "infinite at node 1"),
        ([0.5, 1.0], "classes", "needs whole numbers"),
        ([[1, 1], [0, 1]], "classes", "is not one-hot"),
        ([[2, 1], [0, 1]], "labels", "needs 0 or 1"),
        ([5, 7, -1], "regression", "pass a floating-point y"),
    ],
)
def test_ambiguous_or_invalid_targets(values, task, message):
    with pytest.raises(ValueError, match=message):
        read_values(values, task)


def test_one_hot_rows_as_classes():
    assert read_values([[0.0, 1.0], [1.0, 0.0], [nan, nan]], "classes").y.tolist() == [1, 0, -1]


def test_class_names_imply_classes():
    schema = {"class_names": [f"class {index}" for index in range(300)]}
    assert read_values(list(range(300)), schema=schema).task == "classes"
    with pytest.raises(ValueError, match="y indexes the names of classes"):
        read_values(list(range(300)), "regression", schema=schema)
