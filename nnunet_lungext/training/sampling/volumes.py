"""Opens preprocessed cases, from memory or from disk, with identical values from each."""

import functools
import math
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetBaseDataset

from nnunet_lungext import compat

_MAX_CASES_WITH_CACHED_LOCATIONS = 256


@dataclass(frozen=True)
class Volume:
    """A case's data (C, D, H, W) and segmentation (1, D, H, W), as file handles or arrays."""

    data: Any
    segmentation: Any

    @property
    def shape(self) -> np.ndarray:
        return np.array(self.data.shape[1:])


class VolumeCache:
    """Keeps each case decompressed in host memory from its first use on, within `budget_bytes`. Thread-safe.

    Nothing is evicted: cases are drawn uniformly, so no replacement policy would raise the hit rate.
    """

    def __init__(self, budget_bytes: float) -> None:
        self._free_bytes = budget_bytes
        # None while a thread decompresses the case. Other threads read from its files until then.
        self._volumes: dict[tuple[nnUNetBaseDataset, str], Volume | None] = {}
        self._read_locations = functools.lru_cache(_MAX_CASES_WITH_CACHED_LOCATIONS)(compat.read_foreground_locations)
        self._lock = threading.Lock()

    def open_volume(self, cases: nnUNetBaseDataset, case: str) -> Volume:
        """Returns the cached arrays of `case`, or its file handles if it does not fit the budget."""
        key = (cases, case)
        if cached := self._volumes.get(key):
            return cached
        handles = cases.load_case(case)[:2]
        byte_count = sum(math.prod(handle.shape) * handle.dtype.itemsize for handle in handles)
        with self._lock:
            if byte_count > self._free_bytes or key in self._volumes:
                return Volume(*handles)
            self._free_bytes -= byte_count
            self._volumes[key] = None
        volume = self._volumes[key] = Volume(*(handle[:] for handle in handles))
        return volume

    def read_locations(self, cases: nnUNetBaseDataset, case: str) -> dict[compat.LabelKey, np.ndarray]:
        """Returns voxel indices (N, 3) for each class or region that the labelled `case` contains."""
        # nnU-Net's location store shares one blosc2 handle among its callers.
        with self._lock:
            return self._read_locations(Path(cases.source_folder, case))
