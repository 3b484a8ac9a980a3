import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage
from support.scans import hu, lesion, volume

from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging import values


def row(numbers, dtype):
    return volume(np.array([[numbers]], dtype))


def listed(image):
    return sitk.GetArrayFromImage(image).ravel().tolist()


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32])
def test_grey_levels_map_onto_the_window_whatever_their_type(dtype):
    scan = row([0, 1, 170, 255], dtype)
    assert values.is_eight_bit(scan)
    assert listed(values.eight_bit_to_hu(scan, (-1250, 250))) == [-1250, -1244, -250, 250]


@pytest.mark.parametrize("numbers", [[-1000, 250], [0, 1], [0, 4095]])
def test_other_scales_are_not_taken_for_grey_levels(numbers):
    assert not values.is_eight_bit(row(numbers, np.int16))


@pytest.mark.parametrize(
    ("numbers", "kept_as"),
    [([-1000, 20349], sitk.sitkInt16), ([-1000, 0.5], sitk.sitkFloat32), ([-1000, 40000], sitk.sitkFloat32)],
)
def test_hu_are_stored_as_int16_only_if_nothing_is_lost(numbers, kept_as):
    scan = values.checked_hu(row(numbers, np.float64), "x")
    assert (scan.GetPixelID(), listed(scan)) == (kept_as, numbers)


@pytest.mark.parametrize(
    ("numbers", "cause"),
    [([0, 3000], "not a CT"), ([0, 1], "not a CT"), ([-3, 9], "not a CT"), ([-1000, np.nan], "NaN")],
)
def test_offset_normalised_and_nan_scans_are_refused(numbers, cause):
    with pytest.raises(LungextError, match=cause):
        values.checked_hu(row(numbers, np.float32), "x")


def test_nearly_whole_labels_are_rounded_and_counted():
    mask = values.checked_labels(row([0, 0.99999994, 2, 2], np.float32), "x")
    assert listed(mask) == [0, 1, 2, 2]
    assert values.label_counts(mask) == {1: 1, 2: 2}


@pytest.mark.parametrize("numbers", [[0, 0.5], [-1, 1], [0, 256]])
def test_probabilities_and_values_beyond_a_byte_are_no_labels(numbers):
    with pytest.raises(LungextError, match="not a label mask"):
        values.checked_labels(row(numbers, np.float32), "x")


def test_a_pet_in_becquerel_is_refused():
    with pytest.raises(LungextError, match="not a PET in SUV"):
        values.checked_pet(volume(lesion(20000, np.float32)), volume(hu(0)), "x")


def test_the_digest_ignores_storage_but_not_one_voxel():
    changed = hu(0)
    changed[5, 9, 11] += 1
    digest = values.voxel_digest(volume(hu(0)))
    assert values.voxel_digest(sitk.DICOMOrient(volume(hu(0).astype(np.float32)), "SRA")) == digest
    assert values.voxel_digest(volume(changed)) != digest


@pytest.mark.parametrize("tissue_signal", [150, 400, 700, 1500, 4000, 30000])
@pytest.mark.parametrize("body_radius", [10, 20, 40])
def test_checked_hu_rejects_an_mri_with_negative_values_from_resampling(tissue_signal, body_radius):
    radius = np.hypot(*(np.indices((8, 48, 48))[1:] - 24))
    signal = np.select([radius < body_radius / 2, radius < body_radius], [0.1, 1]) * tissue_signal
    noise = np.random.default_rng(0).normal(0, 0.03 * tissue_signal, (2, *signal.shape))
    mri = ndimage.zoom(np.hypot(signal + noise[0], noise[1]), 1.5)
    assert mri.min() < 0
    with pytest.raises(LungextError, match="is not a CT in HU"):
        values.checked_hu(volume(mri), "x")
