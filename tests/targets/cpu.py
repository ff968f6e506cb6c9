from contextlib import contextmanager
from functools import partial
from unittest import mock

import jacobiconv_fast as jf
from jacobiconv_fast._native import cpu_library
from jacobiconv_fast.backends.cpu import backend
from tests.targets import Target


@contextmanager
def force_isa(isa):
    with mock.patch.object(cpu_library, "instruction_set", isa), jf.use_backend("cpu"):
        yield


@contextmanager
def force_sliced_kernel(isa):
    with force_isa(isa), mock.patch.object(backend, "is_direct_faster", return_value=False):
        yield


def targets():
    """Most products on the tests' small graphs are direct, so the first build runs them sliced."""
    cpu_targets = [
        Target(
            f"cpu-{isa}",
            "cpu",
            partial(force_sliced_kernel if isa == "baseline" else force_isa, isa),
        )
        for isa in cpu_library.list_instruction_sets()
    ]
    return [*cpu_targets, Target("reference", "cpu", partial(jf.use_backend, "reference"))]
