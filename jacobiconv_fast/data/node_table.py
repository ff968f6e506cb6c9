"""Reads a table with a row for each node: its id, target, features and split."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch_geometric.data import Data

from jacobiconv_fast.data import tables
from jacobiconv_fast.data.attributes import MASKS
from jacobiconv_fast.data.dialect import Dialect, infer_dialect, is_number
from jacobiconv_fast.data.encoding import encode_features, encode_targets, fit_encoding
from jacobiconv_fast.data.ids import Ids, parse_ids
from jacobiconv_fast.data.values import Column, parse_numbers

ColumnNames = str | Sequence[str] | None

_SPLIT_PARTS = (("train", "training"), ("val", "valid", "validation", "dev"), ("test", "testing"))
_ID_NAMES = ("id", "node", "nodeid")


class _Table:
    """The names of the columns, which select the columns to parse, and then the rows."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._dialect: Dialect | None = None
        if tables.is_parquet(path):
            self._frame = tables.read_parquet(path)
            self.names: list[str] = list(self._frame.columns)
        else:
            self._dialect = infer_dialect(path)
            self.names, self._has_header = _read_header(self._dialect)

    def find_columns(self, names: ColumnNames, purpose: str) -> list[int]:
        """A string is one column's name, or several names with commas between them."""
        if isinstance(names, str):
            names = [names] if names in self.names else [n.strip() for n in names.split(",") if n]
        return [tables.find_column(self.names, name, self.path, purpose) for name in names or ()]

    def read_rows(self, text_columns: Sequence[int]) -> None:
        """Read all but the blank rows. Numbers in `text_columns` keep their spelling."""
        if (dialect := self._dialect) is not None:
            frame = tables.read_text(self.path, dialect, self._has_header, text_columns)
            rows = frame.index
            for index in frame.columns:
                rows = rows[tables.convert_to_text(frame[index].loc[rows]) == ""]
            self._frame = frame.drop(rows) if len(rows) else frame
        if not len(self._frame):
            raise ValueError(f"{self.path} has no nodes")

    def get_column(self, index: int, ids: Ids | None = None) -> Column:
        def locate(row: int) -> str:
            node = f"data row {row + 1:,}" if ids is None else f"node {ids.item(row)!r}"
            return f"{node} of {self.path}"

        name, values = self.names[index], self._frame.iloc[:, index]
        if values.dtype == object and not all(map(pd.api.types.is_scalar, values)):
            raise ValueError(
                f"column {name!r} of {self.path} holds lists; give each number its own column, or"
                " omit it with --features"
            )
        return Column(name, values, locate, self._dialect and self._dialect.separator)


def read_node_table(
    path: Path,
    id: str | None,
    target: ColumnNames,
    features: ColumnNames,
    schema: Mapping[str, Any] | None,
) -> Data:
    """The nodes in the table's order. A `schema` from training selects and encodes the features."""
    table = _Table(path)
    encodings = None if schema is None else schema.get("features")
    id_index = _find_id_column(table, id, schema)
    targets = [] if encodings is not None else table.find_columns(target, "--target")
    selected = table.find_columns(features, "--features")
    if encodings is not None:
        trained = table.find_columns([e["name"] for e in encodings], "a feature of the model")
        if features is not None and not set(trained) <= set(selected):
            names = tables.format_names([encoding["name"] for encoding in encodings])
            raise ValueError(f"the model needs the features {names}; remove --features")
        selected = trained
    if id_index in targets:
        raise ValueError(
            f"--target {table.names[id_index]!r} is the id column; set --id to another"
        )
    if leaked := set(targets) & set(selected):
        raise ValueError(f"column {table.names[min(leaked)]!r} is in both --target and --features")
    categorical = [i for i, e in zip(selected, encodings or (), strict=False) if "categories" in e]
    table.read_rows([id_index, *targets, *categorical])

    ids = _read_ids(table.get_column(id_index))
    data = Data(num_nodes=len(ids), node_ids=ids)
    if encodings is None:
        others = sorted(set(range(len(table.names))) - {id_index, *targets, *selected})
        named = [index for index in others if _check_name(table, index)]
        for index in named:
            masks = _read_masks(table, index, ids)
            data.update(masks)
            selected += [index] if features is None and not masks else []
        table.find_columns([table.names[index] for index in selected], "names must be unique")
        pairs = [(index, fit_encoding(table.get_column(index, ids))) for index in selected]
        selected, encodings = [i for i, e in pairs if e], [e for _, e in pairs if e]
        schema = {"id": table.names[id_index], "features": encodings}
        if targets:
            data.y, class_names = encode_targets([table.get_column(i, ids) for i in targets])
            schema["target_names"] = [table.names[index] for index in targets]
            schema |= {} if class_names is None else {"class_names": class_names}
    if selected:
        data.x = encode_features([table.get_column(index, ids) for index in selected], encodings)
    data.schema = dict(schema or {})
    return data


