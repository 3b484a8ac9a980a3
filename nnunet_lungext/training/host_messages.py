"""Exchanges Python values between ranks through the key-value store at which they met.

Through NCCL the values would queue behind the GPU's work. A gloo group must guess the network interface, and on many
clusters picks one that other nodes cannot reach. Every rank has already reached the store.
"""

import itertools
import os
import pickle
from datetime import timedelta
from typing import Any, TypeVar

from torch import distributed

Value = TypeVar("Value")

_channel_numbers = itertools.count()


class HostChannel:
    """Every rank must create its channels, and call `gather` on them, in the same order."""

    def __init__(self, rank: int, world_size: int, timeout: timedelta) -> None:
        self._rank, self._world_size = rank, world_size
        client = distributed.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timeout)
        # torchrun keeps its store when it restarts the ranks.
        prefix = f"lungext/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_channel_numbers)}"
        # Torch annotates its values as str, but it takes bytes.
        self._store: Any = distributed.PrefixStore(prefix, client)
        self._message_numbers = itertools.count()

    def gather(self, value: Value) -> list[Value]:
        """Returns every rank's value, in rank order. Blocks until all ranks have called it."""
        number = next(self._message_numbers)
        value_keys = [f"{number}/value/{rank}" for rank in range(self._world_size)]
        acknowledgement_keys = [f"{number}/read/{rank}" for rank in range(1, self._world_size)]
        self._store.set(value_keys[self._rank], pickle.dumps(value))
        messages = self._store.multi_get(value_keys)
        # Rank 0 may host the store, so it must not exit before the others have read.
        if self._rank:
            self._store.set(acknowledgement_keys[self._rank - 1], "")
        else:
            self._store.wait(acknowledgement_keys)
            for key in (*value_keys, *acknowledgement_keys):
                self._store.delete_key(key)
        return [pickle.loads(message) for message in messages]
