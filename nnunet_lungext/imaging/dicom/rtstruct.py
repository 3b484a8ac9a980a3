"""Fills the contours of an RTSTRUCT on the slices of a scan.

A planning system's contour is the structure's boundary. A contour that was traced from a mask, as by rt-utils, OpenCV
or MATLAB, is a pixel chain: it runs through the centres of the outermost pixels, which belong to the structure.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from pydicom.dataset import Dataset

from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.dicom.limits import (
    MAX_CONTOUR_PIXELS_PER_SLICE,
    MAX_CONTOUR_POINTS,
    UnsupportedDataError,
    validate_size,
)
from nnunet_lungext.imaging.dicom.polygons import compute_edges, fill_pixel_chains, fill_polygons, is_pixel_chain
from nnunet_lungext.imaging.dicom.scans import DicomScan
from nnunet_lungext.imaging.dicom.tags import code, count_values, get_integer, get_optional_number, items, numbers, text
from nnunet_lungext.imaging.geometry import TOLERANCE_VOXELS

# Contours of one plane may be rounded differently.
_SAME_PLANE_SLICES = 0.1
_XOR_TYPE = "CLOSEDPLANAR_XOR"
# INTERPOLATED_PLANAR is not standard. Anonymisers may empty the type.
_CLOSED_TYPES = ("CLOSED_PLANAR", _XOR_TYPE, "INTERPOLATED_PLANAR", "")
# rt-utils describes each structure so, also one that it adds to another program's file.
_RT_UTILS_DESCRIPTION = "Type:Soft,Range:*/*,Fill:0,Opacity:0.0,Thickness:1,LineThickness:2,read-only:false"


@dataclass(frozen=True, eq=False)
class _Contour:
    """A contour in the scan's continuous indices: Nx2 (column, row) `polygon`, and `slice_index`."""

    geometric_type: str
    polygon: np.ndarray
    slice_index: float
    is_planar: bool
    image_uid: str

    @property
    def is_closed(self) -> bool:
        repeats_first_point = len(self.polygon) > 3 and np.allclose(self.polygon[0], self.polygon[-1])
        return self.geometric_type in _CLOSED_TYPES or (self.is_planar and repeats_first_point)


def roi_names(rtstruct: Dataset) -> dict[int, list[str]]:
    """Returns each structure's name, by number."""
    return {get_integer(roi, "ROINumber"): [text(roi, "ROIName")] for roi in rtstruct.StructureSetROISequence}


def roi_slices(
    rtstruct: Dataset, rois: Collection[int], scan: DicomScan, name: str
) -> Iterator[tuple[float, np.ndarray]]:
    """Yields the slice index and the (row, column) mask of each plane that one of these structures is outlined on."""
    _, rows, columns = scan.stack.shape
    for roi in rtstruct.ROIContourSequence:
        roi_number = get_integer(roi, "ReferencedROINumber")
        if roi_number not in rois:
            continue
        contours = _select_closed_contours(_read_contours(roi, scan), name)
        is_from_rt_utils = _is_from_rt_utils(rtstruct, roi_number)
        if is_from_rt_utils:
            contours = _correct_rt_utils_geometry(contours, scan, name)
        # Rectangles through pixel centres can be drawn by hand. A diagonal step of one pixel shows tracing.
        is_traced = _are_pixel_chains(contours) and (is_from_rt_utils or any(map(_has_diagonal_step, contours)))
        fill = fill_pixel_chains if is_traced else fill_polygons
        for slice_index, polygons in _group_by_plane([each for each in contours if is_traced or len(each.polygon) > 2]):
            corners = np.concatenate(polygons)
            if (corners.max(axis=0) < 0).any() or (corners.min(axis=0) > (columns, rows)).any():
                raise LungextError(f"{name} lies beyond the edge of the scan. Check that they belong together.")
            length = sum(np.abs(compute_edges(polygon)).max(axis=1).sum() for polygon in polygons)
            validate_size(length, MAX_CONTOUR_PIXELS_PER_SLICE, "pixels of contour length on one slice")
            yield slice_index, fill(polygons, (rows, columns))


