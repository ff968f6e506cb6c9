"""A barrier across the grid, in uninitialized memory.

Each launch has its own counter, in its own workspace, so streams and graph replays share nothing,
and no second kernel is needed to zero it.
"""

import triton
import triton.language as tl

from jacobiconv_fast.backends import gpu_heuristics

_MAX_PROGRAMS = tl.constexpr(gpu_heuristics.MAX_PROGRAMS)
_TIMEOUT_POLLS = tl.constexpr(2**27)  # over a minute, at one L2 access per poll


@triton.jit
def _count_poll(polls):
    """Fail the launch at the timeout, rather than hang the device.

    Triton has no portable trap, and its assertions run only in debug mode, so this stores to null.
    """
    tl.store(tl.zeros((), tl.int64).to(tl.pointer_type(tl.int32)), 0, polls == _TIMEOUT_POLLS)
    return polls + 1


@triton.jit
def _clear_counter(counter, flags):
    """Program 0 zeroes the counter, and the other programs wait until it has.

    A flag is uninitialized, so its program clears it and waits until it is set again. Program 0
    cannot observe the clear, so it keeps setting all flags until all programs have arrived.
    """
    pid, program_count, polls = tl.program_id(0), tl.num_programs(0), tl.zeros((), tl.int32)
    if pid == 0:
        tl.atomic_xchg(counter, 0, sem="relaxed")
        tl.debug_barrier()
        pids = tl.arange(0, _MAX_PROGRAMS)
        while tl.atomic_add(counter, 0, sem="acquire") < program_count - 1:
            tl.atomic_xchg(flags + pids, 1, pids < program_count, sem="release")
            polls = _count_poll(polls)
    else:
        tl.atomic_xchg(flags + pid, 0, sem="relaxed")
        while tl.atomic_add(flags + pid, 0, sem="acquire") == 0:
            polls = _count_poll(polls)


@triton.jit
def sync_grid(state, count):
    """Wait for all programs, for the `count`th time from 1. `state` has 1 + programs of int64."""
    tl.debug_barrier()  # The program's stores precede the release by one of its threads.
    if tl.num_programs(0) > 1:
        if count == 1:
            _clear_counter(state, state + 1)
        tl.atomic_add(state, 1, sem="release")
        polls = tl.zeros((), tl.int32)
        while tl.atomic_add(state, 0, sem="acquire") < count * tl.num_programs(0):
            polls = _count_poll(polls)
        tl.debug_barrier()  # The program's loads follow that thread's acquire.
