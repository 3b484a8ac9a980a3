"""Reads the frames of a DICOM SEG onto the slices of a scan, by position.

highdicom, which writes our SEGs, does not read the non-conformant files that public collections contain.
"""

from collections import Counter
from collections.abc import Collection, Iterator

import numpy as np
from pydicom.dataset import Dataset

from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.dicom.limits import validate_size
from nnunet_lungext.imaging.dicom.pixels import FrameDecoder
from nnunet_lungext.imaging.dicom.planes import Plane, plane_of
from nnunet_lungext.imaging.dicom.scans import DicomScan
from nnunet_lungext.imaging.dicom.stack import Stack
from nnunet_lungext.imaging.dicom.tags import code, frame_group, get_integer, items, text
from nnunet_lungext.imaging.geometry import TOLERANCE_VOXELS
from nnunet_lungext.imaging.limits import MAX_VOXEL_COUNT


def segment_names(seg: Dataset) -> dict[int, list[str]]:
    """Returns each segment's description and label, by number. Either may hold the name that people know it by."""
    return {
        get_integer(segment, "SegmentNumber"): [text(segment, "SegmentDescription"), text(segment, "SegmentLabel")]
        for segment in seg.SegmentSequence
        # A label map may describe its background as segment 0.
        if segment.SegmentNumber or code(seg, "SegmentationType") != "LABELMAP"
    }


def segment_slices(
    seg: Dataset, segments: Collection[int], scan: DicomScan, name: str
) -> Iterator[tuple[float, np.ndarray]]:
    """Yields the slice index and the (row, column) mask on the scan of these segments' frames, but for empty ones."""
    kind = code(seg, "SegmentationType")
    decoder = FrameDecoder(seg)
    frames = {frame: None if kind == "LABELMAP" else _segment_of(seg, frame) for frame in range(decoder.frame_count)}
    frames = {frame: segment for frame, segment in frames.items() if segment is None or segment in segments}
    pixel_count = decoder.shape[0] * decoder.shape[1]
    validate_size(max(Counter(frames.values()).values(), default=0) * pixel_count, MAX_VOXEL_COUNT, "voxels")
    taken: dict[tuple[int | None, float], np.ndarray] = {}
    for frame, segment in frames.items():
        values = decoder.decode_frame(frame)
        if segment is None:
            inside = np.isin(values, list(segments))
        elif kind == "FRACTIONAL":
            inside = values >= max(1, get_integer(seg, "MaximumFractionalValue") / 2)
        else:
            # Binary frames with 8 bits may hold 0 and 255, with noise from lossy compression.
            inside = values > values.max() // 2
        if inside.any():
            level, placed = _onto_slice(inside, _frame_plane(seg, frame, scan, name), scan.stack, name)
            if not np.array_equal(taken.setdefault((segment, round(level, 2)), placed), placed):
                raise LungextError(f"Different frames of {name} have the same position. Export it again.")
            yield level, placed


def _segment_of(seg: Dataset, frame: int) -> int:
    if len(seg.SegmentSequence) == 1:
        return seg.SegmentSequence[0].SegmentNumber
    return get_integer(frame_group(seg, frame, "SegmentIdentificationSequence"), "ReferencedSegmentNumber")


def _frame_plane(seg: Dataset, frame: int, scan: DicomScan, name: str) -> Plane:
    if plane := plane_of(seg, frame):
        return plane
    sources = items(frame_group(seg, frame, "DerivationImageSequence"), "SourceImageSequence")
    plane = scan.instance_planes.get(code(sources[0], "ReferencedSOPInstanceUID")) if len(sources) == 1 else None
    if plane is None or plane.shape != (seg.Rows, seg.Columns):
        raise LungextError(
            f"Frame {frame + 1} of {name} has no position, and names no slice of {scan.series} as its source. "
            "Export the segmentation again."
        )
    return plane


def _onto_slice(inside: np.ndarray, plane: Plane, stack: Stack, name: str) -> tuple[float, np.ndarray]:
    """Samples a frame at the scan's pixel centres, which also undoes a flip, a turn or a crop."""
    heights = stack.indices(plane.corners())[:, 2]
    if np.ptp(heights) > TOLERANCE_VOXELS:
        raise LungextError(f"The frames of {name} cut across the scan's slices. Export it on the scan's own slices.")
    origin, *ends = stack.indices(plane.origin + np.vstack([np.zeros(3), plane.steps]))[:, :2]
    to_scan = np.array(ends) - origin
    rows, columns = (np.flatnonzero(inside.any(axis=axis)) for axis in (1, 0))
    box = np.array([(x, y) for x in (columns[0], columns[-1]) for y in (rows[0], rows[-1])]) @ to_scan + origin
    size = np.array(stack.shape[:0:-1])
    if (box < -1).any() or (box > size).any():
        raise LungextError(f"{name} reaches beyond the edge of the scan. Check that they belong together.")

    reach = np.abs(to_scan).sum(axis=0) / 2
    low = np.maximum(np.floor(box.min(axis=0) - reach), 0).astype(int)
    high = np.minimum(np.ceil(box.max(axis=0) + reach) + 1, size).astype(int)
    x, y = np.arange(low[0], high[0]) - origin[0], np.arange(low[1], high[1])[:, None] - origin[1]
    # Halves must all round one way; `rint` would take every second pixel twice.
    column, row = (np.floor(x * along + y * down + 0.501).astype(int) for along, down in np.linalg.inv(to_scan).T)
    covered = (row >= 0) & (row < plane.shape[0]) & (column >= 0) & (column < plane.shape[1])
    placed = np.zeros(stack.shape[1:], bool)
    placed[low[1] : high[1], low[0] : high[0]][covered] = inside[row[covered], column[covered]]
    return float(heights.mean()), placed
