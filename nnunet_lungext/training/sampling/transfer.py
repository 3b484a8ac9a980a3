"""Host-to-device copies that do not synchronise the host."""

import numpy as np
import torch
from torch import Tensor


def stage_array(array: np.ndarray, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns a contiguous host copy of `array`, in pinned memory if `device` is CUDA."""
    staged = torch.empty(array.shape, dtype=dtype, pin_memory=device.type == "cuda")
    # NumPy's copy releases the GIL and, unlike torch's, starts no thread pool in each read-ahead thread.
    np.copyto(staged.numpy(), array, casting="unsafe")
    return staged


def upload_array(array: np.ndarray, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns a copy of `array` on `device`."""
    return stage_array(array, dtype, device).to(device, non_blocking=True)
