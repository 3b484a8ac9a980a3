"""Linear upsampling by an integer factor along each axis."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from nnunet_lungext.networks.layout import channels_last


def upsample(x: Tensor, factors: Sequence[int]) -> Tensor:
    """Upsamples (B, C, ...) as `functional.interpolate` does, and keeps its type under autocast."""
    if torch.compiler.is_compiling():
        return upsample_by_shifts(x, factors)
    size = [length * factor for length, factor in zip(x.shape[2:], factors, strict=True)]
    with torch.autocast(x.device.type, enabled=False):
        return functional.interpolate(channels_last(x), size, mode="trilinear" if x.ndim == 5 else "bilinear")


def upsample_by_shifts(x: Tensor, factors: Sequence[int]) -> Tensor:
    """The implementation for `torch.compile`, whose gradient of `interpolate` needs 8 atomic additions per voxel."""
    voxels = x.movedim(1, -1)
    for axis, factor in enumerate(factors, 1):
        if factor > 1:
            length = voxels.shape[axis]
            before = torch.cat([voxels.narrow(axis, 0, 1), voxels.narrow(axis, 0, length - 1)], axis)
            after = torch.cat([voxels.narrow(axis, 1, length - 1), voxels.narrow(axis, length - 1, 1)], axis)
            offsets = [(index + 0.5) / factor - 0.5 for index in range(factor)]
            phases = [
                (1 - abs(offset)) * voxels + abs(offset) * (before if offset < 0 else after) for offset in offsets
            ]
            voxels = torch.stack(phases, axis + 1).flatten(axis, axis + 1)
    return voxels.movedim(-1, 1)
