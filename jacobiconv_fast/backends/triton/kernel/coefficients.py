"""PCD scaling and its chain rule, in float64. bases/pcd.py has the equations."""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import load_tensor, store_tensor

_STEPS, _CHANNELS, _PARTIALS = tl.constexpr(32), tl.constexpr(16), tl.constexpr(128)


class Tables(NamedTuple):
    """Each is `[K + 1, channels]`. Row k of `factor` and of `derivative` is for gamma[k - 1]."""

    alpha: tl.tensor
    scale: tl.tensor
    factor: tl.tensor
    derivative: tl.tensor
    grad_scale: tl.tensor


@triton.jit
def _tanh(x):
    """Triton has no portable tanh. Near zero the exponential form cancels, so use a series."""
    square = x * x
    series = x * (1 - square * (105 - square * (42 - square * 17)) / 315)
    return tl.where(square * 2500 < 1, series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def _read_steps(steps, k, channel, mask):
    """Load step `k` of `channel`, or 1 where it is masked or `steps.data` is null."""
    index = k * steps.step_stride + tl.where(steps.columns == 1, 0, channel) * steps.column_stride
    mask = mask & (steps.data != 0)
    return tl.where(mask, load_tensor(steps.data, steps.dtype, index, mask, tl.float64), 1)


@triton.jit
def compute_tables(tables, beta, gamma, is_theta, gamma_max, K, channels):
    first = tl.program_id(0).to(tl.int64) * _CHANNELS
    while first < channels:
        channel = first + tl.arange(0, _CHANNELS)[None, :]
        prefix = tl.full((1, _CHANNELS), 1, tl.float64)
        begin = tl.zeros((), tl.int64)
        while begin <= K:
            k = begin + tl.arange(0, _STEPS)[:, None]
            mask = (k <= K) & (channel < channels)
            factor = _read_steps(gamma, k - 1, channel, mask & (k > 0))
            uses_tanh = (is_theta != 0) & (gamma.data != 0) & (k > 0)
            tanh_theta = _tanh(factor)
            derivative = tl.where(uses_tanh, gamma_max * (1 - tanh_theta * tanh_theta), 1)
            factor = tl.where(uses_tanh, gamma_max * tanh_theta, factor)
            scale = prefix * tl.cumprod(factor, 0)
            index = k * channels + channel
            tl.store(tables.alpha + index, scale * _read_steps(beta, k, channel, mask), mask)
            tl.store(tables.scale + index, scale, mask)
            tl.store(tables.factor + index, factor, mask)
            tl.store(tables.derivative + index, derivative, mask)
            prefix = tl.sum(tl.where(k == begin + _STEPS - 1, scale, 0), 0, keep_dims=True)
            begin += _STEPS
        first += tl.num_programs(0) * _CHANNELS


@triton.jit
def reduce_partials(tables, beta, gamma, partials, count, K, channels):
    """From `[K + 1, count, channels]` dot products, the gradients of beta and of the scales."""
    k, lane = tl.program_id(0).to(tl.int64), tl.arange(0, _CHANNELS)
    while k <= K:
        beta_sum, scale_sum = tl.zeros((_CHANNELS,), tl.float64), tl.zeros((_CHANNELS,), tl.float64)
        first = tl.zeros((), tl.int64)
        while first < channels:
            channel = first + lane
            valid = channel < channels
            sums = tl.zeros((_PARTIALS, _CHANNELS), tl.float64)
            begin = tl.zeros((), tl.int64)
            while begin < count:
                j = begin + tl.arange(0, _PARTIALS)[:, None]
                row = partials + (k * count + j) * channels
                sums += tl.load(row + channel[None, :], (j < count) & valid[None, :], other=0)
                begin += _PARTIALS
            dots, index = tl.sum(sums, 0), k * channels + channel
            grad_beta = dots * tl.load(tables.scale + index, valid, other=0)
            grad_scale = dots * _read_steps(beta, k, channel, valid)
            store_tensor(beta.grad, beta.dtype, index, grad_beta, valid & (beta.columns > 1))
            tl.store(tables.grad_scale + index, grad_scale, valid & (gamma.columns > 1))
            beta_sum += grad_beta
            scale_sum += grad_scale
            first += _CHANNELS
        store_tensor(beta.grad, beta.dtype, k, tl.sum(beta_sum, 0), beta.columns == 1)
        tl.store(tables.grad_scale + k * channels, tl.sum(scale_sum, 0), gamma.columns == 1)
        k += tl.num_programs(0)


@triton.jit
def backpropagate_gamma(tables, gamma, K, channels):
    """The gradient of gamma. There is no division, so a zero in gamma is safe."""
    first = tl.program_id(0).to(tl.int64) * _PARTIALS
    while first < gamma.columns:
        column = first + tl.arange(0, _PARTIALS)
        valid = column < gamma.columns
        suffix_sum = tl.zeros((_PARTIALS,), tl.float64)
        k = K
        while k > 0:
            index = k * channels + column
            suffix_sum += tl.load(tables.grad_scale + index, valid, other=0)
            grad = suffix_sum * tl.load(tables.scale + index - channels, valid, other=0)
            grad *= tl.load(tables.derivative + index, valid, other=0)
            suffix_sum *= tl.load(tables.factor + index, valid, other=0)
            store_tensor(gamma.grad, gamma.dtype, (k - 1) * gamma.columns + column, grad, valid)
            k -= 1
        first += tl.num_programs(0) * _PARTIALS
