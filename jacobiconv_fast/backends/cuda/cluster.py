"""The layout and launch of the cluster kernel, which csrc/cuda/cluster_plan.h describes."""

import ctypes
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jacobiconv_fast._native.abi import (
    CLUSTER_REQUEST,
    FILTER,
    FILTER_BACKWARD,
    PROBLEM,
    get_address,
)
from jacobiconv_fast._utils.modes import is_capturing
from jacobiconv_fast.backends.gpu.layout import compute_scales
from jacobiconv_fast.backends.gpu.streams import DeviceArrays, get_or_build
from jacobiconv_fast.backends.gpu_heuristics import ClusterPlan, Problem
from jacobiconv_fast.graph import Matrix

_Allocator = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)


class ClusterLayout(NamedTuple):
    header: bytes  # a `jc::ClusterLayout`
    storage: Tensor  # the arrays that it has offsets into; empty if the kernel cannot index them

    @property
    def address(self) -> int:
        return self.storage.data_ptr()


class ClusterLaunch(NamedTuple):
    layout: DeviceArrays[Any]
    packed: bytes  # a `jc::ClusterLaunch`
    workspace_bytes: int


def is_eligible(matrix: Matrix, problem: Problem) -> bool:
    """Whether the kernel computes this call. The host builds its layout, so it needs `optimize`."""
    return (
        matrix.pattern.optimize
        and matrix.values is None
        and problem.kind in (FILTER, FILTER_BACKWARD)
        and problem.itemsize == 4
        and problem.K > 0
    )


def fit_cluster(
    kernels: Any, matrix: Matrix, problem: Problem, plans: Iterable[ClusterPlan]
) -> ClusterLaunch | None:
    """The launch of the first of `plans` that the device can run, or None."""
    device = matrix.device
    launch = ctypes.create_string_buffer(kernels.jc_cuda_get_cluster_launch_size())
    fits = ctypes.c_bool()
    for plan in plans:
        if plan not in matrix.layouts and is_capturing(matrix.pattern.rows):
            continue  # A capture forbids copying the edges to the host.
        build = partial(_build_layout, kernels, matrix, plan)
        layout = get_or_build(matrix.layouts, plan, device, build)
        if not layout.arrays.storage.numel():
            continue
        kernels.jc_cuda_create_cluster_launch(
            device.index or 0,
            PROBLEM.pack(*problem),
            layout.arrays.header,
            launch,
            ctypes.byref(fits),
        )
        if fits:
            return ClusterLaunch(layout, launch.raw, ctypes.c_int64.from_buffer(launch).value)
    return None


def _build_layout(kernels: Any, matrix: Matrix, plan: ClusterPlan) -> ClusterLayout:
    pattern = matrix.pattern
    arrays = [
        None if array is None else array.cpu()
        for array in (pattern.rows, pattern.cols, *compute_scales(matrix, torch.float32))
    ]
    storage = torch.empty(0, dtype=torch.uint8, device="cpu")
    header = ctypes.create_string_buffer(kernels.jc_cuda_get_cluster_launch_size())
    request = CLUSTER_REQUEST.pack(
        *plan, pattern.shape[0], len(pattern.rows), *map(get_address, arrays)
    )
    allocate = _Allocator(lambda size: storage.resize_(size).data_ptr())
    kernels.jc_cuda_build_cluster_layout(matrix.device.index or 0, request, allocate, header)
    return ClusterLayout(header.raw, storage.to(matrix.device))
