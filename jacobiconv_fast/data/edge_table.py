"""Reads a table with a row for each edge: CSV, TSV, Parquet, or an edge list such as SNAP's."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch_geometric.data import Data

from jacobiconv_fast.data import edge_columns, integer_edges, tables
from jacobiconv_fast.data.dialect import COMMENT, Dialect, infer_dialect, is_number
from jacobiconv_fast.data.edge_columns import EdgeColumns
from jacobiconv_fast.data.ids import Ids, create_unknown_id_error, find_ids, is_text, parse_ids
from jacobiconv_fast.data.progress import ProgressCallback
from jacobiconv_fast.data.values import Column, parse_numbers

_MIN_UNIX_TIME = 10**8  # in 1973
_MIN_TIME_SPAN = 10**6


class _Table(NamedTuple):
    path: Path
    names: list[str]
    columns: EdgeColumns
    blocks: list[pd.DataFrame]  # consecutive rows, with the columns numbered from 0
    separator: str | None = None
    has_header: bool = True

    def join_column(self, index: int) -> pd.Series:
        return pd.concat([block[index] for block in self.blocks], ignore_index=True)

    def locate(self, row: int) -> str:
        return f"edge {row + 1:,} of {self.path}"


def read_edge_table(path: Path, node_ids: Ids | None, on_progress: ProgressCallback) -> Data:
    """The edges between `node_ids`, or by default between the sorted ids that they mention."""
    if tables.is_parquet(path):
        frame = tables.read_parquet(path)
        names, frame.columns = list(frame.columns), range(frame.shape[1])
        table = _Table(path, names, edge_columns.select_columns(names, path), [frame])
    else:
        table = _read_text_table(path, node_ids, on_progress)
    if not sum(map(len, table.blocks)):
        raise ValueError(f"{path} has no edges")
    ends = [[block[index] for index in table.columns[:2]] for block in table.blocks]
    is_integer = all(ids.dtype.kind == "i" and not ids.hasnans for pair in ends for ids in pair)
    is_edge = None
    if is_integer and (node_ids is None or not is_text(node_ids)):
        blocks = [(source.to_numpy(np.int64), target.to_numpy(np.int64)) for source, target in ends]
        edge_index, node_ids = integer_edges.number_edges(blocks, node_ids)
        if edge_index.min() < 0:
            is_unknown = edge_index.T < 0
            location = table.locate(int(is_unknown.argmax()) // 2)
            raise create_unknown_id_error(location, np.concatenate(blocks, axis=1).T[is_unknown])
    elif node_ids is not None and (found := _find_exact_ids(table, node_ids)) is not None:
        edge_index = found
    else:
        edge_index, node_ids, is_edge = _number_text_edges(table, node_ids)
    data = Data(edge_index=torch.from_numpy(edge_index), num_nodes=len(node_ids), node_ids=node_ids)
    if (weight := _parse_weights(table, is_edge)) is not None:
        data.edge_weight = torch.from_numpy(weight)
    return data


def _read_text_table(path: Path, node_ids: Ids | None, on_progress: ProgressCallback) -> _Table:
    dialect = infer_dialect(path)
    first_row = dialect.rows[0]
    if len(first_row) < 2:
        raise ValueError(
            f"{path} has one column, starting with {first_row[0]!r}; an edge needs two, separated"
            " by a comma, a semicolon, a tab or spaces"
        )
    has_header = _has_header(path, dialect, node_ids)
    names = first_row if has_header else dialect.comment_header or []
    is_named = has_header or edge_columns.names_endpoints(names)
    if not is_named:
        is_used = [
            any(row[i] not in ("", "{}") for row in dialect.rows) for i in range(len(first_row))
        ]
        names = ["source", "target", "weight", *(f"column {i + 1}" for i in range(3, len(is_used)))]
        names = [
            name * (i < 2 or used)
            for i, (name, used) in enumerate(zip(names, is_used, strict=False))
        ]
    columns = edge_columns.select_columns(names, path)
    if has_header:
        for row in dialect.rows[1:]:
            if any(value and not name for name, value in zip(names[1:], row[1:], strict=True)):
                raise ValueError(f"{path} has more values than names in {tables.format_names(row)}")
    blocks, ends = None, (columns.source, columns.target)
    if all(row[index].lstrip("-").isdigit() for row in dialect.rows[1:] for index in ends):
        blocks = integer_edges.read_blocks(path, dialect, has_header, ends, on_progress)
    if blocks is None:
        on_progress(None)
        blocks = [tables.read_text(path, dialect, has_header, ends)]
    return _Table(path, names, columns, blocks, dialect.separator, is_named)


def _has_header(path: Path, dialect: Dialect, node_ids: Ids | None) -> bool:
    first_row, *rows = dialect.rows
    other_ids = [value for row in rows for value in row[:2] if value]
    if node_ids is not None:
        is_known = is_text(node_ids) and any(value in node_ids for value in first_row[:2])
    else:
        is_known = any(value in other_ids for value in first_row[:2])
    try:
        return edge_columns.is_header(first_row, other_ids, is_known, path)
    except ValueError:
        # The row is an edge if one of its ids recurs below the rows of `dialect`.
        if node_ids is None:
            others = tables.read_text(path, dialect, True, (0, 1))[[0, 1]]
            if others.isin(first_row[:2]).any(axis=None):
                return False
        raise


def _find_exact_ids(table: _Table, node_ids: Ids) -> NDArray[np.int64] | None:
    """`edge_index`, if each id is text that is written exactly as one of `node_ids`."""
    columns = [table.join_column(index) for index in table.columns[:2]]
    if not (is_text(node_ids) and all(column.dtype == "str" for column in columns)):
        return None
    known, edge_index = pd.Series(node_ids, dtype="str"), np.empty((2, len(columns[0])), np.int64)

    def number_column(column: pd.Series, out: NDArray[np.int64]) -> bool:
        """Codes follow first occurrence, so those of `known` are their indices."""
        codes, distinct = pd.factorize(
            pd.concat([known, column], ignore_index=True), use_na_sentinel=False
        )
        out[:] = codes[len(known) :]
        return len(distinct) == len(known)

    with ThreadPoolExecutor(2) as pool:
        return edge_index if all(pool.map(number_column, columns, edge_index)) else None


def _number_text_edges(
    table: _Table, node_ids: Ids | None
) -> tuple[NDArray[np.int64], Ids, NDArray[np.bool_] | None]:
    """`edge_index`, the ids, and which rows are edges, if there are blank rows or comments."""
    with ThreadPoolExecutor(2) as pool:
        columns = map(table.join_column, table.columns[:2])
        pairs = list(pool.map(lambda ids: pd.factorize(ids, use_na_sentinel=False), columns))
    (source, source_ids), (target, target_ids) = pairs
    parts = [pd.Series(source_ids), pd.Series(target_ids)]
    if source_ids.dtype != target_ids.dtype:  # A common dtype could round them.
        parts = [tables.convert_to_text(part) for part in parts]
    distinct = pd.concat(parts, ignore_index=True)
    codes = np.stack([source, target + len(source_ids)])
    text = tables.convert_to_text(distinct)
    is_empty, is_edge = np.asarray(text == "", bool), None
    is_comment = np.asarray(text.str.match(COMMENT), bool) & (table.separator is not None)
    if is_empty.any() or is_comment.any():
        is_edge = ~(is_empty[codes].all(0) | is_comment[codes[0]])
        if not is_edge.any():
            raise ValueError(f"{table.path} has no edges")
        used, codes = np.unique(codes[:, is_edge], return_inverse=True)
        distinct = distinct.iloc[used]

    def locate(index: int) -> str:
        return table.locate(int((codes == index).any(0).argmax()))

    name = " or ".join(table.names[index] for index in table.columns[:2])
    ids = parse_ids(Column(name, distinct, locate), node_ids is not None and is_text(node_ids))
    if node_ids is None:
        node_ids = pd.Index(ids).unique().sort_values().to_numpy(ids.dtype)
        _check_stray_ids(table, node_ids)
    indices = find_ids(node_ids, ids)
    edge_index = indices[codes]
    if indices.min() < 0:
        is_unknown = edge_index.T < 0
        location = table.locate(int(is_unknown.argmax()) // 2)
        raise create_unknown_id_error(location, ids[codes.T[is_unknown]])
    return edge_index, node_ids, is_edge


def _check_stray_ids(table: _Table, node_ids: Ids) -> None:
    """With no node table to check against, detect a second header, a total or a missing value."""
    if not is_text(node_ids):
        return
    names = [table.names[index] for index in table.columns[:2]]
    if all(name in node_ids for name in names):
        raise ValueError(f"{table.path} has its header {tables.format_names(names)} in two rows")
    words = []
    for node_id in node_ids:
        words += [] if is_number(node_id) else [node_id]
        if len(words) > 2:
            return
    if 0 < 2 * len(words) < len(node_ids):
        warnings.warn(
            f"all ids in {table.path} are numbers except {tables.format_names(words)}, which"
            " became nodes too; remove any row that is not an edge",
            stacklevel=2,
        )


def _parse_weights(table: _Table, is_edge: NDArray[np.bool_] | None) -> NDArray[np.float32] | None:
    if (index := table.columns.weight) is None:
        return None
    values = table.join_column(index)
    values = values if is_edge is None else values[is_edge]
    column = Column(table.names[index], values, table.locate, table.separator)
    weight = parse_numbers(column, "" if table.has_header else ", or name the columns in a header")
    if (is_invalid := ~(np.abs(weight) <= np.finfo(np.float32).max)).any():
        raise column.create_error(is_invalid, "but each edge needs a weight that float32 can hold")
    if not table.has_header and _resembles_times(weight):
        warnings.warn(
            f"ignored column 3 of {table.path}, which looks like timestamps; to read it, add a"
            " header with the names source, target and weight",
            stacklevel=2,
        )
        return None
    return weight.astype(np.float32)


def _resembles_times(values: NDArray[np.float64]) -> bool:
    """As in SNAP's temporal networks: Unix times, or sorted seconds since the first edge."""
    is_sorted_span = values[-1] - values[0] >= _MIN_TIME_SPAN and (np.diff(values) >= 0).all()
    return bool(is_sorted_span or values.min() >= _MIN_UNIX_TIME)
