"""Chooses the back end that serves a device."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from jacobiconv_fast._utils.modes import thread_state
from jacobiconv_fast.backends.cpu.backend import Cpu
from jacobiconv_fast.backends.cuda.backend import Cuda
from jacobiconv_fast.backends.interface import Backend
from jacobiconv_fast.backends.reference import Reference
from jacobiconv_fast.backends.triton.backend import Triton

__all__ = ["BACKENDS", "Backend", "backend_for", "get_backend", "select_backend", "use_backend"]

BACKENDS: dict[str, Backend] = {
    backend.name: backend for backend in (Cpu(), Cuda(), Triton(), Reference())
}
# In order of preference. The reference serves only the kinds of device that have no kernel.
_DEFAULTS = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """A context manager that runs this thread's filters on one back end.

    `name` is `"cpu"`, `"cuda"`, `"triton"` or `"reference"`. A filter raises `RuntimeError` if that
    back end cannot serve its device.
    """
    if name not in BACKENDS:
        raise ValueError(f"the back end must be one of {', '.join(BACKENDS)}, not {name!r}")
    previous, thread_state.backend = thread_state.backend, name
    try:
        yield
    finally:
        thread_state.backend = previous


def backend_for(x: Tensor) -> str:
    """The name of the back end that a filter of `x` would run on."""
    return get_backend(x.device).name


def get_backend(device: torch.device) -> Backend:
    """The forced back end, or else the best one for `device`."""
    return select_backend(thread_state.backend, device)


@cache
def select_backend(forced: str | None, device: torch.device) -> Backend:
    """The back end named `forced`, or if that is None, the best one for `device`."""
    reasons = []
    for name in (forced,) if forced else _DEFAULTS.get(device.type, ("reference",)):
        reason = BACKENDS[name].get_unavailable_reason(device)
        if reason is None:
            return BACKENDS[name]
        reasons.append(f"the {name} back end cannot serve {device}: {reason}")
    raise RuntimeError("; ".join(reasons))
