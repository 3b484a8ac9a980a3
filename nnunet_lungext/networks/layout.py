"""The channels-last memory layout, in which convolutions are fastest.

Torch reduces and broadcasts slowly over the spatial axes of such a tensor unless it is also viewed with its channels
last, so gates and means go through the functions here.
"""

import torch
from torch import Tensor


def is_eager_cpu(x: Tensor) -> bool:
    """Returns whether to use the implementations for oneDNN, rather than those for a GPU or `torch.compile`."""
    return x.device.type == "cpu" and not torch.compiler.is_compiling()


def channels_last(x: Tensor) -> Tensor:
    """Returns a feature map or a kernel in the channels-last layout, copying it only if it is not."""
    return x.contiguous(memory_format=torch.channels_last_3d if x.ndim == 5 else torch.channels_last)


def voxel_rows(x: Tensor) -> Tensor:
    """Views (B, C, ...) as (B, voxels, C)."""
    return x.movedim(1, -1).flatten(1, -2)


def from_voxel_rows(rows: Tensor, like: Tensor) -> Tensor:
    """Views (B, voxels, C) as (B, C, ...) with the spatial shape of `like`."""
    return rows.unflatten(1, like.shape[2:]).movedim(-1, 1)


def spatial_mean(x: Tensor) -> Tensor:
    """Global average pooling: (B, C, ...) to (B, C)."""
    rows = voxel_rows(x)
    # On the CPU, mean() would first copy a bf16 map to fp32. On CUDA, autocast keeps this sum from overflowing.
    return rows.sum(1) / rows.shape[1]


def scale_channels(x: Tensor, factors: Tensor) -> Tensor:
    """Multiplies (B, C, ...) by (B, C)."""
    return from_voxel_rows(voxel_rows(x) * factors[:, None].to(x.dtype), x)
