"""Data parallelism under torchrun.

Every member holds the same batches and computes on its share of their rows. Means are taken over the whole batch and
gradients are averaged, so the update is the one that a single process would make.
"""

import atexit
import contextlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from offline_rl.core.batch import Batch
from offline_rl.core.errors import OfflineRLError

T = TypeVar("T")

# The others wait while the leader evaluates, which may outlast torch's 30 minutes. One that dies is noticed at once.
_LONGEST_WAIT = timedelta(days=14)


@contextlib.contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise OfflineRLError(f"Lost contact with another process of this torchrun job: {error}") from None


def _summed(tensor: Tensor) -> Tensor:
    total = tensor.detach().clone()
    with _talking():
        distributed.all_reduce(total)
    return total


class SharedBatch(Batch):
    """One member's rows of a batch, whose `sum` and `mean` cover those of all members."""

    def sum(self, values: Any) -> Any:
        own = super().sum(values)
        # The value is the whole sum. The gradient is that of the own part, scaled up because gradients are averaged.
        return _summed(own) + distributed.get_world_size() * (own - own.detach())

    def mean(self, values: Any) -> Any:
        count = self["mask"].sum() if "mask" in self else values.new_full((), values.numel())
        return self.sum(values) / _summed(count).clamp(min=1)


@dataclass(frozen=True)
class Replicas:
    """The learners of one run. Where there is only one, every method does nothing."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0

    @classmethod
    def from_environment(cls) -> "Replicas":
        if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
            return cls()
        return cls(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), int(os.environ.get("LOCAL_RANK", 0)))

    @property
    def leads(self) -> bool:
        """Whether this is the member that evaluates and writes."""
        return self.rank == 0

    def assemble(self, device: torch.device) -> None:
        """Wait for all members. The group lasts until the process ends, so that later runs can use it too."""
        if self.size == 1:
            return
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if not distributed.is_initialized():
            with _talking():
                backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
                distributed.init_process_group(backend, timeout=_LONGEST_WAIT)
            atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())
        self.gather(None)

    def gather(self, value: T) -> list[T]:
        """Every member's value, by rank."""
        values = [value] * self.size
        if self.size > 1:
            with _talking():
                distributed.all_gather_object(values, value)
        return values

    def any(self, flag: bool) -> bool:
        return flag if self.size == 1 else bool(_summed(torch.tensor(float(flag))))

    def average(self, tensor: Tensor) -> Tensor:
        return tensor if self.size == 1 else _summed(tensor) / self.size

    def copy_from_leader(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.size > 1 else ():
            with _talking():
                distributed.broadcast(tensor, 0)

    def share(self, batch: Batch) -> Batch:
        """This member's rows. A batch with too few to go round is left whole."""
        is_shared = self.size > 1 and batch and batch.count >= self.size
        return SharedBatch(batch.rows(self._rows(batch.count))) if is_shared else batch

    def join(self, values: Tensor, count: int) -> Tensor:
        """One value for each of a batch's `count` rows, from those for each member's share."""
        if self.size == 1 or count < self.size:
            return self.average(values)
        whole = values.new_zeros(count, *values.shape[1:])
        whole[self._rows(count)] = values
        return _summed(whole)

    def _rows(self, count: int) -> slice:
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)


ALONE = Replicas()
