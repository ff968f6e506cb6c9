"""Encodes the columns of a node table as `x` and `y`.

An encoding is a JSON object, which a saved model keeps. It has the column's `name`, and either its
`categories`, or the `fill` for a missing number and whether a second column marks those.
"""

import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from jacobiconv_fast.data.tables import convert_to_text
from jacobiconv_fast.data.values import MISSING_WORDS, Column, is_numeric, match_text, parse_numbers

Encoding = dict[str, Any]

MAX_CATEGORIES = 1000  # of one column
_FEW_CATEGORIES = 32  # Up to this many are kept even if they occur once.
_MAX_DENSE_WIDTH = 32  # columns of a dense x for each column of the table
_FEATURES_HINT = ", or omit the column with --features"


def fit_encoding(column: Column) -> Encoding | None:
    """The encoding of a feature, or None with a warning if it has nothing to learn from."""
    if is_numeric(column):
        numbers = parse_numbers(column, _FEATURES_HINT)
        if not (is_missing := np.isnan(numbers)).all():
            fill = float(np.median(numbers[~is_missing]))
            return {"name": column.name, "fill": fill, "marks_missing": bool(is_missing.any())}
        reason = "it is empty"
    else:
        counts = _convert_to_categories(column).value_counts().drop("", errors="ignore")
        if len(counts) > _FEW_CATEGORIES:
            counts = counts[counts > 1].sort_index().nlargest(MAX_CATEGORIES)
        if len(counts):
            _warn_of_similar_names(column, counts.index)
            return {"name": column.name, "categories": sorted(counts.index)}
        reason = "it is text in which no value occurs twice"
    warnings.warn(f"column {column.name!r} is not used as a feature: {reason}", stacklevel=2)
    return None


def encode_features(columns: Sequence[Column], encodings: Sequence[Encoding]) -> Tensor:
    """`x`, which is sparse if it has many categories. An unseen category is a row of zeros."""
    node_count = len(columns[0].values)
    parts: list[tuple[Any, NDArray[Any]]] = []  # Each row's column in x, and its value there.
    width, needs_float64 = 0, False
    for column, encoding in zip(columns, encodings, strict=True):
        if "categories" in encoding:
            codes = pd.Index(encoding["categories"]).get_indexer(_convert_to_categories(column))
            parts.append((width + codes.clip(0), codes >= 0))
            width += len(encoding["categories"])
            continue
        numbers = parse_numbers(column)
        is_missing = np.isnan(numbers)
        numbers = np.where(is_missing, encoding["fill"], numbers)
        needs_float64 = needs_float64 or _needs_float64(numbers)
        for values in (numbers, is_missing)[: 1 + encoding["marks_missing"]]:
            parts.append((width, values))
            width += 1
    dtype, rows = np.float64 if needs_float64 else np.float32, np.arange(node_count)
    if width <= _MAX_DENSE_WIDTH * len(columns):
        x = np.zeros((node_count, width), dtype)
        for indices, values in parts:
            x[rows, indices] = values
        return torch.from_numpy(x)
    index = np.hstack([np.stack(np.broadcast_arrays(rows, i))[:, v != 0] for i, v in parts])
    nonzeros = np.concatenate([values[values != 0] for _, values in parts]).astype(dtype)
    arguments = torch.from_numpy(index), torch.from_numpy(nonzeros), (node_count, width)
    return torch.sparse_coo_tensor(*arguments, check_invariants=False).coalesce()


def encode_targets(columns: Sequence[Column]) -> tuple[Tensor, list[Any] | None]:
    """`y`, and the names of its classes if they are not its values."""
    if len(columns) > 1:
        hint = "; several --target columns must all be numbers or Booleans"
        return torch.from_numpy(np.stack([parse_numbers(c, hint) for c in columns], 1)), None
    (column,) = columns
    text = _convert_to_categories(column)
    if is_numeric(column):
        numbers = parse_numbers(column)
        is_known = ~np.isnan(numbers)
        if not is_known.any():
            raise ValueError(f"the --target column {column.name!r} is empty")
        if match_text(text.str.lower(), "true|false")[is_known].all():
            spellings = dict(zip(numbers[is_known][::-1], text[is_known][::-1], strict=True))
            names = [spellings.get(0.0, "False"), spellings.get(1.0, "True")]
            return torch.from_numpy(np.where(is_known, numbers, -1).astype(np.int64)), names
        # A code such as 007, or one that float64 would round, is a name.
        if not match_text(text, "0[0-9]+|[0-9]{16,}").any():
            return _encode_numeric_target(numbers)
        text = text.where(is_known, "")
    elif (text == "NA").any():
        message = f"'NA' in column {column.name!r} is a class; leave unlabelled nodes empty"
        warnings.warn(message, stacklevel=2)
    codes, classes = pd.factorize(text.mask(text.str.lower().isin(MISSING_WORDS)), sort=True)
    _warn_of_similar_names(column, classes)
    return torch.from_numpy(codes.astype(np.int64)), list(classes)


def _encode_numeric_target(numbers: NDArray[np.float64]) -> tuple[Tensor, list[Any] | None]:
    """The numbers as they are, except for the classes -1 and 1, since -1 would be unlabelled."""
    is_known = ~np.isnan(numbers)
    if np.unique(numbers[is_known]).tolist() == [-1, 1]:
        return torch.from_numpy(np.where(is_known, numbers > 0, -1).astype(np.int64)), [-1, 1]
    is_index = ((numbers >= 0) & (numbers < 2**53) & (numbers == numbers.round())).all()
    return torch.from_numpy(numbers.astype(np.int64 if is_index else np.float64)), None


def _convert_to_categories(column: Column) -> pd.Series:
    """As text in one Unicode form. In a Parquet file, the category "1" may be the float 1.0."""
    text = convert_to_text(column.values)
    if column.values.dtype.kind == "f":
        return text.str.removesuffix(".0")
    return text if text.str.isascii().all() else text.str.normalize("NFC")


def _warn_of_similar_names(column: Column, names: Iterable[str]) -> None:
    """Warn of the first two that differ only in case, spaces, letter forms or a final period."""
    seen: dict[str, str] = {}
    for name in names:
        key = " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")
        if (other := seen.setdefault(key, name)) != name:
            message = f"{other!r} and {name!r} in column {column.name!r} count as different values"
            warnings.warn(message, stacklevel=2)
            return


def _needs_float64(numbers: NDArray[np.float64]) -> bool:
    """Whether float32 would overflow, or keep under four digits of the variation, as of times."""
    magnitude, limits = np.abs(numbers).max(), np.finfo(np.float32)
    if magnitude > float(limits.max) or 0 < magnitude < float(limits.tiny):
        return True
    return bool(np.abs(numbers.astype(np.float32) - numbers).max() > 1e-4 * numbers.std() > 0)
