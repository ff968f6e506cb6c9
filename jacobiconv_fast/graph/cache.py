"""Reuses preparation between calls. Graphs are found by content, so an edit is a cache miss."""

import os
import threading
import weakref
from collections import deque
from contextlib import suppress

import torch
from torch import Tensor

from jacobiconv_fast._native.abi import MAX_CANDIDATES
from jacobiconv_fast._utils.modes import is_capturing
from jacobiconv_fast.graph.convention import Convention
from jacobiconv_fast.graph.inputs import get_owner
from jacobiconv_fast.graph.matrix import Matrix, SparsityPattern
from jacobiconv_fast.graph.prepare import find_or_prepare

CAPACITY = MAX_CANDIDATES
# What the graphs that the caller has dropped may take together, apart from the latest.
MAX_DROPPED_BYTES = 256 * 10**6
# A graph with fewer edges and nodes than this is not tracked, and counts as the largest such one.
_MIN_TRACKED_SIZE, _MAX_UNTRACKED_BYTES = 2**14, 2**21

_lru_entries: deque[Matrix] = deque(maxlen=CAPACITY)  # the most recently used comes first
# For each tracked graph, the caller's storages that held its edges, by their `id`.
_owners: weakref.WeakKeyDictionary[Matrix, dict[int, weakref.ref[object]]]
_owners = weakref.WeakKeyDictionary()
# For each pattern, the matrix of its latest learnt weights.
_learnt: weakref.WeakKeyDictionary[SparsityPattern, weakref.ref[Matrix]]
_learnt = weakref.WeakKeyDictionary()
_lock = threading.RLock()  # The garbage collector may call `_evict_dropped` while it is held.
# A worker that is forked while another thread holds the lock would deadlock.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def clear_cache() -> None:
    """Evict the graphs that were prepared from raw edge lists, and free their memory."""
    with _lock:
        _lru_entries.clear()


def find_matrix(
    source: Tensor,
    target: Tensor,
    weight: Tensor | None,
    shape: tuple[int, int],
    convention: Convention,
) -> Matrix:
    """The matrix for these edges, prepared now unless an equal one is cached."""
    if is_capturing(source):
        raise RuntimeError(
            "a raw edge_index cannot be checked for edits while a CUDA graph is captured;"
            " pass a Graph, such as layer.prepare(edge_index)"
        )
    with _lock:
        cached = list(_lru_entries)
    signature = shape, convention, source.shape[0], source.device
    candidates = [matrix for matrix in cached if matrix.pattern.signature == signature]
    matrix = find_or_prepare(source, target, weight, shape, convention, candidates)
    if source.shape[0] + shape[0] >= _MIN_TRACKED_SIZE:
        _track_owners(matrix, source, target)
    if not cached or matrix is not cached[0]:
        with _lock:
            _discard(matrix)
            _lru_entries.appendleft(matrix)
        if _owners:
            _evict_dropped()
    return matrix


def evict_superseded(matrix: Matrix) -> None:
    """Evict the matrix of the learnt weights that those of `matrix` replace."""
    with _lock:
        reference = _learnt.get(matrix.pattern)
        _learnt[matrix.pattern] = weakref.ref(matrix)
        previous = None if reference is None else reference()
        if previous is not None and previous is not matrix:
            _discard(previous)


def _discard(matrix: Matrix) -> None:
    if matrix in _lru_entries:
        with suppress(ValueError):  # `_evict_dropped` ran in between.
            _lru_entries.remove(matrix)


def _track_owners(matrix: Matrix, *indices: Tensor) -> None:
    references = _owners.get(matrix, {})
    for owner in map(get_owner, indices):
        if (known := references.get(id(owner))) is None or known() is not owner:
            references = {key: each for key, each in references.items() if each() is not None}
            references[id(owner)] = weakref.ref(owner, _evict_dropped)
            _owners[matrix] = references


def _evict_dropped(_: object = None) -> None:
    """Evict the graphs that the caller has dropped, oldest first, until the rest fit the limit."""
    with _lock:
        available = MAX_DROPPED_BYTES - CAPACITY * _MAX_UNTRACKED_BYTES
        dropped = [
            matrix
            for matrix in list(_lru_entries)[1:]
            if (references := _owners.get(matrix))
            and all(reference() is None for reference in references.values())
        ]
        if sum(map(_estimate_max_bytes, dropped)) <= available:
            return
        for matrix in dropped:
            if (size := _count_bytes(matrix, set())) > available:
                _discard(matrix)
            else:
                available -= size


def _estimate_max_bytes(matrix: Matrix) -> int:
    """An upper bound on `_count_bytes`, which spares small graphs the traversal."""
    size = matrix.pattern.edge_count + max(matrix.pattern.shape)
    return size * (_MAX_UNTRACKED_BYTES // _MIN_TRACKED_SIZE)


def _count_bytes(value: object, counted: set[int]) -> int:
    """The size of the storages that `value` reaches, apart from those whose `id` is `counted`."""
    if isinstance(value, Tensor) and value.layout == torch.strided:
        value = value.untyped_storage()
    if id(value) in counted:
        return 0
    counted.add(id(value))
    if isinstance(value, torch.UntypedStorage):
        return value.nbytes()
    if isinstance(value, dict):
        children = list(value.values())
    elif isinstance(value, tuple | list):
        children = list(value)
    elif type(value).__module__.startswith("jacobiconv_fast."):
        children = list(getattr(value, "__dict__", {}).values())
    else:
        return 0
    return sum(_count_bytes(child, counted) for child in children)
