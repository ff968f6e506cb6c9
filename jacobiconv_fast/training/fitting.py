"""`fit`, for one model or for the best of a portfolio."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

from torch_geometric.data import Data

from jacobiconv_fast.models.custom import ModelFactory
from jacobiconv_fast.training.environment import Device, reset_torch_modes
from jacobiconv_fast.training.experiment import Experiment
from jacobiconv_fast.training.metrics import get_sign
from jacobiconv_fast.training.portfolio import AUTO, list_candidates
from jacobiconv_fast.training.ranks import SINGLE_PROCESS, Ranks
from jacobiconv_fast.training.results import Progress, Result, Run
from jacobiconv_fast.training.settings import Preset, Settings, resolve_settings

_MAX_SEED = 2**31 - 1
_SCREENING_DIVISOR = 5  # of a candidate's `epochs`
_SCREENING_NODES = 1000  # Screening uses enough seeds to validate on this many nodes.
_FINALIST_COUNT = 2  # beside the default model

ProgressCallback = Callable[[Progress], None] | None


@reset_torch_modes()
def fit(
    data: Data,
    preset: Preset = None,
    *,
    model: str | ModelFactory | None = None,
    seeds: int | Iterable[int] = 10,
    device: Device = None,
    on_progress: ProgressCallback = None,
    ranks: Ranks = SINGLE_PROCESS,
    **settings: Any,
) -> Result:
    """Train a model of `y` for each seed. A seed's result does not depend on the others.

    Args:
        data: has `x`, `edge_index` and `y`, and may have `edge_weight` and masks. Without masks
            each seed draws a 60/20/20 split. Unlabelled nodes are left out.
        preset: a name in `PRESETS`, a JSON file, or `Settings`.
        model: a name in `MODELS`; a function `(in_channels, out_channels)` that builds a module;
            or "auto", which keeps the candidate with the best mean validation score.
        seeds: a count, which starts from seed 0, or a list of seeds.
        device: by default CUDA if it is available.
        ranks: the processes that divide the seeds. Each makes this call and gets the whole result.
        settings: fields of `Settings`, such as `epochs`. They override the preset.
    """
    start = time.perf_counter()
    seeds = [int(seed) for seed in (seeds if isinstance(seeds, Iterable) else range(seeds))]
    if not seeds or len(set(seeds)) < len(seeds) or min(seeds) < 0 or max(seeds) > _MAX_SEED:
        raise ValueError(f"seeds must be a positive count, or distinct integers 0 to {_MAX_SEED}")
    if (
        callable(model)
        or (given := resolve_settings(preset, model=model, **settings)).model != AUTO
    ):
        experiment = Experiment(data, preset, device, model=model, **settings)
        result = _train_seeds(experiment, experiment.settings, seeds, ranks, on_progress)
    else:
        prepare = partial(Experiment, data, device=device, split=settings.get("split"))
        result = _select_candidate(prepare, list_candidates(given), seeds, ranks, on_progress)
    return replace(result, seconds=time.perf_counter() - start)


def _train_seeds(
    experiment: Experiment,
    settings: Settings,
    seeds: Sequence[int],
    ranks: Ranks,
    on_progress: ProgressCallback,
) -> Result:
    """Train this rank's seeds, and gather all. If a seed diverges, every rank raises."""
    local: list[Run] | FloatingPointError
    try:
        local = experiment.train(settings, ranks.get_shard(seeds), on_progress)
    except FloatingPointError as error:
        local = error
    by_seed: dict[int, Run] = {}
    for runs in ranks.gather(local):
        if isinstance(runs, FloatingPointError):
            raise runs
        by_seed |= {run.seed: run for run in runs}
    return Result(
        [by_seed[seed] for seed in seeds],
        settings,
        experiment.features.context.backend.name,
        0.0,
        experiment.splitter.split_name,
        experiment.metric,
        experiment.describe_preprocessing(),
        int((~experiment.targets.is_labelled).sum()),
    )


def _select_candidate(
    prepare: Callable[[Settings], Experiment],
    candidates: list[Settings],
    seeds: Sequence[int],
    ranks: Ranks,
    on_progress: ProgressCallback,
) -> Result:
    """Screen the candidates in short runs, then train the best of them and the default in full."""
    default, *others = candidates
    run_count = len(others) + 1 + min(len(others), _FINALIST_COUNT)
    errors: list[FloatingPointError] = []
    started_count = 0

    def report_progress(progress: Progress) -> None:
        """Each run counts as one full run of the default."""
        if on_progress is not None:
            size = default.epochs * len(seeds)
            done = (started_count - 1) * size + progress.done * size // progress.total
            on_progress(progress._replace(done=done, total=run_count * size))

    def train_candidate(candidate: Settings, is_screening: bool) -> Result | None:
        nonlocal started_count
        started_count += 1
        experiment = prepare(candidate)
        settings, seed_count = experiment.settings, len(seeds)
        if is_screening:
            settings = resolve_settings(
                settings, epochs=math.ceil(settings.epochs / _SCREENING_DIVISOR)
            )
            seed_count = math.ceil(_SCREENING_NODES / len(experiment.splitter.get_split(0).val))
        try:
            return _train_seeds(experiment, settings, seeds[:seed_count], ranks, report_progress)
        except FloatingPointError as error:
            errors.append(error)
            return None

    others.sort(key=lambda candidate: -_compute_merit(train_candidate(candidate, True)))
    results = (
        train_candidate(candidate, False) for candidate in [default, *others[:_FINALIST_COUNT]]
    )
    if (best := max(results, key=_compute_merit)) is None:
        raise errors[0]
    return best


def _compute_merit(result: Result | None) -> float:
    """The mean validation score, signed so that higher is better. None is a diverged run."""
    return -math.inf if result is None else get_sign(result.metric) * fmean(result.val_score)
