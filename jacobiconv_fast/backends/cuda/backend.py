"""Launches the kernels of the CUDA library."""

import ctypes
from functools import cache, lru_cache

import torch
from torch import Tensor

from jacobiconv_fast._compat.cuda import get_current_stream
from jacobiconv_fast._native.abi import PLAN, PROBLEM, get_address
from jacobiconv_fast._native.cuda_library import CudaLibrary
from jacobiconv_fast.backends import gpu_heuristics
from jacobiconv_fast.backends.cuda import cluster as cuda_cluster
from jacobiconv_fast.backends.cuda.heuristics import list_cluster_plans, list_cuda_plans
from jacobiconv_fast.backends.gpu.backend import BoundKernel, GpuBackend
from jacobiconv_fast.backends.gpu_heuristics import Overrides, PlanError, Problem
from jacobiconv_fast.backends.masks import Masks
from jacobiconv_fast.backends.native import pack_dropout
from jacobiconv_fast.graph import Matrix


class Cuda(CudaLibrary, GpuBackend):
    name = "cuda"
    expands_bases = True

    def __init__(self) -> None:
        super().__init__()
        self.select_plan = lru_cache(maxsize=1024)(self._select_plan)
        self.count_clusters = cache(self._count_clusters)

    def _select_plan(self, problem: Problem, index: int, overrides: Overrides) -> tuple[bytes, int]:
        """The `jc::Launch` of the best plan that the device can run, and its workspace's size."""
        launch = ctypes.create_string_buffer(self.kernels.jc_cuda_get_launch_size())
        fits = ctypes.c_bool()
        for plan in list_cuda_plans(problem, self.open_device(index), overrides):
            self.kernels.jc_cuda_create_launch(
                index, PROBLEM.pack(*problem), PLAN.pack(*plan), launch, ctypes.byref(fits)
            )
            if fits:
                return launch.raw, ctypes.c_int64.from_buffer(launch).value
        raise PlanError(f"no launch with {dict(overrides)} fits this device for {problem}")

    def _count_clusters(self, index: int) -> tuple[int, ...]:
        """How many clusters of each size from 1 can be resident. All zero before sm_90."""
        counts = (ctypes.c_int * gpu_heuristics.MAX_CLUSTER_SIZE)()
        self.kernels.jc_cuda_count_clusters(index, counts)
        return tuple(counts)

    def bind_kernel(self, matrix: Matrix, problem: Problem) -> BoundKernel:
        device, overrides = matrix.device, gpu_heuristics.overrides
        index, cluster = device.index or 0, None
        if cuda_cluster.is_eligible(matrix, problem):
            plans = list_cluster_plans(
                problem, self.open_device(index), self.count_clusters(index), overrides
            )
            cluster = cuda_cluster.fit_cluster(self.kernels, matrix, problem, plans)
        if cluster is not None:
            layout, launch, size = cluster
            run, matrix_record = self.kernels.jc_cuda_run_cluster, layout.arrays.address
        else:
            layout = self.get_layout(matrix, problem, self.kernels)
            launch, size = self.select_plan(problem, index, overrides)
            run, matrix_record = self.kernels.jc_cuda_run, layout.arrays[0]
        allocate = self.allocate_workspace

        def enqueue(call: bytes, stream: int) -> None:
            workspace = allocate(size, device) if size else None
            run(index, call, matrix_record, launch, get_address(workspace), stream)

        return BoundKernel(layout, enqueue)

    def expand_basis(self, record: bytes, device: torch.device) -> float:
        with torch.cuda.device(-1 if device.index is None else device.index):
            self.kernels.jc_cuda_expand_basis(device.index or 0, record, get_current_stream(device))
        return 0.0

    def apply_dropout(self, x: Tensor, keys: Tensor, p: float) -> Tensor:
        x, masks = x.contiguous(), Masks(keys.contiguous(), x.shape[2], p)
        out = torch.empty_like(x)
        if out.numel():
            call, device = pack_dropout(x, out, masks), x.device
            with torch.cuda.device(x.get_device()):
                self.kernels.jc_cuda_dropout(device.index or 0, call, get_current_stream(device))
        return out
