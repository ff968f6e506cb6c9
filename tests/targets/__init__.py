"""The available back end configurations. Each submodule returns its own from `targets()`."""

import pkgutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib import import_module


@dataclass(frozen=True)
class Target:
    name: str  # part of the test id; starts with the back end's name
    device: str
    activate: Callable[[], AbstractContextManager]
    emulated: bool = False  # slow, so used for small cases only


def all_targets():
    modules = (import_module(f"{__name__}.{info.name}") for info in pkgutil.iter_modules(__path__))
    return [target for module in modules for target in module.targets()]
