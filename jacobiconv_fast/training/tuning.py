"""A search for better settings, on validation scores alone. It needs Optuna."""

import itertools
import math
import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from torch_geometric.data import Data

from jacobiconv_fast.models import get_model_class
from jacobiconv_fast.training.environment import Device, reset_torch_modes
from jacobiconv_fast.training.experiment import Experiment
from jacobiconv_fast.training.metrics import get_sign
from jacobiconv_fast.training.portfolio import AUTO, list_candidates
from jacobiconv_fast.training.ranks import SINGLE_PROCESS, Ranks
from jacobiconv_fast.training.results import Progress
from jacobiconv_fast.training.settings import FORMAT_1_VALUES, Preset, Settings, resolve_settings

try:
    import optuna
    from optuna.distributions import IntDistribution
    from optuna.trial import FrozenTrial, TrialState

    from jacobiconv_fast.training import studies
except ImportError as error:
    raise ImportError("tuning needs Optuna; pip install 'jacobiconv-fast[tune]'") from error

FIRST_SEED = 1000  # `fit` counts from 0, so its random splits differ from those of the search.

# These extend the paper's ranges, whose upper bounds of 0.05 and 1e-3 it often selected.
_LEARNING_RATES = (5e-4, 1e-3, 5e-3, 0.01, 0.05, 0.1, 0.2)
_WEIGHT_DECAYS = (0.0, 5e-5, 1e-4, 5e-4, 1e-3, 2e-3)
_DROPOUT_RATES = tuple(i / 10 for i in range(10))
# Each tuple is sorted and the sampler draws an index, so adjacent indices are similar values.
# Saved studies hold those indices, so a new value goes at the end.
SPACE = {
    **dict.fromkeys(("lr", "lr_theta", "lr_beta"), _LEARNING_RATES),
    **dict.fromkeys(("weight_decay", "weight_decay_theta", "weight_decay_beta"), _WEIGHT_DECAYS),
    **dict.fromkeys(("input_dropout", "hidden_dropout", "dropout"), _DROPOUT_RATES),
    "a": tuple(i / 4 for i in range(-4, 9)),
    "b": tuple(i / 4 for i in range(-2, 9)),
    "gamma_max": (0.5, 1.0, 1.5, 2.0),
    "alpha": (0.1, 0.2, 0.5, 0.9),
    "K": (2, 4, 8, 12, 16, 20),
}
_PRUNING_INTERVAL = 25  # a trial is compared with the best this often
_EXPLORATION_INTERVAL = 4  # one in this many is drawn from the whole space, and not near the best
_MAX_CHANGES = 3  # to the best settings, in a trial near them


class TuningResult(NamedTuple):
    """The best settings so far. The first trial is always the settings that were given."""

    settings: Settings
    val_accuracy: float
    first_val_accuracy: float
    trials: int  # that finished, in this call and before it
    pruned: int  # of those
    metric: str
    val_score: float
    first_val_score: float
    first_settings: Settings


@reset_torch_modes()
def tune(
    data: Data,
    preset: Preset = None,
    *,
    trials: int | None = 100,
    seconds: float | None = None,
    seeds: int = 3,
    study: str | Path | None = None,
    device: Device = None,
    on_trial: Callable[[TuningResult], None] | None = None,
    ranks: Ranks = SINGLE_PROCESS,
    **settings: Any,
) -> TuningResult:
    """Search from the given settings for those with the best mean validation score.

    With `model="auto"` it starts from each candidate of the portfolio, and selects the model too.

    Args:
        data: the graph, as `fit` takes it.
        preset: the settings to start from, which keywords override.
        trials: stop when the study holds this many.
        seconds: stop after this long, though not before the first trial has ended.
        seeds: the splits of each trial.
        study: a SQLite file. A search of the same data from the same settings resumes in it.
        device: where to train, as in `fit`.
        on_trial: called after each trial, with the best result so far.
        ranks: the processes that divide the trials. Each makes this call, with one `study`.
    """
    deadline = math.inf if seconds is None else monotonic() + seconds
    if trials is None and seconds is None:
        raise ValueError("trials and seconds are both None; set at least one")
    if seeds < 1:
        raise ValueError(f"seeds must be a positive count, not {seeds}")
    if callable(settings.get("model")):
        raise TypeError("tune needs model to be a name in MODELS, not a function")
    path = None if study is None else Path(study)
    with studies.translate_database_errors(path):
        with ranks.run_rank_zero_first():
            experiment, name, alternatives = _select_study(
                data, preset, settings, seeds, device, path
            )
            optuna_study = studies.open_study(path, name)
            # A seed shared with another rank, or with an earlier call, would repeat trials.
            sampler_seed = len(optuna_study.trials) * ranks.size + ranks.rank
            search = _Search(experiment, optuna_study, sampler_seed, seeds, deadline, alternatives)
            if not search.list_finished_trials():
                if ranks.rank > 0:
                    raise ValueError("study must be one file for all ranks; tune on one machine")
                search.run_trial(None)
        done = min(ranks.gather(len(search.list_finished_trials())))
        for _ in itertools.count() if trials is None else ranks.get_shard(range(done, trials)):
            if monotonic() >= deadline:
                break
            search.report_result(on_trial)
            search.run_trial(optuna_study.best_trial)
        ranks.gather(None)
        return search.report_result(on_trial)


