"""Samples one patch in two phases: draws and reads in any thread, then device operations in the training thread."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetBaseDataset
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import Tensor

from nnunet_lungext.errors import LungextError
from nnunet_lungext.training.sampling.intensity import (
    ChannelTransform,
    apply_intensity_transforms,
    draw_intensity_transforms,
)
from nnunet_lungext.training.sampling.recipe import SpatialRecipe
from nnunet_lungext.training.sampling.transfer import stage_array
from nnunet_lungext.training.sampling.volumes import Volume, VolumeCache
from nnunet_lungext.training.sampling.window import Window


class Placement(NamedTuple):
    """A crop of `crop_size` voxels whose first index in the case is `origin`."""

    case: str
    volume: Volume
    origin: np.ndarray
    crop_size: np.ndarray


class Augmentation(NamedTuple):
    """The parameters of one patch. The defaults change nothing. `matrix` and `nearest` are those of `Window`."""

    matrix: np.ndarray | None = None
    nearest: bool = False
    intensity_transforms: Sequence[tuple[int, ChannelTransform]] = ()
    mirror_axes: Sequence[int] = ()
    masked_channels: Sequence[int] = ()


class Crop(NamedTuple):
    """The voxels that one patch needs, and what is to be done with them."""

    case: str
    data: Tensor
    segmentation: Tensor | None
    window: Window
    augmentation: Augmentation


@contextmanager
def _name_case_in_errors(case: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise LungextError(f"Out of memory while reading the case {case}: {error} Lower cache_gb.") from error
    except Exception as error:
        raise LungextError(
            f"Could not read the preprocessed case {case}: {error!r}. If its files in $nnUNet_preprocessed are "
            "missing or corrupt, preprocess it again. Then continue with --c."
        ) from error


class PatchSampler:
    """nnU-Net's patch placement and augmentation for one trainer. Only `render_patch` must run in its thread."""

    def __init__(self, trainer: nnUNetTrainer, cache: VolumeCache) -> None:
        self.recipe = SpatialRecipe.from_trainer(trainer)
        self.device: torch.device = trainer.device
        self._cache = cache
        masked = trainer.configuration_manager.use_mask_for_norm
        self.channel_count = len(masked)
        self._masked_channels = np.flatnonzero(masked).tolist()
        labels = trainer.label_manager
        self._labels = sorted({0, *labels.all_labels, *([labels.ignore_label] if labels.has_ignore_label else [])})
        self._annotated_key = (-1, *labels.all_labels) if labels.has_ignore_label else None

    def draw_placement(
        self,
        cases: nnUNetBaseDataset,
        rng: np.random.Generator,
        *,
        enlarged: bool,
        labelled: bool = False,
        foreground: bool = False,
    ) -> Placement:
        """Draws a case and a position in it.

        Args:
            enlarged: Whether the crop has the size that augmentation needs.
            labelled: With an ignore label, centres the crop on an annotated voxel.
            foreground: Centres the crop on a voxel of a random foreground class, if the case has one.
        """
        case = cases.identifiers[rng.integers(len(cases.identifiers))]
        crop_size = self.recipe.enlarged_size if enlarged else self.recipe.patch_size
        with _name_case_in_errors(case):
            volume = self._cache.open_volume(cases, case)
            centred = foreground or (labelled and self._annotated_key is not None)
            locations = self._cache.read_locations(cases, case) if centred else {}
        candidates = [voxels for key, voxels in locations.items() if foreground and key != self._annotated_key]
        if candidates := candidates or [voxels for key, voxels in locations.items() if key == self._annotated_key]:
            origin = rng.choice(candidates[rng.integers(len(candidates))]) - crop_size // 2
        else:
            origin = self.recipe.draw_origin(volume.shape, crop_size, rng)
        return Placement(case, volume, origin, crop_size)

    def draw_augmentation(self, rng: np.random.Generator, strong_matrix: np.ndarray | None = None) -> Augmentation:
        """Draws nnU-Net's augmentation. A `strong_matrix` is composed into it, and selects nearest-voxel sampling."""
        recipe = self.recipe
        matrix = recipe.draw_matrix(rng)
        if strong_matrix is not None:
            matrix = strong_matrix if matrix is None else matrix @ strong_matrix
        transforms = draw_intensity_transforms(self.channel_count, recipe.axis_count, recipe.warped_axis_count, rng)
        return Augmentation(
            matrix, strong_matrix is not None, transforms, recipe.draw_mirror_axes(rng), self._masked_channels
        )

    def read_crop(self, placement: Placement, augmentation: Augmentation, *, with_segmentation: bool = False) -> Crop:
        """Reads the voxels of one patch. The segmentation is also read if `augmentation` masks a channel."""
        case, volume, origin, crop_size = placement
        window = Window(
            volume.shape, origin, crop_size, self.recipe.patch_size, augmentation.matrix, nearest=augmentation.nearest
        )
        with _name_case_in_errors(case):
            data, segmentation = stage_array(volume.data[window.slices], torch.float32, self.device), None
            if with_segmentation or augmentation.masked_channels:
                segmentation = stage_array(volume.segmentation[window.slices], torch.int16, self.device)
        return Crop(case, data, segmentation, window, augmentation)

    def render_patch(self, crop: Crop, *, with_coverage: bool = False) -> tuple[Tensor, Tensor | None]:
        """Returns the data (C, ...) and any segmentation (1, ...) of a patch on the device. Overwrites `crop.data`.

        Channels after the network's inputs get the spatial transforms only.

        Args:
            with_coverage: Appends a channel that is 1 inside the scan's nonzero mask, and 0 outside.
        """
        augmentation = crop.augmentation
        data, segmentation = crop.data.to(self.device, non_blocking=True), crop.segmentation
        if segmentation is not None:
            segmentation = segmentation.to(self.device, non_blocking=True)
            if with_coverage:
                data = torch.cat([data, segmentation >= 0])
                segmentation = segmentation if augmentation.masked_channels else None
        data, segmentation = crop.window.resample(data, segmentation, self._labels)
        if self.recipe.axis_count == 2:
            data, segmentation = data[:, 0], None if segmentation is None else segmentation[:, 0]
        apply_intensity_transforms(data, augmentation.intensity_transforms)
        if segmentation is not None:
            if augmentation.masked_channels:
                outside = segmentation[0] < 0
                for index in augmentation.masked_channels:
                    data[index].masked_fill_(outside, 0)
            segmentation = mirror_patch(segmentation, augmentation.mirror_axes)
        return mirror_patch(data, augmentation.mirror_axes), segmentation


def mirror_patch(patch: Tensor, axes: Sequence[int]) -> Tensor:
    """Flips `patch` (C, ...) along the spatial `axes`."""
    return patch.flip([axis + 1 for axis in axes]) if axes else patch
