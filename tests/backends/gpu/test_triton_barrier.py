"""The source of the Triton kernel's barrier, with a host thread for each program.

The interpreter runs programs serially, so it cannot execute the barrier.
"""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import FunctionType

import numpy as np
import pytest

PROGRAM_COUNT, BARRIER_COUNT = 5, 4


class Scalar(int):
    def to(self, dtype):
        return self


class FakeTritonLanguage(threading.local):
    """The subset of `triton.language` that the barrier uses. A pointer is an index into `words`."""

    def __init__(self, words, lock):
        self.words, self.lock, self.operation_count = words, lock, 0

    arange = staticmethod(np.arange)
    int32 = int64 = None

    def pointer_type(self, dtype):
        return None

    def zeros(self, shape, dtype):
        return Scalar()

    def store(self, address, value, mask):
        if mask:
            raise MemoryError(f"a store to address {address}")

    def program_id(self, axis):
        return self.program_index

    def num_programs(self, axis):
        return PROGRAM_COUNT

    def debug_barrier(self):
        self.operation_count += 1
        assert self.operation_count < 20_000, "barrier deadlock: 20,000 operations without release"
        time.sleep(random.random() ** 4 / 1000)

    def atomic_add(self, address, value, sem):
        self.debug_barrier()
        with self.lock:
            self.words[address] += value
            return self.words[address] - value

    def atomic_xchg(self, address, value, mask=True, *, sem):
        self.debug_barrier()
        with self.lock:
            self.words[np.asarray(address)[mask]] = value


def load_barrier(initial_value, timeout_polls):
    barrier = pytest.importorskip("jacobiconv_fast.backends.triton.kernel.barrier")
    language = FakeTritonLanguage(np.full(1 + PROGRAM_COUNT, initial_value), threading.Lock())
    scope = {"tl": language, "_MAX_PROGRAMS": barrier._MAX_PROGRAMS.value}
    scope["_TIMEOUT_POLLS"] = timeout_polls
    for name in ("_count_poll", "_clear_counter", "sync_grid"):
        scope[name] = FunctionType(getattr(barrier, name).fn.__code__, scope)
    return language, scope


@pytest.mark.parametrize(("program_index", "count"), [(0, 1), (1, 1), (1, 2)])
def test_triton_barrier_times_out_if_a_program_is_missing(program_index, count):
    language, scope = load_barrier(0, timeout_polls=20)
    language.program_index = program_index
    with pytest.raises(MemoryError, match="address 0"):
        scope["sync_grid"](0, count)


@pytest.mark.parametrize(
    "initial_value", [0, 1, -1, PROGRAM_COUNT - 1, PROGRAM_COUNT * BARRIER_COUNT, 2**62]
)
def test_triton_barrier_with_uninitialized_memory(initial_value):
    language, scope = load_barrier(initial_value, timeout_polls=2**27)
    arrivals = []

    def run_program(program_index):
        language.program_index = program_index
        for count in range(1, BARRIER_COUNT + 1):
            time.sleep(random.random() / 200)
            arrivals.append(count)
            scope["sync_grid"](0, count)
            assert arrivals.count(count) == PROGRAM_COUNT

    with ThreadPoolExecutor(PROGRAM_COUNT) as pool:
        list(pool.map(run_program, range(PROGRAM_COUNT)))
