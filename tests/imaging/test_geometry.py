import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from support.predictions import ORIENTATIONS

from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.geometry import lps_view, onto_grid, same_grid, share_space


def numbered(shape=(3, 4, 5), degrees=(0, 0, 0)):
    image = sitk.GetImageFromArray(np.arange(np.prod(shape), dtype=np.uint8).reshape(shape))
    image.SetSpacing((0.7, 0.9, 5))
    image.SetOrigin((-100, 20, 300))
    image.SetDirection(Rotation.from_euler("xyz", degrees, degrees=True).as_matrix().ravel().tolist())
    return image


@given(shape=st.tuples(*[st.integers(1, 5)] * 3), degrees=st.tuples(*[st.integers(-180, 180)] * 3))
def test_all_48_orientations_come_back_voxel_for_voxel(shape, degrees):
    scan = numbered(shape, degrees)
    for orientation in ORIENTATIONS:
        placed = onto_grid(sitk.DICOMOrient(scan, orientation), scan)
        assert np.array_equal(sitk.GetArrayFromImage(placed), sitk.GetArrayFromImage(scan))
        assert (placed.GetOrigin(), placed.GetDirection()) == (scan.GetOrigin(), scan.GetDirection())


def test_a_rounded_header_takes_the_scans_geometry_and_the_input_is_unchanged():
    mask = numbered()
    mask.SetOrigin((-100.01, 20, 300.1))
    assert onto_grid(mask, numbered()).GetOrigin() == (-100, 20, 300)
    assert mask.GetOrigin() == (-100.01, 20, 300.1)


@pytest.mark.parametrize(
    "change",
    [
        lambda mask: mask.SetOrigin((-100, 20, 305)),
        lambda mask: mask.SetOrigin((-100.35, 20, 300)),
        lambda mask: mask.SetSpacing((0.7, 0.9, 6)),
        lambda mask: mask.SetDirection((1, 0, 0, 0, -1, 0, 0, 0, 1)),
        lambda mask: mask.SetDirection(numbered(degrees=(0, 0, 45)).GetDirection()),
    ],
)
def test_another_grid_is_refused(change):
    mask = numbered()
    change(mask)
    with pytest.raises(LungextError, match=r"m\.nii \(5x4x3 voxels .* is not on the grid of s\.nii"):
        onto_grid(mask, numbered(), mask_name="m.nii", scan_name="s.nii")


def test_same_grid_needs_the_same_size_and_storage_order():
    assert same_grid(numbered(), numbered())
    assert not same_grid(numbered(), numbered((4, 4, 5)))
    assert not same_grid(numbered(), sitk.DICOMOrient(numbered(), "RAS"))


@pytest.mark.parametrize(("z", "expected"), [(309, True), (311, False)])
def test_volumes_share_space_while_their_boxes_overlap(z, expected):
    other = numbered()
    other.SetOrigin((-100, 20, z))
    assert share_space(numbered(), other) is expected


def test_the_lps_view_is_the_same_in_all_48_orientations():
    scan = numbered(degrees=(5, -10, 20))
    for orientation in ORIENTATIONS:
        stored = sitk.DICOMOrient(scan, orientation)
        voxels, spacing = lps_view(stored)
        assert np.array_equal(voxels, sitk.GetArrayFromImage(scan))
        assert spacing == [5, 0.9, 0.7]


@pytest.mark.parametrize("seed", range(20))
def test_onto_grid_pads_a_cropped_mask_in_any_orientation(seed):
    rng = np.random.default_rng(seed)
    scan = numbered((5, 6, 7), rng.uniform(-180, 180, 3))
    box = tuple(slice(*np.sort(rng.choice(length + 1, 2, replace=False)).tolist()) for length in scan.GetSize())
    expected = np.zeros((5, 6, 7), np.uint8)
    expected[box[::-1]] = sitk.GetArrayFromImage(scan)[box[::-1]]
    padded = onto_grid(sitk.DICOMOrient(scan[box], str(rng.choice(ORIENTATIONS))), scan)
    assert np.array_equal(sitk.GetArrayFromImage(padded), expected)
    assert (padded.GetOrigin(), padded.GetDirection()) == (scan.GetOrigin(), scan.GetDirection())


@pytest.mark.parametrize("z", [295, 302.5, 310])
def test_onto_grid_rejects_a_cropped_mask_between_slices_or_outside_the_scan(z):
    mask = numbered((2, 4, 5))
    mask.SetOrigin((-100, 20, z))
    with pytest.raises(LungextError, match="is not on the grid"):
        onto_grid(mask, numbered())
