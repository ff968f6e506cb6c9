"""Equations 12 to 15 in plain PyTorch and float64, which the kernels are tested against."""

import warnings
from functools import partial

import torch
from torch import Tensor

from jacobiconv_fast._native.abi import FILTER_BACKWARD, PRODUCT, STACK, SUM
from jacobiconv_fast.backends.interface import Backend, LaunchParams, Outputs
from jacobiconv_fast.bases import pcd
from jacobiconv_fast.bases.recurrence import iterate_terms, sum_series
from jacobiconv_fast.graph.matrix import Matrix, cache_layout


@cache_layout
def _get_torch_csr(matrix: Matrix) -> Tensor:
    pattern, values = matrix.pattern, matrix.compute_entry_values().double()
    index = torch.stack([pattern.rows, pattern.cols])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse")  # PyTorch calls CSR a beta feature
        coo = torch.sparse_coo_tensor(index, values, pattern.shape, device=values.device)
        return coo.to_sparse_csr()


def _multiply(matrix: Matrix, x: Tensor) -> Tensor:
    by_node = x.movedim(-2, 0)
    result = _get_torch_csr(matrix) @ by_node.flatten(1).contiguous()
    return result.reshape(matrix.pattern.shape[0], *by_node.shape[1:]).movedim(0, -2)


class Reference(Backend):
    name = "reference"
    is_capturable = False

    def get_unavailable_reason(self, device: torch.device) -> str | None:
        return None

    def launch(self, matrix: Matrix, params: LaunchParams) -> Outputs:
        kind, x, table, coefficients, gamma, gamma_max, saved = params[:7]
        signal, matmul_fn = x.double(), partial(_multiply, matrix)
        grads: tuple[Tensor | None, Tensor | None] = None, None
        if kind == PRODUCT:
            out = matmul_fn(signal)
        elif kind == SUM:
            out = sum_series(pcd.scale_terms(signal, gamma).unbind(-2), matmul_fn, table)
        elif kind == STACK:
            out = pcd.scale_terms(
                torch.stack([*iterate_terms(signal, matmul_fn, table)], -2), gamma
            )
        else:
            alpha = pcd.scale_coefficients(coefficients, gamma, gamma_max)
            out, dots = torch.zeros_like(signal), []
            for k, term in enumerate(iterate_terms(signal, matmul_fn, table)):
                out += alpha[k] * term  # equation 12
                if kind == FILTER_BACKWARD:
                    dots.append((term * saved).flatten(0, -2).sum(0))
            if kind == FILTER_BACKWARD:
                grads = pcd.compute_parameter_grads(
                    torch.stack(dots), coefficients, gamma, gamma_max
                )
        return out.to(x.dtype, copy=True, memory_format=torch.contiguous_format), *grads
