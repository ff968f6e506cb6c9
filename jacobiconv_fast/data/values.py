"""Parses a column of a table as numbers, and detects a column of numbers with invalid values."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jacobiconv_fast.data.dialect import NUMBER
from jacobiconv_fast.data.tables import convert_to_text

MISSING_WORDS = ("", "nan", "n/a", "#n/a", "<na>", "null")  # in lower case
_MISSING_NUMBERS = (*MISSING_WORDS, "na", "none", "?", "-")  # Elsewhere these may be categories.
_BOOLEANS = {"false": "0", "true": "1"}
_INFINITY = r"[-+]?inf(?:inity)?"
_FORMATTED_NUMBER = (  # with thousands separators, a decimal comma, a unit, or an accountant's sign
    "[-+(]?[$€£]? ?(?:[0-9]{1,3}(?:[,.' \u00a0\u202f][0-9]{3})+|[0-9]+)(?:[.,][0-9]+)?"
    " ?[%$€£]?[-)]?"
)
_MAX_NUMERIC_CATEGORIES = 20


class Column(NamedTuple):
    name: str
    values: pd.Series
    locate: Callable[[int], str]  # describes a row in a message, such as "node 7 of nodes.csv"
    separator: str | None = None  # of a text table

    def create_error(self, is_invalid: NDArray[np.bool_], problem: str) -> ValueError:
        """An error that names the first row of `is_invalid`, and its value."""
        row = int(is_invalid.argmax())
        value = convert_to_text(self.values.iloc[row : row + 1]).iloc[0]
        return ValueError(f"{self.locate(row)} has {value!r} in column {self.name!r}, {problem}")


def parse_numbers(column: Column, hint: str = "") -> NDArray[np.float64]:
    """Finite numbers, with NaN for a missing value, and 0 and 1 for false and true."""
    numbers: NDArray[np.float64]
    if column.values.dtype.kind in "biuf":
        numbers = column.values.to_numpy(np.float64, na_value=np.nan)
    else:
        codes, text = _factorize_text(column)
        text = text.replace(_BOOLEANS).mask(text.isin(_MISSING_NUMBERS), "nan")
        text = _replace_decimal_commas(column, codes, text)
        if not (is_valid := match_text(text, f"{NUMBER}|{_INFINITY}|nan")).all():
            problem = "which is not a number; write it as in 1234.5, or leave it empty"
            raise column.create_error(~is_valid[codes], problem + hint)
        numbers = text.to_numpy(object).astype(np.float64)[codes]
    if (is_infinite := np.isinf(numbers)).any():
        raise column.create_error(is_infinite, "which is not finite; replace it, or leave it empty")
    return numbers


def is_numeric(column: Column) -> bool:
    """Whether the column is meant to hold numbers or Booleans, even if some values are invalid.

    A few numbers beside recurring text, such as 1, 2 and "3+", are categories.
    """
    if column.values.dtype.kind in "biuf":
        return True
    codes, text = _factorize_text(column)
    counts = np.bincount(codes, minlength=len(text))
    is_number = match_text(text, f"{NUMBER}|{_FORMATTED_NUMBER}|true|false")
    number_count = counts[is_number].sum()
    other_count = counts[~is_number & ~text.isin(_MISSING_NUMBERS).to_numpy()].sum()
    if number_count <= other_count:
        return not text.any()
    is_rare = other_count <= max(1, number_count // 100)
    return bool(is_rare or is_number.sum() > _MAX_NUMERIC_CATEGORIES)


def match_text(text: pd.Series, pattern: str) -> NDArray[np.bool_]:
    """Whether each whole value matches the regular expression `pattern`."""
    return np.asarray(text.str.fullmatch(f"(?:{pattern})"), bool)


def _factorize_text(column: Column) -> tuple[NDArray[np.intp], pd.Series]:
    """The distinct values in lower case, and each row's index into them."""
    codes, distinct = pd.factorize(convert_to_text(column.values))
    return codes, pd.Series(distinct).str.lower().str.replace("\N{MINUS SIGN}", "-")


def _replace_decimal_commas(column: Column, codes: NDArray[np.intp], text: pd.Series) -> pd.Series:
    """Read 1,5 as 1.5. Raise if every value with a comma or a point may have it for thousands."""
    has_comma, has_point = (np.asarray(text.str.contains(re.escape(mark)), bool) for mark in ",.")
    is_ambiguous = match_text(text, r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
    # Spreadsheets write semicolons where a point separates thousands.
    is_marked = has_comma if has_comma.any() or column.separator != ";" else has_point
    if is_marked.any() and is_ambiguous[is_marked].all():
        problem = "which may have a thousands separator; save it as 1234.5, comma-separated"
        raise column.create_error(is_marked[codes], problem)
    return text if has_point.any() else text.str.replace(r"^([^,]*),([^,]*)$", r"\1.\2", regex=True)
