"""3D Slicer's `.seg.nrrd`, whose values follow the order in which the segments were drawn. Their names decide."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.slicer_header import Segment, read_segments
from nnunet_lungext.imaging.values import with_voxels
from nnunet_lungext.imaging.volumes import read_layers


def read_segmentation(path: Path, choices: Sequence[Sequence[str]]) -> tuple[sitk.Image, list[str]]:
    """Reads the segments that `choices` names. Where they overlap, the later choice takes precedence.

    Args:
        path: A Slicer segmentation with any number of layers.
        choices: For each label, the names of its segments. An empty choice selects all segments.

    Returns:
        A uint8 mask in which the n-th choice has the value n and everything else 0, and notes on overlaps.

    Raises:
        LungextError: If a choice names no segment or is overwritten entirely, or a segment's layer does not exist.
    """
    segments, image = read_segments(path), read_layers(path)
    shape = image.GetSize()[::-1]
    layers = sitk.GetArrayViewFromImage(image).reshape(*shape, -1)
    labels = np.zeros(shape, np.uint8)
    voxel_counts = []
    for label, names in enumerate(choices, 1):
        for segment in _select_segments(segments, names):
            if segment.layer >= layers.shape[-1]:
                raise LungextError(
                    f"{path} has {layers.shape[-1]} layer(s), but segment {segment.name!r} has the layer index "
                    f"{segment.layer}. Save it again in Slicer."
                )
            labels[layers[..., segment.layer] == segment.value] = label
        voxel_counts.append(np.count_nonzero(labels == label))
    notes = []
    for label, voxel_count in enumerate(voxel_counts[:-1], 1):
        overwritten_count = voxel_count - np.count_nonzero(labels == label)
        if overwritten_count == voxel_count > 0:
            raise LungextError(
                f"Later labels overwrite all of segment {choices[label - 1][0]!r}. List it after them in --labels."
            )
        if overwritten_count:
            notes.append(f"later labels overwrite {overwritten_count} voxels of label {label}")
    return with_voxels(image, labels), notes


def _select_segments(segments: Sequence[Segment], names: Sequence[str]) -> list[Segment]:
    folded_names = {name.casefold() for name in names}
    selected = [segment for segment in segments if not names or segment.name.strip().casefold() in folded_names]
    if not selected:
        available = ", ".join(repr(segment.name) for segment in segments)
        raise LungextError(f"The mask has no segment {names[0]!r}. Name one of: {available}.")
    return selected
