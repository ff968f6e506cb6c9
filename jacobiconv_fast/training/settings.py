"""The settings of a training run, and the JSON presets that hold them."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError

from jacobiconv_fast.models.base import Count, ModelSettings

PRESET_DIRECTORY = Path(__file__).with_name("presets")
PRESETS = {path.stem: path for path in sorted(PRESET_DIRECTORY.glob("datasets/*.json"))}
"""The named presets, and the file of each."""
_MODEL_DEFAULTS = {path.stem: path for path in PRESET_DIRECTORY.glob("models/*.json")}

# Format 1 had every field of `Settings` up to `symmetrize`. Its presets and studies hold them all.
FORMAT_1_FIELDS = {
    *("model", "K", "a", "b", "gamma_max", "alpha", "hidden", "epochs", "patience"),
    *("input_dropout", "hidden_dropout", "dropout", "lr", "lr_theta", "lr_beta"),
    *("weight_decay", "weight_decay_theta", "weight_decay_beta"),
    *("normalize_features", "symmetrize"),
}
# The values of the later fields that reproduce format 1.
FORMAT_1_VALUES = {
    "scale_features": False,
    "task": "classes",
    "split": "paper",
    "metric": "accuracy",
}

NonNegative = Annotated[float, Field(ge=0)]


class Settings(ModelSettings):
    """docs/training.md describes each field. A model ignores those that it does not use."""

    lr: NonNegative = 0.05
    lr_theta: NonNegative = 0.01
    lr_beta: NonNegative = 0.01
    weight_decay: NonNegative = 1e-4
    weight_decay_theta: NonNegative = 1e-4
    weight_decay_beta: NonNegative = 1e-4
    epochs: Count = 1000
    patience: Count = 200

    normalize_features: bool | None = None
    symmetrize: bool = True
    scale_features: bool | None = None

    task: Literal["classes", "labels", "regression"] | None = None
    split: Literal["stratified", "paper"] | None = "stratified"  # None once masks have replaced it
    metric: Literal["accuracy", "auc", "ap", "f1", "rmse", "mae"] | None = None

    batch_size: Count | None = None
    components: Count | None = None  # of x, with `batch_size`


Preset = str | Path | Settings | None


def resolve_settings(preset: Preset = None, **overrides: Any) -> Settings:
    """The model's defaults, then the preset, then `overrides` other than None.

    `model_fields_set` of the result holds the fields that the preset or `overrides` set.
    """
    if preset is None or isinstance(preset, Settings):
        values = {} if preset is None else preset.model_dump()
    else:
        values = _read_preset(PRESETS.get(str(preset).lower(), Path(preset)))
    if overrides.get("scale_features") and not values.get("scale_features"):
        values["normalize_features"] = None
    if overrides.get("normalize_features") and values.get("scale_features"):
        values["scale_features"] = None
    overrides = {key: value for key, value in overrides.items() if value is not None}
    given = {*(preset.model_fields_set if isinstance(preset, Settings) else values), *overrides}
    values |= overrides
    values["model"] = model = str(values.get("model", "jacobiconv")).lower()
    defaults = _read_preset(_MODEL_DEFAULTS[model]) if model in _MODEL_DEFAULTS else {}
    try:
        return Settings.model_construct(given, **dict(Settings(**defaults | values)))
    except ValidationError as error:
        raise ValueError(f"bad setting {format_validation_error(error)}") from None


def format_validation_error(error: ValidationError) -> str:
    """Format the first entry of `error` as "field: message"."""
    first = error.errors()[0]
    field = ".".join(map(str, first["loc"]))
    if first["type"] == "extra_forbidden":
        return f"{field}: there is no such field"
    return f"{field}: {first['msg']}" if field else first["msg"]


def _read_preset(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"preset {path} is neither a file nor one of {', '.join(PRESETS)}")
    try:
        values = json.loads(path.read_bytes(), object_pairs_hook=_reject_duplicate_keys)
    except (json.JSONDecodeError, UnicodeError) as error:
        raise ValueError(f"the preset {path} is not JSON: {error}") from None
    if not isinstance(values, dict):
        raise ValueError(f'the preset {path} must be one JSON object, such as {{"lr": 0.01}}')
    # `tune` wrote it in format 1, and its learning rates suit the preprocessing of that format.
    return values | {"scale_features": False} if values.keys() == FORMAT_1_FIELDS else values


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if duplicates := [key for key in keys if keys.count(key) > 1]:
        raise ValueError(f"the preset sets {duplicates[0]} twice")
    return dict(pairs)
