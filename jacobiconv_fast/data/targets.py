"""Reads `y`, and infers the task from it."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data

from jacobiconv_fast.data.attributes import read_node_attribute, read_schema

_MAX_CLASSES = 100  # without task="classes"
_MAX_UNLABELLED_MARKERS = 2  # distinct negative values, such as -1 and -100
_MIN_SPLIT_SIZE = 3  # nodes that a class needs to be in each part of a split


class Targets(NamedTuple):
    """`y` has a form for each task.

    - "classes": `[N]` indices into `classes`, with -1 for an unlabelled node.
    - "labels": `[N, T]` of 0 and 1, with -1 for an unknown entry.
    - "regression": `[N, T]` in float64, with NaN for an unknown entry.
    """

    task: str
    y: Tensor
    is_labelled: Tensor  # `[N]`: the node has at least one known entry
    classes: list[int]  # empty for the other tasks


def read_targets(data: Data, num_nodes: int, task: str | None) -> Targets:
    """Validate `y` for `task`. If that is None, infer it, and raise if it is ambiguous."""
    y = read_node_attribute(data, "y", num_nodes)
    if y.is_complex():
        raise TypeError(f"y must be real, not {y.dtype}")
    y = y.double() if y.is_floating_point() else y.long()
    if y.isinf().any():
        node = int(y.isinf().nonzero()[0, 0])
        raise ValueError(f"y is infinite at node {node}; use NaN for an unlabelled node")
    has_names = bool((read_schema(data) or {}).get("class_names")) and y.shape[1] == 1
    if has_names and task == "regression":
        raise ValueError('task="regression" needs numbers, but y indexes the names of classes')
    task = task or _infer_task(y, has_names)
    readers = {"classes": _read_classes, "labels": _read_labels, "regression": _read_values}
    return readers[task](y)


def _infer_task(y: Tensor, has_names: bool) -> str:
    known = y[~y.isnan()]
    if y.is_floating_point() and (known != known.round()).any():
        return "regression"
    values, sizes = known.unique(return_counts=True)
    if y.shape[1] > 1:
        if not _is_binary(y):
            raise ValueError(
                f"y has {y.shape[1]} columns of whole numbers from {values[0]:g} to {values[-1]:g};"
                ' set task="regression" if they are quantities, or pass one column of classes'
            )
        if _is_one_hot(y):
            raise ValueError(
                'each row of y has a single 1; set task="classes" if the rows are one-hot, or'
                ' task="labels" if the columns are independent'
            )
        return "labels"
    is_class = values >= 0
    is_signed = int((~is_class).sum()) > _MAX_UNLABELLED_MARKERS
    if not has_names and (is_signed or _resembles_counts(values[is_class], sizes[is_class])):
        raise ValueError(
            f"y has {len(values)} distinct whole numbers from {values[0]:g} to {values[-1]:g}, so"
            ' the task is ambiguous; set task="regression" or task="classes"'
        )
    return "classes"


def _resembles_counts(values: Tensor, sizes: Tensor) -> bool:
    """Whether there are very many values, a tail of rare ones, or a range such as ages or years."""
    count = len(values)
    has_tail = count >= 10 and int((sizes < _MIN_SPLIT_SIZE).sum()) >= 2
    is_range = count > 20 and bool(values[0] > 1 and values[-1] - values[0] < 2 * count)
    return count > _MAX_CLASSES or has_tail or is_range


def _is_binary(y: Tensor) -> bool:
    """Whether each entry is 0, 1 or unknown. An integer `y` has -1 in place of NaN."""
    is_unknown = y.isnan() if y.is_floating_point() else y == -1
    return bool(((y == 0) | (y == 1) | is_unknown).all())


def _is_one_hot(y: Tensor) -> bool:
    return _is_binary(y) and bool(((y == 1).sum(1) == (y >= 0).any(1)).all())


def _read_classes(y: Tensor) -> Targets:
    if y.shape[1] > 1:
        if not _is_one_hot(y):
            raise ValueError(
                f'task="classes" needs one class for each node, but y has shape {list(y.shape)}'
                ' and is not one-hot; set task="labels" or task="regression"'
            )
        y = (y == 1).long().argmax(1, keepdim=True).where((y == 1).any(1, keepdim=True), -1)
    is_labelled = y[:, 0] >= 0
    known = y[is_labelled, 0]
    if not (known == known.long()).all():
        raise ValueError('task="classes" needs whole numbers or NaN in y; set task="regression"')
    classes, class_indices = known.long().unique(return_inverse=True)
    if len(classes) < 2:
        raise ValueError(f"y must hold at least two classes, each >= 0, not {len(classes)}")
    indices = torch.full((len(y),), -1).masked_scatter_(is_labelled, class_indices)
    return Targets("classes", indices, is_labelled, classes.tolist())


def _read_labels(y: Tensor) -> Targets:
    if not _is_binary(y):
        raise ValueError('task="labels" needs 0 or 1 in each entry of y, or NaN if it is unknown')
    y = y.nan_to_num(-1).long()
    if (y == 1).any() and not (y == 0).any():
        raise ValueError("y has no 0, and -1 marks an unknown label; encode absent labels as 0")
    return Targets("labels", y, (y >= 0).any(1), [])


def _read_values(y: Tensor) -> Targets:
    if not y.is_floating_point() and y.min() == -1:
        raise ValueError(
            "y is an integer tensor whose least value is -1, which may mark unlabelled nodes; for"
            " regression pass a floating-point y, with NaN for unlabelled nodes"
        )
    return Targets("regression", y.double(), ~y.isnan().all(1), [])
