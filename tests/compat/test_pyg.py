"""The PyG import hook, tested in subprocesses."""

import sys
import sysconfig
from pathlib import Path

import pytest

from jacobiconv_fast._compat.pyg import get_required_patches
from tests.processes import ROOT, python

SITE_PACKAGES = Path(sysconfig.get_path("platlib"))
requires_install = pytest.mark.skipif(
    not list(SITE_PACKAGES.glob("jacobiconv_fast-*.dist-info")),
    reason="the package is not installed, so it has no startup files",
)
REMOVE_HOOK = """
import sys
sys.meta_path[:] = [f for f in sys.meta_path if "jacobiconv_fast._compat" not in type(f).__module__]
"""
WORKER_SCRIPT = """
import torch
from torch_geometric.nn import APPNP
import jacobiconv_fast as jf

def compute_error(batch):
    x, edge_index = torch.randn(5, 2), torch.randint(5, (2, 9))
    return (APPNP(2, 0.1)(x, edge_index) - jf.APPNP(2, 0.1)(x, edge_index)).abs().max()

if __name__ == "__main__":
    for method in ("spawn", "forkserver"):
        (error,) = torch.utils.data.DataLoader(
            [0], num_workers=1, collate_fn=compute_error, multiprocessing_context=method
        )
        assert error < 1e-5
"""


def get_python_output(*arguments):
    process = python(*arguments)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


@pytest.mark.parametrize(
    "imports",
    [
        pytest.param("import torch_geometric, jacobiconv_fast", marks=requires_install),
        "import jacobiconv_fast, torch_geometric",
        REMOVE_HOOK + "import jacobiconv_fast, torch_geometric",
    ],
    ids=["PyG first", "PyG second", "no startup file"],
)
def test_import_order(imports):
    code = f"""
import torch, typing
get_functions = lambda: (getattr(torch.jit, "script", None), typing._eval_type)
originals = get_functions()
{imports}
x, edge_index = torch.randn(5, 2), torch.randint(5, (2, 9))
layers = torch_geometric.nn.APPNP(2, 0.1), jacobiconv_fast.APPNP(2, 0.1)
torch.testing.assert_close(*(layer(x, edge_index) for layer in layers))
print(get_functions() == originals, torch_geometric.inspector.typing is typing)
"""
    assert get_python_output("-c", code) == f"True {sys.version_info < (3, 15)}"


@requires_install
def test_data_loader_workers(tmp_path):
    (tmp_path / "script.py").write_text(WORKER_SCRIPT)
    get_python_output(tmp_path / "script.py")


@requires_install
def test_startup_imports_no_library():
    code = """
import sys
print(sum(type(finder).__name__ == "_PygFinder" for finder in sys.meta_path))
print({"torch", "torch_geometric", "numpy", "jacobiconv_fast"} & set(sys.modules))
"""
    assert get_python_output("-W", "error", "-c", code) == "1\nset()"


def test_startup_without_package(tmp_path):
    for path in (ROOT / "jacobiconv_fast" / "_compat").glob("jacobiconv_fast.*"):
        (tmp_path / path.name).write_bytes(path.read_bytes())
    code = f"import site; site.addsitedir({str(tmp_path)!r}); print('started')"
    assert get_python_output("-I", "-S", "-c", code) == "started"


@pytest.mark.parametrize("patch", get_required_patches())
def test_patch_is_still_required(patch):
    """When this fails, PyG has fixed the call: raise its minimum version and delete the patch."""
    code, message = {
        "torch.jit.script": ("import torch_geometric", "script"),
        "typing._eval_type": (
            "import torch; torch.jit.script = lambda cls: cls\n"
            "import torch_geometric.nn as pyg; pyg.APPNP(1, 0.1)",
            "type_params",
        ),
    }[patch]
    process = python("-c", REMOVE_HOOK + code)
    assert process.returncode == 1
    assert message in process.stderr.splitlines()[-1]
