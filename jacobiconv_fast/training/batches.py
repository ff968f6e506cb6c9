"""The training loop for the setting `batch_size`."""

import math
from typing import Any

import torch
from torch import Tensor

from jacobiconv_fast.backends import masks
from jacobiconv_fast.models.precomputed import TermsModel
from jacobiconv_fast.training.group import SeedGroup
from jacobiconv_fast.training.settings import Settings

_PATIENCE_STEPS, _MIN_PATIENCE = 200, 5
# With no dropout, weight decay is the only regularizer. As a prior it falls with the node count.
_TOTAL_WEIGHT_DECAY, _MIN_WEIGHT_DECAY = 0.05, 1e-5


def select_batch_defaults(settings: Settings, train_count: int) -> dict[str, Any]:
    """Defaults for the fields that were not given. `patience` covers a fixed number of steps."""
    assert settings.batch_size is not None
    step_count = math.ceil(train_count / settings.batch_size)
    patience = max(math.ceil(_PATIENCE_STEPS / step_count), _MIN_PATIENCE)
    epochs = min(10 * patience, settings.epochs)
    weight_decay = max(_TOTAL_WEIGHT_DECAY / train_count, _MIN_WEIGHT_DECAY)
    defaults = {"patience": patience, "epochs": epochs, "weight_decay": weight_decay}
    return {key: value for key, value in defaults.items() if key not in settings.model_fields_set}


class BatchGroup(SeedGroup):
    """One seed, whose epoch takes a step for each batch of its shuffled training nodes."""

    model: TermsModel

    def _run_epoch(self) -> None:
        (split,), total = self.splits.values(), torch.zeros_like(self._loss_total)
        order = torch.randperm(len(split.train), generator=self.model.generator)
        for batch in self._split_batches(split.train[order]):
            nodes = batch.sort().values  # The terms are then read in the file's order.
            masks.advance_keys(self._keys)
            targets = self._train_y[:, nodes.to(total.device)]
            logits = self.model.compute_batch_logits(nodes, self._keys)
            losses = self._objective.sum_losses(logits, targets)
            self._take_step(losses / self._objective.count_targets(targets))
            total += losses.detach()
        with torch.no_grad():
            logits = self._evaluate_nodes(split.val).transpose(0, 1)
            self._record_scores(logits, total / self._train_counts)

    def _compute_final_logits(self) -> Tensor:
        """The logits of the validation and test nodes, and zeros for the others."""
        (split,), sizes = self.splits.values(), self.model.sizes
        nodes = torch.cat([split.val, split.test])
        logits = self._evaluate_nodes(nodes).cpu()
        return logits.new_zeros(sizes.num_nodes, 1, sizes.out_channels).index_copy_(
            0, nodes, logits
        )

    def _evaluate_nodes(self, nodes: Tensor) -> Tensor:
        batches = self._split_batches(nodes)
        return torch.cat([self.model.compute_batch_logits(batch, None) for batch in batches])

    def _split_batches(self, nodes: Tensor) -> tuple[Tensor, ...]:
        """Batches of equal size, since a small last one would give a noisy step."""
        assert self._settings.batch_size is not None
        return nodes.tensor_split(math.ceil(len(nodes) / self._settings.batch_size))
