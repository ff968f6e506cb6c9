"""The names that a model's classes and targets had in the user's files."""

from collections.abc import Iterable
from typing import Any

import jacobiconv_fast as jf


def name_classes(classifier: "jf.training.Classifier", labels: Iterable[int]) -> list[Any]:
    """The name of each value of `y` in `labels`, or that value."""
    names = (classifier.data_schema or {}).get("class_names")
    return [label if names is None else names[label] for label in labels]


def name_outputs(classifier: "jf.training.Classifier") -> list[Any]:
    """The name of each output column: a class, or for the other tasks a target."""
    if classifier.task == "classes":
        return name_classes(classifier, classifier.classes)
    names = (classifier.data_schema or {}).get("target_names")
    return list(names or range(classifier.sizes.out_channels))
