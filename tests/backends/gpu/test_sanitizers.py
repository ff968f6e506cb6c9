"""The CUDA source on host threads, under AddressSanitizer and ThreadSanitizer."""

import re
import sys
from contextlib import contextmanager

import pytest
import torch
from torch_geometric.utils import coalesce

import jacobiconv_fast as jf
from jacobiconv_fast._native.abi import PRODUCT
from jacobiconv_fast.backends import get_backend
from jacobiconv_fast.backends.interface import LaunchParams
from jacobiconv_fast.graph import Matrix, SparsityPattern
from tests import oracle
from tests.backends.test_conformance import Case
from tests.emulation.backend import emulate_backend
from tests.emulation.host_cuda import CSRC, SanitizedCuda, SanitizerError
from tests.targets.gpu import SMALL_BLOCKS

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or torch.cuda.is_available(),
    reason="requires Linux without a GPU; on a GPU, use compute-sanitizer",
)

EDGES = oracle.ladder(20, (300, 70, 9))
LAUNCH_MODES = {
    "grid": {"shared": False, **SMALL_BLOCKS},
    "shared": {"shared": True, "blocks": 2, **SMALL_BLOCKS},
    "one block": {"shared": False, "blocks": 1, **SMALL_BLOCKS},
    "cluster": {"cluster": 2, **SMALL_BLOCKS},
    "cluster of one": {"cluster": 1, **SMALL_BLOCKS},
}
BARRIERS = [
    f"{path.name}:{line_number}"
    for path in sorted((CSRC / "cuda").glob("*.cuh"))
    for line_number, line in enumerate(path.read_text().splitlines(), 1)
    if re.match(r"\s*(__syncthreads|sync_grid|sync_cluster)\(\);", line)
]


def check_product(shape):
    dense, x = torch.rand(shape).round(), torch.randn(shape[1], 5)
    rows, cols = dense.nonzero().T.int().contiguous()
    scales = [torch.rand(count, dtype=torch.float64) + 1 for count in shape]
    matrix = Matrix(SparsityPattern(rows, cols, shape), None, *scales)
    z = get_backend(x.device).launch(matrix, LaunchParams(PRODUCT, x))[0]
    oracle.assert_close(z, scales[0][:, None] * dense * scales[1] @ x.double())


@contextmanager
def enable_sanitizer(sanitizer, launch_mode, remove_barrier=None):
    backend = SanitizedCuda(sanitizer, remove_barrier)
    with backend.recording_storages(), emulate_backend(backend, **LAUNCH_MODES[launch_mode]):
        yield


def check_layer(launch_mode):
    is_cluster = "cluster" in LAUNCH_MODES[launch_mode]
    Case(EDGES, 20, 2 if is_cluster else 9, K=2, batch=(2,), optimize=is_cluster).check_layer("cpu")


@pytest.mark.parametrize("launch_mode", ["grid", "shared", "cluster"])
@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_cuda_kernels_pass_sanitizers(sanitizer, launch_mode):
    with enable_sanitizer(sanitizer, launch_mode):
        check_layer(launch_mode)
        Case(EDGES, 20, 5, K=3, dtype=torch.float64, weighted=True).check_stack("cpu")
        if launch_mode == "grid":
            check_product((70, 9))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_cuda_preparation_passes_sanitizers(sanitizer, weighted):
    backend = SanitizedCuda(sanitizer, replays_preparation=True)
    edge_index = torch.cat([torch.tensor([[0, 40], [0, 1]]), oracle.random_edges(40, 150)], 1)
    edge_index, x = coalesce(edge_index), torch.randn(41, 2)
    weight = torch.rand(edge_index.shape[1]) if weighted else None
    for layer in (jf.JacobiProp(2, 1), jf.LGConv(), jf.APPNP(1, 0.1)):
        expected = layer(x, layer.prepare(edge_index, weight))
        with backend.recording_storages(), emulate_backend(backend, **SMALL_BLOCKS):
            for _ in range(2):  # The second call is a cache hit.
                oracle.assert_close(layer(x, edge_index, weight), expected)


@pytest.mark.parametrize("barrier", BARRIERS)
def test_cuda_barrier_removal_causes_race(barrier):
    def check_all_launch_modes():
        for launch_mode in LAUNCH_MODES:
            with enable_sanitizer("thread", launch_mode, barrier):
                check_layer(launch_mode)

    # A thread that reads a tile before it is written can crash before the race is reported.
    with pytest.raises(SanitizerError, match=r"ThreadSanitizer: (data race|SEGV)"):
        check_all_launch_modes()
