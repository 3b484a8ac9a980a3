import highdicom
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path as Polygon
from pydicom import uid
from scipy.spatial.transform import Rotation
from support.dicom import SPACING, chest, ct_series, rectangle, rtstruct, save, seg, study_of, voxels_of

from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.dicom import read_dicom_mask, read_dicom_scan
from nnunet_lungext.imaging.dicom.polygons import fill_polygons

HU, TUMOUR = chest()
OTHER = np.roll(TUMOUR, (2, 8, 0), axis=(0, 1, 2))
BOX = rectangle(5, 4, 12, 9)
OUTLINES = [(index, BOX) for index in range(3, 8)] + [(3, rectangle(5, 4, 8, 6))]


def read(folder, series, outline, *names):
    save([*series, outline], folder)
    return read_dicom_mask(folder, read_dicom_scan(folder), names)


def either(kind, series):
    return seg(series, {"GTV-1": TUMOUR}) if kind == "SEG" else rtstruct(series, {"GTV-1": OUTLINES})


both_kinds = pytest.mark.parametrize("kind", ["SEG", "RTSTRUCT"])


@given(st.integers(0, 2**32))
def test_filling_agrees_with_matplotlib(seed):
    random = np.random.default_rng(seed)
    polygons = [random.uniform(-5, 25, (random.integers(3, 12), 2)).round(4) for _ in range(random.integers(1, 4))]
    centres = np.argwhere(np.ones((17, 21)))[:, ::-1]
    expected = np.logical_xor.reduce([Polygon(polygon).contains_points(centres) for polygon in polygons])
    np.testing.assert_array_equal(fill_polygons(polygons, (17, 21)).ravel(), expected)


def test_a_contour_through_pixel_centres_keeps_its_area():
    assert fill_polygons([rectangle(2, 3, 7, 6) + 0.5], (10, 10)).sum() == 5 * 3


def test_holes_islands_specks_and_repeated_contours(tmp_path):
    series = ct_series(HU)
    outer, hole, island = rectangle(2, 2, 14, 14), rectangle(4, 4, 12, 12), rectangle(7, 7, 9, 9)
    speck, point = np.array([(17.2, 3.2), (17.4, 3.2), (17.3, 3.4)]), np.array([(1.0, 1.0)])
    outlines = [(5, points) for points in (hole, outer, island, outer, speck, point)]
    expected = np.zeros_like(TUMOUR)
    expected[5, 2:14, 2:14], expected[5, 4:12, 4:12], expected[5, 7:9, 7:9] = 1, 0, 1
    np.testing.assert_array_equal(voxels_of(read(tmp_path, series, rtstruct(series, {"a": outlines}))), expected)


@both_kinds
@given(angles=st.tuples(*[st.integers(-180, 180)] * 3))
def test_masks_follow_a_scan_of_any_orientation(tmp_path_factory, kind, angles):
    series = ct_series(HU, cosines=Rotation.from_euler("xyz", angles, degrees=True).as_matrix()[:2].ravel())
    mask = read(tmp_path_factory.mktemp("turned"), series, either(kind, series))
    np.testing.assert_array_equal(voxels_of(mask), TUMOUR)


@both_kinds
@pytest.mark.parametrize("lost", [1, 2, 3, 5, 7, 8])
def test_a_missing_slice_does_not_shift_the_mask(tmp_path, kind, lost):
    series = ct_series(HU)
    mask = read(tmp_path, series[:lost] + series[lost + 1 :], either(kind, series))
    np.testing.assert_array_equal(voxels_of(mask), TUMOUR)


def test_a_slice_that_was_missing_when_outlined_leaves_no_gap(tmp_path):
    series = ct_series(HU)
    outline = rtstruct(series, {"a": [each for each in OUTLINES if each[0] != 5]})
    np.testing.assert_array_equal(voxels_of(read(tmp_path, series[:5] + series[6:], outline)), TUMOUR)


