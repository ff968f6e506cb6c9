"""Compiles and launches the Triton kernel."""

import ctypes
import struct
from collections.abc import Hashable
from functools import cache, lru_cache
from importlib import import_module
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from jacobiconv_fast._native.abi import CALL, CSR, FILTER, FILTER_BACKWARD, PRODUCT, SUM
from jacobiconv_fast.backends import gpu_heuristics
from jacobiconv_fast.backends.gpu.backend import BoundKernel, GpuBackend
from jacobiconv_fast.backends.gpu.structure import QUAD
from jacobiconv_fast.backends.gpu_heuristics import (
    HUB_PIECES,
    LINE_BYTES,
    Overrides,
    Problem,
    ceil_div,
)
from jacobiconv_fast.backends.triton.heuristics import create_triton_plan
from jacobiconv_fast.graph import Matrix

# A JcCall without its kind and its change of basis, and with the bits of its floats.
_CALL_WORDS = struct.Struct(f"8x {CALL.fields.index('change') - 1}q 16x")
_MIN_CAPABILITY = 7, 0
_BUFFERS = {FILTER: 3, FILTER_BACKWARD: 4, SUM: 4}


class Launch(NamedTuple):
    """All of a launch that does not change between calls."""

    programs: int
    phases: int
    workspace_bytes: int
    words: tuple[int, ...]
    constants: tuple[Any, ...]
    warps: int


@cache
def load_kernel() -> Any:
    """The kernel, and with it Triton, whose import is slow."""
    return import_module("jacobiconv_fast.backends.triton.kernel.recurrence").recurrence


def compile_kernel(arguments: tuple[Any, ...], warps: int) -> Any:
    """The kernel for the current device and the constants among `arguments`."""
    # Triton 3.9 warns if `enable_fp_fusion` is unset, and 3.10 changes its default to False.
    return load_kernel().warmup(
        *arguments, grid=(1,), num_warps=warps, launch_cooperative_grid=True, enable_fp_fusion=True
    )


def _accumulate_lines(*sizes: int) -> list[int]:
    """Where each of consecutive regions ends, in lines."""
    return list(accumulate(ceil_div(size, LINE_BYTES) for size in sizes))


@lru_cache(maxsize=1024)
def create_launch(problem: Problem, processors: int, overrides: Overrides) -> Launch:
    """The launch for a problem on a device with so many multiprocessors."""
    language = import_module("triton.language")
    plan = create_triton_plan(problem, processors, overrides)
    is_backward, terms = problem.kind == FILTER_BACKWARD, problem.K + 1
    row_bytes = plan.channels * problem.itemsize
    max_hubs = problem.entries // plan.hub

    buffer = (max(problem.rows, problem.cols) + 1) * row_bytes
    pieces_offset, tickets_offset, team_lines = _accumulate_lines(
        _BUFFERS.get(problem.kind, 2) * buffer, max_hubs * HUB_PIECES * row_bytes, max_hubs * 4
    )
    table_lines = ceil_div(terms * problem.channels * 8, LINE_BYTES)
    partials = is_backward * terms * plan.programs // plan.teams * problem.width * problem.itemsize
    *regions, lines = _accumulate_lines(
        (1 + plan.programs) * 8,
        5 * table_lines * LINE_BYTES,
        partials,
        plan.teams * team_lines * LINE_BYTES,
    )
    words = (
        plan.teams,
        *((entries // QUAD).bit_length() - 1 for entries in (plan.chunk, plan.hub)),
        max_hubs,
        table_lines,
        *regions,
        team_lines,
        pieces_offset,
        tickets_offset,
    )

    rounds = ceil_div(problem.width, plan.teams * plan.channels)
    phases = 1 + rounds * (3 if problem.kind >= PRODUCT else problem.K + 2) + 2 * is_backward
    dtype = language.float64 if problem.itemsize == 8 else language.float32
    constants = problem.kind, dtype, plan.channels, plan.slots
    return Launch(plan.programs, phases, lines * LINE_BYTES, words, constants, plan.warps)


def _get_unsupported_reason(device: torch.device) -> str | None:
    """Why Triton's code cannot run on an NVIDIA chip or driver, or None."""
    if torch.version.hip:
        return None
    capability = torch.cuda.get_device_capability(device)
    if capability < _MIN_CAPABILITY:
        return "it needs compute capability 7.0, and the device has {}.{}".format(*capability)
    # Triton loads machine code from its own ptxas, which needs a driver of that major version.
    compiler = import_module("triton.backends.nvidia.compiler")
    required = int(compiler.get_ptxas(10 * capability[0] + capability[1]).version.split(".")[0])
    if (supported := _get_driver_version() // 1000) < required:
        return f"its compiler needs a driver for CUDA {required}, and this one has CUDA {supported}"
    return None


def _get_driver_version() -> int:
    """1000 * major + 10 * minor, of the latest CUDA that the driver supports."""
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value


class Triton(GpuBackend):
    name = "triton"
    fuses_basis_change = False

    def __init__(self) -> None:
        self._compiled: dict[Hashable, Any] = {}
        self.count_processors = cache(self._count_processors)

    def get_unavailable_reason(self, device: torch.device) -> str | None:
        if device.type != "cuda":
            return "it runs on CUDA tensors only"
        if not torch.cuda.is_available():
            return "PyTorch finds no CUDA device"
        try:
            if reason := _get_unsupported_reason(device):
                return reason
            load_kernel()
            # This builds Triton's own launcher, which needs a C compiler and Python's headers.
            import_module("triton").runtime.driver.active.get_current_target()
        except Exception as error:
            return f"Triton failed to initialize ({error})"
        return None

    def _count_processors(self, device: torch.device) -> int:
        """How many programs can be resident at once."""
        return int(torch.cuda.get_device_properties(device).multi_processor_count)

    def bind_kernel(self, matrix: Matrix, problem: Problem) -> BoundKernel:
        device, layout = matrix.device, self.get_layout(matrix, problem)
        launch = create_launch(problem, self.count_processors(device), gpu_heuristics.overrides)
        constant_words = *CSR.unpack(layout.arrays[0]), *launch.words

        def enqueue(call: bytes, stream: int) -> None:
            workspace = self.allocate_workspace(launch.workspace_bytes, device)
            self.run_phases(launch, (workspace, *_CALL_WORDS.unpack(call), *constant_words), stream)

        return BoundKernel(layout, enqueue)

    def run_phases(self, launch: Launch, arguments: tuple[Any, ...], stream: int) -> None:
        """Launch all the phases as one kernel."""
        arguments = *arguments, 0, launch.phases, *launch.constants
        # No value is specialised on, so Triton need not inspect the arguments at each call. On
        # ROCm it does specialise on whether 32-bit offsets reach the whole workspace.
        key = arguments[0].device, launch.constants, launch.warps, launch.workspace_bytes >= 2**31
        if (compiled := self._compiled.get(key)) is None:
            compiled = self._compiled[key] = compile_kernel(arguments, launch.warps)
        compiled[launch.programs, 1, 1](*arguments, stream=stream)
