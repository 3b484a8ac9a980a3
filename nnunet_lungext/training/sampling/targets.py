"""Converts a batch of segmentations to the targets that nnU-Net's losses take."""

from collections.abc import Sequence

import numpy as np
import torch
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import Tensor
from torch.nn import functional

from nnunet_lungext.training.sampling.transfer import upload_array


class TargetBuilder:
    """Builds int16 labels (B, 1, ...), or boolean regions (B, R, ...) with any ignore label as the last one.

    Args:
        scales: Of deep supervision, one factor per axis for each output. None gives one tensor instead of a list.
    """

    def __init__(self, labels: LabelManager, scales: Sequence[Sequence[float]] | None, device: torch.device) -> None:
        self._scales = scales
        self._region_table = None
        if labels.has_regions:
            regions = [*labels.foreground_regions, *([labels.ignore_label] if labels.has_ignore_label else [])]
            # A lookup table over all int16 labels, since torch.isin may synchronise.
            table = np.stack([np.isin(np.arange(2**15), region) for region in regions], 1)
            self._region_table = upload_array(table, torch.bool, device)

    def __call__(self, segmentation: Tensor) -> Tensor | list[Tensor]:
        target = segmentation.clamp(min=0)
        if self._region_table is not None:
            target = self._region_table[target[:, 0].int()].movedim(-1, 1).contiguous()
        if self._scales is None:
            return target
        # interpolate does not take int16 or bool.
        as_float, shape = target.float(), list(target.shape[2:])
        sizes = [[round(n * factor) for n, factor in zip(shape, scale, strict=True)] for scale in self._scales]
        return [
            target if size == shape else functional.interpolate(as_float, size, mode="nearest-exact").to(target.dtype)
            for size in sizes
        ]
