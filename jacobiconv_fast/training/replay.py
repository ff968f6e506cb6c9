"""Replays a step as a CUDA graph, so that an epoch is one launch from Python."""

import gc
import warnings
from collections.abc import Callable

import torch

# The first steps build layouts, compile kernels and allocate Adam's state. None can be captured.
_WARM_UP_STEPS = 3


class GraphReplay:
    """Each `run` takes one step. The step must only change tensors on `device`, in place."""

    def __init__(self, device: torch.device, is_capturable: bool) -> None:
        self._device = device
        self.is_enabled = is_capturable and device.type == "cuda"
        self._warm_steps = 0
        self._graph: torch.cuda.CUDAGraph | None = None

    def run(self, step: Callable[[], None]) -> None:
        if not self.is_enabled:
            return step()
        with torch.cuda.device(self._device):
            if self._warm_steps < _WARM_UP_STEPS:
                return self._warm_up(step)
            if self._graph is None:
                self._graph = self._capture(step)
            return self._graph.replay()

    def _capture(self, step: Callable[[], None]) -> torch.cuda.CUDAGraph:
        """Record the step, which runs nothing. Other threads may go on using the device."""
        graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # Collecting an earlier graph would end this capture with an error.
        try:
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                step()
        finally:
            if was_collecting:
                gc.enable()
        return graph

    def _warm_up(self, step: Callable[[], None]) -> None:
        if not self._warm_steps:
            self._stream = torch.cuda.Stream()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream), warnings.catch_warnings():
            # Adam warns of a capturable step that is not captured.
            warnings.filterwarnings("ignore", "This instance was constructed with capturable")
            step()
        torch.cuda.current_stream().wait_stream(self._stream)
        self._warm_steps += 1
