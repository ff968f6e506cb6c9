"""Selects a CUDA launch from the sizes alone. The constants come from sweeps on an H100."""

import math
from functools import lru_cache, partial

from jacobiconv_fast._native.abi import PRODUCT
from jacobiconv_fast.backends.gpu_heuristics import (
    WARP_SIZE,
    ClusterPlan,
    CudaPlan,
    Overrides,
    Problem,
    ceil_div,
    clamp_power_of_two,
    select_slice_width,
)

# The microseconds that a step takes: a fixed part, and a rate in entries. A row counts as several.
_BLOCK_STEP, _BLOCK_RATE, _GRID_STEP, _GRID_RATE, _ROW_COST = 1.7, 6500, 3.8, 450_000, 4
# The same for a cluster: rates in entries and rows for each block, and in rows sent to all blocks.
_CLUSTER_STEP, _CLUSTER_ENTRY_RATE, _CLUSTER_ROW_RATE, _BROADCAST_RATE = 0.8, 22_000, 1900, 11_000
_CLUSTER_BARRIER, _BARRIER_PER_BLOCK = 0.3, 0.02
_WARP_QUAD_RATE = 40  # quads that one warp sums in a microsecond
_CLUSTER_SHARED_BYTES = 222 << 10


def _create_plan(
    problem: Problem, processors: int, fixed: dict[str, int], shared: bool, vector: int, lanes: int
) -> CudaPlan:
    vector, lanes = fixed.get("vector", vector), fixed.get("lanes", lanes)
    max_threads = 4096 // problem.itemsize  # threads in a block
    members = 1 if shared else processors
    load = problem.entries * lanes // (members * max_threads)  # entries for each thread
    # Long chunks spare the sums' trees. One block needs several for each thread to finish together.
    chunk = clamp_power_of_two(load // 4, 8, 64) if shared else clamp_power_of_two(4 * load, 8, 32)
    chunk = fixed.get("chunk", chunk)
    active = (problem.rows + 2 * problem.entries // chunk) * lanes
    # Under 256 threads, hubs are split between blocks. In a grid, two half blocks on a processor
    # hide each other's waits.
    threads = clamp_power_of_two(
        ceil_div(active, members), 256, max_threads if shared else max_threads // 2
    )
    threads = fixed.get("threads", threads)
    tiles = ceil_div(active, threads)
    balanced = 2 * processors if tiles >= 2 * processors else min(tiles, processors)
    blocks = fixed.get("blocks", ceil_div(problem.width, vector * lanes) if shared else balanced)
    return CudaPlan(shared, vector, lanes, chunk, threads, blocks)


def _estimate_step(problem: Problem, processors: int, plan: CudaPlan) -> float:
    slices = ceil_div(problem.width, plan.vector * plan.lanes)
    work = (problem.entries + _ROW_COST * problem.rows) * plan.lanes
    if not plan.shared:
        return slices * (_GRID_STEP + work / _GRID_RATE)
    return ceil_div(slices, processors) * (
        _BLOCK_STEP + work * math.sqrt(plan.vector) / _BLOCK_RATE
    )


def list_cuda_plans(problem: Problem, processors: int, fields: Overrides) -> list[CudaPlan]:
    """The plans to try, best first. The library takes the first that fits the device."""
    fixed, vector = dict(fields), 16 // problem.itemsize
    if problem.kind >= PRODUCT:  # One step gains nothing from shared memory.
        fixed |= {"shared": False, "vector": vector}
    max_width = select_slice_width(problem, WARP_SIZE * vector) // vector
    plan = partial(_create_plan, problem, processors, fixed)
    cost = partial(_estimate_step, problem, processors)
    # The grid's narrower slices are for a K so large that its coefficients exceed shared memory.
    lanes = [max_width >> i for i in range(max_width.bit_length())]
    grid = [plan(False, vector, count) for count in lanes]
    scalar_plans = [plan(True, 1, 1)] if problem.itemsize == 4 else []
    shared = sorted(scalar_plans + [plan(True, vector, count) for count in lanes], key=cost)
    if "shared" in fixed:
        return shared if fixed["shared"] else grid
    return [choice for choice in shared if cost(choice) < cost(grid[0])] + grid


def _estimate_cluster_step(problem: Problem, size: int, resident_count: int) -> float:
    """Microseconds for one step of all channels, with clusters of `size` blocks."""
    work = problem.entries / _CLUSTER_ENTRY_RATE + problem.rows / _CLUSTER_ROW_RATE
    exchange = _CLUSTER_BARRIER + _BARRIER_PER_BLOCK * size + problem.rows / _BROADCAST_RATE
    step = _CLUSTER_STEP + work / size + (exchange if size > 1 else 0)
    return ceil_div(problem.width, resident_count) * step


@lru_cache(maxsize=1024)
def list_cluster_plans(
    problem: Problem, processors: int, resident_counts: tuple[int, ...], fields: Overrides
) -> list[ClusterPlan]:
    """The cluster plans that are estimated to be faster than the other kernels, best first.

    `resident_counts[i]` is how many clusters of i + 1 blocks the device runs at once.
    """
    fixed = dict(fields)
    if "shared" in fixed and "cluster" not in fixed:
        return []
    costs = {
        size: _estimate_cluster_step(problem, size, count)
        for size, count in enumerate(resident_counts, 1)
        # Each block holds two whole terms, and three floats for each of its own rows.
        if count and (8 + 12 / size) * problem.rows < _CLUSTER_SHARED_BYTES
    }
    if "cluster" in fixed:
        sizes, max_warp_quads = [size for size in costs if size == fixed["cluster"]], 2**16
    else:
        limit = _estimate_step(problem, processors, list_cuda_plans(problem, processors, ())[0])
        sizes = sorted((size for size in costs if costs[size] < limit), key=costs.__getitem__)[:2]
        # A power of two, so that similar widths share a layout.
        max_warp_quads = clamp_power_of_two(int(limit * _WARP_QUAD_RATE), 64, 2**16)
    plans = []
    for size in sizes:
        threads = fixed.get("threads", 256 if problem.rows <= 256 * size else 1024)
        is_dense = problem.entries > 32 * threads * size or problem.entries > 16 * problem.rows
        chunk = fixed.get("chunk", 64 if is_dense else 16)
        plans.append(ClusterPlan(size, threads, chunk, max_warp_quads))
    return plans
