"""The CUDA back end with its kernels compiled for host threads."""

import ctypes
import hashlib
import os
import struct
import subprocess
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import torch
from filelock import FileLock

from jacobiconv_fast.backends.cuda.backend import Cuda
from tests.emulation.backend import HostBackendMixin

SOURCE_DIRECTORY = Path(__file__).parent
CSRC = SOURCE_DIRECTORY.parents[1] / "csrc"
BUILD_DIRECTORY = SOURCE_DIRECTORY.parents[1] / "build" / "emulation"
SANITIZERS = {
    "address": ("-fsanitize=address,alignment,shift", "-fno-sanitize-recover=all"),
    "thread": ("-fsanitize=thread", "-Wno-tsan"),
}


@cache
def compile_source(source, *flags):
    """Compile `source` and return the output path, cached by a hash of the sources and flags."""
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-pthread", "-Wall", "-Wextra", *flags]
    command += [
        '-DJC_HOST_THREADS="host_threads.h"',
        f"-I{CSRC}",
        f"-I{SOURCE_DIRECTORY}",
        "-xc++",
        source,
    ]
    inputs = sorted(
        [
            *CSRC.glob("*.h"),
            *CSRC.glob("cuda/*"),
            *SOURCE_DIRECTORY.glob("*.h"),
            *SOURCE_DIRECTORY.glob("*.cpp"),
            source,
        ]
    )
    digest = hashlib.sha256(repr([command, *(path.read_bytes() for path in inputs)]).encode())
    output_path = BUILD_DIRECTORY / digest.hexdigest()[:16]
    BUILD_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with FileLock(output_path.with_suffix(".lock")):
        if not output_path.exists():
            subprocess.run([*command, "-o", output_path.with_suffix(".part")], check=True)
            output_path.with_suffix(".part").rename(output_path)
    return output_path


class HostCuda(HostBackendMixin, Cuda):
    def load_library(self):
        return ctypes.CDLL(
            compile_source(SOURCE_DIRECTORY / "library.cpp", "-Og", "-shared", "-fPIC")
        )


class SanitizerError(Exception):
    pass


class SanitizedCuda(HostCuda):
    """Sends each filter launch, or each step of preparation, through replay.cpp."""

    def __init__(self, sanitizer, remove_barrier=None, replays_preparation=False):
        super().__init__()
        self.program = compile_source(
            SOURCE_DIRECTORY / "replay.cpp", "-O0", "-g1", *SANITIZERS[sanitizer]
        )
        self.environment = {"TSAN_OPTIONS": "halt_on_error=1", "ASAN_OPTIONS": "detect_leaks=0"}
        if remove_barrier:
            self.environment["REMOVE_BARRIER"] = remove_barrier
        self.storages = {}
        kernels = self.kernels
        if replays_preparation:
            kernels.jc_cuda_scan_edges = lambda _, scan, result, stream: ctypes.memmove(
                result, self.replay(2, scan), ctypes.sizeof(result)
            )
            kernels.jc_cuda_remove_loops = lambda _, request, stream: self.replay(3, request)
            kernels.jc_cuda_build_layout = lambda _, request, stream: self.replay(4, request)
        else:
            kernels.jc_cuda_run = lambda _, call, csr, launch, *unused: self.replay(
                0, call + csr, launch
            )
            kernels.jc_cuda_run_cluster = lambda _, call, storage, launch, *unused: self.replay(
                1, call + struct.pack("q", storage), launch
            )

    @contextmanager
    def recording_storages(self):
        """Record the storage of each `data_ptr` call, because a launch holds only addresses."""
        get_address = torch.Tensor.data_ptr

        def record_storage(tensor):
            storage = tensor.untyped_storage()
            self.storages[storage.data_ptr()] = storage
            return get_address(tensor)

        with mock.patch.object(torch.Tensor, "data_ptr", record_storage):
            yield

    def replay(self, function, request, launch=b""):
        """Copy the arrays to replay.cpp and back, and return its `JcScanResult`."""
        recording = struct.pack("q512s", function, request)
        words = memoryview(recording).cast("q")
        arrays = {
            address: storage.nbytes()
            for address, storage in self.storages.items()
            if any(0 <= word - address < storage.nbytes() for word in words)
        }
        recording += launch
        for address, size in arrays.items():
            recording += struct.pack("2q", address, size) + ctypes.string_at(address, size)
        process = subprocess.run(
            [self.program], input=recording, capture_output=True, env=self.environment
        )
        if process.returncode:
            raise SanitizerError(process.stderr.decode())
        offset = 0
        for address, size in arrays.items():
            ctypes.memmove(address, process.stdout[offset : offset + size], size)
            offset += size
        return process.stdout[offset:]
