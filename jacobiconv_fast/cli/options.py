"""The options that several commands share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, fields
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import jacobiconv_fast as jf
from jacobiconv_fast.cli.output import report_errors, report_warnings, show_progress

DATA_HELP = (
    "A table or list of edges, an `.npz`, `.mat` or `.mtx` file, or one of the paper's graphs by"
    " name, such as cora."
)
_MODEL_HELP = (
    "jacobiconv (the default), a variant such as fullcoef, a baseline such as gcn, or auto, which"
    " keeps the best of several."
)
_METRIC_HELP = (
    "accuracy, auc, ap, f1, rmse or mae. By default auc for two classes and for labels, rmse for"
    " regression, or else accuracy."
)
_TASK_HELP = "classes, labels or regression. By default it is inferred from the target."
_SET_HELP = "Any setting, such as `K=5`. Repeat it for several."
_NODES_HELP = "A CSV, TSV or Parquet table with a row for each node. DATA is then the edges."
_ID_HELP = "The column that the edges refer to. By default the first, or the one in training."
_TARGET_HELP = "The column to predict, or several with commas between them."
_FEATURES_HELP = "By default every column but the id and the target."

DataArgument = Annotated[str, Argument(metavar="DATA", help=DATA_HELP)]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]
OverwriteOption = Annotated[bool, Option("--overwrite", help="Replace existing output files.")]


@dataclass
class SettingOptions:
    model: Annotated[str | None, Option(help=_MODEL_HELP)] = None
    preset: Annotated[str | None, Option(help="A name such as best-cora, or a JSON file.")] = None
    epochs: Annotated[int | None, Option(min=1, help="The maximum; 1000 by default.")] = None
    patience: Annotated[int | None, Option(min=1, help="In epochs; 200 by default.")] = None
    task: Annotated[str | None, Option(help=_TASK_HELP)] = None
    split: Annotated[str | None, Option(help="stratified (the default) or paper.")] = None
    metric: Annotated[str | None, Option(help=_METRIC_HELP)] = None
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="NAME=VALUE", help=_SET_HELP)
    ] = None

    def parse_settings(self) -> dict[str, Any]:
        """The preset and the explicit settings, validated, as keywords of `fit` and `tune`."""
        keywords = {name: value for name, value in asdict(self).items() if value is not None}
        for name, value in map(_parse_assignment, keywords.pop("assignments", ())):
            if name in keywords:
                raise ValueError(f"--set {name}: that setting is given twice; remove one")
            keywords[name] = value
        jf.training.settings.resolve_settings(**keywords)
        return keywords


@dataclass
class DataOptions:
    nodes: Annotated[Path | None, Option(metavar="FILE", help=_NODES_HELP)] = None
    id: Annotated[str | None, Option(metavar="COLUMN", help=_ID_HELP)] = None
    target: Annotated[str | None, Option(metavar="COLUMN", help=_TARGET_HELP)] = None
    features: Annotated[str | None, Option(metavar="A,B", help=_FEATURES_HELP)] = None
    root: Annotated[Path, Option(help="The download directory of named graphs.")] = Path("data")

    def load_data(self, source: str | None, **keywords: Any) -> Any:
        with report_warnings():
            return jf.training.load_data(source, **asdict(self), **keywords)

    def load_for_model(self, source: str, classifier: "jf.training.Classifier") -> Any:
        """The data, with its node table encoded as in the training of `classifier`."""
        schema = classifier.data_schema
        data = self.load_data(source, schema=schema)
        if self.nodes is None and "x" not in data and (schema or {}).get("features"):
            raise ValueError("the model was trained with a node table; set --nodes")
        return data

    def load_for_training(self, source: str | None, progress: bool) -> Any:
        if self.nodes is not None and self.target is None:
            raise ValueError(f"set --target to the column of {self.nodes} to predict")
        data = self.load_data(source, progress=progress)
        if "y" not in data and "x" not in data:
            raise ValueError(f"{source} has no y; give a node table with --nodes and --target")
        return data


@dataclass
class RunOptions:
    device: Annotated[str | None, Option(help="By default cuda if available, or cpu.")] = None
    backend: Annotated[str | None, Option(help="Force cpu, cuda, triton or reference.")] = None
    as_json: JsonOption = False

    def use_backend(self) -> Any:
        return nullcontext() if self.backend is None else jf.use_backend(self.backend)

    @contextmanager
    def start_job(
        self, source: str | None, data_options: DataOptions, step_count: int | None
    ) -> Iterator[tuple[Any, Any]]:
        """Yield the keywords that `fit` and `tune` share, and a progress bar's update function."""
        with jf.training.ranks.init_ranks() as ranks, self.use_backend():
            with ranks.run_rank_zero_first():  # Only one rank downloads.
                data = data_options.load_for_training(source, progress=ranks.rank == 0)
            with show_progress("starting", step_count, ranks.rank) as update_bar:
                yield {"data": data, "device": self.device, "ranks": ranks}, update_bar
        if ranks.rank > 0:  # Only rank 0 saves and prints.
            raise Exit


def _parse_assignment(assignment: str) -> tuple[str, Any]:
    """Split NAME=VALUE. The value is a number, true or false, or else text."""
    name, separator, text = (part.strip() for part in assignment.partition("="))
    name, names = name.replace("-", "_"), jf.training.Settings.model_fields
    if not separator or name not in names:
        raise ValueError(f"--set {assignment} must be NAME=VALUE, for one of {', '.join(names)}")
    for number_type in (int, float):
        with suppress(ValueError):
            return name, number_type(text)
    return name, {"true": True, "false": False}.get(text.lower(), text)


def create_command(function: Callable[..., None]) -> Callable[..., None]:
    """`function` for Typer, with an option for each field of a dataclass parameter."""
    groups, options = {}, list[Parameter]()
    for name, parameter in signature(function).parameters.items():
        if is_group := parameter.annotation in (SettingOptions, DataOptions, RunOptions):
            groups[name] = parameter.annotation
        options += signature(groups[name]).parameters.values() if is_group else [parameter]

    @wraps(function)
    def run_command(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(*(values.pop(field.name) for field in fields(group)))
        with report_errors():
            function(**values)

    keywords = [option.replace(kind=Parameter.KEYWORD_ONLY) for option in options]
    run_command.__signature__ = Signature(keywords)  # type: ignore[attr-defined]
    return run_command
