"""The processes that divide an experiment's seeds or trials."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

# Ranks may finish hours apart. One that dies closes its connections, which ends the wait at once.
_TIMEOUT = timedelta(days=30)


@dataclass(frozen=True)
class Ranks:
    """This process's rank in the default `torch.distributed` group."""

    rank: int = 0
    size: int = 1

    def get_shard[Item](self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.rank :: self.size]

    def gather[Item](self, item: Item) -> list[Item]:
        """Every rank's item. This waits for all of them."""
        items: list[Any] = [item] * self.size
        if self.size > 1:
            dist.all_gather_object(items, item)
        return items

    @contextmanager
    def run_rank_zero_first(self) -> Iterator[None]:
        """Rank 0 runs the block, and then the others do."""
        if self.rank > 0:
            self.gather(None)
        yield
        if self.rank == 0:
            self.gather(None)


SINGLE_PROCESS = Ranks()


@contextmanager
def init_ranks() -> Iterator[Ranks]:
    """The ranks that `torchrun` started, each on its own GPU if there are any, or else one."""
    if not (dist.is_available() and dist.is_torchelastic_launched()):
        yield SINGLE_PROCESS
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gloo", timeout=_TIMEOUT)
    try:
        yield Ranks(dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()
