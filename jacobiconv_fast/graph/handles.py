"""Lets Python objects pass through a traced graph, where only tensors can go.

A handle is an int64 CPU tensor holding obj object's serial number. Its storage owns the objects,
so whatever saves the handle for a backward pass keeps them alive.
"""

import itertools
import secrets
from array import array
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor

from jacobiconv_fast._compat.tensors import mark_symbolic_static_input

_serial_counter = itertools.count(secrets.randbits(62))  # No other process's handle is valid.
_serials: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
_objects: WeakValueDictionary[int, Any] = WeakValueDictionary()
_lengths = itertools.count(2)  # The compiler specialises on sizes 0 and 1.
_objects_by_length: WeakValueDictionary[int, Any] = WeakValueDictionary()


class _OwningArray(array):  # type: ignore[type-arg]
    owned: Any


def _create_owning_tensor(serials: list[int], owned: Any) -> Tensor:
    buffer = _OwningArray("q", serials)
    buffer.owned = owned
    return torch.frombuffer(buffer, dtype=torch.int64)


def to_handle(*objects: Any) -> Tensor:
    """A handle for `objects`. The same ones always give equal handles."""
    serials = [_serials.setdefault(obj, next(_serial_counter)) for obj in objects]
    for serial, obj in zip(serials, objects, strict=True):
        _objects[serial] = obj
    return _create_owning_tensor(serials, objects)


def stack_handles(handles: list[Tensor]) -> Tensor:
    """`torch.stack`, with a result that keeps every object alive."""
    return _create_owning_tensor(torch.cat(handles).flatten().tolist(), handles).view(
        -1, *handles[0].shape
    )


def from_handle(handle: Tensor) -> list[Any]:
    """The objects that `handle`, or a copy of it, was made for."""
    try:
        return [_objects[serial] for serial in handle.tolist()]
    except KeyError:
        raise RuntimeError(
            "this program refers to a Graph that no longer exists; trace it with a raw edge_index"
        ) from None


def to_device_handle(owned: Any, device: torch.device) -> Tensor:
    """An empty tensor whose length names `owned`, and whose storage owns it; see `ops.capture`."""
    handle = torch.empty(length := next(_lengths), 0, device=device)
    _objects_by_length[length] = vars(handle.untyped_storage())["owned"] = owned
    mark_symbolic_static_input(handle)
    return handle


def from_device_handle(handle: Tensor) -> Any:
    """The object that `handle`, or a copy of it, was made for."""
    return _objects_by_length[handle.shape[0]]
