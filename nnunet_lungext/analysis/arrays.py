"""Volumes as arrays in one orientation, so that no result depends on how a file was stored."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnunet_lungext.imaging.geometry import index_to_world, lps_view, onto_grid, same_grid, turn_towards
from nnunet_lungext.imaging.values import checked_labels
from nnunet_lungext.imaging.volumes import read_volume

Box = tuple[slice, ...]


@dataclass(frozen=True)
class Grid:
    """A file's voxels, indexed (z, y, x) towards the patient's head, back and left. Oblique axes take the nearest."""

    image: sitk.Image
    path: Path

    @property
    def voxels(self) -> np.ndarray:
        """The file's values, without a copy. Keep the grid while you use them."""
        return lps_view(self.image)[0]

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return self.voxels.shape

    @cached_property
    def spacing(self) -> tuple[float, ...]:
        """Millimetres along (z, y, x)."""
        return tuple(lps_view(self.image)[1])

    @cached_property
    def _turn(self) -> tuple[list[int], list[bool]]:
        """For our x, y and z: the file's axis, and whether it runs the other way."""
        return turn_towards(self.image, np.eye(3))

    def slice_number(self, z: int) -> int:
        """Returns the number of an axial slice, counted from 1 in the order of the file."""
        _, flips = self._turn
        return self.shape[0] - z if flips[2] else z + 1

    def position(self, index: np.ndarray) -> np.ndarray:
        """Returns the LPS coordinates, in mm, of a (z, y, x) index."""
        order, flips = self._turn
        stored = np.ones(4)
        stored[order] = np.where(flips[::-1], np.subtract(self.shape, 1) - index, index)[::-1]
        return (index_to_world(self.image) @ stored)[:3]

    def read_mask(self, path: Path) -> "Mask":
        """Reads a mask that has this grid's voxels, in any orientation.

        Raises:
            LungextError: If the file is unreadable, on another grid, or holds anything but labels.
        """
        image = self.image if path == self.path else read_volume(path)
        if not same_grid(image, self.image):
            image = onto_grid(image, self.image, mask_name=str(path), scan_name=str(self.path))
        elif image is not self.image:
            # At 45 degrees, a rounded header could tip the mask towards other axes than the scan's.
            image.CopyInformation(self.image)
        voxels, _ = lps_view(image)
        box = bounding_box(voxels)
        labels = np.array(voxels[box], order="C")
        if labels.size and labels.dtype != np.uint8:
            # Only the box is checked, which is often a small part of the scan. Rounding may then shrink it.
            labels = sitk.GetArrayFromImage(checked_labels(sitk.GetImageFromArray(labels), str(path)))
            inner = bounding_box(labels)
            labels = np.ascontiguousarray(labels[inner])
            box = tuple(slice(a.start + b.start, a.start + b.stop) for a, b in zip(box, inner, strict=True))
        return Mask(labels.astype(np.uint8, copy=False), box, path)


@dataclass(frozen=True)
class Mask:
    """The labels inside the smallest box that holds them all. Everything outside it is 0."""

    labels: np.ndarray
    box: Box
    path: Path
    is_rescaled: bool = False
    """Whether the file holds 255 for the only label."""

    def values(self) -> set[int]:
        """Returns the labels that occur, without 0."""
        highest = int(self.labels.max(initial=0))
        if highest <= 1:
            return set(range(1, highest + 1))
        return set(np.flatnonzero(np.bincount(self.labels[self.labels != 0])).tolist())

    def within(self, box: Box) -> np.ndarray:
        """Returns the labels in any box of the grid."""
        if box == self.box:
            return self.labels
        result = np.zeros([side.stop - side.start for side in box], np.uint8)
        shared = [(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(box, self.box, strict=True)]
        if all(start < stop for start, stop in shared):
            target, source = (
                tuple(slice(i - side.start, j - side.start) for (i, j), side in zip(shared, frame, strict=True))
                for frame in (box, self.box)
            )
            result[target] = self.labels[source]
        return result


def read_grid(path: Path) -> Grid:
    return Grid(read_volume(path), path)


def bounding_box(voxels: np.ndarray) -> Box:
    """Returns the smallest box around the voxels of a 3D array that are not 0. It has no voxels if there are none."""
    # The maximum of the bits is several times as fast as `any`, and still finds negative values and NaN.
    bits = voxels.view(f"u{voxels.itemsize}")
    plane = bits.max(axis=0, initial=0)
    if not plane.any():
        return (slice(0, 0),) * 3
    rows, columns = _span(plane.any(axis=1)), _span(plane.any(axis=0))
    return _span(bits[:, rows].max(axis=1).any(axis=1)), rows, columns


def joint_box(*masks: Mask) -> Box:
    """Returns the smallest box around several masks."""
    boxes = [mask.box for mask in masks if mask.labels.size] or [masks[0].box]
    return tuple(slice(min(s.start for s in sides), max(s.stop for s in sides)) for sides in zip(*boxes, strict=True))


def _span(occupied: np.ndarray) -> slice:
    indices = np.flatnonzero(occupied)
    return slice(int(indices[0]), int(indices[-1]) + 1)
