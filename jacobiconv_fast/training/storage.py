"""A saved model: a directory with `model.json` and the safetensors file that it names.

The weights are named by their hash and written first. Replacing `model.json` is then the one step
that changes the stored model, so an interruption leaves the old model or the new one.
A lock on the directory keeps one save from deleting the weights that another save or a load needs.
"""

import hashlib
from pathlib import Path
from typing import Annotated

import safetensors.torch
import torch
from pydantic import BaseModel, Field, ValidationError

from jacobiconv_fast.data.preprocessing import Scaling
from jacobiconv_fast.models import create_model
from jacobiconv_fast.training.classifier import Classifier
from jacobiconv_fast.training.files import check_destination, lock_directory, write_atomically
from jacobiconv_fast.training.pipeline import Metadata
from jacobiconv_fast.training.settings import FORMAT_1_VALUES, Settings, format_validation_error

VERSION = 2
_SCALING_KEYS = ("feature_shift", "feature_scale")
_DESCRIPTION = "model.json"
_WEIGHTS = "weights-{}.safetensors"
_HASH_DIGITS = 16


class _Versioned(BaseModel):
    version: int


class _Description(Metadata, _Versioned):
    weights: Annotated[str, Field(pattern=r"^weights-[0-9a-f]+\.safetensors$")]


def save_preset(settings: Settings, path: str | Path, overwrite: bool = False) -> None:
    """Write settings as a JSON file that `fit` and `train --preset` accept."""
    check_destination(Path(path), overwrite)
    _write_json(Path(path), settings)


def check_model_directory(directory: str | Path, overwrite: bool) -> None:
    """Raise if `save_model` would reject `directory`."""
    check_destination(Path(directory) / _DESCRIPTION, overwrite)


def save_model(classifier: Classifier, directory: str | Path, overwrite: bool = False) -> None:
    """Save a model, with the settings that `predict` needs to repeat its preprocessing.

    A model that is already in `directory` is replaced only with `overwrite`.
    """
    if classifier.custom_module is not None:
        raise ValueError("a custom module cannot be saved; save to_module().state_dict() instead")
    check_model_directory(directory, overwrite)
    tensors = dict(classifier.parameters)
    if classifier.scaling is not None:
        tensors.update(zip(_SCALING_KEYS, classifier.scaling, strict=True))
    weights = safetensors.torch.save({name: value.contiguous() for name, value in tensors.items()})
    weights_name = _compute_weights_name(weights)
    description = _Description(version=VERSION, weights=weights_name, **dict(classifier))
    path = _locate_description(Path(directory))
    path.parent.mkdir(parents=True, exist_ok=True)
    with lock_directory(path.parent, exclusive=True):
        check_model_directory(directory, overwrite)  # Another save may have completed.
        old_paths = sorted(path.parent.glob(_WEIGHTS.format("[0-9a-f]" * _HASH_DIGITS)))
        weights_path = path.with_name(description.weights)
        write_atomically(weights_path, weights, template=next(iter(old_paths), None))
        _write_json(path, description)
        for old_path in old_paths:
            if overwrite and old_path != weights_path:
                old_path.unlink(missing_ok=True)


def load_model(directory: str | Path) -> Classifier:
    """The model that `save_model` wrote. Nothing in the directory is run or unpickled."""
    path = _locate_description(Path(directory))
    if not path.is_file():
        raise FileNotFoundError(f"{directory} holds no saved model: it has no {_DESCRIPTION}")
    with lock_directory(path.parent, exclusive=False):
        description = _read_description(path)
        weights_path = path.with_name(description.weights)
        if not weights_path.exists():  # Format 1 kept the weights beside a link to `model.json`.
            weights_path = Path(directory) / description.weights
        weights = weights_path.read_bytes()
    if _compute_weights_name(weights) != description.weights:
        raise ValueError(f"{weights_path} is damaged: its content does not match its name")
    tensors = safetensors.torch.load(weights)
    shapes = {name: tuple(value.shape) for name, value in tensors.items()}
    with torch.device("meta"):
        views = create_model(description.settings, description.sizes).view_saved_tensors()
    scaling_keys = _SCALING_KEYS if description.settings.scale_features else ()
    expected = {name: view.shape for name, view in views.items()}
    if shapes != expected | dict.fromkeys(scaling_keys, (description.num_features,)):
        raise ValueError(f"{weights_path} does not hold the model that {path} describes")
    scaling = Scaling(*map(tensors.pop, scaling_keys)) if scaling_keys else None
    return Classifier(parameters=tensors, scaling=scaling, **dict(description))


def _locate_description(directory: Path) -> Path:
    """`model.json`. If it links to another model's, that one, which has the weights beside it."""
    path = directory / _DESCRIPTION
    return path.resolve() if path.is_symlink() and path.resolve().name == _DESCRIPTION else path


def _read_description(path: Path) -> _Description:
    text = path.read_bytes()
    try:
        if (version := _Versioned.model_validate_json(text).version) not in (1, VERSION):
            raise ValueError(f"{path} has format version {version}; expected 1 to {VERSION}")
        description = _Description.model_validate_json(text)
    except ValidationError as error:
        raise ValueError(f"{path} is damaged: {format_validation_error(error)}") from None
    if version == 1:
        description.settings = description.settings.model_copy(update=FORMAT_1_VALUES)
        description.mutes_source_only_nodes = True
    if not _has_consistent_outputs(description):
        raise ValueError(f"{path} is damaged: its task, classes and calibration disagree")
    return description


def _has_consistent_outputs(metadata: Metadata) -> bool:
    if bool(metadata.classes) != (metadata.task == "classes"):
        return False
    if metadata.calibration is None:
        return metadata.task != "regression"
    lengths = {len(part) if isinstance(part, list) else None for part in metadata.calibration}
    return lengths == {None if metadata.classes else metadata.sizes.out_channels}


def _write_json(path: Path, value: BaseModel) -> None:
    write_atomically(path, value.model_dump_json(indent=2).encode() + b"\n")


def _compute_weights_name(weights: bytes) -> str:
    return _WEIGHTS.format(hashlib.sha256(weights).hexdigest()[:_HASH_DIGITS])
