"""Attaches one kernel and one derivative to each of PyTorch's three ways of calling it.

- Eager calls use a bare `autograd.Function`, which is the cheapest.
- Traced calls use a registered operator with `register_autograd`. A `Function` around the
  operator would give wrong gradients through an exported module. On a GPU, a compiled call with a
  `Graph` uses a variant that CUDA graphs may capture; see `capture`.
- `torch.func` refuses `register_autograd`, and needs a `Function` with `setup_context`. The
  registered operator hands over to that one, so traced programs can be transformed too.
"""

from collections.abc import Callable
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.forward_ad import unpack_dual

from jacobiconv_fast._compat.tensors import (
    is_legacy_batchedtensor,
    materialize_tensor,
    tree_leaves,
    tree_map,
)
from jacobiconv_fast._compat.tracing import is_eager, is_transformed
from jacobiconv_fast.backends import select_backend
from jacobiconv_fast.graph.handles import from_device_handle
from jacobiconv_fast.ops.capture import DeviceHandle, warm_up
from jacobiconv_fast.ops.dispatch import LIBRARY, DispatchContext, resolve_handle


def get_bare_apply(function: Any) -> Any:
    """`function.apply` for eager calls, without the microseconds that it spends on `torch.func`."""
    return super(Function, function).apply


