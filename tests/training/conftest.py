from tests.training.cases import data  # noqa: F401