def _read_header(dialect: Dialect) -> tuple[list[str], bool]:
    """The names, and whether they are the first row. Unnamed columns are numbered from 1."""
    first_row, *rows = dialect.rows
    numbers = [str(index) for index in range(len(first_row) + 1)]
    is_default_header = len(first_row) > 2 and first_row == numbers[:-1]  # of a `DataFrame`
    names_numbers = any(
        name and not is_number(name) and any(values) and all(map(is_number, filter(None, values)))
        for name, *values in zip(first_row, *rows, strict=True)
    )
    if is_default_header or names_numbers or not is_number(first_row[0]):
        return first_row, True
    return dialect.comment_header or numbers[1:], False


def _find_id_column(table: _Table, name: str | None, schema: Mapping[str, Any] | None) -> int:
    if name is not None:
        return table.find_columns([name], "--id")[0]
    if schema is not None and "id" in schema:
        return table.find_columns([schema["id"]], "the id in training; set --id")[0]
    if not table.names[0]:
        for other in (n for n in table.names if tables.normalize_name(n) in _ID_NAMES):
            raise ValueError(
                f"the first column of {table.path} has no name, and may only count the rows; set"
                f" --id {other}, or --id '' if it holds the ids"
            )
    return 0


def _read_ids(column: Column) -> Ids:
    ids = parse_ids(column)
    if (is_duplicate := pd.Index(ids).duplicated()).any():
        raise column.create_error(
            is_duplicate, "a duplicate id; remove the row, or set --id to the column of the ids"
        )
    return ids


def _check_name(table: _Table, index: int) -> bool:
    """Whether a column has a name. Only an empty column, or the index from pandas, may lack one."""
    if table.names[index] or index == 0:
        return bool(table.names[index])
    column = table.get_column(index)
    if (has_value := np.asarray(tables.convert_to_text(column.values) != "", bool)).any():
        raise ValueError(
            f"column {index + 1} of {table.path} has no name, but has a value in"
            f" {column.locate(int(has_value.argmax()))}; keep one row of names above the data, and"
            " put quotes around a value that contains the separator"
        )
    return False


def _read_masks(table: _Table, index: int, ids: Ids) -> dict[str, Tensor]:
    """The masks in a column named like one, or in a column "split" of train, val and test."""
    name = tables.normalize_name(table.names[index])
    for key in (key for key in MASKS if tables.normalize_name(key) == name):
        return {key: torch.from_numpy(np.nan_to_num(parse_numbers(table.get_column(index, ids))))}
    if name != "split":
        return {}
    column = table.get_column(index, ids)
    text = tables.convert_to_text(column.values).str.lower()
    masks = np.stack([text.isin(words) for words in _SPLIT_PARTS])
    if not masks[0].any():
        return {}
    if (is_invalid := ~masks.any(0) & np.asarray(text != "", bool)).any():
        raise column.create_error(is_invalid, "which must be train, val, test or empty")
    return {key: torch.from_numpy(mask) for key, mask in zip(MASKS, masks, strict=True)}
