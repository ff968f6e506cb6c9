"""Trains a user's module, one seed at a time, through the interface of `StackedModel`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from weakref import WeakSet

import torch
from torch import Tensor, nn

from jacobiconv_fast.data.edges import EdgeList
from jacobiconv_fast.models.base import Sizes

ModelFactory = Callable[[int, int], nn.Module]
_used_modules: WeakSet[nn.Module] = WeakSet()


class CustomModel:
    """The module that `factory` builds, to be called with `arguments`."""

    is_capturable = False

    def __init__(
        self, factory: ModelFactory, sizes: Sizes, seed: int, arguments: tuple[Tensor, ...]
    ) -> None:
        self._seed, self._arguments, self._device = seed, arguments, arguments[0].device
        with seed_global_generators(seed, self._device), torch.no_grad():
            module = factory(sizes.in_channels, sizes.out_channels)
            if not isinstance(module, nn.Module):
                raise TypeError(f"model must return a torch.nn.Module, not {type(module).__name__}")
            if module in _used_modules:  # It has been trained on another seed's test nodes.
                raise ValueError("model returned a module twice; it must build one in each call")
            _used_modules.add(module)
            self.module = module.to(self._device).float().eval()
            logits = module(*arguments)  # This also initializes lazy parameters.
        expected = sizes.num_nodes, sizes.out_channels
        if (shape := getattr(logits, "shape", type(logits).__name__)) != expected:
            raise ValueError(f"the module must return logits of shape {expected}, not {shape}")
        self.parameters = dict(module.named_parameters())
        self._best = deepcopy(module.state_dict())

    def compute_logits(self, keys: Tensor | None) -> Tensor:
        with seed_global_generators(self._seed if keys is None else int(keys[0]), self._device):
            logits: Tensor = self.module.train(keys is not None)(*self._arguments)
        return logits[:, None]

    def record_best(self, is_best: Tensor) -> None:
        if is_best:
            self._best = deepcopy(self.module.state_dict())

    def restore_best(self, index: int) -> dict[str, Tensor]:
        self.module.load_state_dict(self._best)
        self.module.zero_grad()
        return {name: parameter.detach().cpu() for name, parameter in self.parameters.items()}


def get_custom_arguments(x: Tensor, edges: EdgeList, is_weighted: bool) -> tuple[Tensor, ...]:
    """What a user's module is called with: a dense copy of `x`, the edge list, and any weights."""
    x, (index, weight) = x.to_dense() if x.is_sparse else x.clone(), edges
    return (x, index, weight.to(x.dtype)) if is_weighted and weight is not None else (x, index)


@contextmanager
def seed_global_generators(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the generators of the CPU and of `device` for the block, then restore their states."""
    is_cuda = device.type == "cuda"
    with torch.random.fork_rng([device] if is_cuda else [], device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        if is_cuda:
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield
