"""Prints results and errors, also to a non-UTF-8 stream, a closed pipe or a full disk."""

import codecs
import io
import json
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import typer
from rich import box, progress
from rich.console import Console
from rich.table import Column, Table

_ERROR_HANDLER = "jacobiconv_fast.transliterate"
_ASCII_FORMS = {"±": "+/-", "×": "x", "λ": "lambda"}
_INPUT_ERRORS = ValueError, TypeError, IndexError, FloatingPointError
_SYSTEM_ERRORS = OSError, ImportError, MemoryError, RuntimeError

# Markup and wrapping are off, so that file names are printed unchanged.
_stdout = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
_stderr = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)
print_text = _stdout.print


def configure_streams() -> None:
    """Print a character that the encoding lacks in its ASCII form, or as an escape."""

    def transliterate(error: Any) -> tuple[str, int]:
        character = error.object[error.start]
        return _ASCII_FORMS.get(character, ascii(character)[1:-1]), error.start + 1

    codecs.register_error(_ERROR_HANDLER, transliterate)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=_ERROR_HANDLER)


@contextmanager
def report_errors() -> Iterator[None]:
    """Turn an exception into one line on standard error and exit status 1."""
    try:
        try:
            yield
        finally:
            _flush_stdout()
    except (typer.Exit, typer.Abort, BrokenPipeError):
        raise
    except (*_INPUT_ERRORS, *_SYSTEM_ERRORS) as error:
        _stderr.print(f"error: {' '.join(str(error).split()) or type(error).__name__}", style="red")
        raise typer.Exit(1) from error


@contextmanager
def report_warnings() -> Iterator[None]:
    """Print each warning as one line on standard error, unless the block fails."""
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always", UserWarning)
        yield
    for record in records:
        _stderr.print(f"warning: {record.message}", style="yellow")


def _flush_stdout() -> None:
    """Flush now, so that a failure is the command's error and is not repeated at exit."""
    try:
        print(end="", flush=True)
    except OSError:
        with open(os.devnull, "wb") as devnull:
            os.dup2(devnull.fileno(), sys.stdout.fileno())
        raise


@contextmanager
def save_before_reporting(save: Callable[[], object]) -> Iterator[bool]:
    """Call `save`, run the block with whether it succeeded, and only then raise its error.

    The results thus survive either a failed save or a closed standard output.
    """
    try:
        save()
    except OSError:
        with suppress(OSError, SystemExit):  # Rich exits on a closed pipe.
            yield False
        raise
    yield True


def print_json(value: dict[str, Any]) -> None:
    """Print `value` on one line, with null for NaN and infinity."""
    print(json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None)))


def format_score(metric: str, score: float, margin: float | None = None) -> str:
    """A percentage, or an error in the units of the target."""
    if math.isnan(score):
        return "undefined"
    if metric in ("rmse", "mae"):
        return f"{score:.5g}" + ("" if margin is None else f" ± {margin:.3g}")
    return f"{score:.2%}" + ("" if margin is None else f" ± {100 * margin:.2f}")


def create_table(label: str, *headers: str) -> Table:
    """A table with one column of text, then a column of numbers for each of `headers`."""
    return Table(label, *(Column(name, justify="right") for name in headers), box=box.SIMPLE_HEAD)


@contextmanager
def show_progress(description: str, total: int | None, rank: int) -> Iterator[Callable[..., None]]:
    """Yield the update function of a bar, which rank 0 shows if standard error is a terminal."""
    text = progress.TextColumn("{task.description}", markup=False)
    columns = progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeElapsedColumn()
    disable = rank > 0 or not _stderr.is_terminal
    with progress.Progress(text, *columns, console=_stderr, transient=True, disable=disable) as bar:
        yield partial(bar.update, bar.add_task(description, total=total))
