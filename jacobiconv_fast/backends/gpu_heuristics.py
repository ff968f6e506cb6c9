"""The GPU kernels' launch plans, which each back end's `heuristics` selects.

`python -m bench launch --device cuda` times the alternatives, through `override`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

Overrides = tuple[tuple[str, int], ...]

overrides: Overrides = ()  # Not thread-local, because the backward pass runs on another thread.

# Fixed in the Triton kernel, and needed to lay out its workspace.
MAX_PROGRAMS, HUB_PIECES, LINE_BYTES = 512, 16, 128
MAX_CLUSTER_SIZE = 16

WARP_SIZE = 32
CACHE_BYTES = 24 << 20  # of the L2 cache, for the buffers of the slices that run at once


class PlanError(ValueError):
    """An override asks for a launch that cannot run."""


class Problem(NamedTuple):
    """`JcProblem` in csrc/cuda/plan.h."""

    kind: int
    itemsize: int
    batch: int
    channels: int
    K: int
    rows: int
    cols: int
    entries: int

    @property
    def width(self) -> int:
        return self.batch * self.channels


class CudaPlan(NamedTuple):
    """`JcPlan` in csrc/cuda/plan.h."""

    shared: int
    vector: int
    lanes: int
    chunk: int
    threads: int
    blocks: int


class ClusterPlan(NamedTuple):
    """The start of `JcClusterRequest` in csrc/cuda/cluster_plan.h."""

    cluster: int  # blocks for each channel
    threads: int
    chunk: int
    max_warp_quads: int  # a layout that gives one warp more is rejected


class TritonPlan(NamedTuple):
    """All but `programs` and `teams` are powers of two. The first three are compiled in."""

    channels: int  # of a slice
    slots: int  # quads of entries that a program gathers at once, from 8
    warps: int
    chunk: int  # a row with more entries than this takes several slots, from 4
    hub: int  # and one with more than this is split between programs, from 8 chunks
    programs: int
    teams: int  # slices that run side by side


@contextmanager
def override(**fields: int) -> Iterator[None]:
    """Fix some fields of the launch plans in this process. The rest follow from them."""
    global overrides
    if unknown := fields.keys() - {"cluster", *CudaPlan._fields, *TritonPlan._fields}:
        raise ValueError(f"no launch plan has a field named {', '.join(sorted(unknown))}")
    previous, overrides = overrides, tuple({**dict(overrides), **fields}.items())
    try:
        yield
    finally:
        overrides = previous


def ceil_div(count: int, size: int) -> int:
    """How many parts of `size` hold `count`."""
    return -(-count // size)


def clamp_power_of_two(minimum: int, low: int, high: int) -> int:
    return min(max(1 << max(minimum - 1, 0).bit_length(), low), high)


def select_slice_width(problem: Problem, max_width: int) -> int:
    """Wide slices read the indices fewer times, but 128-byte rows keep more of a term in cache."""
    line = 128 // problem.itemsize
    overflows = problem.cols * max_width * problem.itemsize > CACHE_BYTES
    narrows = overflows and (problem.cols * 128 <= CACHE_BYTES or problem.width > 2 * line)
    return clamp_power_of_two(problem.width, 16 // problem.itemsize, line if narrows else max_width)
