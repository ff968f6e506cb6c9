"""The progress bar of a reader."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich import progress
from rich.console import Console

# Takes the fraction that has been read, or None if that is unknown.
ProgressCallback = Callable[[float | None], None]


@contextmanager
def show_reading(path: Path, is_enabled: bool) -> Iterator[ProgressCallback]:
    """Yield the callback of a bar on standard error, which is shown on a terminal only."""
    if not (is_enabled and sys.stderr is not None and sys.stderr.isatty()):
        yield lambda _: None
        return
    text = progress.TextColumn("{task.description}", markup=False)
    columns = progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeElapsedColumn()
    with progress.Progress(text, *columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(f"reading {path.name}", total=None)

        def update_bar(fraction: float | None) -> None:
            bar.tasks[0].total = None if fraction is None else 1
            bar.update(task, completed=fraction or 0)

        yield update_bar