@both_kinds
def test_uneven_slices_keep_the_mask_where_it_was_drawn(tmp_path, kind):
    # The tumour is drawn at 9, 12, 16, 20 and 24 mm, and the grid is 3 mm throughout.
    series = ct_series(HU, heights=[0, 3, 6, 9, 12, 16, 20, 24, 27, 30, 33, 36])
    mask = voxels_of(read(tmp_path, series, either(kind, series)))
    assert (3 * np.flatnonzero(mask.any(axis=(1, 2)))).tolist() == [9, 12, 15, 18, 21, 24]


@both_kinds
def test_a_mask_beyond_the_scan_is_refused(tmp_path, kind):
    series = ct_series(HU)
    with pytest.raises(LungextError, match="beyond the first or last slice"):
        read(tmp_path, series[4:], either(kind, series))


@both_kinds
@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"PatientID": "P2"}, "was not drawn on"),
        ({"FrameOfReferenceUID": "1.2.3"}, "was not drawn on"),
        ({"origin": (-20, -30, 101.5)}, "lies between the slices"),
        ({"origin": (200, -30, 100)}, "beyond the edge"),
        ({"spacing": (0.8, 1.25, 1.5)}, "would be striped"),
        ({"cosines": (1, 0, 0, 0, 0.8, 0.6)}, "cut across"),
    ],
)
def test_a_mask_of_another_series_is_refused(tmp_path, kind, other, message):
    series = ct_series(HU)
    with pytest.raises(LungextError, match=message):
        read(tmp_path, ct_series(chest(24)[0], **study_of(series) | other), either(kind, series))


@both_kinds
def test_another_reconstruction_on_the_same_slices_is_accepted(tmp_path, kind):
    series = ct_series(HU)
    wider = ct_series(np.pad(HU, ((0, 0), (2, 0), (5, 0))), origin=(-24, -32.5, 100), **study_of(series))
    mask = read(tmp_path, wider, either(kind, series))
    np.testing.assert_array_equal(voxels_of(mask), np.pad(TUMOUR, ((0, 0), (2, 0), (5, 0))))
    assert mask.notes == ("drawn on another series in the same frame of reference",)


def test_a_skipped_slice_is_noted(tmp_path):
    series = ct_series(HU)
    mask = read(tmp_path, series, rtstruct(series, {"a": [(index, BOX) for index in (3, 4, 6, 7)]}))
    assert mask.notes == ("no outline on 1 slice(s) inside the structure",)


def test_structures_are_chosen_by_whole_name(tmp_path):
    series = ct_series(HU)
    structures = {"GTV-10": [(1, BOX)], "GTV-1": [(2, BOX)], "gtv-1": [(3, BOX)], "Lung": [(2, BOX), (3, BOX)], "x": []}
    save([*series, rtstruct(series, structures)], tmp_path)
    scan = read_dicom_scan(tmp_path)

    def slices(*names):
        return np.flatnonzero(voxels_of(read_dicom_mask(tmp_path, scan, names)).any(axis=(1, 2))).tolist()

    assert [slices("GTV-1"), slices("gtv-1"), slices("LUNG"), slices("GTV-1", "Lung")] == [[2], [3], [2, 3], [2, 3]]
    with pytest.raises(LungextError, match=r"has no structure 'GTV'\. Name one of: 'GTV-10', 'GTV-1'"):
        slices("Lung", "GTV")
    with pytest.raises(LungextError, match="holds several structures"):
        slices()
    with pytest.raises(LungextError, match="is empty"):
        slices("x")


@pytest.mark.parametrize(
    ("kind", "syntax"),
    [
        ("BINARY", uid.ImplicitVRLittleEndian),
        ("FRACTIONAL", uid.ExplicitVRLittleEndian),
        ("FRACTIONAL", uid.RLELossless),
        ("LABELMAP", uid.JPEGLSLossless),
    ],
)
def test_kinds_of_seg(tmp_path, kind, syntax):
    series = ct_series(HU)
    outline = seg(series, {"Lung": OTHER, "GTV-1": TUMOUR}, kind=kind, transfer_syntax_uid=syntax)
    np.testing.assert_array_equal(voxels_of(read(tmp_path, series, outline, "GTV-1")), TUMOUR)


