"""A trainer's streams of patches."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetBaseDataset
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import Tensor

from nnunet_lungext.training.batches import Patches, derived_seed
from nnunet_lungext.training.sampling.loader import ReadAheadStream, Renderer
from nnunet_lungext.training.sampling.sampler import Augmentation, Crop, PatchSampler, mirror_patch
from nnunet_lungext.training.sampling.targets import TargetBuilder
from nnunet_lungext.training.sampling.transfer import upload_array
from nnunet_lungext.training.sampling.volumes import VolumeCache
from nnunet_lungext.training.sampling.window import Window
from nnunet_lungext.training.temporal_ensemble import Rotation

# Interpolation has mixed padding or an unknown neighbour into a voxel whose coverage is further than this from 1.
_COVERAGE_TOLERANCE = 1e-4


class PatchSource:
    """Builds a trainer's streams. Their tensors are on its device, and `keys` names each patch's case.

    Args:
        cache_bytes: Host memory for decompressed cases, shared by all streams. Further cases are cropped from disk.
    """

    def __init__(self, trainer: nnUNetTrainer, *, cache_bytes: float = 0) -> None:
        self._device = device = trainer.device
        self._sampler = PatchSampler(trainer, VolumeCache(cache_bytes))
        self._recipe = self._sampler.recipe
        self._build_targets = TargetBuilder(trainer.label_manager, trainer._get_deep_supervision_scales(), device)
        self._batch_size = trainer.batch_size
        self._first_foreground_index = round(trainer.batch_size * (1 - trainer.oversample_foreground_percent))

    def labelled(
        self, cases: nnUNetBaseDataset, strong_probability: Callable[[int], float] | None = None
    ) -> ReadAheadStream:
        """`data` and `target` as stock nnU-Net trains on them. The last patches are centred on foreground.

        Args:
            strong_probability: Takes the step, and returns the probability that the added entry `strong` is True.
                Half of the patches of such a batch get a further rotation and zoom, by nearest voxel.
        """

        def read(step: int, rng: np.random.Generator) -> Renderer:
            if strong_probability is None:
                return partial(self._render_labelled, self._read_labelled(cases, rng, augmented=True))
            strong = bool(rng.random() < strong_probability(step))
            crops = self._read_labelled(cases, rng, augmented=True, strong=strong)
            return lambda: self._render_labelled(crops) | {"strong": strong}

        return ReadAheadStream(read)

    def validation(self, cases: nnUNetBaseDataset) -> ReadAheadStream:
        """`data` and `target` without augmentation."""
        return ReadAheadStream(
            lambda _, rng: partial(self._render_labelled, self._read_labelled(cases, rng, augmented=False))
        )

    def unlabelled(self, cases: nnUNetBaseDataset, batch_size: int) -> ReadAheadStream:
        """Augmented `data` from anywhere in the scans."""
        return ReadAheadStream(
            lambda _, rng: partial(self._render_unlabelled, self._read_unlabelled(cases, batch_size, rng, True))
        )

    def unaugmented(self, cases: nnUNetBaseDataset, batch_size: int) -> ReadAheadStream:
        """`data` from anywhere in the scans, as stored."""
        return ReadAheadStream(
            lambda _, rng: partial(self._render_unlabelled, self._read_unlabelled(cases, batch_size, rng, False))
        )

    def extra_channels(self, cases: nnUNetBaseDataset, batch_size: int) -> ReadAheadStream:
        """Augmented `data`, `extra` (B, E, ...) such as PET, and the boolean `valid` (B, 1, ...) where that is known.

        Args:
            cases: Each one's data holds the network's input channels, the extra ones, and last a channel that is 1
                where those have a value and 0 elsewhere.
        """

        def render(crops: list[Crop]) -> Patches:
            patches = self._render_unlabelled(crops)
            data, extra, coverage = patches["data"].tensor_split([self._sampler.channel_count, -1], 1)
            valid = coverage > 1 - _COVERAGE_TOLERANCE
            return patches | {"data": data.contiguous(), "extra": extra.contiguous(), "valid": valid}

        return ReadAheadStream(lambda _, rng: partial(render, self._read_unlabelled(cases, batch_size, rng, True)))

    def anchors(
        self, cases: nnUNetBaseDataset, batch_size: int, rotation: Rotation, *, seed: int, augmented: bool
    ) -> ReadAheadStream:
        """The same `anchor` at each visit of a generation, and a newly augmented view of it as `data`.

        `coordinates` (B, axes, ...) is the position in the anchor of each voxel of the view. The boolean `valid`
        (B, 1, ...) is False where that is outside the anchor or the scan.

        Args:
            seed: Of the anchors' positions.
            augmented: If False, the view is the anchor itself.
        """
        sampler = self._sampler

        def read(step: int, rng: np.random.Generator) -> Renderer:
            slot, generation = rotation.visit(step)
            anchor_rng = np.random.default_rng(derived_seed(seed, f"anchors of slot {slot}", generation))
            anchors, views = [], []
            for _ in range(batch_size):
                placement = sampler.draw_placement(cases, anchor_rng, enlarged=True)
                augmentation = sampler.draw_augmentation(rng) if augmented else Augmentation()
                anchors.append(sampler.read_crop(placement, Augmentation()))
                views.append(sampler.read_crop(placement, augmentation, with_segmentation=True))
            return partial(self._render_anchors, anchors, views)

        return ReadAheadStream(read)

    def rotated_views(self, cases: nnUNetBaseDataset, batch_size: int) -> ReadAheadStream:
        """An unaugmented `anchor`, and as `data` a view of it that is rotated and zoomed for half of the patches.

        Each voxel of the view is a copy of the anchor's voxel at the whole-numbered `coordinates` (B, axes, ...).
        """

        def read(step: int, rng: np.random.Generator) -> Renderer:
            crops = self._read_unlabelled(cases, batch_size, rng, False)
            return partial(self._render_rotated_views, crops, [self._recipe.draw_strong_matrix(rng) for _ in crops])

        return ReadAheadStream(read)

    def _read_labelled(
        self, cases: nnUNetBaseDataset, rng: np.random.Generator, *, augmented: bool, strong: bool = False
    ) -> list[Crop]:
        sampler, crops = self._sampler, []
        for index in range(self._batch_size):
            foreground = index >= self._first_foreground_index
            placement = sampler.draw_placement(cases, rng, enlarged=augmented, labelled=True, foreground=foreground)
            strong_matrix = self._recipe.draw_strong_matrix(rng) if strong else None
            augmentation = sampler.draw_augmentation(rng, strong_matrix) if augmented else Augmentation()
            crops.append(sampler.read_crop(placement, augmentation, with_segmentation=True))
        return crops

    def _read_unlabelled(
        self, cases: nnUNetBaseDataset, batch_size: int, rng: np.random.Generator, augmented: bool
    ) -> list[Crop]:
        sampler, crops = self._sampler, []
        for _ in range(batch_size):
            placement = sampler.draw_placement(cases, rng, enlarged=augmented)
            crops.append(sampler.read_crop(placement, sampler.draw_augmentation(rng) if augmented else Augmentation()))
        return crops

    def _render_labelled(self, crops: list[Crop]) -> Patches:
        rendered: Any = zip(*map(self._sampler.render_patch, crops), strict=True)
        data, segmentation = map(torch.stack, rendered)
        return {"data": data, "target": self._build_targets(segmentation), "keys": [crop.case for crop in crops]}

    def _render_unlabelled(self, crops: list[Crop]) -> Patches:
        data = torch.stack([self._sampler.render_patch(crop)[0] for crop in crops])
        return {"data": data, "keys": [crop.case for crop in crops]}

    def _render_anchors(self, anchors: list[Crop], views: list[Crop]) -> Patches:
        patches, axis_count = self._render_unlabelled(anchors), self._recipe.axis_count
        rendered = torch.stack([self._sampler.render_patch(view, with_coverage=True)[0] for view in views])
        data, coverage = rendered.tensor_split([-1], 1)
        coordinates = torch.stack(
            [
                mirror_patch(view.window.build_coordinates(axis_count, self._device), view.augmentation.mirror_axes)
                for view in views
            ]
        )
        middle = (self._recipe.patch_size[-axis_count:].reshape(-1, *[1] * axis_count) - 1) / 2
        radius = upload_array(middle, torch.float32, self._device)
        overshoot = (coordinates - radius).abs_().sub_(radius).amax(1, keepdim=True)
        valid = (overshoot < _COVERAGE_TOLERANCE) & (coverage > 1 - _COVERAGE_TOLERANCE)
        return patches | {
            "anchor": patches["data"],
            "data": data.contiguous(),
            "coordinates": coordinates,
            "valid": valid,
        }

    def _render_rotated_views(self, crops: list[Crop], matrices: list[np.ndarray | None]) -> Patches:
        patches, size = self._render_unlabelled(crops), self._recipe.patch_size
        indices = crops[0].window.build_coordinates(self._recipe.axis_count, self._device)
        views: list[Tensor] = []
        for anchor, strong_matrix in zip(patches["data"], matrices, strict=True):
            view = torch.cat([anchor, indices])
            if strong_matrix is not None:
                window = Window(size, np.zeros(3, int), size, size, strong_matrix, nearest=True)
                view = window.resample(view.view(-1, *size.tolist())[window.slices])[0].view_as(view)
            views.append(view)
        data, coordinates = torch.stack(views).tensor_split([-len(indices)], 1)
        return patches | {"anchor": patches["data"], "data": data.contiguous(), "coordinates": coordinates}
