"""What the two GPU back ends do alike before a launch."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jacobiconv_fast._compat.cuda import bind_getters
from jacobiconv_fast._native.abi import DROPPED_PRODUCT
from jacobiconv_fast.backends.gpu.layout import Csr, get_csr_layout
from jacobiconv_fast.backends.gpu.streams import DeviceArrays
from jacobiconv_fast.backends.gpu_heuristics import Problem
from jacobiconv_fast.backends.interface import LaunchParams
from jacobiconv_fast.backends.masks import Masks
from jacobiconv_fast.backends.native import Launcher, NativeBackend, get_batch_size
from jacobiconv_fast.graph import Matrix


class BoundKernel(NamedTuple):
    layout: DeviceArrays[Any]
    enqueue: Callable[[bytes, int], None]  # takes a packed `JcCall` and a stream


class GpuBackend(NativeBackend):
    """Makes the tensor's device current, and finds the matrix's layout there."""

    reads_half = True

    @abstractmethod
    def bind_kernel(self, matrix: Matrix, problem: Problem) -> BoundKernel:
        """Select a kernel and its layout. The matrix's device is current, here and in `enqueue`."""

    def get_layout(
        self, matrix: Matrix, problem: Problem, kernels: Any = None
    ) -> DeviceArrays[Csr]:
        dtype = torch.float64 if problem.itemsize == 8 else torch.float32
        return get_csr_layout(matrix, dtype, problem.kind == DROPPED_PRODUCT, kernels)

    def allocate_workspace(self, size: int, device: torch.device) -> Tensor:
        """Allocate `size` uninitialized bytes. Once freed, only the same stream reuses them."""
        return torch.empty(size, dtype=torch.uint8, device=device)

    def create_launcher(self, matrix: Matrix, params: LaunchParams) -> Launcher:
        (kind, x, table), pattern = params[:3], matrix.pattern
        index, K = x.get_device(), 0 if table is None else table.shape[0]
        sizes = get_batch_size(x.shape, kind), x.shape[-1], K, *pattern.shape, pattern.rows.shape[0]
        problem = Problem(kind, max(x.itemsize, 4), *sizes)
        with torch.cuda.device(index):
            layout, enqueue = self.bind_kernel(matrix, problem)
        streams, (get_stream, get_device) = layout.streams, bind_getters(matrix.device)

        def launch(call: bytes) -> None:
            stream = get_stream()
            if stream in streams and get_device() == index:
                return enqueue(call, stream)
            with torch.cuda.device(index):
                layout.register_stream()
                return enqueue(call, stream)

        return launch

    def multiply_with_dropout(self, matrix: Matrix, x: Tensor, keys: Tensor, p: float) -> Tensor:
        masks = Masks(keys.contiguous(), x.shape[2], p)
        out = self.launch(matrix, LaunchParams(DROPPED_PRODUCT, x.flatten(1), masks=masks))[0]
        return out.unflatten(1, x.shape[1:])  # type: ignore[no-any-return, unused-ignore]
