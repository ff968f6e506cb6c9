"""The training loop, for a group of seeds that share each kernel launch.

An epoch never reads a value on the host, early stopping included, so a GPU can replay it. A seed
that has stopped keeps training until the next `pop_finished`, but its best epoch is fixed.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from jacobiconv_fast.backends import masks
from jacobiconv_fast.data.splits import Split
from jacobiconv_fast.models.base import SETTING_SUFFIXES
from jacobiconv_fast.models.custom import CustomModel
from jacobiconv_fast.models.precomputed import TermsModel
from jacobiconv_fast.models.stacked import StackedModel
from jacobiconv_fast.training.metrics import get_sign
from jacobiconv_fast.training.objectives import Objective
from jacobiconv_fast.training.replay import GraphReplay
from jacobiconv_fast.training.settings import Settings


class FinishedSeed(NamedTuple):
    """A seed that has stopped, at its best epoch. The tensors are on the CPU."""

    seed: int
    epochs: int
    parameters: dict[str, Tensor]
    logits: Tensor


class SeedGroup:
    """Each seed of `splits` has its own parameters, early stop, and column of dropout `keys`."""

    def __init__(
        self,
        model: StackedModel | CustomModel | TermsModel,
        settings: Settings,
        objective: Objective,
        splits: dict[int, Split],
        keys: Tensor,
    ) -> None:
        self.model, self.seeds, self.epoch = model, list(splits), 0
        self._settings, self._objective, self.splits, self._keys = settings, objective, splits, keys
        self._metric = objective.metrics[objective.metric]
        self._accuracy = objective.metrics.get("accuracy")
        sign = get_sign(objective.metric)
        self._matches_best = torch.ge if sign > 0 else torch.le  # A tie counts, as in the paper.
        # For each seed: the validation score and accuracy of its best epoch.
        self._scores = keys.new_full((2, len(splits)), -sign * math.inf, dtype=torch.float64)
        # For each seed: its epochs since the best, and all its epochs.
        self._epoch_counts = keys.new_zeros(2, len(splits))
        self._loss_total = keys.new_zeros(len(splits), dtype=torch.float32)
        self._prepare_seeds()

    def train(self, epochs: int) -> None:
        """Run `epochs` epochs of training and validation."""
        with torch.enable_grad():
            for _ in range(epochs):
                self._replay.run(self._run_epoch)
        self.epoch += epochs

    def get_val_scores(self) -> list[tuple[float, float]]:
        """The score and the accuracy at the best epoch so far, for each of `seeds`."""
        return [(score, accuracy) for score, accuracy in self._scores.T[: len(self.seeds)].tolist()]

    def pop_finished(self) -> list[FinishedSeed]:
        """Remove the seeds that have reached `patience` or `epochs`. This synchronizes."""
        settings, (stale_epochs, epochs) = self._settings, self._epoch_counts.tolist()
        for seed, is_finite in zip(self.seeds, self._loss_total.isfinite().tolist(), strict=True):
            if not is_finite:
                raise FloatingPointError(
                    f"the loss of seed {seed} diverged by epoch {self.epoch}; lower the learning"
                    " rates, gamma_max or K, or scale the features"
                )
        active = [i for i, count in enumerate(stale_epochs) if count < settings.patience]
        active = active if self.epoch < settings.epochs else []
        states = {i: self.model.restore_best(i) for i in range(len(self.seeds)) if i not in active}
        if not states:
            return []
        with torch.no_grad():
            logits = self._compute_final_logits().cpu().unbind(1)
        finished = [FinishedSeed(self.seeds[i], epochs[i], states[i], logits[i]) for i in states]
        self.seeds = [self.seeds[i] for i in active]
        if active:
            self._select_seeds(active)
        return finished

    def _compute_final_logits(self) -> Tensor:
        assert not isinstance(self.model, TermsModel)
        return self.model.compute_logits(None)

    def _run_epoch(self) -> None:
        assert not isinstance(self.model, TermsModel)
        masks.advance_keys(self._keys)
        losses = self._objective.sum_losses(self.model.compute_logits(self._keys), self._train_y)
        losses = losses / self._train_counts
        self._take_step(losses)
        with torch.no_grad():
            rows = self.model.compute_logits(None).flatten(0, 1).index_select(0, self._val_rows)
            self._record_scores(rows.unflatten(0, self._val_y.shape[:2]), losses)

    def _take_step(self, losses: Tensor) -> None:
        for parameter in self.model.parameters.values():  # `zero_grad` has more overhead.
            parameter.grad = None
        losses.sum().backward()
        self._optimizer.step()

    def _record_scores(self, val_logits: Tensor, losses: Tensor) -> None:
        if self._target_scaling is not None:
            val_logits = val_logits * self._target_scaling[0] + self._target_scaling[1]
        score = self._metric(val_logits, self._val_y)
        if self._accuracy is self._metric:
            scores = score.expand(2, -1)
        elif self._accuracy is None:
            scores = torch.stack([score, torch.full_like(score, math.nan)])
        else:
            scores = torch.stack([score, self._accuracy(val_logits, self._val_y)])
        stale_epochs, epochs = self._epoch_counts
        is_active = stale_epochs < self._settings.patience
        is_best = is_active & self._matches_best(score, self._scores[0])
        torch.where(is_best, scores, self._scores, out=self._scores)
        stale_epochs.add_(1).masked_fill_(is_best, 0)
        epochs += is_active
        self._loss_total += losses.where(is_active, 0)
        self.model.record_best(is_best)

    def _prepare_seeds(self) -> None:
        """Build the targets, the optimizer and the replay for the current `seeds`."""
        device, splits = self._keys.device, [self.splits[seed] for seed in self.seeds]
        objective, y, padding = self._objective, self._objective.y, self._objective.padding
        targets = [objective.encode_targets(split.train) for split in splits]
        train_y = targets[0].new_full((len(splits), *y.shape), padding)
        for row, split, values in zip(train_y, splits, targets, strict=True):
            row[split.train] = values
        self._train_y = train_y.to(device)
        self._train_counts = objective.count_targets(self._train_y)
        rows = [split.val * len(splits) + i for i, split in enumerate(splits)]
        self._val_rows = pad_sequence(rows, True).flatten().to(device)
        self._val_y = pad_sequence([y[split.val] for split in splits], True, padding).to(device)
        scalings = [objective.fit_target_scaling(split.train) for split in splits]
        self._target_scaling = None  # or the slopes and the intercepts, each `[seeds, 1, T]`
        if scalings[0] is not None:
            self._target_scaling = self._val_y.new_tensor(scalings)[:, :, None].unbind(1)
        self._replay = GraphReplay(device, self.model.is_capturable)
        by_suffix: dict[str, list[Tensor]] = {}
        for key, parameter in self.model.parameters.items():
            if parameter.requires_grad and parameter.numel():
                suffix = SETTING_SUFFIXES.get(key.rpartition(".")[2], "")
                by_suffix.setdefault(suffix, []).append(parameter)
        settings = self._settings.model_dump()
        groups = [
            {"params": values, **{key: settings[key + suffix] for key in ("lr", "weight_decay")}}
            for suffix, values in by_suffix.items()
        ]
        self._optimizer = torch.optim.Adam(groups, fused=True, capturable=self._replay.is_enabled)

    def _select_seeds(self, indices: list[int]) -> None:
        """Continue with only the seeds at `indices`, which keep their optimizer state."""
        assert isinstance(self.model, StackedModel)  # The others have one seed.
        states = {key: self._optimizer.state.get(p) for key, p in self.model.parameters.items()}
        self._keys, self._epoch_counts = self._keys[:, indices], self._epoch_counts[:, indices]
        self._scores, self._loss_total = self._scores[:, indices], self._loss_total[indices]
        self.model.select_seeds(indices)
        self._prepare_seeds()
        for key, state in states.items():
            if state:
                moments = {name: value[:, indices] for name, value in state.items() if value.dim()}
                self._optimizer.state[self.model.parameters[key]] = state | moments
