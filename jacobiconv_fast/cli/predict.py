"""`jacobiconv predict`."""

import csv
import re
import sys
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any

from typer import Argument

import jacobiconv_fast as jf
from jacobiconv_fast.cli.names import name_classes, name_outputs
from jacobiconv_fast.cli.options import DataArgument, DataOptions, RunOptions
from jacobiconv_fast.cli.output import print_json

_FORMULA = re.compile(r"(?!-[0-9]+$)\s*[=+\-@]")

Columns = list[tuple[str, list[Any]]]


def predict(
    model_directory: Annotated[Path, Argument(metavar="DIR", help="From `train --save`.")],
    source: DataArgument,
    data_options: DataOptions,
    options: RunOptions,
) -> None:
    """Print each node's class, labels or predicted values, as CSV."""
    classifier = jf.training.load_model(model_directory)
    data = data_options.load_for_model(source, classifier)
    with options.use_backend():
        prediction = classifier.predict(data, options.device)
    nodes = data.node_ids.tolist() if "node_ids" in data else list(range(len(prediction.labels)))
    fields, columns = _tabulate_prediction(classifier, prediction)
    if options.as_json:
        print_json({"node": nodes} | fields)
        return
    names, values = zip(("node", nodes), *columns, strict=True)
    # Python 3.12 quotes a carriage return in a value only if the line terminator has one.
    writer = csv.writer(SimpleNamespace(write=lambda line: sys.stdout.write(f"{line[:-2]}\n")))
    for row in chain([names], zip(*values, strict=True)):
        writer.writerow(map(_escape_formula, row))


def _tabulate_prediction(
    classifier: "jf.training.Classifier", prediction: "jf.training.Prediction"
) -> tuple[dict[str, Any], Columns]:
    """The fields of the JSON object, and the columns of the CSV."""
    values, probabilities = prediction
    names = name_outputs(classifier)
    if probabilities is None:
        headers = ["prediction"] if len(names) == 1 else [f"{name}_prediction" for name in names]
        columns = list(zip(headers, values.reshape(len(values), -1).T.tolist(), strict=True))
        return {"targets": names, "prediction": values.tolist()}, columns
    probabilities = probabilities.double().round(decimals=6)
    if classifier.task == "classes":
        classes = name_classes(classifier, values.tolist())
        fields = {"class": classes, "probability": probabilities.amax(1).tolist()}
        return fields, list(fields.items())
    columns = []
    for name, labels, scores in zip(names, values.T, probabilities.T, strict=True):
        columns += [(str(name), labels.tolist()), (f"{name}_probability", scores.tolist())]
    return {
        "targets": names,
        "labels": values.tolist(),
        "probability": probabilities.tolist(),
    }, columns


def _escape_formula(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
