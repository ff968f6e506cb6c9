"""Lower bounds on a call's time, from the hardware and from PyTorch, and its peak memory."""

import ctypes
import math
import mmap
import multiprocessing
import re
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import torch

from jacobiconv_fast._native import cpu_library

_LINE_BYTES = 64
_M_MMAP_THRESHOLD = -3
_FLAGS = {"baseline": [], "avx2": ["-mavx2"], "avx512": ["-mavx512f", "-mavx512vl"]}


@cache
def _compile_gather_loop(lanes: int, dtype: torch.dtype) -> Callable[..., None]:
    scalar = "double" if dtype == torch.float64 else "float"
    options = [f"-DLANES={lanes}", f"-DSCALAR={scalar}", *_FLAGS[cpu_library.instruction_set]]
    command = ["c++", "-O2", "-shared", "-fPIC", Path(__file__).with_name("gather_limit.cpp")]
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run([*command, *options, "-o", f"{directory}/gather.so"], check=True)
        loop = ctypes.CDLL(f"{directory}/gather.so").gather
    pointer, integer = ctypes.c_void_p, ctypes.c_int64
    loop.argtypes = [pointer, pointer, integer, integer, pointer]
    return loop


def build_gather_limit(
    x: torch.Tensor, edge_count: int, steps: int
) -> tuple[Callable[[], object], float]:
    """Return a function that only gathers rows, and the number of filter calls that it equals.

    A call gathers `edge_count` rows of `x`, `steps` times. A CPU gathers uniformly random rows on
    each thread, one cache line of channels at a time, with enough repeats to amortize thread
    start-up. A GPU reads the same number of bytes sequentially: a column index and a row for each
    edge, and four rows for each node.
    """
    (node_count, width), dtype = x.shape, x.dtype
    if x.is_cuda:
        block, step_size = x.new_ones(2**29), edge_count + (edge_count + 4 * node_count) * width
        return block.sum, block.numel() / (step_size * steps)
    lanes = min(1 << (width - 1).bit_length(), _LINE_BYTES // dtype.itemsize)
    loop, thread_count = _compile_gather_loop(lanes, dtype), torch.get_num_threads()
    memory = mmap.mmap(-1, max(node_count * lanes * dtype.itemsize, 4 << 20), mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    rows = torch.frombuffer(memory, dtype=dtype).fill_(1)
    indices = torch.randint(node_count, (thread_count, edge_count // thread_count)).int()
    sums = torch.zeros(thread_count, _LINE_BYTES, dtype=dtype)
    pool, repeats = ThreadPoolExecutor(thread_count), 20_000_000 // edge_count + 1

    def gather(thread: int) -> None:
        index = indices[thread]
        loop(rows.data_ptr(), index.data_ptr(), len(index), repeats, sums[thread].data_ptr())

    call_count = repeats / (steps * math.ceil(width / lanes))
    return lambda: list(pool.map(gather, range(thread_count))), call_count


class _Allocate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*inputs)
        return torch.empty_like(inputs[0])

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors))


class EmptyLayer(torch.nn.Module):
    """PyTorch's overhead for a layer with these parameters: it only allocates its outputs."""

    def __init__(self, channels: int, K: int) -> None:
        super().__init__()
        self.beta = torch.nn.Parameter(torch.ones(K + 1, channels))
        self.theta = torch.nn.Parameter(torch.ones(K))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _Allocate.apply(x, self.beta, self.theta)


def read_status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def create_memory_process() -> ProcessPoolExecutor:
    """A process whose allocator returns freed arrays at once, for `measure_peak_bytes`."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _set_mmap_threshold)


def _set_mmap_threshold() -> None:
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 16)


def measure_peak_bytes(run: Callable[[], object], device: torch.device) -> int:
    """The peak memory of `run` above the usage before it. On a CPU this requires Linux."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    # A new thread has no workspace kept from earlier calls, so the kernel's own memory counts.
    with ThreadPoolExecutor(1) as pool:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak resident size
        before = read_status_bytes("VmRSS")
        pool.submit(run).result()
        return read_status_bytes("VmHWM") - before
