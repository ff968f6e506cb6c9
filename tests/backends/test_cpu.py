"""The CPU kernel's layouts, threading and memory use."""

import ctypes
import sys
import textwrap
from unittest import mock

import pytest
import torch

import jacobiconv_fast as jf
from jacobiconv_fast._native.abi import PRODUCT
from jacobiconv_fast.backends.cpu.backend import Cpu
from jacobiconv_fast.backends.cpu.layout import get_cpu_layout
from jacobiconv_fast.backends.interface import LaunchParams
from jacobiconv_fast.graph import Matrix, SparsityPattern
from tests import oracle
from tests.backends.test_conformance import DTYPES, Case
from tests.processes import python

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def make_shared_neighbour_edges(class_count, class_size, directed):
    """Build `class_count` sets of `class_size` nodes with identical neighbours, plus a hub."""
    source, target = oracle.random_edges(class_count, 4 * class_count, symmetric=not directed)
    i, j = torch.cartesian_prod(torch.arange(class_size), torch.arange(class_size)).T
    edges = torch.stack(
        [source[:, None] + i * class_count, target[:, None] + j * class_count]
    ).flatten(1)
    return torch.cat([edges, oracle.star(class_count * class_size - 1)], 1)


@pytest.mark.parametrize("operation", ["filter", "layer", "stack", "sum"])
@pytest.mark.parametrize("directed", [False, True], ids=["undirected", "directed"])
@pytest.mark.parametrize("K", [0, 4])
def test_shared_pairs(threads, operation, directed, K):
    threads(3)
    case = Case(
        make_shared_neighbour_edges(100, 12, directed), 1200, 19, K, torch.float64, optimize=True
    )
    layout = get_cpu_layout(case.operators("cpu")[0].matrix, case.dtype)
    assert layout.level_count >= 2
    assert layout.slot_count < case.edge_index.shape[1] / 2
    getattr(case, f"check_{operation}")("cpu")


def make_community_edges(count, size):
    """Build the disjoint union of `count` random graphs of `size` nodes, with permuted indices."""
    subgraphs = [oracle.random_edges(size, 6 * size, seed) + seed * size for seed in range(count)]
    return torch.randperm(count * size)[torch.cat(subgraphs, 1)]


