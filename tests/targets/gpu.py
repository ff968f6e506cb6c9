"""The CUDA and Triton back ends: on a GPU if one is available, otherwise emulated."""

import sys
from contextlib import contextmanager
from functools import partial

import pytest
import torch

import jacobiconv_fast as jf
from jacobiconv_fast.backends import BACKENDS, gpu_heuristics
from tests.emulation.backend import emulate_backend
from tests.emulation.host_cuda import HostCuda
from tests.emulation.interpreted_triton import InterpretedTriton
from tests.targets import Target

# Small enough that a graph of a few hundred edges has several blocks, slices and a split hub.
SMALL_BLOCKS = {"threads": 64, "chunk": 4, "lanes": 2}
SMALL_PROGRAMS = {"slots": 16, "hub": 128, "programs": 2}


@contextmanager
def on_gpu(name, **plan):
    if reason := BACKENDS[name].get_unavailable_reason(torch.device("cuda")):
        pytest.skip(reason)
    with jf.use_backend(name), gpu_heuristics.override(**plan):
        yield


def targets():
    if torch.cuda.is_available():
        return [
            Target("cuda", "cuda", partial(on_gpu, "cuda")),
            # Most graphs in the tests would otherwise select the shared-memory kernel.
            Target("cuda-grid", "cuda", partial(on_gpu, "cuda", shared=False)),
            Target("triton", "cuda", partial(on_gpu, "triton")),
        ]
    if sys.platform != "linux":
        return []
    emulations = {
        "cuda-host-shared": partial(emulate_backend, HostCuda(), shared=True, **SMALL_BLOCKS),
        "cuda-host-grid": partial(emulate_backend, HostCuda(), shared=False, **SMALL_BLOCKS),
        "triton-interpreter": partial(emulate_backend, InterpretedTriton(), **SMALL_PROGRAMS),
    }
    return [Target(name, "cpu", activate, emulated=True) for name, activate in emulations.items()]
