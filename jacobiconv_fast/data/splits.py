"""Which labelled nodes a seed trains, validates and tests on."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data

from jacobiconv_fast.data.attributes import MASKS, read_node_attribute
from jacobiconv_fast.data.targets import Targets

_MIN_TESTED_CLASSES = 3  # under a preset's paper split, if it leaves others out


class Split(NamedTuple):
    """Indices of labelled nodes."""

    train: Tensor
    val: Tensor
    test: Tensor


class Splitter:
    """The split of each seed. `is_explicit` is false if `split` is a preset's or the default."""

    def __init__(self, data: Data, targets: Targets, split: str | None, is_explicit: bool) -> None:
        is_labelled, self._classes = targets.is_labelled, targets.classes
        # Without classes, the labelled nodes are one stratum.
        self._strata = targets.y if self._classes else is_labelled.long() - 1
        self._masks = _read_masks(data, is_labelled)
        if self._masks is not None and is_explicit:
            raise ValueError(
                f'split="{split}" conflicts with the data\'s train_mask and val_mask;'
                " remove split to use the masks, or remove the masks"
            )
        self.split_name = "masks" if self._masks is not None else split or "stratified"
        if self.split_name == "paper" and not self._classes:
            if is_explicit:
                raise ValueError(f'split="paper" needs classes, but task is "{targets.task}"')
            self.split_name = "stratified"
        self._requires_all_classes = is_explicit

    def get_split(self, seed: int) -> Split:
        """The data's own masks, taking their columns in turn, or else a random split."""
        if self._masks is not None:
            split = Split(*(mask[:, seed % mask.shape[1]].nonzero()[:, 0] for mask in self._masks))
        elif self.split_name == "paper":
            split = draw_paper_split(self._strata, seed)
            self._check_paper_split(split)
        else:
            split = draw_stratified_split(self._strata, seed)
        if not (len(split.train) and len(split.val)):
            purpose = "validate" if len(split.train) else "train"
            raise ValueError(f"there is no labelled node to {purpose} on; check y and the masks")
        return split

    def list_missing_classes(self, *parts: Tensor) -> list[int]:
        """The classes that are absent from at least one of these sets of nodes."""
        present = set.intersection(*(set(self._strata[nodes].unique().tolist()) for nodes in parts))
        return [label for index, label in enumerate(self._classes) if index not in present]

    def _check_paper_split(self, split: Split) -> None:
        """A preset may leave small classes out, because the paper's protocol does on its graphs."""
        missing = self.list_missing_classes(split.val, split.test)
        exhausted = self.list_missing_classes(torch.cat([split.val, split.test]))
        is_tolerated = len(self._classes) - len(exhausted) >= _MIN_TESTED_CLASSES
        if missing and (self._requires_all_classes or not is_tolerated):
            raise ValueError(
                f'split="paper" leaves class {", ".join(map(str, missing))} out of validation or'
                ' test, so its scores would mislead; set split="stratified"'
                + (", or take the paper's split from a preset" if is_tolerated else "")
            )


def draw_stratified_split(y: Tensor, seed: int) -> Split:
    """60%, 20% and 20% of each class. The smallest classes fill training, then validation."""
    parts = []
    for nodes in _shuffle_classes(y, torch.Generator().manual_seed(seed)):
        size = max(round(0.2 * len(nodes)), 1)
        val_size, test_size = size * (len(nodes) > 1), size * (len(nodes) > 2)
        parts.append(nodes.split([len(nodes) - val_size - test_size, val_size, test_size]))
    return Split(*map(torch.cat, zip(*parts, strict=True)))


def draw_paper_split(y: Tensor, seed: int) -> Split:
    """Train on up to 0.6 N / C nodes of each class, validate on 0.2 N, and test on the rest.

    Reported accuracies depend on this exact sequence of draws, so a test pins them.
    """
    generator = torch.Generator().manual_seed(seed)
    classes = _shuffle_classes(y, generator)
    labelled = sum(map(len, classes))
    quota, num_val = round(0.6 * labelled / len(classes)), round(0.2 * labelled)
    rest = _shuffle_nodes(torch.cat([nodes[quota:] for nodes in classes]), generator)
    return Split(torch.cat([nodes[:quota] for nodes in classes]), rest[:num_val], rest[num_val:])


def _shuffle_nodes(nodes: Tensor, generator: torch.Generator) -> Tensor:
    return nodes[torch.randperm(len(nodes), generator=generator)]


def _shuffle_classes(y: Tensor, generator: torch.Generator) -> list[Tensor]:
    return [_shuffle_nodes((y == c).nonzero()[:, 0], generator) for c in range(int(y.max()) + 1)]


def _read_masks(data: Data, is_labelled: Tensor) -> list[Tensor] | None:
    keys = [key for key in MASKS if key in data]
    if not keys:
        return None
    if missing := [key for key in MASKS[:2] if key not in keys]:
        raise ValueError(f"the data has {keys[0]} but no {missing[0]}; add it, or remove all masks")
    masks = [read_node_attribute(data, key, len(is_labelled)) for key in keys]
    for key, mask in zip(keys, masks, strict=True):
        if not ((mask == 0) | (mask == 1)).all():
            raise ValueError(f"{key} must be true or false for each node, not a list of indices")
    if len({mask.shape[1] for mask in masks} - {1}) > 1:
        raise ValueError("the masks must have equal numbers of columns, one for each split")
    masks = [mask.bool() & is_labelled[:, None] for mask in torch.broadcast_tensors(*masks)]
    mask_counts = torch.stack(masks).sum(0)
    if (mask_counts > 1).any():
        node = int((mask_counts > 1).nonzero()[0, 0])
        raise ValueError(f"node {node} is in more than one of {', '.join(keys)}")
    return masks if len(masks) == 3 else [*masks, (mask_counts == 0) & is_labelled[:, None]]
