"""Puts the drop-ins into a model that was written for PyG."""

import warnings

import torch
from torch_geometric import nn as pyg

from jacobiconv_fast.nn.arma_conv import ARMAConv
from jacobiconv_fast.nn.cheb_conv import ChebConv
from jacobiconv_fast.nn.drop_in import DropIn
from jacobiconv_fast.nn.gcn_conv import GCN2Conv, GCNConv
from jacobiconv_fast.nn.label_propagation import CorrectAndSmooth, LabelPropagation
from jacobiconv_fast.nn.light_gcn import LightGCN
from jacobiconv_fast.nn.mixhop_conv import MixHopConv
from jacobiconv_fast.nn.powers import APPNP, LGConv, SGConv, SSGConv, TAGConv

_DROP_INS = (
    *(APPNP, ARMAConv, ChebConv, GCN2Conv, GCNConv, LGConv, MixHopConv, SGConv, SSGConv, TAGConv),
    *(CorrectAndSmooth, LabelPropagation, LightGCN),
)
_REPLACEMENTS = {getattr(pyg, layer.__name__): layer for layer in _DROP_INS}


def accelerate[Model: torch.nn.Module](model: Model, verbose: bool = False) -> Model:
    """Turn the PyG layers in `model` into their drop-ins, in place, and return `model`.

    Each layer stays the same object, so its parameters, hooks, caches and training flag stay too,
    and so does an optimiser that was built earlier. Subclasses of PyG's layers are left alone.
    It warns if it swapped nothing. `verbose` prints a line for each graph layer.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    swap_count = 0
    for path, module in model.named_modules():
        name = f"{path or 'model'} ({type(module).__name__})"
        if type(module) in _REPLACEMENTS:
            module.__class__ = _REPLACEMENTS[type(module)]
            swap_count += 1
            if verbose:
                print(f"swapped {name}{_describe_fallback(module)}")
        elif verbose and (reason := _get_skip_reason(module)):
            print(f"left {name}: {reason}")
    if swap_count == 0:
        hint = "" if verbose else "; verbose=True lists its graph layers and the reasons"
        warnings.warn(f"accelerate swapped no layer of {type(model).__name__}{hint}", stacklevel=2)
    return model


def _describe_fallback(module: torch.nn.Module) -> str:
    """A clause on why a drop-in will pass PyG's messages, or the empty string."""
    if not isinstance(module, DropIn):
        return ""
    if type(module.aggr_module) is not pyg.SumAggregation:
        return f", but it runs PyG's code because aggr is {module.aggr!r}"
    if module.has_custom_messages():
        return ", but it runs PyG's code while its message passing is hooked or overridden"
    return ""


def _get_skip_reason(module: torch.nn.Module) -> str | None:
    """Why a module is not swapped, or None if it is not a graph layer."""
    if not isinstance(module, (pyg.MessagePassing, *_REPLACEMENTS)):
        return None
    if any(parent.__module__.startswith("jacobiconv_fast.") for parent in type(module).__mro__):
        return "it is already a layer of jacobiconv_fast"
    for original in _REPLACEMENTS:
        if isinstance(module, original):
            name = original.__name__
            return f"it is a subclass of PyG's {name}; derive it from jacobiconv_fast.{name}"
    return "there is no drop-in for it"
