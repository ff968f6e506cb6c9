"""Launch plans: all compute the same result, and the heuristics find one for every problem."""

import itertools
import sys

import pytest

from jacobiconv_fast._native import abi
from jacobiconv_fast._utils.limits import MAX_K
from jacobiconv_fast.backends import gpu_heuristics
from jacobiconv_fast.backends.cuda.heuristics import list_cuda_plans
from jacobiconv_fast.backends.gpu_heuristics import PlanError, Problem
from jacobiconv_fast.backends.triton.heuristics import create_triton_plan
from tests import oracle
from tests.backends.test_conformance import Case
from tests.emulation.host_cuda import HostCuda
from tests.targets import gpu

ONE_WARP = {"threads": 32, "lanes": 1, "chunk": 4}
PLANS = [
    ("cuda", {"shared": False, "blocks": 1, **ONE_WARP}, 5),
    ("cuda", {"shared": False, "blocks": 10_000, "threads": 32, "lanes": 8, "chunk": 4}, 13),
    ("cuda", {"shared": False, "threads": 128, "lanes": 32, "chunk": 16}, 33),
    ("cuda", {"shared": False, "threads": 256, "lanes": 1, "chunk": 4}, 1),
    ("cuda", {"shared": True, "vector": 1, "blocks": 2, **ONE_WARP}, 3),
    ("cuda", {"shared": True, "vector": 1, "threads": 128, "lanes": 4}, 3),
    ("cuda", {"shared": True, "vector": 4, "threads": 64, "lanes": 16, "blocks": 10_000}, 35),
    ("triton", {"channels": 4, "slots": 64, "hub": 256, "programs": 4, "teams": 2}, 5),
    ("triton", {"channels": 64, "slots": 128, "hub": 512, "programs": 3}, 18),
    ("triton", {"slots": 16, "chunk": 4, "hub": 32, "programs": 3}, 5),
    ("triton", {"slots": 16, "chunk": 256, "hub": 2048, "programs": 2}, 5),
]
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="the GPU kernels require Linux")


@requires_linux
@pytest.mark.parametrize(("name", "plan", "width"), PLANS, ids=str)
def test_any_plan_matches_oracle(name, plan, width):
    target = next(target for target in gpu.targets() if target.name.startswith(name))
    case = Case(oracle.ladder(40), 40, width, K=2, batch=(2,), per_channel=(False, True))
    with target.activate(), gpu_heuristics.override(**plan):
        case.check_filter(target.device)


@requires_linux
def test_plans_fit_device_limits():
    backend = HostCuda()  # with the 64 KB of shared memory of the oldest supported architecture
    kinds = abi.FILTER, abi.FILTER_BACKWARD, abi.STACK, abi.SUM, abi.PRODUCT
    graphs = (1, 0), (3000, 10_000), (10**6, 10**7), (2**31 - 2**16, 2**31 - 2**16)
    for kind, itemsize, width, K, (nodes, entries) in itertools.product(
        kinds, (4, 8), (1, 7, 129, 5000), (0, 10, MAX_K), graphs
    ):
        problem = Problem(kind, itemsize, 1, width, K, nodes, nodes, entries)
        assert backend.select_plan(problem, 0, ())[1] >= 0
        plan = create_triton_plan(problem, 132, ())
        assert 1 <= plan.teams <= plan.programs <= 132
        assert plan.programs % plan.teams == 0


def test_shared_memory_and_grid_plan_selection():
    texas, computers = (
        list_cuda_plans(Problem(abi.FILTER, 4, 1, width, 10, nodes, nodes, entries), 132, ())[0]
        for width, nodes, entries in [(5, 183, 574), (10, 13_752, 491_722)]
    )
    assert texas.shared
    assert not computers.shared
    assert computers.blocks % 132 == 0


@requires_linux
def test_invalid_override_is_rejected():
    problem = Problem(abi.FILTER, 4, 1, 8, 10, 10**6, 10**6, 10**7)
    for fields in [("shared", True), ("threads", 96), ("chunk", 2), ("vector", 3)]:
        with pytest.raises(PlanError, match="fits this device"):
            HostCuda().select_plan(problem, 0, (fields,))
    with pytest.raises(PlanError, match="not a launch"):
        create_triton_plan(problem, 132, (("slots", 24),))
    with pytest.raises(ValueError, match="no launch plan has a field named wraps"):
        gpu_heuristics.override(wraps=4).__enter__()