def _select_study(
    data: Data, preset: Preset, overrides: Any, seeds: int, device: Device, path: Path | None
) -> tuple[Experiment, str, list[Settings]]:
    """The experiment, the name of its study, and any other settings that the search starts from.

    A study of format 1 resumes under the split, metric and preprocessing that scored its trials,
    unless the caller asks for others or that split is rejected for the data.
    """
    names = studies.list_study_names(path)
    given = resolve_settings(preset, **overrides)
    if given.model == AUTO:
        default, *others = list_candidates(given)
        alternatives = [Experiment(data, candidate, device).settings for candidate in others]
        experiment = Experiment(data, default, device, split=overrides.get("split"))
        name = studies.compute_portfolio_name(data, [experiment.settings, *alternatives], seeds)
        return experiment, name, alternatives
    experiment = Experiment(data, preset, device, **overrides)
    name = studies.compute_study_name(data, experiment.settings, seeds)
    requested = given.model_dump() | {"split": overrides.get("split")}
    is_compatible = all(requested[key] in (None, value) for key, value in FORMAT_1_VALUES.items())
    if names and name not in names and is_compatible:
        old_name = studies.compute_format_1_name(data, given, seeds)
        if old_name is not None and old_name in names:
            first = resolve_settings(given.fill_dropout(), **FORMAT_1_VALUES)
            with suppress(ValueError):
                return Experiment(data, first, device), old_name, []
    return experiment, name, []


