"""`jacobiconv tune`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

import jacobiconv_fast as jf
from jacobiconv_fast.cli import output
from jacobiconv_fast.cli.options import (
    DataArgument,
    DataOptions,
    OverwriteOption,
    RunOptions,
    SettingOptions,
)

_DEFAULT_TRIALS = 100
_TRIALS_HELP = f"The total. {_DEFAULT_TRIALS} by default, unless `--seconds` is given."
_STUDY_HELP = "The SQLite file to resume. By default `--out` with .db."


def tune(
    *,
    source: DataArgument,
    data_options: DataOptions,
    settings: SettingOptions,
    trials: Annotated[int | None, Option(min=1, help=_TRIALS_HELP)] = None,
    seconds: Annotated[float | None, Option(min=0, help="The time limit.")] = None,
    seeds: Annotated[int, Option(min=1, help="The number of splits in each trial.")] = 3,
    out: Annotated[Path, Option(help="The file for the best settings.")] = Path("tuned.json"),
    study: Annotated[Path | None, Option(help=_STUDY_HELP)] = None,
    overwrite: OverwriteOption = False,
    options: RunOptions,
) -> None:
    """Search for the settings that validate best, and write them as a preset for `train`."""
    from jacobiconv_fast.training import tuning

    def update_progress(result: tuning.TuningResult) -> None:
        score = output.format_score(result.metric, result.val_score)
        description = f"{result.trials} trials, best validation {score}"
        update_bar(completed=result.trials, description=description)

    setting_keywords, study = settings.parse_settings(), study or out.with_suffix(".db")
    if study.resolve() == out.resolve():
        raise ValueError(f"--out and --study must be two files, but both are {out}")
    jf.training.files.check_destination(out, overwrite)
    trials = _DEFAULT_TRIALS if trials is None and seconds is None else trials
    with options.start_job(source, data_options, trials) as (keywords, update_bar):
        keywords |= setting_keywords | {"on_trial": update_progress}
        result = tuning.tune(trials=trials, seconds=seconds, seeds=seeds, study=study, **keywords)
    save = partial(jf.training.storage.save_preset, result.settings, out, overwrite)
    with output.save_before_reporting(save) as is_saved:
        fields, best = result._asdict(), result.settings.model_dump()
        first = fields.pop("first_settings").model_dump()
        if options.as_json:
            output.print_json(fields | {"settings": best, "preset": str(out) if is_saved else None})
            return
        table = output.create_table("", "first", "best")
        for name in (name for name in first if first[name] != best[name]):
            table.add_row(name, *(_format_setting(values[name]) for values in (first, best)))
        scores = (
            output.format_score(result.metric, x)
            for x in (result.first_val_score, result.val_score)
        )
        table.add_row(f"validation {result.metric}", *scores)
        output.print_text(table)
        usage = f" Train with --preset {out}" if is_saved else ""
        output.print_text(f"{result.trials} trials, {result.pruned} of them pruned.{usage}")


def _format_setting(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)
