"""The segments in the header of 3D Slicer's `.seg.nrrd`."""

import re
from pathlib import Path
from typing import NamedTuple

from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.volumes import read_volume_header


class Segment(NamedTuple):
    """The voxels of one layer that have one value. Slicer stores overlapping segments in different layers."""

    name: str
    layer: int
    value: int


def read_segments(path: Path) -> list[Segment]:
    """Returns the segments in a file's header; none if the file is not a Slicer segmentation.

    Raises:
        LungextError: If a segment's layer or value is not a non-negative integer.
    """
    header = read_volume_header(path) if path.suffix.lower() in (".nrrd", ".nhdr") else None
    if header is None:
        return []
    fields = {key: header.GetMetaData(key) for key in header.GetMetaDataKeys()}
    segments = []
    for index in sorted(int(match[1]) for key in fields if (match := re.fullmatch(r"Segment(0|[1-9]\d*)_Name", key))):
        prefix = f"Segment{index}_"
        value = fields.get(prefix + "LabelValue")
        # Before Slicer 4.11 each segment had a layer of its own, and neither field was written.
        layer = fields.get(prefix + "Layer", str(index) if value is None else "0")
        numbers = [layer.strip(), (value or "1").strip()]
        if not all(map(str.isdecimal, numbers)):
            raise LungextError(f"{path} has an invalid {prefix}Layer or {prefix}LabelValue. Save it again in Slicer.")
        segments.append(Segment(fields[prefix + "Name"], *map(int, numbers)))
    return segments
