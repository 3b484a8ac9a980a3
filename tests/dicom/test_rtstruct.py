import numpy as np
import pytest
from support.dicom import chest, ct_series, item, read_mask, rectangle, rtstruct, study_of, voxels_of

from nnunet_lungext.errors import LungextError

HU, _ = chest()
BOX = rectangle(5, 4, 12, 9)
BOX_THROUGH_CENTRES = np.array([(5, 4), (11, 4), (11, 8), (5, 8)])
RT_UTILS = {"Manufacturer": "Qurit", "ManufacturerModelName": "rt-utils"}
# A mask with a hole, a spur, a line and a single pixel, and the contours that OpenCV's findContours gives for it.
TRACED_ROWS = [".#####..#", "##..###..", ".#####...", "........#", "..###..#."]
TRACED_CONTOURS = [
    [(2, 4), (4, 4)],
    [(8, 3), (7, 4)],
    [(8, 0)],
    [(1, 0), (0, 1), (1, 2), (5, 2), (6, 1), (5, 0)],
    [(1, 1), (2, 0), (3, 0), (4, 1), (3, 2), (2, 2)],
]


def set_contour_values(dataset, keyword, values):
    for contour, value in zip(dataset.ROIContourSequence[0].ContourSequence, values, strict=True):
        setattr(contour, keyword, value)


@pytest.mark.parametrize("tags", [RT_UTILS, {}, {"Manufacturer": "Varian"}])
def test_read_dicom_mask_restores_a_traced_mask(tmp_path, tags):
    series = ct_series(HU)
    dataset = rtstruct(series, {"a": [(5, np.array(points)) for points in TRACED_CONTOURS]}, **tags)
    expected = np.zeros(HU.shape)
    expected[5, :5, :9] = [[character == "#" for character in row] for row in TRACED_ROWS]
    np.testing.assert_array_equal(voxels_of(read_mask(tmp_path, series, dataset)), expected)


@pytest.mark.parametrize(
    ("points", "tags", "voxel_count"),
    [
        (BOX_THROUGH_CENTRES, RT_UTILS, 7 * 5),
        (BOX, RT_UTILS, 7 * 5),
        # rt-utils multiplies the column index by the spacing between rows.
        (BOX_THROUGH_CENTRES * (1.25 / 0.8, 0.8 / 1.25), RT_UTILS, 7 * 5),
        (BOX_THROUGH_CENTRES, {"Manufacturer": "Varian"}, 6 * 4),
    ],
)
def test_read_dicom_mask_fills_a_rectangle_by_its_writer(tmp_path, points, tags, voxel_count):
    series = ct_series(HU)
    voxels = voxels_of(read_mask(tmp_path, series, rtstruct(series, {"a": [(5, points)]}, **tags)))
    assert voxels.sum() == voxels[5, 4:9, 5:12].sum() == voxel_count


def test_read_dicom_mask_recognises_a_structure_that_rt_utils_added(tmp_path):
    series = ct_series(HU)
    description = "Type:Soft,Range:*/*,Fill:0,Opacity:0.0,Thickness:1,LineThickness:2,read-only:false"
    dataset = rtstruct(series, {name: [(5, BOX_THROUGH_CENTRES)] for name in "ab"}, Manufacturer="Varian")
    dataset.RTROIObservationsSequence = [item(ReferencedROINumber=4, ROIObservationDescription=description)]
    assert [voxels_of(read_mask(tmp_path, series, dataset, name)).sum() for name in "ab"] == [6 * 4, 7 * 5]


def test_read_dicom_mask_follows_the_image_references_of_rt_utils(tmp_path):
    series = ct_series(HU)
    dataset = rtstruct(series, {"a": [(5, BOX_THROUGH_CENTRES)]}, **RT_UTILS)
    set_contour_values(dataset, "ContourImageSequence", [[item(ReferencedSOPInstanceUID=series[6].SOPInstanceUID)]])
    assert voxels_of(read_mask(tmp_path / "same", series, dataset))[6].sum() == 7 * 5
    with pytest.raises(LungextError, match="on another pixel grid"):
        read_mask(tmp_path / "other", ct_series(HU, spacing=(0.7, 0.7, 3), **study_of(series)), dataset)


@pytest.mark.parametrize(
    "geometric_type", ["CLOSED_PLANAR", "CLOSEDPLANAR_XOR", "INTERPOLATED_PLANAR", "", "OPEN_PLANAR"]
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_read_dicom_mask_fills_closed_contours_and_ignores_markers(tmp_path, geometric_type):
    series = ct_series(HU)
    closed, hole = (np.vstack([points, points[:1]]) for points in (BOX, rectangle(6, 5, 8, 7)))
    dataset = rtstruct(series, {"a": [(5, closed), (5, hole), (7, BOX[:1]), (8, BOX[:2])]})
    set_contour_values(dataset, "ContourGeometricType", [geometric_type, geometric_type, "POINT", "OPEN_PLANAR"])
    voxels = voxels_of(read_mask(tmp_path, series, dataset))
    assert voxels.sum() == voxels[5].sum() == 7 * 5 - 2 * 2


@pytest.mark.parametrize("types", [["CLOSED_PLANAR", "OPEN_PLANAR"], ["OPEN_NONPLANAR"] * 2, ["POINT"] * 2])
def test_read_dicom_mask_rejects_open_contours(tmp_path, types):
    series = ct_series(HU)
    dataset = rtstruct(series, {"a": [(5, BOX), (6, BOX)]})
    set_contour_values(dataset, "ContourGeometricType", types)
    with pytest.raises(LungextError, match=f"ContourGeometricType {types[1]}, which enclose no area"):
        read_mask(tmp_path, series, dataset)


def test_read_dicom_mask_rejects_truncated_contour_data(tmp_path):
    series = ct_series(HU)
    dataset = rtstruct(series, {"a": [(5, BOX)]})
    set_contour_values(dataset, "NumberOfContourPoints", [40])
    with pytest.raises(LungextError, match="ContourData has 4 points, but NumberOfContourPoints is 40"):
        read_mask(tmp_path, series, dataset)
