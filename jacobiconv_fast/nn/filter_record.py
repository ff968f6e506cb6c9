"""Records in a state dict which filter its coefficients belong to."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from jacobiconv_fast._compat.modules import ModuleWithMetadata
from jacobiconv_fast._utils.modes import is_readable
from jacobiconv_fast.bases import Basis, Jacobi, Legendre


class RecordedFilter(ModuleWithMetadata):
    """A layer that rejects the state dict of another filter."""

    def get_filter_settings(self) -> dict[str, Any]:
        """Everything besides the coefficients that determines the filter."""
        raise NotImplementedError

    def get_record(self) -> dict[str, Any]:
        parameters = dict(self.named_parameters(recurse=False))
        return self._get_plain_settings(lambda name: name not in parameters)

    def get_record_error(self, record: dict[str, Any]) -> str | None:
        differences = [
            f"{name} is {record[name]!r} in the state dict and {value!r} in the layer"
            for name, value in self._get_plain_settings(record.__contains__).items()
            if not _is_equal(record[name], value)
        ]
        if not differences:
            return None
        return (
            f"the state dict belongs to another filter: {'; '.join(differences)}. Construct the"
            " layer with those settings, or load dict(state_dict) to skip this check"
        )

    def _get_plain_settings(self, is_selected: Callable[[str], bool]) -> dict[str, Any]:
        settings = self.get_filter_settings()
        plain = {name: _to_builtin(settings[name]) for name in filter(is_selected, settings)}
        return {
            name: value
            for name, value in plain.items()
            if value is not None or settings[name] is None
        }


def describe_basis(basis: Basis) -> dict[str, Any]:
    """The name and the fields of `basis`."""
    basis = Jacobi(0.0, 0.0) if type(basis) is Legendre else basis
    fields = basis.get_fields() if hasattr(basis, "__match_args__") else {}
    return {"basis": type(basis).__name__, **fields}


def _to_builtin(value: Any) -> Any:
    """`value` as a string, a number or a list of those, or None if it has no such form."""
    if isinstance(value, Tensor):
        return value.tolist() if is_readable(value) else None
    if isinstance(value, tuple | list):
        return [_to_builtin(item) for item in value]
    if type(value) in (str, bool, int):
        return value
    return float(value) if isinstance(value, Real) else None


def _is_equal(stored: Any, current: Any) -> bool:
    """Equality, up to the rounding of a number that one side holds in float32."""
    try:
        first, second = (
            torch.tensor(v, device="cpu").double().flatten() for v in (stored, current)
        )
    except (TypeError, ValueError, RuntimeError):  # not numeric
        return bool(stored == current)
    return first.shape == second.shape and torch.allclose(first, second, rtol=2e-7, atol=0)
