"""`jacobiconv train`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import jacobiconv_fast as jf
from jacobiconv_fast.cli import output
from jacobiconv_fast.cli.names import name_classes
from jacobiconv_fast.cli.options import (
    DATA_HELP,
    DataOptions,
    OverwriteOption,
    RunOptions,
    SettingOptions,
)

_DATA_HELP = f"{DATA_HELP} By default, a generated graph."
_JSON_FIELDS = (
    *("backend", "seconds", "split", "metric", "test_score", "val_score", "baseline_score"),
    *("test_accuracy", "val_accuracy", "preprocessing", "unlabelled_count", "epochs"),
)


def train(
    *,
    source: Annotated[str | None, Argument(metavar="DATA", help=_DATA_HELP)] = None,
    data_options: DataOptions,
    settings: SettingOptions,
    seeds: Annotated[int, Option(min=1, help="The number of splits to train on.")] = 10,
    save: Annotated[Path | None, Option(metavar="DIR", help="Save the best seed's model.")] = None,
    overwrite: OverwriteOption = False,
    options: RunOptions,
) -> None:
    """Train a model of the nodes' target on each of several splits, and report its scores."""

    def update_progress(progress: "jf.training.Progress") -> None:
        description = f"validation {progress.val_score:.4g}"
        update_bar(completed=progress.done, total=progress.total, description=description)

    setting_keywords = settings.parse_settings()
    if save is not None:
        jf.training.storage.check_model_directory(save, overwrite)
    with options.start_job(source, data_options, None) as (keywords, update_bar):
        keywords |= setting_keywords | {"on_progress": update_progress}
        result = jf.training.fit(seeds=seeds, **keywords)
    best = result.best
    save_best = partial(jf.training.save_model, best, save, overwrite) if save else lambda: None
    with output.save_before_reporting(save_best) as is_saved:
        if options.as_json:
            fields = {name: getattr(result, name) for name in _JSON_FIELDS}
            fields |= {"parameters": best.num_parameters, "settings": result.settings.model_dump()}
            output.print_json(fields | {"task": best.task})
            return
        _print_result(result, f"{source or 'a generated graph'} ({best.num_nodes:,} nodes)")
        if save is not None and is_saved:
            output.print_text(f"Saved the seed with the best validation {result.metric} in {save}")


def _format_scores(metric: str, values: list[float]) -> str:
    mean, margin = jf.training.results.compute_mean_and_margin(values)
    return output.format_score(metric, mean, margin if len(values) > 1 else None)


def _print_result(result: "jf.training.Result", graph_name: str) -> None:
    settings, format_scores = result.settings, partial(_format_scores, result.metric)
    output.print_text(
        f"{settings.model} with {result.best.num_parameters:,} parameters on {graph_name}\n"
        f"Preprocessing: {result.preprocessing}; input_dropout {settings.input_dropout:g}, dropout"
        f" {settings.dropout:g}; edges {'symmetrized' if settings.symmetrize else 'as given'}"
        f"{', with weights' if result.best.is_weighted else ''}\n"
        f"Task: {result.best.task}. Split: {result.split}."
        f" Unlabelled nodes: {result.unlabelled_count:,}\n"
        f"Metric: {result.metric}. The baseline is the test score of the best constant prediction"
    )
    if classes := sorted({label for run in result.runs for label in run.untested_classes}):
        output.print_text(
            f"Classes with no test node in some split: {name_classes(result.best, classes)}"
        )
    table = output.create_table("seed", "epochs", "validation", "test", "baseline")
    columns = result.val_score, result.test_score, result.baseline_score
    for run, *scores in zip(result.runs, *columns, strict=True):
        table.add_row(str(run.seed), str(run.epochs), *(format_scores([x]) for x in scores))
    if len(result.runs) > 1:
        epochs = f"{sum(result.epochs) / len(result.runs):.0f}"
        table.add_row("mean ± 95%", epochs, *map(format_scores, columns), style="bold")
    output.print_text(table)
    output.print_text(
        f"{result.seconds:.2f} s on the {result.backend} back end, or"
        f" {1e3 * result.seconds / sum(result.epochs):.3g} ms for each epoch of each seed"
    )
