"""Measures the time and memory of one step, and the cost of one tile."""

import math
import statistics
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

TILE = (1, 1, 24, 256, 256)


class PeakBytes(TorchDispatchMode):
    """The most bytes alive at once in tensors made inside the context: activations and gradients."""

    def __init__(self) -> None:
        super().__init__()
        self.alive: dict[int, int] = {}
        self.peak = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        given = {id(leaf.untyped_storage()) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            if id(storage) not in given and id(storage) not in self.alive:
                self.alive[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.alive.pop, id(storage))
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


def read_clock(device: torch.device) -> float:
    """Returns the time in seconds, once the device has finished its queued work."""
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def measure_seconds(work: Callable[[], Any], repeat_count: int, device: torch.device) -> float:
    """Returns the median of three means of `repeat_count` calls on a GPU, or the median call on a CPU."""
    group_count, call_count = (3, repeat_count) if device.type == "cuda" else (repeat_count, 1)
    means = []
    for _ in range(group_count):
        start = read_clock(device)
        for _ in range(call_count):
            work()
        means.append((read_clock(device) - start) / call_count)
    return statistics.median(means)


def measure_peak_bytes(run_step: Callable[[], Any], device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        run_step()
        return torch.cuda.max_memory_allocated()
    with PeakBytes() as memory:
        run_step()
    return memory.peak


def _count_convolution_flops(input_shape: Any, kernel_shape: Any, *options: Any, out_shape: Any, **named: Any) -> int:
    return 2 * math.prod(out_shape) * math.prod(kernel_shape[1:])


def measure_tile(network: torch.nn.Module, repeat_count: int) -> dict[str, float]:
    """Returns the parameter count in millions, and the GFLOP and seconds of one forward pass on a CPU."""
    tile = torch.randn(TILE)
    mapping = {torch.ops.aten.mkldnn_convolution: _count_convolution_flops}
    with torch.no_grad(), FlopCounterMode(display=False, custom_mapping=mapping) as counter:
        network(tile)
    with torch.inference_mode():
        seconds = measure_seconds(lambda: network(tile), repeat_count, tile.device)
    parameter_count = sum(parameter.numel() for parameter in network.parameters())
    return {"parameters_m": parameter_count / 1e6, "tile_gflop": counter.get_total_flops() / 1e9, "tile_s": seconds}
