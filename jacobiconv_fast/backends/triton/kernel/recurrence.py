"""The kernel: the whole recurrence as a sequence of phases, with a grid barrier between each two.

Phase 0 tabulates the coefficients. Then each group runs a slice of channels in `steps` + 2 phases
(read, the steps, write), and again until no slice is left. The backward pass ends with two phases
for the coefficients' gradients. No phase leaves anything in registers for the next, so any range of
them can be launched alone, as the interpreter needs.

Buffers 0 and 1 alternate as the current term, as in csrc/cuda/recurrence.cuh.
"""

import triton
import triton.language as tl

from jacobiconv_fast.backends import gpu_heuristics

from . import arguments
from .arguments import DROPPED_PRODUCT, FILTER, FILTER_BACKWARD, PRODUCT, STACK, SUM, to_ptr
from .barrier import sync_grid
from .coefficients import Tables, backpropagate_gamma, compute_tables, reduce_partials
from .signal_io import accumulate_term, read_signal, write_signal
from .spmm import BinLimits, Step, multiply

_LINE_BYTES = tl.constexpr(gpu_heuristics.LINE_BYTES)
_SCALAR_COUNT = 58  # the arguments between the workspace and the constants


@triton.jit
def _get_region(workspace, line, dtype: tl.constexpr):
    """Offsets count cache lines, which tells the compiler that a region is aligned."""
    return (workspace + line * _LINE_BYTES).to(tl.pointer_type(dtype))


@triton.jit
def _get_buffer(csr, group, i, W: tl.constexpr):
    return group.buffers + i * (tl.maximum(csr.rows, csr.cols).to(tl.int64) + 1) * W


@triton.jit
def _clear_workspace(csr, group, max_hubs, W: tl.constexpr, SLOTS: tl.constexpr):
    """Zero the hub counters, and the row that padding gathers."""
    zero_row = tl.maximum(csr.rows, csr.cols).to(tl.int64) * W + tl.arange(0, W)
    for i in tl.static_range(2):
        tl.store(_get_buffer(csr, group, i, W) + zero_row, 0, group.rank == 0)
    first = group.rank * SLOTS
    while first < max_hubs:
        hub = first + tl.arange(0, SLOTS)
        tl.store(group.hub_counters + hub, 0, hub < max_hubs)
        first += group.size * SLOTS


