"""Outside `_compat/`, the package uses no private name of another library."""

import ast

from tests.processes import ROOT

NAMED_TUPLE_API = {"_asdict", "_fields", "_make", "_replace"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def list_external_private_names(trees):
    """Return the private attributes and imports that `trees` use but do not define."""
    nodes = [node for tree in trees for node in ast.walk(tree)]
    defined, used = set(NAMED_TUPLE_API), set()
    for node in nodes:
        match node:
            case ast.FunctionDef(name) | ast.Name(name, ast.Store()):
                defined.add(name)
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                defined.add(name)
            case ast.Attribute(_, name):
                used.add(name)
            case ast.ImportFrom(module, names, 0) if not module.startswith("jacobiconv_fast"):
                used.update(module.split("."), (alias.name for alias in names))
            case ast.Import(names):
                used.update(part for alias in names for part in alias.name.split("."))
    return sorted(filter(is_private, used - defined))


def test_no_private_names_outside_compat():
    paths = [p for p in (ROOT / "jacobiconv_fast").rglob("*.py") if p.parent.name != "_compat"]
    assert list_external_private_names(ast.parse(path.read_text()) for path in paths) == []


def test_private_names_are_detected():
    source = "from torch._C import x\nself._own = x._version + self._own"
    assert list_external_private_names([ast.parse(source)]) == ["_C", "_version"]
