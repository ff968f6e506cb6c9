"""Makes PyG 2.8 work on PyTorch 2.16 and Python 3.15, through an import hook.

PyG calls `torch.jit.script` at import, which PyTorch 2.16 removed, and calls `typing._eval_type`
without `type_params`, which Python 3.15 requires. Scripts import PyG before this package, so
`jacobiconv_fast.start` (or `.pth`, before Python 3.15) installs the hook at interpreter startup.
This module therefore imports only modules that are built in or frozen.

tests/compat/test_pyg.py fails once PyG no longer needs a patch.
"""

import sys
from importlib.machinery import ModuleSpec, SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

_PACKAGE = "torch_geometric"
_INSPECTOR = "torch_geometric.inspector"


def get_required_patches() -> list[str]:
    """The functions that PyG 2.8 cannot call on this Python and PyTorch. Imports PyTorch."""
    import torch

    is_required = {
        "torch.jit.script": not hasattr(torch.jit, "script"),
        "typing._eval_type": sys.version_info >= (3, 15),
    }
    return [name for name in is_required if is_required[name]]


class _PatchingLoader(SourceFileLoader):
    def exec_module(self, module: "ModuleType") -> None:
        import torch

        if module.__name__ == _INSPECTOR:
            super().exec_module(module)
            _patch_inspector(module)
        elif "torch.jit.script" in get_required_patches():
            # PyG scripts two dataclasses. Other libraries must still find the function absent.
            vars(torch.jit)["script"] = lambda cls: cls
            try:
                super().exec_module(module)
            finally:
                del vars(torch.jit)["script"]
        else:
            super().exec_module(module)


class _PygFinder:
    def find_spec(self, name: str, *arguments: "Any") -> ModuleSpec | None:
        if name not in (_PACKAGE, _INSPECTOR):
            return None
        # The other finders locate the module, so an editable install of PyG is patched too.
        finders = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, *arguments) for finder in finders)), None)
        if spec and spec.origin and type(spec.loader) is SourceFileLoader:
            spec.loader = _PatchingLoader(name, spec.origin)
        return spec


def _patch_inspector(inspector: "ModuleType") -> None:
    """Give `inspector` its own `typing`, whose `_eval_type` has a default `type_params`."""
    if "typing._eval_type" not in get_required_patches():
        return
    import typing
    from types import SimpleNamespace

    def evaluate_type(
        value: "Any", globalns: "Any", localns: "Any", type_params: "Any" = (), **keywords: "Any"
    ) -> "Any":
        return vars(typing)["_eval_type"](value, globalns, localns, type_params, **keywords)

    # `ForwardRef` is loaded lazily, so `vars(typing)` may lack it.
    overrides = {"ForwardRef": typing.ForwardRef, "_eval_type": evaluate_type}
    vars(inspector)["typing"] = SimpleNamespace(**vars(typing) | overrides)


def install_import_hook() -> None:
    """Patch PyG when it is imported, or now if it is already imported. Idempotent."""
    if any(type(finder).__module__ == __name__ for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _PygFinder())
    if inspector := sys.modules.get(_INSPECTOR):
        _patch_inspector(inspector)


def install_at_startup() -> None:
    """Install the hook, then remove this package from `sys.modules`.

    The script's directory is not yet on `sys.path`, and a copy of the package there must still
    take precedence over the installed one.
    """
    install_import_hook()
    for name in [name for name in sys.modules if name.partition(".")[0] == "jacobiconv_fast"]:
        del sys.modules[name]
