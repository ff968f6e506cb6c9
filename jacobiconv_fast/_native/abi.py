"""The schema of the native libraries' records and functions, and the loader that checks it.

The libraries have a plain C interface and no PyTorch symbols. tests/native/test_abi.py compares
each record with its C structure, and with the Triton kernel's arguments.
"""

import ctypes
import struct
import sys
import zlib
from itertools import pairwise
from pathlib import Path

import torch

FILTER, FILTER_BACKWARD, STACK, SUM, PRODUCT, DROPPED_PRODUCT = range(6)  # `JcKind`
JACOBI, RECURRENCE, FAVARD = range(3)  # `JcFamily`
DTYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3}  # `JcDtype`
MAX_CANDIDATES = 8  # the graphs that one `JcScan` compares an edge list with

LIBRARY_DIRECTORY = Path(__file__).parents[1]
LIBRARY_SUFFIX = ".dylib" if sys.platform == "darwin" else ".so"
RECORDS: dict[str, "Record"] = {}


class Record:
    """A C structure of eight-byte fields. A `ctypes.Structure` would cost as much as a kernel."""

    def __init__(self, name: str, *fields: str) -> None:
        """Each of `fields` lists names. One that ends in `:d` is a double."""
        typed = [field.partition(":") for field in " ".join(fields).split()]
        self.fields = [field for field, _, _ in typed]
        packer = struct.Struct("".join(code or "q" for _, _, code in typed))
        self.pack, self.unpack, RECORDS[name] = packer.pack, packer.unpack, self

    def split_at(self, *fields: str) -> struct.Struct:
        """The same record as byte strings that alternate with the addresses `fields`."""
        bounds = pairwise([-1, *map(self.fields.index, fields), len(self.fields)])
        return struct.Struct("Q".join(f"{8 * (end - start - 1)}s" for start, end in bounds))


def _nest(fields: str, *members: str) -> str:
    return " ".join(f"{member}.{field}" for member in members for field in fields.split())


_MASK_FIELDS = "keys width threshold scale:d"
MASKS, _MASKS = Record("JcMasks", _MASK_FIELDS), _nest(_MASK_FIELDS, "masks")
_STEPS = "data dtype columns step_stride column_stride"
_SIGNAL = "data batch_stride row_stride term_stride channel_stride"
CALL = Record(
    "JcCall",
    "kind dtype batch channels K",
    _nest(_SIGNAL, "input", "saved"),
    "output table",
    _nest(_STEPS, "coefficients", "gamma"),
    f"grad_coefficients grad_gamma gamma_is_theta gamma_max:d {_MASKS} change rectify",
)
DROPOUT = Record("JcDropout", "dtype rows groups input output", _MASKS)
FEATURES = Record("JcFeatures", "dtype rows cols block_rows capacity ranges offsets values")
LINEAR = Record("JcLinear", "channels entry_count scale:d signal weight bias")
EXPANSION = Record(
    "JcExpansion",
    "family K channels is_shared",
    _nest(_STEPS, *(f"inputs[{i}]" for i in range(5))),
    "gamma_is_theta gamma_max:d table mixed scratch",
    *(f"grads[{i}]" for i in range(5)),
)
LANCZOS = Record(
    "JcLanczos", "dtype channels K alpha input output terms factors grad_alpha scratch"
)
DIRECT_LAYOUT = Record("JcDirectLayout", "dtype rows cols entry_count row_ptr col_indices values")
ITERATION = Record(
    "JcIteration",
    "dtype channels K",
    _nest(_SIGNAL, "input", "fixed"),
    "output alpha:d restart:d low:d high:d",
)
_BLOCK_WEIGHT = "data block_stride out_stride in_stride"
Record("JcBlockWeight", _BLOCK_WEIGHT)
BLOCK_LINEAR = Record(
    "JcBlockLinear",
    "dtype rows blocks in_channels out_channels rectify",
    f"{_nest(_SIGNAL, 'input')} {_nest(_BLOCK_WEIGHT, 'weight')} bias addend output",
    f"{_nest(_SIGNAL, 'grad_output')} grad_input {_nest(_BLOCK_WEIGHT, 'grad_weight')}",
)
COMPARISON = Record(
    "JcComparison", "snapshot snapshot_itemsize tensor tensor_itemsize stride count"
)
WEIGHTED_ENTRIES = Record(
    "JcWeightedEntries",
    "degree_nodes opposite_nodes entry_count node_count normalization weights dtype weight_count",
)
_SCALES = "output_scale col_scale inv_col_scale"
CPU_LAYOUT = Record(
    "JcLayout",
    "rows cols long_row_count block_count slot_count level_count node position strip_ptr",
    f"block_ptr col_indices level_ptr pair_cols values {_SCALES}",
)
CSR = Record(
    "JcCsr", f"rows cols row_ptr col_indices position row_bin_offsets values {_SCALES} tag"
)
PROBLEM = Record("JcProblem", "kind itemsize batch channels K rows cols entries")
PLAN = Record("JcPlan", "shared vector lanes chunk threads blocks")
CLUSTER_REQUEST = Record(
    "JcClusterRequest",
    f"block_count threads chunk max_warp_quads node_count entry_count rows cols {_SCALES}",
)
LAYOUT_REQUEST = Record(
    "JcLayoutRequest",
    "rows cols entry_count slot_count may_use_windows max_distance max_window_quads window_size",
    "entry_rows entry_cols col_indices row_ptr position row_bin_offsets node slot scratch",
    "scratch_words dtype entry_values entry_values_dtype entry_values_stride input_row_scale",
    f"input_col_scale values {_SCALES}",
)
SCAN = Record(
    "JcScan",
    "edge_count target_count source_count index_bytes",
    _nest("data stride", "source", "target"),
    "weight weight_dtype weight_stride weight_copy values adds_loops drops_loops",
    "keeps_loop_weights normalization counts_sources sources targets scale scratch",
    "candidate_count comparable_mask",
    _nest("sources targets weight", *(f"candidates[{i}]" for i in range(MAX_CANDIDATES))),
)
SCAN_RESULT = Record(
    "JcScanResult",
    "is_valid equal_index same_edges_index dropped_count has_values has_source_only_nodes",
    "is_symmetric",
)
LOOP_REMOVAL = Record(
    "JcLoopRemoval",
    "edge_count entry_count sources targets values kept_sources kept_targets kept_indices",
    "kept_values scratch scratch_words",
)

