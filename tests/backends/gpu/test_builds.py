"""Both kernels compile for real architectures, and the package works if either is unavailable."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from jacobiconv_fast import backends
from jacobiconv_fast._native import abi
from jacobiconv_fast.backends.cuda.backend import Cuda
from jacobiconv_fast.backends.gpu_heuristics import Problem
from jacobiconv_fast.backends.triton.backend import Triton, compile_kernel, create_launch
from tests.processes import ROOT

triton = pytest.importorskip("triton")

LIBRARY = abi.LIBRARY_DIRECTORY / "libjacobiconv_cuda.so"
requires_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="requires nvcc")
GPU = torch.device("cuda", 0)


def get_command_output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True, cwd=ROOT).stdout


@requires_nvcc
def test_cuda_library_architectures_and_no_float32_spills():
    cuobjdump = shutil.which("cuobjdump") or triton.knobs.nvidia.cuobjdump.path
    resource_usage = get_command_output(cuobjdump, "--dump-resource-usage", LIBRARY)
    sections = resource_usage.split("arch = sm_")[1:]
    stack_sizes = {}
    for section in sections:
        matches = re.findall(r"recurrenceI(?:L6JcKind\dEf|Lb)\S+\s+REG:\d+ STACK:(\d+)", section)
        stack_sizes.setdefault(section.split()[0], []).extend(matches)
    has_blackwell = "sm_120" in get_command_output("nvcc", "--list-gpu-code")
    cluster_architectures = ("90", "100", "120") if has_blackwell else ("90",)
    expected = dict.fromkeys(("75", "80"), ["0"] * 14) | dict.fromkeys(
        cluster_architectures, ["0"] * 22
    )
    assert stack_sizes == expected
    assert "sm_75.ptx" in get_command_output(cuobjdump, "--list-ptx", LIBRARY)


@requires_nvcc
def test_cuda_library_loads_without_driver_or_runtime():
    assert Cuda().kernels.jc_cuda_get_error_string(0) == b"no error"
    assert "libcuda" not in get_command_output("ldd", LIBRARY)


@requires_nvcc
@pytest.mark.skipif(torch.cuda.is_available(), reason="requires a machine without a CUDA driver")
def test_triton_fallback_when_driver_rejects_cuda_library():
    with (
        mock.patch.multiple(torch.cuda, is_available=lambda: True, current_device=lambda: 0),
        mock.patch("torch.cuda.device"),
        mock.patch.object(Triton, "get_unavailable_reason", return_value=None),
    ):
        assert re.search(
            "incompatible with this driver.*CUDA error", Cuda().get_unavailable_reason(GPU)
        )
        assert backends.select_backend.__wrapped__(None, GPU).name == "triton"


def test_missing_cuda_library_message():
    with mock.patch.object(abi, "LIBRARY_SUFFIX", ".absent"):
        assert re.search("failed to load.*pip install.*nvcc", Cuda().get_unavailable_reason(GPU))


@pytest.mark.parametrize("setting", ["AUTO", "ON"])
def test_broken_nvcc_fails_build_only_if_cuda_is_required(tmp_path, setting):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    cmake, stale_library = shutil.which("cmake", path=path), tmp_path / LIBRARY.name
    options = f"-DJACOBICONV_NVCC={shutil.which('false')}", f"-DJACOBICONV_CUDA={setting}"
    with mock.patch.dict(os.environ, PATH=path):
        get_command_output(cmake, "-G", "Ninja", "-B", tmp_path, *options)
    build_command = cmake, "--build", tmp_path, "--target", "jacobiconv_cuda"
    if setting == "ON":
        with pytest.raises(subprocess.CalledProcessError):
            get_command_output(*build_command)
        return
    assert "CUDA tensors will use Triton" in get_command_output(*build_command)
    stale_library.touch()
    get_command_output(cmake, "--install", tmp_path / "csrc" / "cuda", "--prefix", tmp_path)
    assert not stale_library.exists()


def test_triton_is_imported_lazily():
    code = "import sys, jacobiconv_fast.backends; print('triton' in sys.modules)"
    assert get_command_output(sys.executable, "-c", code).strip() == "False"


@pytest.mark.parametrize(
    ("kind", "itemsize", "width", "architecture"),
    [
        (abi.FILTER, 4, 7, 80),
        (abi.FILTER_BACKWARD, 4, 7, 90),
        (abi.STACK, 8, 1, 90),
        (abi.SUM, 4, 100, 90),
        (abi.DROPPED_PRODUCT, 4, 16, 75),
    ],
)
def test_triton_compiles_with_vector_loads_and_no_float_atomics(
    kind, itemsize, width, architecture
):
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    mock_driver = mock.Mock()
    mock_driver.get_current_target.return_value = GPUTarget("cuda", architecture, 32)
    launch = create_launch(Problem(kind, itemsize, 1, width, 10, 3000, 3000, 10_000), 132, ())
    workspace, compiled = torch.empty(16, dtype=torch.uint8), []
    with mock.patch.object(type(driver), "active", mock_driver):
        for word in (1, 2**40):
            words = *[word] * 34, 3000, 3000, *[word] * 9, *launch.words, 0, word
            compiled.append(compile_kernel((workspace, *words, *launch.constants), launch.warps))
    assert compiled[0] is compiled[1], "the kernel was recompiled for different argument values"
    assert compiled[0].metadata.launch_cooperative_grid
    ptx = compiled[0].asm["ptx"]
    assert f".target sm_{architecture}" in ptx
    assert re.search(r"ld\.global\.v(4\.b32|2\.b64)", ptx)
    assert not re.search(r"(atom|red)\.\S*\.f(32|64)|ld\.global\.nc", ptx)


@pytest.mark.parametrize(
    ("capability", "driver_version", "reason"),
    [((6, 1), 13000, "compute capability 7.0"), ((8, 0), 11080, "this one has CUDA 11")],
)
def test_triton_rejects_old_architecture_or_driver(capability, driver_version, reason):
    with (
        mock.patch("torch.cuda.is_available", return_value=True),
        mock.patch("torch.cuda.get_device_capability", return_value=capability),
        mock.patch(f"{Triton.__module__}._get_driver_version", return_value=driver_version),
    ):
        assert reason in Triton().get_unavailable_reason(GPU)


def test_triton_recompiles_for_workspace_above_2_gib():
    backend, launch = Triton(), create_launch(Problem(abi.FILTER, 4, 1, 8, 10, 9, 9, 9), 132, ())
    with mock.patch(f"{Triton.__module__}.compile_kernel") as compile_kernel:
        for size in (1, 2**31 - 1, 2**31, 2**33):
            backend.run_phases(launch._replace(workspace_bytes=size), (torch.empty(0),), 0)
    assert compile_kernel.call_count == 2