class Operator[Result]:
    """A differentiable operator that is linear in its first argument.

    Args:
        schema: the `num_tensors` differentiable tensors come first, and any handle last.
        kernel: takes the arguments with a `DispatchContext` in place of the handle.
        fake: gives results of the right shapes and dtypes.
        derivative: takes (which gradients are needed, *gradients of the results, *arguments), and
            returns a gradient for each differentiable tensor. It calls other operators, so higher
            derivatives follow. The first argument is None unless another one needs a gradient.
        is_batched: the leading dimensions of the first argument are those of the one result.
    """

    def __init__(
        self,
        schema: str,
        num_tensors: int,
        kernel: Callable[..., Result],
        fake: Callable[..., Any],
        derivative: Callable[..., tuple[Tensor | None, ...]],
        is_batched: bool = False,
    ) -> None:
        self.has_handle = "Tensor handle)" in schema
        name = LIBRARY.define(schema, tags=(torch.Tag.cudagraph_unsafe,) * self.has_handle)
        self.is_batched, self.signature, self.fake = is_batched, schema.removeprefix(name), fake
        self.registered: Callable[..., Result] = getattr(torch.ops.jacobiconv_fast, name).default

        def run(*arguments: Any) -> Result:
            # Eager calls skip the dispatcher, which would have materialized these tensors.
            tensors = [
                t if t is None else materialize_tensor("an input", t)
                for t in arguments[:num_tensors]
            ]
            return kernel(*tensors, *arguments[num_tensors:])

        self.kernel = run

        def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            first = inputs[0] if True in ctx.needs_input_grad[1:] else None
            ctx.save_for_backward(first, *inputs[1:num_tensors])
            ctx.constants = inputs[num_tensors:]

        def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
            constants = ctx.constants
            results = derivative(ctx.needs_input_grad, *grads, *ctx.saved_tensors, *constants)
            return results + (None,) * len(constants)

        def forward(ctx: Any, *arguments: Any) -> Any:
            save(ctx, arguments, None)
            return run(*arguments)

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            # `needs_input_grad` does not know what an enclosing transform will ask for.
            ctx.save_for_backward(*inputs[:num_tensors])
            ctx.save_for_forward(*inputs[:num_tensors])
            ctx.constants = inputs[num_tensors:]

        def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
            # The derivative is linear in the results' gradients, and the tangent is its transpose.
            primals = (t if t is None else unpack_dual(t).primal for t in ctx.saved_tensors)
            arguments = *primals, *ctx.constants
            needs = tuple(tangent is not None for tangent in tangents[:num_tensors])

            def pull_back(result: Any) -> list[Tensor | None]:
                grads = derivative(needs, *tree_leaves(result), *arguments)
                return list(compress(grads, needs))

            push_forward = torch.func.vjp(pull_back, tree_map(torch.zeros_like, fake(*arguments)))[
                1
            ]
            return push_forward(list(compress(tangents, needs)))[0]

        def run_dispatched(*arguments: Any) -> Any:
            return kernel(*arguments[:-1], resolve_handle(arguments[-1]))

        def create_function(**methods: Callable[..., Any]) -> Any:
            members = {key: staticmethod(method) for key, method in methods.items()}
            return type(name.title().replace("_", ""), (Function,), members)

        self.eager: Callable[..., Result] = get_bare_apply(
            create_function(forward=forward, backward=backward)
        )
        self.transformed: Callable[..., Result] = create_function(
            forward=lambda *arguments: self.registered(*arguments),
            setup_context=setup_context,
            backward=backward,
            jvp=jvp,
            vmap=self._vmap,
        ).apply
        qualified = f"jacobiconv_fast::{name}"
        LIBRARY.impl(
            name, run_dispatched if self.has_handle else kernel, "CompositeExplicitAutograd"
        )
        torch.library.register_fake(qualified, fake, lib=LIBRARY)
        torch.library.register_autograd(qualified, backward, setup_context=save, lib=LIBRARY)
        LIBRARY.impl(name, self.transformed, "FuncTorchDynamicLayerFrontMode")
        if not self.has_handle:
            return

        def run_capturable(*arguments: Any) -> Any:
            *arguments_before_handle, handle, backend = arguments
            matrix = from_device_handle(handle)
            context = DispatchContext(matrix, select_backend(backend, matrix.device))
            warm_up(kernel, matrix, *arguments_before_handle, context)
            return kernel(*arguments_before_handle, context)

        def save_capturable(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            save(ctx, (*inputs[:-2], DeviceHandle(*inputs[-2:])), output)

        schema = schema.replace("Tensor handle)", "Tensor handle, str? backend)")
        variant = LIBRARY.define(f"capturable_{schema}")
        self.capturable: Callable[..., Result] = getattr(torch.ops.jacobiconv_fast, variant).default
        qualified = f"jacobiconv_fast::{variant}"
        LIBRARY.impl(variant, run_capturable, "CompositeExplicitAutograd")
        torch.library.register_fake(qualified, lambda *given: fake(*given[:-1]), lib=LIBRARY)
        torch.library.register_autograd(
            qualified,
            lambda ctx, *grads: (*backward(ctx, *grads), None),
            setup_context=save_capturable,
            lib=LIBRARY,
        )

    def __call__(self, *arguments: Any) -> Result:
        if type(arguments[-1]) is DispatchContext or not self.has_handle:
            # `is_grads_batched` runs the backward pass under an older vmap, which sets no mode.
            if is_eager() and not is_legacy_batchedtensor(arguments[0]):
                return (self.eager if torch.is_grad_enabled() else self.kernel)(*arguments)
            if self.has_handle:
                arguments = (*arguments[:-1], arguments[-1].create_handle())
        elif isinstance(arguments[-1], DeviceHandle):
            return self.capturable(*arguments[:-1], *arguments[-1])
        if not torch.compiler.is_compiling() and is_transformed():
            return self.transformed(*arguments)
        return self.registered(*arguments)

    def _vmap(self, info: Any, dims: tuple[int | None, ...], *arguments: Any) -> tuple[Any, Any]:
        if self.is_batched and all(dim is None for dim in dims[1:]):
            return self(arguments[0].movedim(dims[0], 0), *arguments[1:]), 0
        pairs = list(zip(arguments, dims, strict=True))
        results = [
            self(*(value if dim is None else value.select(dim, i) for value, dim in pairs))
            for i in range(info.batch_size)
        ]
        stacked = tree_map(lambda *parts: torch.stack(parts), *results)
        return stacked, tree_map(lambda _: 0, stacked)
