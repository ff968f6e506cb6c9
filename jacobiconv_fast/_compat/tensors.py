"""What PyTorch and TorchDynamo expose about tensors only under private names."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards
from torch._C._functorch import is_legacy_batchedtensor as is_legacy_batchedtensor
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only


def get_version(tensor: Tensor) -> int:
    """The number of in-place updates of `tensor` that autograd has seen."""
    return tensor._version


def get_coo_arrays(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and the detached values of a COO matrix, which need not be coalesced."""
    return matrix._indices(), matrix._values()


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail with `message` unless `condition` holds. It can be traced, and does not synchronize."""
    torch._assert_async(condition, message)


def create_guard(*tensors: Tensor) -> Callable[..., bool]:
    """A native predicate, true for as many tensors with the same metadata. It holds no tensor.

    It compares the type, dtype, device, sizes, strides, `requires_grad` and dispatch keys. The keys
    include the thread's, so it is false under a new dispatch mode, trace or `torch.func` transform.
    """
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def is_materialized(tensor: Tensor) -> bool:
    """Whether `tensor` is no subclass, and its values are what its `data_ptr` points at."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and not (
        tensor.is_neg() or tensor._is_zerotensor() or is_legacy_batchedtensor(tensor)
    )


def materialize_tensor(name: str, tensor: Tensor) -> Tensor:
    """`tensor`, or a copy, whose values are what its `data_ptr` points at.

    The dispatcher does that for PyTorch's own kernels. It applies a pending negation, as in
    `z.conj().imag`, and allocates the zeros that some derivatives return without a storage.
    """
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(
            f"{name} is a {type(tensor).__name__}, whose values the kernels cannot read;"
            " pass a plain tensor"
        )
    return tensor.clone() if tensor.is_neg() or tensor._is_zerotensor() else tensor


def mark_symbolic_static_input(tensor: Tensor) -> None:
    """Compile for any `len(tensor)`, and pass `tensor` itself to CUDA graphs rather than a copy."""
    from torch import _dynamo  # Its import takes a second.

    _dynamo.maybe_mark_dynamic(tensor, 0)
    _dynamo.mark_static_address(tensor, guard=False)