@triton.jit
def _get_step(
    csr, group, table, alpha, j, K, has_channel, masks, column, valid,
    KIND: tl.constexpr, W: tl.constexpr,
):  # fmt: skip
    """Step `j`, from 0. Filters and sums descend from k = K (Clenshaw's recurrence)."""
    T: tl.constexpr = alpha.dtype
    if (KIND == FILTER) | (KIND == SUM):
        row, u_row = K - 1 - j, K - j
    else:
        row, u_row = j, j
    has_row, has_previous = j < K, j > 0
    s = tl.load(table + 3 * row, has_row, other=1).to(T)
    t = tl.load(table + 3 * row + 1, has_row, other=0).to(T)
    u = tl.load(table + 3 * u_row + 2, has_row & has_previous, other=0).to(T)
    key = 0
    if KIND == DROPPED_PRODUCT:
        s = arguments.bitcast_f64(masks.scale).to(T)
        key = tl.load(to_ptr(masks.keys, tl.uint64) + column // masks.width, valid, other=0)
    term, previous = _get_buffer(csr, group, j % 2, W), _get_buffer(csr, group, 1 - j % 2, W)
    addend = _get_buffer(csr, group, 3 - j % 2 if KIND == SUM else 2, W)
    return Step(
        term, previous, addend, s, t, u, alpha, has_previous, has_channel, key, masks.threshold
    )


@triton.jit(do_not_specialize=list(range(1, 1 + _SCALAR_COUNT)))
def recurrence(
    workspace,
    # JcCall, from `dtype` to `masks`. `gamma_max` and `masks_scale` are the bits of a float64.
    dtype: tl.int64, batch: tl.int64, channels: tl.int64, K: tl.int64, input_data: tl.int64,
    input_batch_stride: tl.int64, input_row_stride: tl.int64, input_term_stride: tl.int64,
    input_channel_stride: tl.int64, saved_data: tl.int64, saved_batch_stride: tl.int64,
    saved_row_stride: tl.int64, saved_term_stride: tl.int64, saved_channel_stride: tl.int64,
    output: tl.int64, table: tl.int64, coefficients_data: tl.int64, coefficients_dtype: tl.int64,
    coefficients_columns: tl.int64, coefficients_step_stride: tl.int64,
    coefficients_column_stride: tl.int64, gamma_data: tl.int64, gamma_dtype: tl.int64,
    gamma_columns: tl.int64, gamma_step_stride: tl.int64, gamma_column_stride: tl.int64,
    grad_coefficients: tl.int64, grad_gamma: tl.int64, gamma_is_theta: tl.int64,
    gamma_max: tl.int64, masks_keys: tl.int64, masks_width: tl.int64, masks_threshold: tl.int64,
    masks_scale: tl.int64,
    # JcCsr
    rows: tl.int32, cols: tl.int32, row_ptr: tl.int64, col_indices: tl.int64, position: tl.int64,
    row_bin_offsets: tl.int64, values: tl.int64, output_scale: tl.int64, col_scale: tl.int64,
    inv_col_scale: tl.int64, tag: tl.int64,
    # `Launch.words` in backends/triton/backend.py
    group_count: tl.int32, chunk_bits: tl.int32, hub_bits: tl.int32, max_hubs: tl.int64,
    table_lines: tl.int64, tables_offset: tl.int64, partials_offset: tl.int64,
    groups_offset: tl.int64, group_lines: tl.int64, hub_partials_offset: tl.int64,
    hub_counters_offset: tl.int64, first_phase: tl.int64, end_phase: tl.int64,
    KIND: tl.constexpr, T: tl.constexpr, W: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    phase = first_phase
    # Each phase recomputes its addresses. Kept across the loop, they would take the registers
    # that let a round's gathers be in flight together.
    while tl.condition(phase < end_phase, disable_licm=True):
        if phase > first_phase:
            sync_grid(_get_region(workspace, 0, tl.int64), phase - first_phase)
        steps = 1 if KIND >= PRODUCT else K
        row_stride = channels * (K + 1) if KIND == STACK else channels
        signal = arguments.Signal(
            input_data, dtype, input_batch_stride, input_row_stride, input_term_stride,
            input_channel_stride,
        )  # fmt: skip
        saved = arguments.Signal(
            saved_data, dtype, saved_batch_stride, saved_row_stride, saved_term_stride,
            saved_channel_stride,
        )  # fmt: skip
        out = arguments.Signal(
            output, dtype, rows * row_stride, row_stride, channels, tl.full((), 1, tl.int64)
        )
        beta = arguments.Steps(
            coefficients_data, coefficients_dtype, coefficients_columns, coefficients_step_stride,
            coefficients_column_stride, grad_coefficients,
        )  # fmt: skip
        gamma = arguments.Steps(
            gamma_data, gamma_dtype, gamma_columns, gamma_step_stride, gamma_column_stride,
            grad_gamma,
        )  # fmt: skip
        csr = arguments.Csr(
            rows, cols, row_ptr, col_indices, position, row_bin_offsets, values, output_scale, tag
        )
        masks = arguments.Masks(masks_keys, masks_width, masks_threshold, masks_scale)
        tables = Tables(
            _get_region(workspace, tables_offset, T),
            _get_region(workspace, tables_offset + table_lines, tl.float64),
            _get_region(workspace, tables_offset + 2 * table_lines, tl.float64),
            _get_region(workspace, tables_offset + 3 * table_lines, tl.float64),
            _get_region(workspace, tables_offset + 4 * table_lines, tl.float64),
        )
        partials = _get_region(workspace, partials_offset, T)
        group_size = tl.num_programs(0) // group_count
        group_index = tl.program_id(0) // group_size
        group_offset = groups_offset + group_index * group_lines
        group = arguments.ProgramGroup(
            tl.program_id(0) % group_size,
            group_size,
            _get_region(workspace, group_offset, T),
            _get_region(workspace, group_offset + hub_partials_offset, T),
            _get_region(workspace, group_offset + hub_counters_offset, tl.uint32),
        )
        width = batch * channels
        last_write_phase = tl.cdiv(width, group_count * W) * (steps + 2)

        first = ((phase - 1) // (steps + 2) * group_count + group_index) * W
        if phase == 0:
            compute_tables(
                tables, beta, gamma, gamma_is_theta, arguments.bitcast_f64(gamma_max), K, channels
            )
            _clear_workspace(csr, group, max_hubs, W, SLOTS)
        elif phase > last_write_phase:
            if KIND == FILTER_BACKWARD:
                if phase == last_write_phase + 1:
                    reduce_partials(tables, beta, gamma, partials, group_size * batch, K, channels)
                else:
                    backpropagate_gamma(tables, gamma, K, channels)
        elif first < width:
            _run_slice_phase(
                csr, group, signal, saved, out, col_scale, inv_col_scale, to_ptr(table, tl.float64),
                tables.alpha, partials, (phase - 1) % (steps + 2), first, width, channels, K, steps,
                BinLimits(chunk_bits, hub_bits), masks, KIND, W, SLOTS,
            )  # fmt: skip
        phase += 1


@triton.jit
def _run_slice_phase(
    csr, group, signal, saved, out, col_scale, inv_col_scale, table, alphas, partials, i, first,
    width, channels, K, steps, limits, masks, KIND: tl.constexpr, W: tl.constexpr,
    SLOTS: tl.constexpr,
):  # fmt: skip
    """Phase `i` of the slice that starts at column `first` of `width`."""
    USE_CLENSHAW: tl.constexpr = (KIND == FILTER) | (KIND == SUM)
    lane = tl.arange(0, W)[None, :]
    column = first + lane
    valid = column < width
    # Whole packs of 16 bytes are on or off, so that the loads can be that wide.
    PACK: tl.constexpr = 128 // alphas.dtype.element_ty.primitive_bitwidth
    has_channel = lane < tl.cdiv(tl.minimum(width - first, W).to(tl.int32), PACK) * PACK
    k = K - i if USE_CLENSHAW else i - 1
    alpha = tl.load(alphas + k * channels + column % channels, valid & (k >= 0) & (k <= K), other=1)
    x, total = _get_buffer(csr, group, 2, W), _get_buffer(csr, group, 3, W)

    if i == 0:
        read_signal(
            csr, group, signal, K if KIND == SUM else 0, col_scale, column, valid, channels, alpha,
            group.buffers, x if KIND == FILTER else None, W, SLOTS,
        )  # fmt: skip
        if KIND == FILTER_BACKWARD:
            read_signal(
                csr, group, saved, 0, inv_col_scale, column, valid, channels, 1, x, None, W, SLOTS
            )
    if KIND == SUM:  # noqa: SIM102
        if i < K:  # The next step's addend, while this step uses the other buffer.
            target = _get_buffer(csr, group, 3 - i % 2, W)
            read_signal(
                csr, group, signal, K - 1 - i, col_scale, column, valid, channels, 1, target, None,
                W, SLOTS,
            )  # fmt: skip
    if i > 0:
        j = i - 1
        step = _get_step(csr, group, table, alpha, j, K, has_channel, masks, column, valid, KIND, W)
        if KIND == FILTER_BACKWARD:
            dots = accumulate_term(csr, group, step, x, total, j < K, W, SLOTS)
            tl.store(partials + (j * group.size + group.rank) * width + column, dots, valid)
        if KIND == STACK or j == steps:
            write_signal(
                csr, group, out, j if KIND == STACK else 0, inv_col_scale, column, valid, channels,
                alpha, step.term, total if KIND == FILTER_BACKWARD else None, K > 0, W, SLOTS,
            )  # fmt: skip
        if j < steps:
            multiply(csr, group, step, limits, KIND, W, SLOTS)