def test_fractions_count_from_one_half(tmp_path):
    series = ct_series(HU)
    outline = seg(series, {"a": np.where(TUMOUR, 0.6, 0.4)}, kind="FRACTIONAL")
    np.testing.assert_array_equal(voxels_of(read(tmp_path, series, outline)), TUMOUR)


@pytest.mark.parametrize(
    "change",
    [
        lambda volume: volume.flip_spatial([0, 1]),
        lambda volume: volume.flip_spatial([1, 2]),
        lambda volume: volume.swap_spatial_axes(1, 2),
        lambda volume: volume[2:9, 3:10, 5:14],
        lambda volume: volume.pad(3),
    ],
)
def test_a_seg_on_its_own_grid(tmp_path, change):
    series = ct_series(HU)
    volume = change(highdicom.get_volume_from_series(series).with_array(TUMOUR[::-1].copy()))
    outline = seg(series, {"a": volume}, omit_empty_frames=False)
    np.testing.assert_array_equal(voxels_of(read(tmp_path, series, outline)), TUMOUR)


def test_a_seg_with_coarser_pixels(tmp_path):
    series = ct_series(HU)
    fine = ct_series(
        HU.repeat(2, 1).repeat(2, 2),
        spacing=(0.4, 0.625, SPACING[2]),
        origin=(-20.2, -30.3125, 100),
        **study_of(series),
    )
    mask = read(tmp_path, fine, seg(series, {"a": TUMOUR}))
    np.testing.assert_array_equal(voxels_of(mask), TUMOUR.repeat(2, 1).repeat(2, 2))


def test_frames_without_a_position_need_their_source_image(tmp_path):
    series = ct_series(HU)
    outline = seg(series, {"a": TUMOUR})
    for frame in outline.PerFrameFunctionalGroupsSequence:
        del frame.PlanePositionSequence
    np.testing.assert_array_equal(voxels_of(read(tmp_path, series, outline)), TUMOUR)
    del outline.PerFrameFunctionalGroupsSequence[1].DerivationImageSequence
    with pytest.raises(LungextError, match=r"Frame 2 .* has no position"):
        read(tmp_path, series, outline)


def test_frames_that_all_share_one_position_are_refused(tmp_path):
    series = ct_series(HU)
    outline = seg(series, {"a": TUMOUR})
    for frame in outline.PerFrameFunctionalGroupsSequence:
        del frame.PlanePositionSequence
    outline.ImagePositionPatient = series[3].ImagePositionPatient
    with pytest.raises(LungextError, match="have the same position"):
        read(tmp_path, series, outline)


def test_a_wrong_path_is_named(tmp_path):
    image = save(ct_series(HU), tmp_path)[0]
    scan = read_dicom_scan(tmp_path)
    for path, message in [
        (tmp_path / "absent", "absent: The file cannot be read: No such file"),
        (image, "its Modality is CT"),
        (tmp_path, "There are 0 SEG or RTSTRUCT files"),
    ]:
        with pytest.raises(LungextError, match=message):
            read_dicom_mask(path, scan)


@both_kinds
@pytest.mark.parametrize("undefined_lengths", [False, True])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_file_cut_anywhere_is_refused(tmp_path, kind, undefined_lengths):
    series = ct_series(HU)
    outline = either(kind, series)
    for element in outline.iterall():
        element.is_undefined_length = undefined_lengths and element.VR == "SQ"
    path = save([outline, *series], tmp_path)[0]
    scan, whole = read_dicom_scan(tmp_path), path.read_bytes()
    for length in range(0, len(whole), 31):
        path.write_bytes(whole[:length])
        with pytest.raises(LungextError, match=r"truncated or corrupt|which is required|not a SEG or an RTSTRUCT"):
            read_dicom_mask(path, scan)
