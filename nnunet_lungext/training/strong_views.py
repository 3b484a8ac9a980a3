"""Strong augmentation of a batch on its device. Maps of labels or probabilities move with the images."""

import math
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import Tensor

# In standard deviations of the normalised scan. Larger changes harmed the outlines of ground glass.
_LARGEST_CONTRAST_CHANGE = _LARGEST_BRIGHTNESS_CHANGE = 0.075
_LARGEST_NOISE = 0.045
_BOX_SHARES = (0.25, 0.5)


class RandomSymmetry:
    """Swaps and mirrors the axes of a patch.

    Args:
        mirror_axes: Only these are mirrored, and swapped among those that are alike in length and spacing.
    """

    def __init__(self, size: Sequence[int], spacing: Sequence[float], mirror_axes: Sequence[int]) -> None:
        self._mirror_axes = mirror_axes
        alike = [
            [
                other
                for other in mirror_axes
                if size[other] == size[axis] and math.isclose(spacing[other], spacing[axis], rel_tol=0.1)
            ]
            for axis in mirror_axes
        ]
        self._swappable = max(alike, key=len, default=[])

    def __call__(self, patch: Tensor) -> Tensor:
        swapped = dict(zip(self._swappable, random.sample(self._swappable, len(self._swappable)), strict=True))
        patch = patch.permute(0, *(swapped.get(axis, axis) + 1 for axis in range(patch.ndim - 1)))
        return patch.flip([axis + 1 for axis in self._mirror_axes if random.random() < 0.5])


def with_boxes_swapped(patches: Tensor) -> Tensor:
    """CutMix: each patch takes a random box from the one before it. A batch of one stays as it is."""
    mixed = patches.clone()
    for index in range(len(patches)):
        side = random.uniform(*_BOX_SHARES) ** (1 / (patches.ndim - 2))
        box = [slice(None)]
        for length in patches.shape[2:]:
            width = round(length * side)
            start = random.randint(0, length - width)
            box.append(slice(start, start + width))
        mixed[index][tuple(box)] = patches[index - 1][tuple(box)]
    return mixed


def with_changed_intensities(images: Tensor) -> Tensor:
    """Draws contrast, brightness and the strength of Gaussian noise for each patch and channel."""
    shape = (3, *images.shape[:2], *[1] * (images.ndim - 2))
    contrast, brightness, noise = images.new_empty(shape).uniform_(-1, 1)
    changed = images * (1 + _LARGEST_CONTRAST_CHANGE * contrast) + _LARGEST_BRIGHTNESS_CHANGE * brightness
    return changed + torch.randn_like(images) * (_LARGEST_NOISE * noise)


class View(NamedTuple):
    """Patches, the maps that belong to them, and any mask of the voxels that count."""

    images: Tensor
    maps: Tensor
    valid: Tensor | None = None


class StrongViews:
    """Permutes and flips the axes of patches, mixes them, and changes their intensities."""

    def __init__(self, symmetry: Callable[[Tensor], Tensor]) -> None:
        self.symmetry = symmetry

    @classmethod
    def of(cls, trainer: nnUNetTrainer) -> Self:
        """Mirrors along the axes that the trainer's own augmentation does."""
        size, spacing = trainer.configuration_manager.patch_size, trainer.configuration_manager.spacing
        *_, mirror_axes = trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        return cls(RandomSymmetry(size, spacing, mirror_axes or ()))

    def _apply_symmetries(self, patches: Tensor) -> Tensor:
        return torch.stack([self.symmetry(patch) for patch in patches])

    def __call__(self, images: Tensor, maps: Tensor, valid: Tensor | None = None, *, mixed: bool = True) -> View:
        stacked = torch.cat([images, maps, *([] if valid is None else [valid])], 1)
        if mixed:
            # A lone patch is mixed with another view of itself.
            partners = stacked if len(stacked) > 1 else torch.cat([stacked, stacked])
            stacked = with_boxes_swapped(self._apply_symmetries(partners))[: len(stacked)]
        else:
            stacked = self._apply_symmetries(stacked)
        images, maps, counted = stacked.tensor_split([images.shape[1], images.shape[1] + maps.shape[1]], 1)
        return View(with_changed_intensities(images), maps.contiguous(), None if valid is None else counted.bool())
