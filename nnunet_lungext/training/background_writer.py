"""Writes a checkpoint while training continues."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

from torch import Tensor
from torch.utils._pytree import tree_map_only


def copy_to_host(tree: Any) -> Any:
    """Copies nested containers and their tensors. A tensor that is listed under several keys is copied once."""
    copies: dict[tuple[Any, ...], Tensor] = {}

    def copy_tensor(tensor: Tensor) -> Tensor:
        key = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if key not in copies:
            copies[key] = tensor.to("cpu", copy=True)
        return copies[key]

    return tree_map_only(Tensor, copy_tensor, tree)


class BackgroundWriter:
    """Runs one write at a time in a thread. Leaving its context joins the thread."""

    def __init__(self) -> None:
        self._executor: ThreadPoolExecutor | None = None
        self._pending: Future[None] | None = None

    @property
    def is_open(self) -> bool:
        return self._executor is not None

    def __enter__(self) -> Self:
        self._executor = ThreadPoolExecutor(1, "checkpoint")
        return self

    def __exit__(self, *error: object) -> None:
        executor, self._executor = self._executor, None
        if executor is not None:
            executor.shutdown()

    def submit(self, write: Callable[[], None]) -> None:
        assert self._executor is not None
        self.wait()
        self._pending = self._executor.submit(write)

    def wait(self) -> None:
        """Blocks until the last write is complete, and raises its error."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()
