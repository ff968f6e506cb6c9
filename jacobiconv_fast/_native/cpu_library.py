"""Loads the build of the CPU library that suits this processor."""

import ctypes
import signal
import threading
from functools import cache
from pathlib import Path

import torch

from jacobiconv_fast._native import abi

_OUT_OF_MEMORY, _INTERRUPTED = 1, 3


def list_instruction_sets() -> list[str]:
    """The builds of the CPU library that run here, best last. `ATEN_CPU_CAPABILITY` caps them."""
    count = {"AVX2": 2, "AVX512": 3}.get(torch.backends.cpu.get_cpu_capability(), 1)
    return ["baseline", "avx2", "avx512"][:count]


instruction_set = list_instruction_sets()[-1]  # Tests and benchmarks lower this.


def get_library() -> ctypes.CDLL:
    """The CPU library, set up to run on PyTorch's own threads and to raise its errors."""
    return _load_build(instruction_set)


@cache
def _load_build(isa: str) -> ctypes.CDLL:
    library = abi.load_library(f"cpu_{isa}")
    abi.declare_functions(library, "cpu", raise_status)
    libtorch = ctypes.CDLL(Path(torch.__file__).parent / f"lib/libtorch_cpu{abi.LIBRARY_SUFFIX}")
    api = ctypes.pythonapi
    functions = api.PyGILState_Ensure, api.PyGILState_Release, api.PyOS_InterruptOccurred
    addresses = (ctypes.cast(function, ctypes.c_void_p) for function in functions)
    python = (ctypes.c_void_p * 4)(*addresses, threading.main_thread().ident)  # a `JcPython`
    library.jc_cpu_init(libtorch.torch_parallel_for, python)
    return library


def raise_status(status: int, function: object = None, arguments: object = None) -> bool:
    """Raise the error that a function of the CPU library returned, if any.

    After an interrupt this runs the handler of SIGINT. If that returns, the result is True: repeat
    the call.
    """
    if status == _INTERRUPTED:
        signal.raise_signal(signal.SIGINT)
        return True
    if status == _OUT_OF_MEMORY:
        raise MemoryError("jacobiconv-fast could not allocate its CPU workspace")
    if status:
        raise RuntimeError("PyTorch could not start its CPU threads")
    return False
