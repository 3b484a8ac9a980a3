"""The types of a batch, and the seeds from which every random draw derives."""

import random
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

Patches = dict[str, Any]
# Takes the step's number, and may draw from the global generators of torch, NumPy and Python.
Stream = Callable[[int], Patches]


def derived_seed(seed: int, purpose: str, number: int = 0) -> int:
    """Returns an independent 32-bit seed for each purpose and number."""
    return int(np.random.SeedSequence([seed, zlib.crc32(purpose.encode()), number]).generate_state(1)[0])


def seed_generators(seed: int, device: torch.device | None = None) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.manual_seed(seed)


def to_device(batch: dict[str, Patches], device: torch.device) -> dict[str, Patches]:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, non_blocking=True), batch)
