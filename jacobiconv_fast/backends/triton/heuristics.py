"""Selects a Triton launch from the sizes alone. The constants come from sweeps on an H100."""

from jacobiconv_fast.backends.gpu_heuristics import (
    CACHE_BYTES,
    MAX_PROGRAMS,
    WARP_SIZE,
    Overrides,
    PlanError,
    Problem,
    TritonPlan,
    ceil_div,
    select_slice_width,
)

_LARGE_GATHER = 20_000_000  # elements in a step, past which Triton gains from more loads in flight


def create_triton_plan(problem: Problem, processors: int, fields: Overrides) -> TritonPlan:
    """At most one program for each processor, so that all are resident at the barrier."""
    fixed = dict(fields)
    channels = fixed.get("channels", select_slice_width(problem, 128 // problem.itemsize))
    warps = fixed.get("warps", 16)
    row_bytes = channels * problem.itemsize
    thread_bytes = 32 if problem.entries * problem.width > _LARGE_GATHER else 16
    slots = fixed.get("slots", max(warps * WARP_SIZE * thread_bytes // row_bytes, 8))
    chunk = fixed.get("chunk", 16)
    hub = fixed.get("hub", 2 * chunk * min(slots, 64))
    programs = min(fixed.get("programs", processors), processors, MAX_PROGRAMS)
    fit = CACHE_BYTES // (4 * max(problem.rows, problem.cols) * row_bytes)
    teams = min(fixed.get("teams", max(fit, 1)), ceil_div(problem.width, channels), programs)
    # No more than there are tiles: idle programs only slow the barrier.
    members = min(programs // teams, ceil_div(problem.rows + problem.entries // 4, slots))
    plan = TritonPlan(channels, slots, warps, chunk, hub, members * teams, teams)
    if (
        any(n & (n - 1) for n in plan[:5])
        or row_bytes < 16
        or slots < 8
        or not 32 <= 8 * chunk <= hub
    ):
        raise PlanError(f"{plan} is not a launch that the Triton kernel can run")
    return plan
