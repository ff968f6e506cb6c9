"""The cluster kernel, on a GPU or on host threads, and its selection heuristic."""

import sys
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from hypothesis import given, settings

import jacobiconv_fast as jf
from jacobiconv_fast._native import abi
from jacobiconv_fast.backends import gpu_heuristics
from jacobiconv_fast.backends.cuda import cluster as cuda_cluster
from jacobiconv_fast.backends.cuda.heuristics import list_cluster_plans
from jacobiconv_fast.backends.gpu_heuristics import Problem
from tests import oracle
from tests.backends.test_conformance import Case, cases
from tests.targets import gpu

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the GPU kernels require Linux")

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
CLUSTER_SIZES = (1, 2, 3, 8, 16) if HAS_GPU else (1, 2, 3)
H100_CLUSTER_COUNTS = (132, 66, 39, 32, 22, 17, 15, 15, 9, 7, 7, 7, 7, 7, 7, 7)


@contextmanager
def record_launches(**plan):
    """Yield a list that records whether each created launcher uses the cluster kernel."""
    if HAS_GPU and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("clusters require sm_90")
    launches, fit_cluster = [], cuda_cluster.fit_cluster

    def record_fit(*arguments):
        launches.append((launch := fit_cluster(*arguments)) is not None)
        return launch

    with (
        gpu.targets()[0].activate(),
        gpu_heuristics.override(**plan),
        mock.patch.object(cuda_cluster, "fit_cluster", record_fit),
    ):
        yield launches


@pytest.mark.parametrize("size", CLUSTER_SIZES)
def test_cluster_values_and_gradients(size):
    @settings(max_examples=30 if HAS_GPU else 5)
    @given(cases(small=not HAS_GPU))
    def check(case):
        torch.manual_seed(0)
        case.optimize, case.weighted, case.dtype, case.K = True, False, torch.float32, case.K + 1
        case.check_filter(DEVICE)

    with record_launches(cluster=size) as launches:
        check()
    assert launches
    assert all(launches)


@pytest.mark.parametrize("normalization", ["sym", "rw", None])
@pytest.mark.parametrize(("size", "threads"), [(1, 32), (2, 64), (3, 160)])
def test_cluster_rows_of_every_length(size, threads, normalization):
    case = Case(oracle.ladder(70), 70, 2, K=3, normalization=normalization, optimize=True)
    with record_launches(cluster=size, threads=threads, chunk=8) as launches:
        case.check_layer(DEVICE)
    assert launches == [True, True]


def test_cluster_reads_columns_that_exceed_shared_memory():
    case = Case(oracle.random_edges(100, 300_000, symmetric=True), 100, 1, K=2, optimize=True)
    with record_launches(cluster=2, threads=32) as launches:
        case.check_layer(DEVICE)
    assert launches == [True, True]


def test_cluster_order_above_warp_size():
    case = Case(oracle.random_edges(6, 9, symmetric=True), 6, 1, K=34, optimize=True)
    with record_launches(cluster=2, threads=32) as launches:
        case.check_layer(DEVICE)
    assert launches == [True, True]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_cluster_rounds_half_types_once(dtype):
    case = Case(oracle.random_edges(30, 60, symmetric=True), 30, 2, K=4, dtype=dtype, optimize=True)
    graph, matrix = case.operators(DEVICE)
    with record_launches(cluster=2) as launches:
        oracle.assert_same_function(
            lambda x, beta: jf.poly_filter(x, graph, beta, jf.bases.Jacobi(1, 0)),
            lambda x, beta: oracle.jacobi_filter(x, matrix, beta, 1, 0),
            {"x": case.x(), "beta": case.steps(5, True)},
            DEVICE,
            tolerance=torch.finfo(dtype).eps / 2 + 1e-4,
        )
    assert launches == [True, True]


def test_cluster_falls_back_when_the_term_exceeds_shared_memory():
    nodes = 40_000 if HAS_GPU else 6000
    case = Case(oracle.random_edges(nodes, 50, symmetric=True), nodes, 1, K=1, optimize=True)
    with record_launches(cluster=2, shared=False) as launches:
        case.check_layer(DEVICE)
    assert launches == [False, False]


def test_cluster_size_selection():
    def select_size(width, nodes, entries, counts=H100_CLUSTER_COUNTS):
        problem = Problem(abi.FILTER, 4, 1, width, 10, nodes, nodes, entries)
        return next((plan.cluster for plan in list_cluster_plans(problem, 132, counts, ())), None)

    assert select_size(5, 183, 574) == 1
    assert select_size(10, 13_752, 491_722) == 8
    assert select_size(5, 5201, 396_846) == 16
    assert select_size(50, 10_000, 39_600) == 2
    assert select_size(16, 170_000, 2_400_000) is None
    assert select_size(7, 2708, 10_556, counts=(0,) * 16) is None
