"""Decides whether an edge table has a header, and which columns hold the ids and the weights."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jacobiconv_fast.data.dialect import is_number
from jacobiconv_fast.data.tables import format_names, normalize_name

_SUFFIX = "(?:node|vertex|user)?(?:id|idx|index|name)?"
_SOURCE = re.compile(f"(?:node|id)?(?:from|source|src|start|sender|citing){_SUFFIX}")
_TARGET = re.compile(
    f"(?:node|id)?(?:to|target|tgt|dst|dest|destination|end|receiver|cited){_SUFFIX}"
)
_WEIGHT = re.compile("(?:edge)?weights?|w")
_NODE_NAME = re.compile(
    "[uvij]|(?:head|tail|row|col|left|right|parent|child|follow).*|.*(?:id|node|vertex|user|item"
    "|name|person|friend|author|paper|page|account|protein|gene)[12ab]?"
)


class EdgeColumns(NamedTuple):
    source: int
    target: int
    weight: int | None


def names_endpoints(row: Sequence[str]) -> bool:
    """Whether `row` has names such as source and target, or from and to."""
    return bool(_find_matches(row, _SOURCE) and _find_matches(row, _TARGET))


def is_header(row: Sequence[str], other_ids: Sequence[str], is_known: bool, path: Path) -> bool:
    """Whether the first `row` names the columns. Raise if it could as well be an edge.

    `is_known` is whether one of its first two fields is the id of a node.
    """
    if names_endpoints(row) or not row[0]:  # pandas leaves the name of its index empty.
        return True
    if is_known or any(map(is_number, row[:3])):
        return False
    is_named = all(_NODE_NAME.fullmatch(normalize_name(name)) for name in row[:2])
    lacks_digits = not re.search("[0-9]", row[0] + row[1])
    is_distinct = all(
        is_number(id) or (lacks_digits and re.search("[0-9]", id)) for id in other_ids
    )
    if is_named or (other_ids and is_distinct) or _find_matches(row[2:], _WEIGHT):
        return True
    raise ValueError(
        f"the first row of {path}, {format_names(row)}, may be a header or an edge between nodes"
        " that occur nowhere else; give the file a header with the names source and target"
    )


def select_columns(names: Sequence[str], path: Path) -> EdgeColumns:
    """Find the columns by name, or else take the first two. Warn about those that are ignored."""
    weights = _find_matches(names, _WEIGHT)
    others = [index for index, name in enumerate(names) if name and index not in weights]
    ends = _find_matches(names, _SOURCE) + _find_matches(names, _TARGET)
    if not (names_endpoints(names) and len(ends) == 2):
        ends = others[:2]
        stems = {normalize_name(names[index])[:-1] for index in ends}  # as of user1 and user2
        if len(others) < 2 or (len(others) > 2 and len(stems) > 1):
            raise ValueError(
                f"{path} has the columns {format_names(names)}; name the two with the nodes of an"
                " edge source and target. A node table goes in --nodes"
            )
    if len(weights) > 1:
        raise ValueError(f"{path} has {len(weights)} columns of weights; remove all but one")
    if ignored := [names[index] for index in others if index not in ends]:
        warnings.warn(
            f"ignored {format_names(ignored)} in {path}; only a column named weight is read",
            stacklevel=2,
        )
    return EdgeColumns(ends[0], ends[1], next(iter(weights), None))


def _find_matches(names: Sequence[str], pattern: re.Pattern[str]) -> list[int]:
    return [index for index, name in enumerate(names) if pattern.fullmatch(normalize_name(name))]
