"""The candidates of `model="auto"`, which `presets/auto.json` lists."""

import json

from jacobiconv_fast.models import get_model_class
from jacobiconv_fast.training.settings import PRESET_DIRECTORY, Settings, resolve_settings

AUTO = "auto"


def list_candidates(settings: Settings) -> list[Settings]:
    """The portfolio, with the default model first. A field that was given applies to all of it."""
    given = settings.model_dump(include=settings.model_fields_set - {"model"})
    given = {key: value for key, value in given.items() if value is not None}
    candidates: list[Settings] = []
    for values in json.loads((PRESET_DIRECTORY / "auto.json").read_bytes()):
        candidate = resolve_settings(**values | given)
        is_linear = get_model_class(candidate.model).conv_class is not None
        if candidate not in candidates and (is_linear or settings.batch_size is None):
            candidates.append(candidate)
    return candidates
