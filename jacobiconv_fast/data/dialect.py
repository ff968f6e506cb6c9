"""Infers the separator and the comments of a text table from its first lines."""

import csv
import io
import re
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from jacobiconv_fast.data.compression import open_decompressed

WHITESPACE = r"\s+"
NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
COMMENT = r"[#%]+(?:\s|$)"  # "#tag" may be an id
_SEPARATORS = ("\t", ";", ",", "|", WHITESPACE)  # by priority; "1;2;0,5" has a decimal comma
_SAMPLE_LINE_COUNT = 200


class Dialect(NamedTuple):
    separator: str
    skipped_line_count: int  # comments and blank lines above `rows[0]`
    rows: list[list[str]]  # the first rows, stripped and padded to one length
    comment_header: list[str] | None  # the last comment above them, if it has that length
    is_padded: bool  # Spaces follow a separator.


def infer_dialect(path: Path) -> Dialect:
    """Raise if the file has no rows, or a title above them."""
    with open_decompressed(path) as (stream, _), io.TextIOWrapper(stream, "utf-8-sig") as text:
        preamble, lines = [], []
        for line in text:
            if line.strip(" \t\n,;") and not re.match(r'[#%]|"?sep=."?$', line):
                lines = [line, *islice(text, _SAMPLE_LINE_COUNT)]
                break
            preamble.append(line)
    if not (lines and re.match(rf'\s*"?{NUMBER}(?:["\s,;|]|$)', lines[0])):
        # Among ids that are text, "#tag" starts a row.
        is_row = [line[0] in "#%" and not re.match(COMMENT, line) for line in preamble]
        start = is_row.index(True) if any(is_row) else len(preamble)
        preamble, lines = preamble[:start], (preamble[start:] + lines)[:_SAMPLE_LINE_COUNT]
    if not lines:
        raise ValueError(f"{path} has no rows")
    lines = [line for line in lines if line.strip() and not re.match(COMMENT, line)]
    try:
        separator = max(_SEPARATORS, key=lambda candidate: _score_separator(lines, candidate))
        rows = [row for row in _split_lines(lines, separator) if any(row)]
        comments = [line.lstrip("#% ") for line in preamble if line[0] in "#%"]
        header = next(iter(_split_lines(comments[-1:], separator)), [])
    except csv.Error as error:
        raise ValueError(f"{path} is not a table ({error}); check its quotes") from None
    if not rows:
        raise ValueError(f"{path} has no rows")
    usual_width = Counter(map(_count_fields, rows)).most_common(1)[0][0]
    if len(rows[0]) < usual_width or _count_fields(rows[0]) == 1 < usual_width:
        raise ValueError(
            f"line {len(preamble) + 1} of {path}, {lines[0].strip()[:60]!r}, has fewer fields than"
            f" the {usual_width} of the rows below it; remove any title above the header, and name"
            " every column"
        )
    width = max(map(len, rows))
    rows = [row + [""] * (width - len(row)) for row in rows]
    comment_header = header if len(header) == width else None
    is_padded = any(f"{separator} " in line for line in lines)
    return Dialect(separator, len(preamble), rows, comment_header, is_padded)


def is_number(text: str) -> bool:
    return re.fullmatch(NUMBER, text) is not None


def _split_lines(lines: list[str], separator: str) -> list[list[str]]:
    if separator == WHITESPACE:
        lines, separator = [line.replace("\t", " ").strip() for line in lines], " "
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return [[field.strip() for field in row] for row in rows]


def _score_separator(lines: list[str], separator: str) -> int:
    """The number of rows with the most common number of fields, or 0 if that is one field."""
    widths = [len(row) for row in _split_lines(lines, separator)]
    width, row_count = Counter(widths).most_common(1)[0]
    is_single_column = width < 2 or (separator == WHITESPACE and set(widths) == {1, width})
    return 0 if is_single_column else row_count


def _count_fields(row: list[str]) -> int:
    """Without the empty fields at the end."""
    return max(index for index, field in enumerate(row, 1) if field)
