"""Loads the CUDA library, which serves the CUDA back end and the preparation of graphs."""

import ctypes
from functools import cache, cached_property
from typing import Any

import torch

from jacobiconv_fast._native import abi
from jacobiconv_fast._utils.modes import thread_state


class CudaLibrary:
    def __init__(self) -> None:
        self.open_device = cache(self._open_device)

    def load_library(self) -> ctypes.CDLL:
        """Open the library. It needs no driver until it is called."""
        return abi.load_library("cuda")

    @cached_property
    def kernels(self) -> ctypes.CDLL:
        """The library, set up to raise its errors."""
        kernels = self.load_library()
        kernels.jc_cuda_get_error_string.restype = ctypes.c_char_p

        def raise_error(error: int, function: object, arguments: object) -> None:
            if error:
                raise RuntimeError(
                    f"CUDA error: {kernels.jc_cuda_get_error_string(error).decode()}"
                )

        abi.declare_functions(kernels, "cuda", raise_error)
        return kernels

    def get_unavailable_reason(self, device: torch.device) -> str | None:
        """Why the library cannot serve `device`, or None if it can."""
        if device.type != "cuda":
            return "it runs on CUDA tensors only"
        if torch.version.hip:
            return "it does not run on ROCm"
        try:
            self.kernels  # noqa: B018
        except ImportError as error:
            return f"{error}, with nvcc on the PATH"
        if not torch.cuda.is_available():
            return "PyTorch finds no CUDA device"
        try:
            with torch.cuda.device(device):
                self.open_device(torch.cuda.current_device())
        except RuntimeError as error:
            return f"the library is incompatible with this driver or architecture ({error})"
        return None

    def _open_device(self, index: int) -> int:
        """Load the kernels on a device, and count its multiprocessors."""
        processors = ctypes.c_int()
        self.kernels.jc_cuda_init_device(index, ctypes.byref(processors))
        return processors.value


def find_kernels(device: torch.device) -> Any:
    """The library if it serves `device` and no other back end is forced, or else None."""
    return _find_kernels(device) if thread_state.backend in (None, "cuda") else None


@cache
def _find_kernels(device: torch.device) -> Any:
    loader = CudaLibrary()
    return None if loader.get_unavailable_reason(device) else loader.kernels
