"""Finds the matrix and the back end for a call, where compilation cannot fix either of them.

Eager calls pass a `DispatchContext` to the other operators, and traced calls a handle to one.
The backward pass gets the same one, and so the same graph and back end as the forward pass.
"""

from typing import Any

import torch
from torch import Tensor

from jacobiconv_fast._compat.tracing import is_eager, is_under_func_transform
from jacobiconv_fast._utils.modes import thread_state
from jacobiconv_fast.backends import BACKENDS, Backend, get_backend, select_backend
from jacobiconv_fast.backends.interface import LaunchParams, Outputs
from jacobiconv_fast.graph import Convention, Graph, Matrix, SparsityPattern, cache
from jacobiconv_fast.graph.graph import check_weights_unchanged
from jacobiconv_fast.graph.handles import from_handle, stack_handles, to_handle
from jacobiconv_fast.ops.capture import DeviceHandle

LIBRARY = torch.library.Library("jacobiconv_fast", "DEF")


class DispatchContext:
    """A matrix, and the back end that was chosen for it."""

    __slots__ = ("backend", "matrix")

    def __init__(self, matrix: Matrix, backend: Backend | None = None) -> None:
        self.matrix = matrix
        self.backend = backend or get_backend(matrix.device)

    def create_handle(self) -> Tensor:
        return to_handle(self.matrix, self.backend)

    def get_matrix(self, transposed: bool) -> Matrix:
        matrix = self.matrix
        return matrix.T if transposed and not matrix.is_symmetric else matrix

    def get_pattern(self, transposed: bool) -> SparsityPattern:
        """For other values, which on a symmetric matrix need not be symmetric."""
        return self.matrix.pattern.T if transposed else self.matrix.pattern

    def launch(self, transposed: bool, *params: Any) -> Outputs:
        """Run `LaunchParams(*params)` on the matrix or on its transpose."""
        matrix = self.get_matrix(True) if transposed else self.matrix
        return self.backend.launch(matrix, LaunchParams(*params))


Handle = DispatchContext | Tensor | DeviceHandle


def resolve_handle(handle: Tensor) -> DispatchContext:
    """The context behind `handle`. A `Graph`'s own handle stands for the default back end."""
    matrix, *backend = from_handle(handle)
    return DispatchContext(matrix, backend[0] if backend else select_backend(None, matrix.device))


def get_graph_handle(graph: Graph) -> Handle:
    if not is_eager():
        if torch.compiler.is_dynamo_compiling() and not is_under_func_transform():
            forced = thread_state.backend  # The compiler guards on it.
            if graph.device_handle is not None:
                if forced is None or BACKENDS[forced].is_capturable:
                    return DeviceHandle(graph.device_handle, forced)
            elif forced is None and graph.learnable_weight is None:
                return graph.handle  # There is nothing to select or to check at run time.
        handle: Tensor = torch.ops.jacobiconv_fast.bind(graph.handle, graph.learnable_weight)
        return handle
    check_weights_unchanged(graph.matrix, graph.learnable_weight)
    return DispatchContext(graph.matrix)


def look_up_edges(
    source: Tensor,
    target: Tensor,
    weight: Tensor | None,
    shape: tuple[int, int],
    convention: Convention,
) -> Handle:
    """The handle of raw edges, which are found by content."""
    if is_eager():
        return DispatchContext(cache.find_matrix(source, target, weight, shape, convention))
    look_up = torch.ops.jacobiconv_fast.look_up
    handle: Tensor = look_up(source, target, weight, *shape, *convention)
    return handle


def _resolve_graph(graph: Tensor, learnable_weight: Tensor | None) -> Tensor:
    (matrix,) = from_handle(graph)
    check_weights_unchanged(matrix, learnable_weight)
    return DispatchContext(matrix).create_handle()


def _look_up(
    source: Tensor, target: Tensor, weight: Tensor | None, rows: int, cols: int, *convention: str
) -> Tensor:
    if weight is not None and weight.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(
            "this program was traced with a fixed edge_weight, and would give it no gradient;"
            " trace it with an edge_weight that requires gradients"
        )
    if source.dim() > 1:  # from `vmap`
        weights = [None] * len(source) if weight is None else weight.unbind()
        graphs = zip(source, target, weights, strict=True)
        return stack_handles([_look_up(*edges, rows, cols, *convention) for edges in graphs])
    matrix = cache.find_matrix(source, target, weight, (rows, cols), Convention._make(convention))
    return DispatchContext(matrix).create_handle()


def _look_up_batch(info: Any, dims: tuple[int | None, ...], *arguments: Any) -> tuple[Tensor, int]:
    def move_batch_dim(edges: Tensor, dim: int | None) -> Tensor:
        return edges.expand(info.batch_size, *edges.shape) if dim is None else edges.movedim(dim, 0)

    edges = (
        part if part is None else move_batch_dim(part, dim)
        for part, dim in zip(arguments[:3], dims[:3], strict=True)
    )
    return torch.ops.jacobiconv_fast.look_up(*edges, *arguments[3:]), 0


def _create_fake_handle(*batch: int) -> Tensor:
    return torch.empty(*batch, 2, dtype=torch.int64, device="cpu")


for _schema, _impl, _fake in (
    (
        "bind(Tensor graph, Tensor? learnable_weight) -> Tensor",
        _resolve_graph,
        lambda *_: _create_fake_handle(),
    ),
    (
        "look_up(Tensor source, Tensor target, Tensor? weight, SymInt rows, SymInt cols,"
        " str? normalization, str loops, str degree, bool reverse) -> Tensor",
        _look_up,
        lambda source, *_: _create_fake_handle(*source.shape[:-1]),
    ),
):
    # A replayed CUDA graph would skip the look-up, and go on using the graph that it recorded.
    _name = LIBRARY.define(_schema, tags=(torch.Tag.cudagraph_unsafe,))
    LIBRARY.impl(_name, _impl, "CompositeExplicitAutograd")
    torch.library.register_fake(f"jacobiconv_fast::{_name}", _fake, lib=LIBRARY)
torch.library.register_vmap("jacobiconv_fast::look_up", _look_up_batch, lib=LIBRARY)