@pytest.mark.parametrize("weighted", [False, True], ids=["ones", "values"])
@pytest.mark.parametrize("count", [1, 60], ids=["random", "communities"])
def test_community_order_requires_better_locality(count, weighted):
    case = Case(make_community_edges(count, 12_000 // count), 12_000, K=3, weighted=weighted)
    orders = []
    for case.optimize in (False, True):
        layout = get_cpu_layout(case.operators("cpu")[0].matrix, case.dtype)
        orders.append(ctypes.string_at(layout.node, 4 * layout.rows))
    assert (orders[0] == orders[1]) == (count == 1)
    case.check_filter("cpu")


@pytest.mark.parametrize("operation", ["filter", "stack", "sum"])
@pytest.mark.parametrize("weighted", [False, True], ids=["ones", "values"])
def test_working_set_larger_than_cpu_cache(operation, weighted):
    """The graph is large enough to enable prefetching in the layout, gather and transfers."""
    case = Case(oracle.random_edges(40_000, 140_000), 40_000, 17, K=3, weighted=weighted)
    getattr(case, f"check_{operation}")("cpu")


@DTYPES
@pytest.mark.parametrize("weighted", [False, True], ids=["ones", "values"])
@pytest.mark.parametrize("width", [2, 3, 5, 8, 9, 16, 21, 33, 40])
def test_half_slices_equal_whole_slices(threads, width, weighted, dtype):
    """At these sizes the first call on several threads splits a slice between two thread groups."""
    edge_index = torch.cat([oracle.random_edges(3000, 20_000), oracle.star(2500)], 1)
    case = Case(edge_index, 3000, width, K=7, dtype=dtype, weighted=weighted)
    graph, _ = case.operators("cpu")
    x, xs, grad = case.x().requires_grad_(), case.x(case.K + 1), case.x()
    beta = case.steps(case.K + 1, True).requires_grad_()

    def compute_results(thread_count):
        threads(thread_count)
        results = []
        for basis in (jf.bases.Jacobi(1.0, 1.0), jf.bases.Jacobi(1.5, -0.25)):  # t = 0 in the first
            z = jf.poly_filter(x, graph, beta, basis)
            results += [z, *torch.autograd.grad(z, [x, beta], grad), jf.poly_sum(xs, graph, basis)]
        return [*results, jf.poly_stack(x, graph, 2, basis)]

    expected = compute_results(1)
    for thread_count in (2, 4):
        assert all(map(torch.equal, compute_results(thread_count), expected))


@DTYPES
@pytest.mark.parametrize("form", ["ones", "scales", "values", "rectangular"])
def test_wide_product(threads, form, dtype):
    """The rows are wide enough, and the mean degree low enough, to gather from x directly."""
    shape = (700, 450 if form == "rectangular" else 700)
    rows = torch.cat([torch.randint(shape[0], (2000,)), torch.full((600,), 5)])  # Row 5 is a hub.
    cols = torch.randint(shape[1], rows.shape)
    pattern = SparsityPattern(rows.int(), cols.int(), shape)
    values = torch.rand(len(rows), dtype=torch.float64)
    if form == "ones":
        matrix, values = Matrix(pattern), torch.ones_like(values)
    elif form == "scales":
        row_scale, col_scale = torch.rand(2, 700, dtype=torch.float64) + 0.5
        matrix = Matrix(pattern, None, row_scale, col_scale)
        values = row_scale[rows] * col_scale[cols]
    else:
        matrix = Matrix(pattern, values)
    dense = values.new_zeros(shape).index_put_((rows, cols), values, accumulate=True)
    x = torch.randn(2, shape[1], 340, dtype=dtype)[..., 3:336]
    results = []
    for thread_count in (1, 3):
        threads(thread_count)
        results.append(Cpu().launch(matrix, LaunchParams(PRODUCT, x))[0])
    oracle.assert_close(results[0], dense @ x.double())
    assert torch.equal(*results)


def test_symmetry_detection_with_duplicate_edges():
    """Sorted edge lists on three nodes, with each edge up to twice."""
    pairs = torch.cartesian_prod(torch.arange(3), torch.arange(3))
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    for counts in torch.cartesian_prod(*[torch.arange(3)] * len(pairs)):
        edge_index = pairs.repeat_interleave(counts, 0).T
        dense = torch.zeros(3, 3, dtype=torch.long).index_put_(tuple(pairs.T), counts)
        assert jf.Graph(edge_index, None, 3).matrix.is_symmetric == torch.equal(dense, dense.T)


def test_serialized_thread_team(threads):
    """A nested parallel region runs its threads serially, so a barrier would deadlock."""
    prop, x, edges = jf.JacobiProp(7), torch.randn(5000, 7), oracle.random_edges(5000, 50_000)
    threads(1)
    expected = prop(x, edges)
    with mock.patch.object(torch, "get_num_threads", return_value=4):
        assert torch.equal(prop(x, edges), expected)


def test_ten_thousand_calls_are_deterministic(threads):
    """The call count lets the scheduler try each of its plans many times."""
    threads(2)
    prop, graph = jf.JacobiProp(18, K=3), jf.Graph(oracle.random_edges(1500, 12_000), None, 1500)
    x, grad = torch.randn(1500, 18, requires_grad=True), torch.randn(1500, 18)

    def run_pass():
        z = prop(x, graph)
        return z, *torch.autograd.grad(z, [x, *prop.parameters()], grad)

    first_results = run_pass()
    assert all(all(map(torch.equal, run_pass(), first_results)) for _ in range(10_000))


def run_in_subprocess(body):
    prelude = """
        import resource, torch, jacobiconv_fast as jf
        def read_status_mib(field):
            line = next(line for line in open("/proc/self/status") if line.startswith(field))
            return int(line.split()[1]) / 1024
    """
    process = python(
        "-c", textwrap.dedent(prelude) + textwrap.dedent(body), MALLOC_MMAP_THRESHOLD_="65536"
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


@requires_linux
def test_no_memory_leak_over_1000_graphs():
    growth = run_in_subprocess("""
        prop = jf.JacobiProp(8)
        for i in range(1100):
            nodes = 2000 + i % 100
            prop(torch.randn(nodes, 8), torch.randint(nodes, (2, 20_000))).sum().backward()
            if i == 99:
                before = read_status_mib("VmRSS")
        print(read_status_mib("VmRSS") - before)
    """)
    assert float(growth) < 5  # Each graph takes about half a megabyte.


@requires_linux
@pytest.mark.parametrize("K", [4, 40])
def test_peak_memory_below_six_copies_of_x(K):
    copies = run_in_subprocess(f"""
        x, grad = torch.randn(2, 50_000, 64)
        graph = jf.Graph(torch.randint(50_000, (2, 200_000)), None, 50_000)
        def run_pass(x, grad):
            prop = jf.JacobiProp(x.shape[1], {K})
            torch.autograd.grad(prop(x.requires_grad_(), graph), [x, prop.beta], grad)
        run_pass(x[:, :1], grad[:, :1])
        open("/proc/self/clear_refs", "w").write("5")
        before = read_status_mib("VmRSS")
        run_pass(x, grad)
        print((read_status_mib("VmHWM") - before) * 2**20 / x.nbytes)
    """)
    assert 2 < float(copies) < 6


@requires_linux
def test_recovery_after_out_of_memory():
    stdout = run_in_subprocess("""
        prop, x = jf.JacobiProp(16, K=2), torch.ones(1_000_000, 16)
        graph = jf.Graph(torch.zeros(2, 1, dtype=torch.long), None, len(x))
        expected = prop(x, graph)
        _, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
        soft_limit = int((read_status_mib("VmSize") + 100) * 2**20)
        resource.setrlimit(resource.RLIMIT_AS, (soft_limit, hard_limit))
        try:
            prop(x, graph)
        except MemoryError as error:
            print(error)
        resource.setrlimit(resource.RLIMIT_AS, (hard_limit, hard_limit))
        print(torch.equal(prop(x, graph), expected))
    """)
    assert stdout == "jacobiconv-fast could not allocate its CPU workspace\nTrue\n"


INTERRUPTED_CALL = """
import os, signal, sys, threading, torch, jacobiconv_fast as jf
torch.set_num_threads(int(sys.argv[1]))
graph = jf.Graph(torch.randint(20_000, (2, 2_000_000)))

def run_with_sigint(x, K):
    jf.poly_filter(x[:, :1], graph, torch.ones(2), jf.bases.Monomial())  # builds the layout
    timer = threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT])
    timer.start()
    z = jf.poly_filter(x, graph, torch.ones(K + 1), jf.bases.Monomial())
    timer.join()
    return z

x, signals = torch.rand(20_000, 16), []
signal.signal(signal.SIGINT, lambda *_: signals.append(0))
actual = run_with_sigint(x, 200)
assert actual.equal(jf.poly_filter(x, graph, torch.ones(201), jf.bases.Monomial()))
assert signals == [0]
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    run_with_sigint(x[:, :1].expand(-1, 8192), 2048)  # 2e12 gathers, far above the test's timeout
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.mark.parametrize("thread_count", [1, 2])
def test_sigint_interrupts_call_unless_handler_returns(thread_count):
    process = python("-c", INTERRUPTED_CALL, thread_count)
    assert process.stdout == "interrupted\n", process.stderr
