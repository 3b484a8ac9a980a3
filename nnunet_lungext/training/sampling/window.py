"""Maps a patch to the voxels of a scan, and resamples images and labels by that one grid."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nnunet_lungext.training.sampling.transfer import upload_array

# nnU-Net's label for voxels outside the scan or outside its nonzero mask.
OUTSIDE_LABEL = -1
# Bounds the memory of the one-hot maps for any number of labels.
_LABELS_PER_PASS = 8


def build_affine_field(matrix: np.ndarray, center: np.ndarray, size: np.ndarray, device: torch.device) -> Tensor:
    """Returns (len(center), *size): `center + matrix @ offset` for each voxel's offset from the middle of `size`."""
    # A sum of one line per axis. A matrix product would be subject to TF32 and autocast.
    lines = [np.outer(column, np.arange(n) - (n - 1) / 2) for column, n in zip(matrix.T, size, strict=True)]
    lines[0] += center[:, None]
    uploaded = upload_array(np.concatenate(lines, 1), torch.float32, device).split(size.tolist(), 1)
    field, *others = (
        line.view(len(center), *(-1 if other == axis else 1 for other in range(len(size))))
        for axis, line in enumerate(uploaded)
    )
    return sum(others, field)


class Window:
    """The position of one patch in a scan. All arguments but `matrix` have three axes and count voxels.

    Args:
        shape: Of the scan.
        origin: The first index of nnU-Net's crop, in whose middle the patch lies. Voxels beyond the crop are padding.
        matrix: Maps offsets in the patch to offsets in the scan, along the last two or three axes. None copies voxels.
        nearest: Takes the nearest voxel and reflects at the border, instead of interpolating and padding. Blurred
            vessels, and corners filled with the normalised 0, would look like ground glass.

    Attributes:
        slices: The voxels of a (C, D, H, W) array that the patch needs.
    """

    def __init__(
        self,
        shape: np.ndarray,
        origin: np.ndarray,
        crop_size: np.ndarray,
        patch_size: np.ndarray,
        matrix: np.ndarray | None = None,
        *,
        nearest: bool = False,
    ) -> None:
        self._patch_size, self._nearest = patch_size, nearest
        self._copied_axis_count = 3 if matrix is None else 3 - len(matrix)
        start = origin + crop_size // 2 - patch_size // 2
        lower, upper = start.copy(), start + patch_size
        self._matrix, center = np.eye(3), start + (patch_size - 1) / 2
        if matrix is not None:
            warped = slice(self._copied_axis_count, None)
            self._matrix[warped, warped] = matrix
            center[warped] = (origin + (crop_size - 1) / 2)[warped]
            radius = np.abs(self._matrix) @ (patch_size - 1) / 2
            lower[warped] = np.maximum(np.floor(center - radius), origin)[warped]
            upper[warped] = np.minimum(np.floor(center + radius) + 2, origin + crop_size)[warped]
        first, last = np.maximum(lower, 0), np.minimum(upper, shape)
        self.slices = (slice(None), *map(slice, first.tolist(), last.tolist()))
        self._center_in_plain_patch, self._center_in_crop, self._crop_shape = (
            center - start,
            center - first,
            last - first,
        )
        margins = np.stack([first - lower, upper - last], 1)
        margins[self._copied_axis_count :] = 0
        self._padding = margins[::-1].ravel().tolist()

    def build_coordinates(self, axis_count: int, device: torch.device) -> Tensor:
        """Returns (axis_count, ...): each voxel's position in the patch that has the same `origin` and no `matrix`."""
        axes = slice(-axis_count, None)
        center = self._center_in_plain_patch[axes]
        return build_affine_field(self._matrix[axes, axes], center, self._patch_size[axes], device)

    def resample(
        self, data: Tensor, segmentation: Tensor | None = None, labels: Sequence[int] = ()
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the patch of the crops `data` (C, ...) and `segmentation` (1, ...), which `slices` has selected.

        Args:
            labels: All values of `segmentation` but OUTSIDE_LABEL, ascending.
        """
        if self._copied_axis_count < 3:
            sample = self._build_sampling_function(data.device)
            if segmentation is None:
                data = sample(data)
            elif self._nearest:
                data, sampled_labels = sample(torch.cat([data, segmentation])).tensor_split([-1])
                segmentation = sampled_labels.to(segmentation.dtype)
            else:
                data, segmentation = _interpolate_with_labels(data, segmentation, sample, labels)
        if any(self._padding):
            data = functional.pad(data, self._padding)
            if segmentation is not None:
                segmentation = functional.pad(segmentation, self._padding, value=OUTSIDE_LABEL)
        return data, segmentation

    def _build_sampling_function(self, device: torch.device) -> Callable[[Tensor], Tensor]:
        # Without rotation, the slices are interpolated separately: the CPU's grid_sample is 4 times as fast in 2d.
        separable = self._copied_axis_count == 0 and not self._nearest and np.count_nonzero(self._matrix) == 3
        first_axis = 1 if separable else self._copied_axis_count
        axes, lengths = slice(first_axis, None), self._crop_shape[first_axis:]
        # grid_sample takes the last axis first, and puts the outer edges at -1 and 1.
        matrix = 2 * self._matrix[axes, axes] / lengths[:, None]
        center = (2 * self._center_in_crop[axes] + 1) / lengths - 1
        grid = build_affine_field(matrix[::-1], center[::-1], self._patch_size[axes], device).movedim(0, -1)[None]
        mode, padding = ("nearest", "reflection") if self._nearest else ("bilinear", "zeros")

        def sample(maps: Tensor) -> Tensor:
            # Slices that the grid does not cover become channels.
            flat = maps.reshape(1, -1, *lengths.tolist())
            sampled = functional.grid_sample(flat, grid, mode, padding, align_corners=False)
            return sampled.view(*maps.shape[: 1 + first_axis], *sampled.shape[2:])

        if not separable:
            return sample
        interpolate_slices = self._build_slice_interpolation(device)
        return lambda maps: interpolate_slices(sample(maps))

    def _build_slice_interpolation(self, device: torch.device) -> Callable[[Tensor], Tensor]:
        count, available = self._patch_size[0], self._crop_shape[0]
        positions = self._center_in_crop[0] + self._matrix[0, 0] * (np.arange(count) - (count - 1) / 2)
        neighbours = np.floor(np.stack([positions, positions + 1]))
        weights = (1 - np.abs(neighbours - positions)) * ((neighbours >= 0) & (neighbours < available))
        lower, upper = upload_array(neighbours.clip(0, available - 1), torch.int64, device)
        lower_weight, upper_weight = upload_array(weights[..., None, None], torch.float32, device)
        return lambda maps: (
            maps.index_select(1, lower).mul_(lower_weight).addcmul_(maps.index_select(1, upper), upper_weight)
        )


def _interpolate_with_labels(
    data: Tensor, segmentation: Tensor, sample: Callable[[Tensor], Tensor], labels: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Returns `sample(data)`, and for each voxel the label whose one-hot map is largest after `sample`."""
    values = upload_array(np.reshape(labels, (-1, 1, 1, 1)), segmentation.dtype, segmentation.device)
    for index, group in enumerate(values.split(_LABELS_PER_PASS)):
        # The data joins the first pass, since most of a pass goes into the interpolation weights.
        offset = 0 if index else len(data)
        maps = data.new_empty((offset + len(group), *segmentation.shape[1:]))
        torch.eq(segmentation, group, out=maps[offset:])
        if index == 0:
            maps[:offset] = data
            data, scores = sample(maps).tensor_split([offset])
        else:
            scores = sample(maps)
        group_sum, group_score = scores.sum(0, keepdim=True), scores.amax(0, keepdim=True)
        # On the CPU, this is 4 times as fast as argmax.
        group_label = scores.eq_(group_score).mul_(group).amax(0, keepdim=True)
        if index == 0:
            score_sum, best_score, best_label = group_sum, group_score, group_label
        else:
            best_label = group_label.where(group_score > best_score, best_label)
            score_sum, best_score = score_sum + group_sum, best_score.maximum(group_score)
    # The score of OUTSIDE_LABEL, padding included, is 1 - score_sum.
    return data, best_label.to(segmentation.dtype).masked_fill_(score_sum.add_(best_score) < 1, OUTSIDE_LABEL)
