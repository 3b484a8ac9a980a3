"""What a pseudo-PET (B, 1, ...) is compared with in Zhou et al. 2024: the PET, and a teacher's rotated view."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def covered_mse(predicted: Tensor, pet: Tensor, covered: Tensor) -> Tensor:
    """The mean of (predicted - pet)^2 over the batch's covered voxels, or 0 if there are none."""
    return torch.where(covered, predicted - pet, 0).square().sum() / covered.sum().clamp_min(1)


def _rotate_samples(batch: Tensor, rotation_counts: Tensor) -> Tensor:
    """Rotates each sample by its multiple of 90 degrees, as one permutation of the pixels of a plane."""
    pixels = torch.arange(batch.shape[-2] * batch.shape[-1], device=batch.device).view(batch.shape[-2:])
    permutations = torch.stack([pixels.rot90(count).flatten() for count in range(4)])
    planes = batch.flatten(-2).flatten(1, -2)
    return planes.gather(2, permutations[rotation_counts % 4, None].expand_as(planes)).view(batch.shape)


def rotated_prediction(network: Callable[[Tensor], Tensor], images: Tensor, quarter_turns: Sequence[int]) -> Tensor:
    """R^-1 network(R images), where R rotates each sample in the plane of its last two axes."""
    rotation_counts = torch.tensor(quarter_turns, pin_memory=images.is_cuda).to(images.device, non_blocking=True)
    return _rotate_samples(network(_rotate_samples(images, rotation_counts)), -rotation_counts)
