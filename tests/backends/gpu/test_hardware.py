"""Tests that require a physical GPU, and are skipped without one."""

from contextlib import contextmanager

import pytest
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

import jacobiconv_fast as jf
from jacobiconv_fast._utils.limits import MAX_K
from tests import oracle
from tests.oracle import assert_close
from tests.targets import gpu

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")

WIDTH, BASIS = 7, jf.bases.Jacobi(1, 1)


class LayerRunner:
    """A layer and its inputs. Calling it returns the output and all gradients."""

    def __init__(self, nodes, device="cuda", optimize=False):
        self.optimize = optimize
        self.edges = torch.cat([oracle.random_edges(nodes, 4 * nodes), oracle.star(nodes - 1)], 1)
        self.prop = jf.JacobiProp(WIDTH).to(device)
        self.x, self.grad = torch.randn(2, nodes, WIDTH).to(device)
        self.x.requires_grad_()
        self.prepare()

    def prepare(self):
        """Replace `self.graph` with a new graph that has no cached layouts."""
        self.graph = self.prop.prepare(self.edges.to(self.x.device), optimize=self.optimize)

    def __call__(self):
        z = self.prop(self.x, self.graph)
        return z.detach(), *torch.autograd.grad(z, [self.x, *self.prop.parameters()], self.grad)


@pytest.fixture(params=["cuda", "triton"])
def backend(request):
    with gpu.on_gpu(request.param):
        yield


@pytest.fixture(params=[200, 30_000, 3000], ids=["small", "split hub", "cluster"])
def runner(request, backend):
    return LayerRunner(request.param, optimize=request.param == 3000)


def assert_equal(results, expected):
    for result, expected_result in zip(results, expected, strict=True):
        assert_close(result, expected_result, tolerance=0)


@contextmanager
def assert_single_launch():
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        yield
        torch.cuda.synchronize()
    names = [event.name for event in profiler.events() if event.device_type == DeviceType.CUDA]
    assert len(names) == 1, names
    assert "recurrence" in names[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("operation", ["layer", "filter", "stack", "sum"])
def test_one_launch_per_pass(runner, operation, dtype):
    x, beta, theta = runner.x.detach().to(dtype), runner.prop.beta, runner.prop.theta
    x = x[:, None].repeat(1, 4, 1) if operation == "sum" else x
    call, parameters = {
        "layer": (lambda: runner.prop(x, runner.graph), [beta, theta]),
        "filter": (lambda: jf.poly_filter(x, runner.graph, beta, BASIS, theta), [beta, theta]),
        "stack": (lambda: jf.poly_stack(x, runner.graph, 3, BASIS), []),
        "sum": (lambda: jf.poly_sum(x, runner.graph, BASIS), []),
    }[operation]
    inputs = [x.requires_grad_(), *parameters]
    grad = torch.randn_like(z := call())
    torch.autograd.grad(z, inputs, grad)
    with assert_single_launch():
        z = call()
    with assert_single_launch():
        torch.autograd.grad(z, inputs, grad)


def test_first_call_does_not_synchronize(runner):
    runner.optimize = False  # The host builds the cluster kernel's layout.
    runner.prepare()
    expected = runner()
    runner.prepare()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = runner()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_equal(results, expected)


def test_ten_thousand_launches_on_two_streams_are_deterministic(runner):
    """The layouts are built on stream 0 after a queued sleep, and used immediately on both."""
    expected = torch.cat([result.flatten() for result in runner()])
    runner.prepare()
    streams, differences = [torch.cuda.Stream(), torch.cuda.Stream()], expected.new_zeros(2)
    torch.cuda.synchronize()
    with torch.cuda.stream(streams[0]):
        torch.cuda._sleep(200_000_000)
    for i in range(5000):
        with torch.cuda.stream(streams[i % 2]):
            differences[i % 2] += (torch.cat([r.flatten() for r in runner()]) != expected).sum()
    torch.cuda.synchronize()
    assert differences.tolist() == [0, 0]


@pytest.mark.parametrize("is_first_use", [False, True], ids=["warm", "first use"])
def test_captured_graph_replays_with_new_inputs(runner, is_first_use):
    eager_results = runner()
    if is_first_use:
        runner.prepare()
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        results = runner()
    assert_equal(runner(), eager_results)  # The capture cached no uninitialized buffer.
    for _ in range(3):
        for tensor in (runner.x, runner.grad, *runner.prop.parameters()):
            tensor.detach().normal_()
        captured.replay()
        # A capture cannot build the cluster kernel's layout, and so runs another kernel.
        for result, expected in zip(results, runner(), strict=True):
            assert_close(result, expected, None if is_first_use and runner.optimize else 0)


def test_concurrent_replay_of_two_captured_graphs(runner):
    expected, replays = runner(), []
    for _ in range(2):
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
            replays.append((captured, torch.cuda.Stream(), runner()))
    for captured, stream, _ in replays * 500:
        with torch.cuda.stream(stream):
            captured.replay()
    torch.cuda.synchronize()
    for *_, results in replays:
        assert_equal(results, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="requires two GPUs")
def test_tensors_on_non_current_device(backend):
    runner = LayerRunner(3000, "cuda:1")
    results = runner()
    assert torch.cuda.current_device() == 0
    with jf.use_backend("reference"):
        for result, expected in zip(results, runner(), strict=True):
            assert_close(result, expected)


def test_max_order_on_wide_signal(backend):
    graph = jf.Graph(oracle.random_edges(50, 200, symmetric=True).cuda(), None, 50)
    x = torch.randn(50, 130, dtype=torch.float64, device="cuda")
    arguments = x, graph, torch.randn(MAX_K + 1, 130).to(x), jf.bases.Chebyshev()
    with jf.use_backend("reference"):
        expected = jf.poly_filter(*arguments)
    assert_close(jf.poly_filter(*arguments), expected, 1e-8)


def test_offsets_above_int32():
    """On a directed ring, A x is x rolled by one row. Back ends run serially to save memory."""
    if torch.cuda.mem_get_info()[0] < 45 << 30:
        pytest.skip("requires 45 GB of free memory")
    nodes = torch.arange(2**23 + 1000, device="cuda")
    graph = jf.Graph(torch.stack([nodes, nodes.roll(-1)]))
    x = torch.empty(len(nodes), 256, dtype=torch.float16, device="cuda").random_(-1, 2)
    beta = torch.tensor([[0.0], [1.0]], device="cuda").repeat(1, 256).requires_grad_()
    for name in ("cuda", "triton"):
        with gpu.on_gpu(name):
            z = jf.poly_filter(x.requires_grad_(), graph, beta, jf.bases.Monomial())
            grad_x, grad_beta = torch.autograd.grad(z, [x, beta], z.detach())
        assert z[1:].equal(x[:-1])
        assert z[0].equal(x[-1])
        assert grad_x.equal(x)
        squares = sum(rows.float().square().sum(0) for rows in x.detach().split(2**20))
        assert_close(grad_beta[1], squares)
        del z, grad_x
        torch.cuda.empty_cache()
