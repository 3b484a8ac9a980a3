"""Delivers each step's batch. A batch depends only on the seed, the stream's name and the step."""

import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import torch

from nnunet_lungext.training.batches import Patches, Stream, derived_seed, seed_generators, to_device

# Runs the device operations that complete a stream's patches.
Renderer = Callable[[], Patches]


@dataclass(frozen=True)
class ReadAheadStream:
    """A stream whose host work can run ahead of the step.

    Attributes:
        read: Takes the step and its generator, in any thread. It must not use the global generators.
    """

    read: Callable[[int, np.random.Generator], Renderer]

    def __call__(self, step: int) -> Patches:
        """Serves a plain function that wraps this stream, for which the loader has seeded the global generators."""
        return self.read(step, np.random.default_rng(random.getrandbits(64)))()


@dataclass(frozen=True)
class LimitedStream:
    """A stream that is loaded only where `is_used(step)` is True. The batches of other steps have no entry for it."""

    stream: Stream
    is_used: Callable[[int], bool]

    def __call__(self, step: int) -> Patches:
        return self.stream(step)


class BatchLoader(Iterator[dict[str, Patches]]):
    """The iterator that `load_batches` returns. Its threads start with the first batch."""

    def __init__(
        self, streams: Mapping[str, Stream], steps: range, seed: int, device: torch.device, thread_count: int
    ) -> None:
        self._streams, self._steps, self._seed, self._device = streams, iter(steps), seed, device
        self._pending: deque[Future[dict[str, Renderer]]] = deque()
        self._queue_length = thread_count + 2
        self._executor = None
        if thread_count:
            initializer = None
            if device.type == "cuda":
                # A new thread would otherwise pin memory in a context on GPU 0, whichever GPU this rank has.
                index = torch.cuda.current_device() if device.index is None else device.index
                initializer = partial(torch.cuda.set_device, index)
            self._executor = ThreadPoolExecutor(thread_count, "read-ahead", initializer)

    def __next__(self) -> dict[str, Patches]:
        if self._executor is None:
            renderers = self._read_step(next(self._steps))
        else:
            for step in islice(self._steps, self._queue_length - len(self._pending)):
                self._pending.append(self._executor.submit(self._read_step, step))
            if not self._pending:
                raise StopIteration
            renderers = self._pending.popleft().result()
        return {name: render() for name, render in renderers.items()}

    def close(self) -> None:
        """Ends the iteration, and joins the threads once their current reads are complete."""
        self._steps = iter(range(0))
        self._pending.clear()
        if self._executor is not None:
            self._executor.shutdown(cancel_futures=True)

    def _read_step(self, step: int) -> dict[str, Renderer]:
        renderers: dict[str, Renderer] = {}
        for name, stream in self._streams.items():
            while isinstance(stream, LimitedStream) and stream.is_used(step):
                stream = stream.stream
            seed = derived_seed(self._seed, name, step)
            if isinstance(stream, ReadAheadStream):
                renderers[name] = stream.read(step, np.random.default_rng(seed))
            elif not isinstance(stream, LimitedStream):
                renderers[name] = partial(self._call_function, stream, step, seed)
        return renderers

    def _call_function(self, stream: Stream, step: int, seed: int) -> Patches:
        seed_generators(seed, self._device)
        return to_device(stream(step), self._device)


def load_batches(
    streams: Mapping[str, Stream], steps: range, *, seed: int, device: torch.device, thread_count: int = 2
) -> BatchLoader:
    """Returns a closable iterator of `{name: patches}` on `device`, one for each of `steps`.

    Args:
        streams: Those of `PatchSource` are read ahead. A plain function of the step runs in the caller's thread,
            after the global generators have been seeded.
        thread_count: Of read-ahead threads. With 0, the caller's thread reads. It does not change the batches.
    """
    return BatchLoader(streams, steps, seed, device, thread_count)