class _Search:
    """Mostly small steps from the best trial. TPE alone seldom samples near the first settings.

    Each trial derives from a start: the experiment's settings, or one of `alternatives`.
    """

    def __init__(
        self,
        experiment: Experiment,
        study: optuna.Study,
        seed: int,
        seeds: int,
        deadline: float,
        alternatives: Sequence[Settings] = (),
    ) -> None:
        self._experiment, self._deadline = experiment, deadline
        self._starts = [experiment.settings, *alternatives]
        self._study, self._random = study, random.Random(seed)
        self._sign = get_sign(experiment.metric)  # The study maximizes, so it negates errors.
        self._seeds = range(FIRST_SEED, FIRST_SEED + seeds)
        # A killed trial stays RUNNING in the study, and `constant_liar` would count it as bad.
        study.sampler = optuna.samplers.TPESampler(
            n_startup_trials=5, seed=seed, constant_liar=False, multivariate=False
        )

    def run_trial(self, best: FrozenTrial | None) -> None:
        """The first trial if there is no `best`. An interrupted one is never counted."""
        study, is_first = self._study, best is None
        start_index, parent = (0, None) if best is None else self._select_parent(best)
        start = self._starts[start_index]
        names = get_model_class(start.model).tunable
        if parent is None:
            study.enqueue_trial({name: _find_nearest_index(start, name) for name in names})
        elif len(tried := [old.params for old in study.get_trials(False)]) % _EXPLORATION_INTERVAL:
            candidates = (self._perturb_indices(parent.params) for _ in range(100))
            study.enqueue_trial(next((new for new in candidates if new not in tried), {}))
        trial = study.ask({name: IntDistribution(0, len(SPACE[name]) - 1) for name in names})
        sampled = {name: SPACE[name][index] for name, index in trial.params.items()}
        settings = start if parent is None else resolve_settings(start, **sampled)
        trial.set_user_attr("start", start_index)
        trial.set_user_attr("settings", settings.model_dump())
        epochs = itertools.count(self._experiment.check_interval, self._experiment.check_interval)
        best_score = -math.inf

        def check_progress(progress: Progress) -> None:
            nonlocal best_score
            # The mean drops whenever another group of seeds starts.
            best_score = max(best_score, self._sign * progress.val_score)
            if best is not None and monotonic() >= self._deadline:
                raise TimeoutError
            if (epoch := next(epochs)) % _PRUNING_INTERVAL == 0:
                trial.report(best_score, epoch)
                if parent is not None and _should_prune(best_score, epoch, parent):
                    raise optuna.TrialPruned

        try:
            runs = self._experiment.train(settings, self._seeds, check_progress)
        except TimeoutError:
            study.tell(trial, state=TrialState.FAIL)
        except (optuna.TrialPruned, FloatingPointError):
            if is_first:
                raise
            study.tell(trial, state=TrialState.PRUNED)
        else:
            trial.set_user_attr("val_accuracy", sum(run.val_accuracy for run in runs) / len(runs))
            study.tell(trial, self._sign * sum(run.val_score for run in runs) / len(runs))

    def list_finished_trials(self) -> list[FrozenTrial]:
        return self._study.get_trials(False, (TrialState.COMPLETE, TrialState.PRUNED))

    def report_result(self, callback: Callable[[TuningResult], None] | None) -> TuningResult:
        """The result so far, which is also passed to `callback`."""
        finished, best = self.list_finished_trials(), self._study.best_trial
        # Only the searched fields differ between trials, and an older trial may lack newer fields.
        searched = {name: best.user_attrs["settings"][name] for name in best.params}
        scores = self._sign * best.values[0], self._sign * finished[0].values[0]
        result = TuningResult(
            resolve_settings(self._starts[_get_start_index(best)], **searched),
            best.user_attrs.get("val_accuracy", scores[0]),
            finished[0].user_attrs.get("val_accuracy", scores[1]),
            len(finished),
            sum(trial.state == TrialState.PRUNED for trial in finished),
            self._experiment.metric,
            *scores,
            self._starts[0],
        )
        if callback is not None:
            callback(result)
        return result

    def _perturb_indices(self, indices: dict[str, int]) -> dict[str, int]:
        """A copy of `indices`, with a few moved by up to a quarter of their range."""
        moved = dict(indices)
        for name in self._random.sample(sorted(indices), self._random.randint(1, _MAX_CHANGES)):
            size = len(SPACE[name])
            neighbours = [i for i in range(size) if 0 < abs(i - indices[name]) <= size // 4]
            moved[name] = self._random.choice(neighbours)
        return moved

    def _select_parent(self, best: FrozenTrial) -> tuple[int, FrozenTrial | None]:
        """A start that has no trial, or else a start and its best trial.

        The best start is selected half of the time, the second a quarter, and so on.
        """
        if len(self._starts) == 1:
            return 0, best
        finished = self.list_finished_trials()
        if untried := set(range(len(self._starts))) - set(map(_get_start_index, finished)):
            return self._random.choice(sorted(untried)), None
        complete = [trial for trial in finished if trial.state == TrialState.COMPLETE]
        parents: dict[int, FrozenTrial] = {}
        for trial in sorted(complete, key=lambda trial: -trial.values[0]):
            parents.setdefault(_get_start_index(trial), trial)
        weights = [0.5**rank for rank in range(len(parents))]
        return self._random.choices(list(parents.items()), weights)[0]


def _get_start_index(trial: FrozenTrial) -> int:
    return int(trial.user_attrs.get("start", 0))


def _find_nearest_index(settings: Settings, name: str) -> int:
    distances = [abs(value - getattr(settings, name)) for value in SPACE[name]]
    return distances.index(min(distances))


def _should_prune(score: float, epoch: int, best: FrozenTrial) -> bool:
    """Whether a trial trails the best by more than a slower start and noise explain.

    It may take a third longer, and be a point short at epoch 100, half a point at 200, and so on.
    For a negated error, which has the units of `y`, a point is 1% of the best's.
    """
    earlier = (value for step, value in best.intermediate_values.items() if step <= 0.75 * epoch)
    reference = max(earlier, default=-math.inf)
    return score < reference - (-reference if reference < 0 else 1) / epoch
