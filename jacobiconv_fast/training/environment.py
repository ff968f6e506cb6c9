"""The device and the PyTorch modes that training and prediction run under."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

Device = torch.device | str | None


@contextmanager
def reset_torch_modes() -> Iterator[None]:
    """Disable inference mode, autocast and a default device, in this thread.

    The default dtype is shared by all threads, so it is left alone and each tensor names its own.
    """
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield


def select_device(device: Device) -> torch.device:
    """`device` if it is usable, and by default CUDA if it is available."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:  # A CPU build of PyTorch asserts.
        raise ValueError(f"the device {device} cannot be used: {error}") from error
