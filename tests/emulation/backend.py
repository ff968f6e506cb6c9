from contextlib import contextmanager
from unittest import mock

import jacobiconv_fast as jf
from jacobiconv_fast import backends
from jacobiconv_fast._native import cuda_library
from jacobiconv_fast.backends import gpu_heuristics


class HostBackendMixin:
    """Makes a GPU back end accept CPU tensors. Workspaces hold NaNs and nonzero counters (0xFF)."""

    def get_unavailable_reason(self, device):
        return None

    def allocate_workspace(self, size, device):
        return super().allocate_workspace(size, device).fill_(0xFF)


@contextmanager
def emulate_backend(backend, **plan):
    """Register and force `backend` under its name, overriding the launch plan fields in `plan`."""
    backends.select_backend.cache_clear()
    try:
        with (
            mock.patch.dict(backends.BACKENDS, {backend.name: backend}),
            mock.patch.object(
                cuda_library, "_find_kernels", return_value=getattr(backend, "kernels", None)
            ),
            jf.use_backend(backend.name),
            gpu_heuristics.override(**plan),
        ):
            yield
    finally:
        backends.select_backend.cache_clear()