def _read_contours(roi: Dataset, scan: DicomScan) -> list[_Contour]:
    elements = items(roi, "ContourSequence")
    point_counts = [count_values(element, "ContourData") // 3 for element in elements]
    declared_counts = [get_optional_number(element, "NumberOfContourPoints") for element in elements]
    validate_size(max(sum(point_counts), sum(declared_counts)), MAX_CONTOUR_POINTS, "contour points in one structure")
    contours = []
    for element, point_count, declared_count in zip(elements, point_counts, declared_counts, strict=True):
        # Some writers count the closing point, or the coordinates.
        if declared_count > point_count + 1 and declared_count != 3 * point_count:
            raise EOFError(f"ContourData has {point_count} points, but NumberOfContourPoints is {declared_count:.0f}")
        if not point_count:
            continue
        indices = scan.stack.indices(numbers(element, "ContourData").reshape(-1, 3))
        if not np.isfinite(indices).all():
            raise UnsupportedDataError("has a value in ContourData that is not a finite number. Export it again.")
        image_uids = [code(image, "ReferencedSOPInstanceUID") for image in items(element, "ContourImageSequence")]
        contours.append(
            _Contour(
                geometric_type=code(element, "ContourGeometricType").upper(),
                polygon=indices[:, :2],
                slice_index=float(indices[:, 2].mean()),
                is_planar=bool(np.ptp(indices[:, 2]) <= TOLERANCE_VOXELS),
                image_uid=image_uids[0] if len(image_uids) == 1 else "",
            )
        )
    return contours


def _select_closed_contours(contours: Sequence[_Contour], name: str) -> list[_Contour]:
    """Drops markers: points, line segments and open curves across slices. An open curve in a slice is ambiguous."""
    closed = [each for each in contours if each.is_closed]
    if any(not each.is_planar and len(each.polygon) > 2 for each in closed):
        raise LungextError(f"The contours of {name} cut across the scan's slices. Use the series they are on.")
    others = [each for each in contours if not each.is_closed]
    if closed:
        others = [each for each in others if each.is_planar and len(each.polygon) > 2]
        others = [each for each in others if each.geometric_type != "POINT"]
    if others:
        types = " and ".join(sorted({each.geometric_type for each in others}))
        raise LungextError(
            f"{name} has {len(others)} contour(s) of ContourGeometricType {types}, which enclose no area. Close or "
            "delete them in the program that made it, or choose another structure."
        )
    return closed


def _is_from_rt_utils(rtstruct: Dataset, roi_number: int) -> bool:
    writer = f"{code(rtstruct, 'Manufacturer')} {code(rtstruct, 'ManufacturerModelName')}".lower()
    return (
        "qurit" in writer
        or "rt-utils" in writer
        or any(
            code(observation, "ROIObservationDescription") == _RT_UTILS_DESCRIPTION
            and get_optional_number(observation, "ReferencedROINumber") == roi_number
            for observation in items(rtstruct, "RTROIObservationsSequence")
        )
    )


def _correct_rt_utils_geometry(contours: list[_Contour], scan: DicomScan, name: str) -> list[_Contour]:
    """Undoes two errors of rt-utils: it swaps the two values of PixelSpacing, and assumes evenly spaced slices."""
    if not _are_pixel_chains(contours):
        spacing = np.linalg.norm(scan.stack.steps[:2], axis=1)
        corrected = [replace(each, polygon=each.polygon * spacing / spacing[::-1]) for each in contours]
        if _are_pixel_chains(corrected):
            contours = corrected
        elif scan.instance_planes and contours[0].image_uid not in {"", *scan.instance_planes}:
            raise LungextError(f"rt-utils traced {name} on another pixel grid. Use the series it was drawn on.")
    return [
        replace(each, slice_index=float(scan.stack.indices(plane.origin)[2]))
        if (plane := scan.instance_planes.get(each.image_uid))
        else each
        for each in contours
    ]


def _are_pixel_chains(contours: Sequence[_Contour]) -> bool:
    return all(is_pixel_chain(each.polygon) for each in contours)


def _has_diagonal_step(contour: _Contour) -> bool:
    return bool((np.abs(compute_edges(np.rint(contour.polygon))) == 1).all(axis=1).any())


def _group_by_plane(contours: Sequence[_Contour]) -> list[tuple[float, list[np.ndarray]]]:
    """Returns the slice index and the polygons of each plane."""
    planes: list[tuple[float, dict[object, np.ndarray]]] = []
    for contour in sorted(contours, key=lambda each: each.slice_index):
        if not planes or contour.slice_index - planes[-1][0] >= _SAME_PLANE_SLICES:
            planes.append((contour.slice_index, {}))
        # A contour that is listed twice would cancel itself, which only the XOR type intends.
        key = contour if contour.geometric_type == _XOR_TYPE else contour.polygon.tobytes()
        planes[-1][1][key] = contour.polygon
    return [(slice_index, list(polygons.values())) for slice_index, polygons in planes]
