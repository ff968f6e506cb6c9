"""What `torch.nn.Module` and PyG's `MessagePassing` expose only under private names."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as module_globals
from torch_geometric.nn import Linear, MessagePassing

_STAGES = "propagate message aggregate message_and_aggregate update explain_message"


def is_plain(lin: torch.nn.Module) -> bool:
    """Whether `lin` is only its weights. Lazy sizes, pruning and adapters all need the call."""
    return type(lin) is Linear and not has_call_hooks(lin)


def has_call_hooks(module: torch.nn.Module) -> bool:
    """Whether calling `module` runs anything besides the `forward` of its class."""
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or module_globals._global_forward_pre_hooks
        or module_globals._global_forward_hooks
        or "forward" in module.__dict__
    )


class GenericMessagePassing(MessagePassing):  # type: ignore[misc]
    """A `MessagePassing` for which PyG generates no code."""

    # PyG generates a `propagate` for each class, and a subclass inherits it. That code ignores an
    # explainer's mask, so these layers use the general one.
    propagate = _orig_propagate = _jinja_propagate = MessagePassing.propagate

    _overrides_a_stage = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A user's own classes come before this package's, mixins included.
        for parent in cls.__mro__:
            if parent.__module__.startswith("jacobiconv_fast."):
                break
            cls._overrides_a_stage |= any(stage in vars(parent) for stage in _STAGES.split())
        cls._orig_propagate = cls._jinja_propagate = cls.propagate

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        pass

    def has_custom_messages(self) -> bool:
        """Whether a hook or a subclass takes part in message passing, which fusing would skip."""
        own = self.__dict__
        return bool(
            self._overrides_a_stage
            or "message" in own
            or "aggregate" in own
            or "message_and_aggregate" in own
            or "update" in own
            or "explain_message" in own  # as `GraphMaskExplainer` sets it
            or self._propagate_forward_pre_hooks
            or self._propagate_forward_hooks
            or self._message_forward_pre_hooks
            or self._message_forward_hooks
            or self._aggregate_forward_pre_hooks
            or self._aggregate_forward_hooks
            or self._message_and_aggregate_forward_pre_hooks
            or self._message_and_aggregate_forward_hooks
        )

    def get_edge_mask(self) -> Tensor | None:
        """An explainer's factor for each edge, if it has set one."""
        mask: Tensor | None = self._edge_mask if self._explain else None
        return mask.sigmoid() if mask is not None and self._apply_sigmoid else mask

    def get_registries(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The parameters and the children. `Module.__getattr__` takes ten times as long."""
        return self._parameters, self._modules


class ModuleWithMetadata(torch.nn.Module):
    """A module that keeps a record in the `_metadata` of its state dict, and checks it on load."""

    def get_record(self) -> dict[str, Any]:
        """What to store. It holds only types that `torch.load(weights_only=True)` accepts."""
        raise NotImplementedError

    def get_record_error(self, record: dict[str, Any]) -> str | None:
        """Why a state dict with this record must not be loaded, or None if it may."""
        raise NotImplementedError

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]]["filter"] = self.get_record()

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: dict[str, Any], *arguments: Any
    ) -> None:
        if "filter" in local_metadata and (
            error := self.get_record_error(local_metadata["filter"])
        ):
            error_messages = arguments[-1]
            error_messages.append(f"{prefix[:-1]}: {error}" if prefix else error)
        else:
            super()._load_from_state_dict(state_dict, prefix, local_metadata, *arguments)
