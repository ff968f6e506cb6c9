"""Reads a text or Parquet table as a `DataFrame`, and finds its columns by name."""

import re
import warnings
from collections.abc import Collection, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pandas as pd

from jacobiconv_fast.data.compression import get_format_suffix, report_decoding_errors
from jacobiconv_fast.data.dialect import Dialect, is_number


def is_parquet(path: Path) -> bool:
    return get_format_suffix(path) in (".parquet", ".pq")


def read_parquet(path: Path) -> pd.DataFrame:
    """The table, with a named index as its first column. Integers with nulls stay integers."""
    if find_spec("pyarrow") is None:
        raise ImportError(f"reading {path} needs pyarrow: pip install 'jacobiconv-fast[parquet]'")
    try:
        frame = pd.read_parquet(path, engine="pyarrow", dtype_backend="numpy_nullable")
        has_ids = any(frame.index.names) or frame.index.dtype.kind not in "iu"
        frame = frame.reset_index(drop=not has_ids)
    except (ValueError, OSError) as error:
        raise ValueError(f"{path} is not a readable Parquet file ({error})") from error
    return frame.rename(columns=lambda name: str(name).strip())


def get_csv_options(dialect: Dialect) -> dict[str, Any]:
    """The keywords of `read_csv` that number the columns, and take no text for a missing value."""
    return {
        "sep": dialect.separator,
        "header": None,
        "names": range(len(dialect.rows[0])),
        "skipinitialspace": dialect.is_padded,  # It slows parsing by 40%.
        "keep_default_na": False,
    }


def read_text(
    path: Path, dialect: Dialect, has_header: bool, text_columns: Collection[int]
) -> pd.DataFrame:
    """The rows as text, except that a column of numbers outside `text_columns` may be parsed."""
    numeric_columns, word_columns = [], []
    for index, values in enumerate(zip(*dialect.rows[has_header:], strict=True)):
        if not all(map(is_number, filter(None, values))):
            word_columns += [] if values[0].lower() in ("true", "false") else [index]
        elif index not in text_columns and dialect.separator != ";":  # There 1.234 may be 1234.
            numeric_columns.append(index)
    # pandas reads text several times faster if it infers the dtype. The inference is by chunk, so
    # a column of another dtype has had some values parsed as numbers.
    frame = _read_csv(path, dialect, has_header, numeric_columns, word_columns)
    if all(frame[index].dtype == "str" for index in word_columns):
        return frame
    return _read_csv(path, dialect, has_header, numeric_columns, [])


def _read_csv(
    path: Path,
    dialect: Dialect,
    has_header: bool,
    numeric_columns: list[int],
    word_columns: list[int],
) -> pd.DataFrame:
    options = get_csv_options(dialect)
    text_columns = set(options["names"]).difference(numeric_columns, word_columns)
    try:
        with report_decoding_errors(path), warnings.catch_warnings():
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)
            return pd.read_csv(
                path,
                skiprows=dialect.skipped_line_count + has_header,
                dtype=dict.fromkeys(text_columns, str) or None,
                na_values={index: [""] for index in numeric_columns},
                encoding="utf-8-sig",
                **options,
            )
    except pd.errors.ParserError as error:
        raise ValueError(
            f"{path} is not a table ({str(error).strip()}); put quotes around a value that"
            " contains the separator"
        ) from None


def convert_to_text(column: pd.Series) -> pd.Series:
    """Stripped text, in which a missing value is empty."""
    return column.astype(str).fillna("").str.strip()


def normalize_name(name: str) -> str:
    """`name` without case, spaces and punctuation, so that "New ID" equals "new_id"."""
    return re.sub(r"[\W_]", "", name.casefold()) or name


def find_column(names: Sequence[str], name: str, path: Path, purpose: str) -> int:
    """The index of `name`, or else of the only name that equals it once normalized."""
    matches = [index for index, other in enumerate(names) if other == name] or [
        index for index, other in enumerate(names) if normalize_name(other) == normalize_name(name)
    ]
    if len(matches) == 1:
        return matches[0]
    problem = f"{len(matches)} columns named" if matches else "no column"
    raise ValueError(
        f"{path} has {problem} {name!r} ({purpose}); its columns are {format_names(names)}"
    )


def format_names(names: Sequence[str], limit: int = 20) -> str:
    return ", ".join(map(repr, names[:limit])) + (", ..." if len(names) > limit else "")
