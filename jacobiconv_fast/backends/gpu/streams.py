"""Caches arrays that are built on one CUDA stream and used on any, with no wait on the host."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from jacobiconv_fast._compat.cuda import get_current_stream


class DeviceArrays[Arrays: tuple[Any, ...]]:
    """Arrays, the event after which they are filled, and the streams that are ordered after it."""

    def __init__(self, arrays: Arrays, device: torch.device, is_cached: bool) -> None:
        self.arrays, self._device = arrays, device
        self.streams = {get_current_stream(device)}
        if is_cached and device.type == "cuda":
            self._ready_event = torch.cuda.current_stream(device).record_event()

    def register_stream(self) -> None:
        """Order the current stream after the arrays. Their device must be the current one.

        A capture cannot wait for earlier work; `torch.cuda.graph` finishes that before it begins.
        """
        handle = get_current_stream(self._device)
        if handle in self.streams or _is_capturing(self._device):
            return
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(self._ready_event)
        for array in self.arrays:
            if isinstance(array, Tensor):
                array.record_stream(stream)  # Its memory is not reused while this stream reads it.
        self.streams.add(handle)


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def get_or_build[Arrays: tuple[Any, ...]](
    cache: dict[Hashable, Any], key: Hashable, device: torch.device, build: Callable[[], Arrays]
) -> DeviceArrays[Arrays]:
    """`build()` once for each key, ready for the current stream. `device` must be the current one.

    What is built during a capture is filled only by that graph's replays, so it is not cached.
    """
    entry: DeviceArrays[Arrays] | None = cache.get(key)
    if entry is not None:
        entry.register_stream()
        return entry
    is_cached = not _is_capturing(device)
    entry = DeviceArrays(build(), device, is_cached)
    if is_cached:
        cache.setdefault(key, entry)
    return entry
