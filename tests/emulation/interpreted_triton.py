"""The Triton back end in Triton's interpreter.

`TRITON_INTERPRET` must be set before anything imports Triton, and applies to the whole process.
This module instead enables the interpreter for one launch at a time.
"""

from contextlib import contextmanager
from functools import cache
from unittest import mock

import numpy as np

from jacobiconv_fast.backends.triton.backend import Triton, load_kernel
from tests.emulation.backend import HostBackendMixin


@cache
def _get_interpreted_function(function):
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(function)


def _call_interpreted(function, *arguments, **keywords):
    return _get_interpreted_function(function.fn).rewrite()(*arguments, **keywords)


def _noop(*arguments):
    pass


@contextmanager
def _enable_interpreter():
    import triton.language as tl
    from triton.language.semantic import TritonSemantic
    from triton.runtime import JITFunction, interpreter

    splat = interpreter.InterpreterBuilder.create_splat

    def create_boolean_splat(builder, block, scalar):
        """Retype booleans as int1: the interpreter gives a scalar comparison its operands' type."""
        if scalar.data.dtype == bool:
            scalar = interpreter.TensorHandle(scalar.data, tl.int1)
        return splat(builder, block, scalar)

    with (
        mock.patch.object(JITFunction, "__call__", _call_interpreted),
        mock.patch.object(interpreter.InterpreterBuilder, "create_splat", create_boolean_splat),
        mock.patch.object(tl.condition, "__bool__", lambda c: bool(c.condition), create=True),
        # These checks take half the time, and nothing reads them outside Triton's debug mode.
        mock.patch.object(TritonSemantic, "binary_op_sanitize_overflow_impl", _noop),
        np.errstate(all="ignore"),
    ):
        standard_library = interpreter._patch_lang(tl.sum.fn)
        try:
            yield
        finally:
            standard_library.restore()


class InterpretedTriton(HostBackendMixin, Triton):
    def _count_processors(self, device):
        return 8

    def run_phases(self, launch, arguments, stream):
        """Launch each phase separately: programs run serially and would deadlock at a barrier."""
        kernel = _get_interpreted_function(load_kernel().fn)[(launch.programs,)]
        with _enable_interpreter():
            for phase in range(launch.phases):
                kernel(*arguments, phase, phase + 1, *launch.constants)
