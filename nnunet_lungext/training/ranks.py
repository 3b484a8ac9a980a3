"""The processes that train one fold together, under `torchrun` or nnU-Net's `-num_gpus`. Usually there is just one."""

import atexit
import os
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from nnunet_lungext.errors import LungextError
from nnunet_lungext.training.host_messages import HostChannel

Value = TypeVar("Value")

# Ranks finish their shares of the final validation at very different times.
_LONGEST_WAIT = timedelta(hours=2)


def _group_exists() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def _leave_group() -> None:
    if _group_exists():
        distributed.destroy_process_group()


def _in_one_message(tensors: Iterable[Tensor], collective: Callable[[Tensor], Any]) -> None:
    if tensors := [tensor.detach() for tensor in tensors]:
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        collective(flat)
        parts = flat.split([tensor.numel() for tensor in tensors])
        torch._foreach_copy_(tensors, [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)])


class Ranks:
    """Every rank must call the methods from `join` on, and in the same order. None of them waits for a GPU.

    Attributes:
        rank: This process's number among all `count`. Rank 0 writes the results.
        on_this_machine: How many of them share this machine's cores.
        device: This rank's own.
    """

    def __init__(self, device: torch.device) -> None:
        self.rank, self.count = 0, 1
        if _group_exists():
            self.rank, self.count = distributed.get_rank(), distributed.get_world_size()
        elif "LOCAL_RANK" in os.environ:
            self.rank, self.count = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        # Under -num_gpus, these variables can only be left over from whatever started the parent.
        launched = [os.environ.get(name) for name in ("RANK", "WORLD_SIZE")] == [str(self.rank), str(self.count)]
        local = os.environ if launched and self.count > 1 else {}
        self.on_this_machine = int(local.get("LOCAL_WORLD_SIZE", self.count))
        index = int(local.get("LOCAL_RANK", self.rank))
        self.device = torch.device("cuda", index) if device.type == "cuda" else device
        self._hosts: HostChannel | None = None

    def share(self, batch_size: int) -> range:
        """Returns which of a batch's samples are this rank's."""
        size, extra = divmod(batch_size, self.count)
        start = self.rank * size + min(self.rank, extra)
        return range(start, start + size + (self.rank < extra))

    def join(self) -> None:
        """Connects to the other ranks, unless that is done."""
        if self.count == 1 or self._hosts is not None:
            return
        if not _group_exists():
            distributed.init_process_group("nccl" if self.device.type == "cuda" else "gloo", timeout=_LONGEST_WAIT)
            # After an error on one rank, NCCL's farewell would wait for the others, and the job would hang.
            if self.device.type != "cuda":
                self.leave_at_exit()
        self._hosts = HostChannel(self.rank, self.count, _LONGEST_WAIT)

    def leave_at_exit(self) -> None:
        if self.count > 1:
            atexit.register(_leave_group)

    def gather(self, value: Value) -> list[Value]:
        """Returns every rank's value, in the ranks' order."""
        self.join()
        return self._hosts.gather(value) if self._hosts else [value]

    def on_first(self, work: Callable[[], Value]) -> Value:
        """Runs on rank 0 while the others wait. All get its result, or its refusal."""
        if self.count == 1:
            return work()
        outcome: Any
        try:
            outcome = work() if self.rank == 0 else None
        except (LungextError, OSError) as error:
            outcome = LungextError(str(error))
        if isinstance(outcome := self.gather(outcome)[0], LungextError):
            raise outcome
        return outcome

    def average(self, tensors: Iterable[Tensor]) -> None:
        """Replaces each fp32 tensor by its mean over the ranks."""
        if self.count > 1:
            _in_one_message(tensors, lambda flat: distributed.all_reduce(flat.div_(self.count)))

    def mean(self, value: Tensor) -> Tensor:
        """Returns the mean over the ranks, without a gradient. Whatever steers a network's update must go by this."""
        value = value.detach().clone()
        self.average([value])
        return value

    def copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        """Gives each fp32 tensor the values that it has on rank 0."""
        if self.count > 1:
            _in_one_message(tensors, lambda flat: distributed.broadcast(flat, 0))
