"""The suites that reproduce the paper's experiments."""

import json
from pathlib import Path

import pytest

OPT_IN = pytest.mark.skipif("not config.option.keyword", reason="runs only if -k selects it")
PUBLISHED = json.loads(Path(__file__).with_name("published.json").read_text())
