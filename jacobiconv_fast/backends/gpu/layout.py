"""The CSR layout of both GPU back ends, which `JcCsr` in csrc/cuda/plan.h describes.

It is built on the device, and the host never waits for it. The CUDA library builds it in one call
where it can, and tensor operations build the same arrays elsewhere.
"""

from typing import Any

import torch
from torch import Tensor

from jacobiconv_fast._native.abi import CSR, get_address
from jacobiconv_fast.backends.gpu import native_layout as gpu_native_layout
from jacobiconv_fast.backends.gpu.streams import DeviceArrays, get_or_build
from jacobiconv_fast.backends.gpu.structure import Structure, build_structure, scatter_to_slots
from jacobiconv_fast.backends.masks import compute_tags
from jacobiconv_fast.graph import Matrix, SparsityPattern

type Csr = tuple[Any, ...]  # a packed `JcCsr`, and the arrays behind it


def _get_structure(pattern: SparsityPattern) -> Structure:
    def build() -> Structure:
        if (entry := pattern.layouts.get(gpu_native_layout.build_layout)) is None:
            return build_structure(pattern)
        entry.register_stream()
        sizes = gpu_native_layout.count_structure_words(pattern)
        return Structure(*entry.arrays[0][: sum(sizes)].split_with_sizes(sizes))

    return get_or_build(pattern.layouts, build_structure, pattern.rows.device, build).arrays


def compute_scales(matrix: Matrix, dtype: torch.dtype) -> list[Tensor | None]:
    """`output_scale`, `col_scale` and `inv_col_scale` of a matrix with no values, all by node."""
    output_scale, col_scale, inv_col_scale = matrix.row_scale, matrix.col_scale, None
    # In a square matrix, one step's result is the next one's input.
    if col_scale is not None and matrix.pattern.shape[0] == matrix.pattern.shape[1]:
        output_scale, inv_col_scale = (
            col_scale if output_scale is None else output_scale * col_scale,
            col_scale.reciprocal(),
        )
    return [
        part if part is None else part.to(dtype).contiguous()
        for part in (output_scale, col_scale, inv_col_scale)
    ]


def _build_csr(matrix: Matrix, dtype: torch.dtype, kernels: Any) -> Csr:
    pattern = matrix.pattern
    if kernels is not None and gpu_native_layout.is_supported(matrix):
        addresses, *storages = gpu_native_layout.build_layout(kernels, matrix, dtype)
        return CSR.pack(*pattern.shape, *addresses, 0), *storages
    structure = _get_structure(pattern)
    value = output_scale = col_scale = inv_col_scale = None
    if matrix.values is not None:
        value = scatter_to_slots(structure, matrix.values.to(dtype))
    else:
        output_scale, col_scale, inv_col_scale = compute_scales(matrix, dtype)
        output_scale = (
            None if output_scale is None else output_scale.index_select(0, structure.node)
        )
    indices = (
        structure.row_ptr,
        structure.col_indices,
        structure.position,
        structure.row_bin_offsets,
    )
    arrays = *indices, value, output_scale, col_scale, inv_col_scale
    return CSR.pack(*pattern.shape, *map(get_address, arrays), 0), *arrays


def _build_tagged_csr(matrix: Matrix, dtype: torch.dtype, kernels: Any) -> Csr:
    packed, *arrays = get_csr_layout(matrix, dtype, False, kernels).arrays
    entry_tags = compute_tags(matrix.pattern.compute_mask_indices()).int()
    tag = scatter_to_slots(_get_structure(matrix.pattern), entry_tags)
    return CSR.pack(*CSR.unpack(packed)[:-1], tag.data_ptr()), *arrays, tag


def get_csr_layout(
    matrix: Matrix, dtype: torch.dtype, tagged: bool = False, kernels: Any = None
) -> DeviceArrays[Csr]:
    """The layout for a recurrence in `dtype`, built on first use, ready for the current stream.

    `kernels` is the CUDA library, or None to use tensor operations.
    """
    build = _build_tagged_csr if tagged else _build_csr
    return get_or_build(
        matrix.layouts, (build, dtype), matrix.device, lambda: build(matrix, dtype, kernels)
    )
