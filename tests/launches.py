"""Records the launches of the CPU kernel."""

import itertools
from contextlib import contextmanager
from unittest import mock

from jacobiconv_fast.backends import gpu_heuristics
from jacobiconv_fast.backends.cpu.backend import Cpu

_override_ids = itertools.count()


@contextmanager
def record_cpu_launches():
    """Yield a list to which each launch appends the shape of its input signal."""
    shapes, create_launcher, iterate = [], Cpu.create_launcher, Cpu.iterate

    def create_recorder(backend, matrix, params):
        launch, shape = create_launcher(backend, matrix, params), params.x.shape
        return lambda call: (shapes.append(shape), launch(call))

    def record_iteration(backend, matrix, x, *arguments):
        shapes.append(x.shape)
        return iterate(backend, matrix, x, *arguments)

    # The override is part of the plan cache's key, so a unique value recreates every launcher.
    with (
        mock.patch.object(Cpu, "create_launcher", create_recorder),
        mock.patch.object(Cpu, "iterate", record_iteration),
        gpu_heuristics.override(blocks=next(_override_ids)),
    ):
        yield shapes
