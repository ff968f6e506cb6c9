"""Lets `torch.compile(mode="reduce-overhead")` capture the launches on a `Graph`.

An ordinary handle is a CPU tensor whose values name the matrix, so a replay could not see a new
one. A device handle names it by its length, which the compiler passes as an integer, and records
one CUDA graph for each value of. Each operator has a second registration that takes such a handle.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jacobiconv_fast._utils.modes import is_capturing
from jacobiconv_fast.backends import gpu_heuristics
from jacobiconv_fast.graph.matrix import Matrix, cache_layout

_MAX_SIGNATURES = 1024


class DeviceHandle(NamedTuple):
    tensor: Tensor  # from `graph.handles.to_device_handle`
    backend: str | None  # the one that was forced when the call was traced


@cache_layout
def _get_warm_signatures(matrix: Matrix) -> set[object]:
    return set()


def warm_up(kernel: Callable[..., Any], matrix: Matrix, *arguments: Any) -> None:
    """Build the layouts that `kernel(*arguments)` needs, outside the compiler's memory pool.

    Before it records, the compiler runs a call with this thread's allocations sent to the pool of
    its CUDA graphs, where none may outlive the call. So the first call runs once on another thread.
    """
    x, (*constants, context) = arguments[0], arguments
    metadata = ((v.shape, v.dtype) if isinstance(v, Tensor) else v for v in constants)
    signature = kernel, context.backend, gpu_heuristics.overrides, *metadata
    signatures = _get_warm_signatures(matrix)
    if signature in signatures or not x.is_cuda or is_capturing(x):
        return
    stream = torch.cuda.current_stream(x.device)

    def run() -> None:
        with torch.cuda.stream(stream), torch.no_grad():
            kernel(*arguments)

    with ThreadPoolExecutor(1) as executor:
        executor.submit(run).result()
    if len(signatures) >= _MAX_SIGNATURES:
        signatures.clear()
    signatures.add(signature)
