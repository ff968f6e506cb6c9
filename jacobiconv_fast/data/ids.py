"""Node ids: int64 if all of them are integers, and otherwise text, exactly as it was written."""

from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jacobiconv_fast.data.tables import convert_to_text
from jacobiconv_fast.data.values import Column, match_text

Ids = NDArray[Any]  # of int64, or of `str` objects

_INTEGER = "0|-?[1-9][0-9]*"  # "007" and "+7" are text
_FLOAT = r"-?(?:0|[1-9][0-9]*)(?:\.0+|(?:\.[0-9]+)?[eE][-+][0-9]{1,2})"
_SPREADSHEET_EXPONENT = 11  # From here on, a spreadsheet saves an integer as 1.23457E+11.
_ROUNDED = "an id that was stored as a float and may be rounded; export ids as integers or text"


def parse_ids(column: Column, as_text: bool = False) -> Ids:
    """Integers may be written as 12.0 or 1.2e+01, unless they may have been rounded."""
    values = column.values
    if values.dtype.kind in "iu" and not values.hasnans and not as_text and values.max() < 2**63:
        return np.asarray(values.to_numpy(np.int64))
    text = convert_to_text(values)
    if (is_empty := np.asarray(text == "", bool)).any():
        raise column.create_error(is_empty, "where an id is required; fill it in or remove the row")
    if values.dtype.kind == "f":
        numbers = values.to_numpy()
        if (is_rounded := np.abs(numbers) >= 2.0 ** (np.finfo(numbers.dtype).nmant + 1)).any():
            raise column.create_error(is_rounded, _ROUNDED)
    is_integer = match_text(text, _INTEGER)
    if as_text or not match_text(text[~is_integer], _FLOAT).all():
        return np.asarray(text.to_numpy(object))
    if is_integer.all() and text.str.len().max() < len(str(2**63)):
        return np.asarray(text.astype("Int64").to_numpy(np.int64))
    integers = text.to_numpy(object, copy=True)
    for row in np.flatnonzero(~is_integer):
        integers[row] = number = Decimal(integers[row])
        if number != number.to_integral_value():
            return np.asarray(text.to_numpy(object))
        lacks_digits = int(number.as_tuple().exponent) > 0
        if abs(number) >= (10**_SPREADSHEET_EXPONENT if lacks_digits else 2**53):
            raise column.create_error(np.arange(len(text)) == row, _ROUNDED)
    try:
        return integers.astype(np.int64)  # type: ignore[no-any-return]
    except OverflowError:
        return np.asarray(text.to_numpy(object))


def is_text(ids: Ids) -> bool:
    return ids.dtype.kind == "O"


def find_ids(node_ids: Ids, ids: Ids) -> NDArray[np.int64]:
    """The index in `node_ids` of each of `ids`, or -1. An integer equals its decimal text."""
    if is_text(node_ids) != is_text(ids):
        node_ids, ids = (array.astype(str).astype(object) for array in (node_ids, ids))
    indices = np.asarray(pd.Index(node_ids).get_indexer(ids), np.int64)
    if is_text(ids) and (is_unknown := indices < 0).any():
        # Two programs may store an accented letter in different Unicode forms.
        known, unknown = (pd.Index(a).str.normalize("NFC") for a in (node_ids, ids[is_unknown]))
        if known.is_unique:
            indices[is_unknown] = known.get_indexer(unknown)
    return indices


def create_unknown_id_error(location: str, unknown_ids: Ids) -> ValueError:
    """The error for edges that refer to `unknown_ids`. The first of those is at `location`."""
    distinct = pd.unique(unknown_ids).tolist()
    others = f", nor {len(distinct) - 1:,} other ids of the edges" if len(distinct) > 1 else ""
    return UnknownIdError(
        f"{location} refers to node {distinct[0]!r}, but the node table does not have it{others}"
    )


class UnknownIdError(ValueError):
    """An edge refers to an id that the node table lacks."""
