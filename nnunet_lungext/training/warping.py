"""Linear sampling of patches. Coordinates are (B, axes, ...), in voxels and in the order of the tensor's own axes."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional


def voxel_coordinates(size: Sequence[int], device: torch.device | None = None) -> Tensor:
    """Returns (axes, *size), in which each voxel holds its own index."""
    lines = [torch.arange(length, dtype=torch.float32, device=device) for length in size]
    return torch.stack(torch.meshgrid(lines, indexing="ij"))


def sample_at(maps: Tensor, coordinates: Tensor, *, mode: str = "bilinear") -> Tensor:
    """Reads maps (B, C, ...) at some coordinates. Beyond its border, a map continues with its outermost voxels."""
    axes = zip(coordinates.unbind(1), maps.shape[2:], strict=True)
    # grid_sample takes the last axis first, and puts the outer edges at -1 and 1.
    grid = torch.stack([(2 * index + 1) / length - 1 for index, length in axes][::-1], -1)
    # A coordinate of NaN makes the CPU's backward pass write out of bounds.
    return functional.grid_sample(maps, grid.nan_to_num(), mode, padding_mode="border", align_corners=False)


def displaced(maps: Tensor, displacement: Tensor) -> Tensor:
    """Returns maps(x + displacement(x)). Two channels of displacement move a 3d patch in-plane only."""
    size = maps.shape[2:]
    if displacement.shape[1] < len(size):
        displacement = torch.cat([torch.zeros_like(displacement[:, :1]), displacement], 1)
    return sample_at(maps, voxel_coordinates(size, maps.device) + displacement)
