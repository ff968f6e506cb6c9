"""The SQLite file of a search: which study in it belongs to the data and the first settings."""

import json
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import optuna
from sqlalchemy import URL, NullPool
from sqlalchemy.exc import SQLAlchemyError
from torch import Tensor
from torch_geometric.data import Data

from jacobiconv_fast.data.attributes import MASKS
from jacobiconv_fast.data.edges import count_nodes, get_adjacency, hash_tensors
from jacobiconv_fast.graph.inputs import read_edges
from jacobiconv_fast.training.settings import FORMAT_1_FIELDS, Settings

_STUDY_NAME = re.compile("[a-z0-9-]+-[0-9a-f]{16}")
_LOCK_TIMEOUT = 60  # seconds


def compute_study_name(data: Data, first: Settings, seeds: int) -> str:
    """A name for the search, so that one file never mixes the trials of two.

    Fields at their defaults are left out, so adding a field to `Settings` renames no study.
    """
    fields = json.dumps(first.model_dump(exclude_defaults=True), sort_keys=True)
    source, target, weight, _ = read_edges(*get_adjacency(data))
    edges = [("source", source.long()), ("target", target.long())]
    edges += [] if weight is None else [("weight", weight)]
    tensors = [*edges, *_list_tensors(data, ("x", "y", *MASKS))]
    return f"{first.model}-{hash_tensors(f'{fields} {seeds} {count_nodes(data)}', tensors)}"


def compute_portfolio_name(data: Data, candidates: list[Settings], seeds: int) -> str:
    """A name for a search that starts from each of `candidates`, whose indices its trials hold."""
    fields = [candidate.model_dump(exclude_defaults=True) for candidate in candidates]
    prefix = compute_study_name(data, candidates[0], seeds) + json.dumps(fields, sort_keys=True)
    return f"auto-{hash_tensors(prefix, [])}"


def compute_format_1_name(data: Data, first: Settings, seeds: int) -> str | None:
    """The name that format 1 gave this search, or None if that name ignored the graph."""
    if not isinstance(get_adjacency(data)[0], Tensor):
        return None
    fields = first.fill_dropout().model_dump_json(include=FORMAT_1_FIELDS)
    tensors = _list_tensors(data, ("x", "edge_index", "adj_t", "edge_weight", "y", *MASKS))
    return f"{first.model}-{hash_tensors(f'{fields} {seeds}', tensors)}"


def list_study_names(path: Path | None) -> list[str]:
    """The studies in the file. Raise, without writing to it, if `tune` did not create it."""
    if path is None or not path.exists():
        return []
    try:
        with closing(sqlite3.connect(path, timeout=_LOCK_TIMEOUT)) as connection:
            objects = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
            is_optuna = objects >= {"studies", "version_info"}
            rows = connection.execute("SELECT study_name FROM studies") if is_optuna else []
            names = [name for (name,) in rows]
    except sqlite3.Error as error:
        raise ValueError(f"{path} cannot hold a study: {error}") from error
    if (objects and not is_optuna) or (names and not any(map(_STUDY_NAME.fullmatch, names))):
        raise ValueError(
            f"{path} cannot hold a study: it is a database that tune did not create; name another"
            " file with --study"
        )
    return names


def open_study(path: Path | None, name: str) -> optuna.Study:
    """Load the study, or create it. Without a path it is held in memory."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    storage = None
    if path is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        is_new = not path.exists()
        try:
            storage = optuna.storages.RDBStorage(
                URL.create("sqlite", database=str(path)).render_as_string(),
                engine_kwargs={"poolclass": NullPool},  # No connection outlives its transaction.
            )
        except BaseException:
            if is_new:  # With half of its tables, it could never be opened again.
                path.resolve().unlink(missing_ok=True)
            raise
    return optuna.create_study(
        storage=storage, study_name=name, direction="maximize", load_if_exists=True
    )


@contextmanager
def translate_database_errors(path: Path | None) -> Iterator[None]:
    """Raise a failure of the database, such as a full disk, as an `OSError` that names `path`."""
    try:
        yield
    except (SQLAlchemyError, sqlite3.Error, optuna.exceptions.StorageInternalError) as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise OSError(f"cannot write the study {path}: {cause}") from error


def _list_tensors(data: Data, keys: tuple[str, ...]) -> list[tuple[str, Tensor]]:
    return [(key, data[key]) for key in keys if isinstance(data.get(key), Tensor)]