# A letter for each argument: p for a pointer, q for int64 and i for int. `jc_cpu_compare_bits`,
# `jc_cpu_run` and `jc_cpu_run_lanczos` are not listed: their callers check the status.
SIGNATURES = {
    "cpu": """
        build_direct_layout:ppppqpp run_direct:ppq iterate:ppq run_block_linear:p
        sort_rows:ppqpq scatter_indices:pppqp order_communities:ppqqp count_cache_misses:pp
        merge_column_pairs:pppqppp scatter_values:ppqpqqp permute_scales:pppqp sddmm:ppqqppqp
        convert_indices:pqqqqqpp remove_self_loops:ppqqppp compute_degree_scale:ppqqqqpp
        normalize:ppp dropout:p dropped_product:ppp compress_features:pppppqp
        sample_density:pqqp multiply_features:ppq expand_basis:pp
        normalize_backward:pppp gather_values:pqpqqqp run_with_gradients:ppppqqpq
        dropped_pagerank:pppqpqq""",
    "cuda": """
        init_device:ip create_launch:ipppp run:ippppp dropout:ipp count_clusters:ip
        build_cluster_layout:ippp create_cluster_launch:ipppp run_cluster:ippppp scan_edges:ippp
        remove_loops:ipp build_layout:ipp expand_basis:ipp""",
}
_ARGUMENT_TYPES = {"p": ctypes.c_void_p, "q": ctypes.c_int64, "i": ctypes.c_int}
# `kAbiHash` in csrc/abi.h must equal this.
ABI_HASH = zlib.crc32(repr([SIGNATURES, [r.fields for r in RECORDS.values()]]).encode()) >> 1


def load_library(name: str) -> ctypes.CDLL:
    """Open `libjacobiconv_<name>`, unless it was built from another version of this schema."""
    try:
        library = ctypes.CDLL(str(LIBRARY_DIRECTORY / f"libjacobiconv_{name}{LIBRARY_SUFFIX}"))
        if hasattr(library, "jc_get_abi_hash") and library.jc_get_abi_hash() == ABI_HASH:
            return library
        cause = "were built from another version"
    except OSError as error:
        cause = f"failed to load ({error})"
    raise ImportError(
        f"the {name} kernels {cause}. Build them by running"
        " `pip install --force-reinstall --no-deps .` in the jacobiconv-fast source directory"
    )


def declare_functions(library: ctypes.CDLL, backend: str, check_status: object) -> None:
    """Set the argument types of the functions of `backend`, and the check of their results."""
    for name, codes in (signature.split(":") for signature in SIGNATURES[backend].split()):
        function = getattr(library, f"jc_{backend}_{name}")
        function.argtypes, function.errcheck = [*map(_ARGUMENT_TYPES.get, codes)], check_status


def get_address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
