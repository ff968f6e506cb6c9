"""The Python schema agrees with the C structures, the C functions and the Triton kernel."""

import ctypes
import os
import re
import subprocess
from unittest import mock

import pytest

from jacobiconv_fast._native import abi
from jacobiconv_fast.backends import gpu_heuristics
from tests.processes import ROOT

CSRC = ROOT / "csrc"
SOURCE = "\n".join(path.read_text() for path in sorted(CSRC.rglob("*.*")))


def read_struct(name):
    return re.search(rf"(?ms)^struct {name} {{.*?^}};", SOURCE)[0]


def compile_assertions(records):
    """Compile the data members of each structure, with an assertion for each field's offset."""
    lines = ["#include <cstddef>", "#include <type_traits>", '#include "abi.h"']
    lines += re.findall(r"enum JcFamily .*", SOURCE)
    for name, (fields, formats) in records.items():
        if f"struct {name} " not in (CSRC / "abi.h").read_text():
            methods = r"(?ms)^  (?:[\w:]+ )+[\w*&]+\(.*?(?:; }$|^  }$)"
            lines.append(re.sub(methods, "", re.sub("//.*", "", read_struct(name))))
        lines.append(f"static_assert(sizeof({name}) == {8 * len(fields)});")
        for index, (field, value) in enumerate(zip(fields, formats, strict=True)):
            is_double = f"std::is_same_v<decltype({name}().{field}), double>"
            lines.append(f"static_assert(offsetof({name}, {field}) == {8 * index});")
            lines.append(f"static_assert({is_double} == {int(isinstance(value, float))});")
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-fsyntax-only", f"-I{CSRC}", "-xc++"]
    return subprocess.run([*command, "-"], input="\n".join(lines), capture_output=True, text=True)


def describe_record(record):
    return record.fields, record.unpack(bytes(8 * len(record.fields)))


def test_records_match_c_structures():
    result = compile_assertions({name: describe_record(r) for name, r in abi.RECORDS.items()})
    assert result.returncode == 0, result.stderr


def test_swapped_fields_are_detected():
    (first, second, *rest), formats = describe_record(abi.CALL)
    assert (
        "static assertion"
        in compile_assertions({"JcCall": ([second, first, *rest], formats)}).stderr
    )


@pytest.mark.parametrize("backend", abi.SIGNATURES)
def test_signatures_match_c_functions(backend):
    for name, codes in (signature.split(":") for signature in abi.SIGNATURES[backend].split()):
        parameters = re.search(rf"(?s)JC_EXPORT int jc_{backend}_{name}\((.*?)\) {{", SOURCE)[1]
        expected = [
            "p" if re.search(r"\*|cudaStream_t", text) else "i" if re.match(r"int\b", text) else "q"
            for text in re.split(r",\s*", parameters)
        ]
        assert list(codes) == expected, name


def test_named_tuples_match_records():
    assert list(gpu_heuristics.Problem._fields) == abi.PROBLEM.fields
    assert list(gpu_heuristics.CudaPlan._fields) == abi.PLAN.fields


def test_triton_arguments_match_records():
    pytest.importorskip("triton")
    from jacobiconv_fast.backends.triton.backend import load_kernel

    fields = abi.CALL.fields[1 : abi.CALL.fields.index("change")] + abi.CSR.fields
    expected = [field.replace(".", "_") for field in fields]
    assert load_kernel().arg_names[1 : 1 + len(expected)] == expected


def test_library_with_another_hash_is_refused():
    assert isinstance(abi.load_library("cpu_baseline"), ctypes.CDLL)
    with (
        mock.patch.object(abi, "ABI_HASH", abi.ABI_HASH ^ 1),
        pytest.raises(ImportError, match=r"built from another version.*pip install"),
    ):
        abi.load_library("cpu_baseline")


def test_library_without_a_hash_is_refused():
    with (
        mock.patch.object(ctypes, "CDLL", return_value=object()),
        pytest.raises(ImportError, match="built from another version"),
    ):
        abi.load_library("cpu_baseline")
