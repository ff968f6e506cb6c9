"""The suites' fixtures: `measure` for a speed suite, and `result_cache` for a paper suite."""

import math
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch

from bench.store import RESULTS_DIRECTORY, ResultCache
from bench.timing import Measure

_last_seconds: dict[tuple[str, str], float] = {}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--device", default="cpu")
    parser.addoption("--output-directory", type=Path, default=RESULTS_DIRECTORY)
    parser.addoption("--deadline", type=float, default=math.inf, help="as a Unix time")
    parser.addoption("--tune-seconds", type=float, default=300)


@pytest.fixture(scope="session")
def device(pytestconfig: pytest.Config) -> torch.device:
    return torch.device(pytestconfig.option.device)


@pytest.fixture
def result_cache(request: pytest.FixtureRequest) -> ResultCache:
    if time.time() > request.config.option.deadline:
        pytest.exit("--stop-after has elapsed; run the command again to resume")
    return ResultCache(request.path.stem, request.config.option.output_directory)


@pytest.fixture
def measure(benchmark: Any, device: torch.device) -> Measure:
    """measure(run, case, implementation, seconds, **metadata) times `run` for about `seconds`.

    `metadata` is stored in the record. Repeated measurements of one `case` and `implementation`
    are merged, and skip the warm-up call if a single call takes at least `seconds`.
    """

    def measure(
        run: Callable[[], object],
        case: str,
        implementation: str,
        seconds: float = 0.15,
        **metadata: Any,
    ) -> None:
        def run_and_synchronize() -> None:
            run()
            torch.cuda.synchronize(device)

        target = run_and_synchronize if device.type == "cuda" else run
        benchmark.group, key = case, (case, implementation)
        benchmark.extra_info.update(case=case, implementation=implementation, **metadata)
        call_seconds = _last_seconds.get(key, 0.0)
        if call_seconds < seconds:
            call_seconds = timeit.timeit(target, number=1)
        if key not in _last_seconds and call_seconds < 0.1:  # A first call may load code.
            call_seconds = timeit.timeit(target, number=1)
        benchmark.pedantic(target, rounds=max(int(seconds / call_seconds), 1))
        _last_seconds[key] = benchmark.stats["median"]

    return measure
