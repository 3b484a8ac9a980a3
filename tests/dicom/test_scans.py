import shutil
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from pydicom import uid
from pydicom.fileset import FileSet
from scipy.spatial.transform import Rotation
from support.dicom import CORONAL, ORIGIN, SPACING, chest, ct_series, enhanced, pet_series, save, seg, voxels_of

from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.dicom import damage, find_series, group_series, read_dicom_pet, read_dicom_scan
from nnunet_lungext.imaging.dicom.pixels import FrameDecoder
from nnunet_lungext.imaging.geometry import same_grid

HU, TUMOUR = chest()
PYDICOM_FILES = Path(pydicom.__file__).parent / "data" / "test_files"


def read(datasets, folder):
    save(datasets, folder)
    return read_dicom_scan(folder)


def test_values_and_geometry(tmp_path):
    scan = read(ct_series(HU), tmp_path)
    assert voxels_of(scan).dtype == np.int16
    np.testing.assert_array_equal(voxels_of(scan), HU)
    assert (scan.image.GetOrigin(), scan.image.GetSpacing()) == (ORIGIN, SPACING)
    assert scan.notes == scan.image.GetMetaDataKeys() == ()


@given(st.tuples(*[st.integers(-180, 180)] * 3))
def test_any_orientation_reads_as_in_itk(tmp_path_factory, angles):
    folder = tmp_path_factory.mktemp("turned")
    cosines = Rotation.from_euler("xyz", angles, degrees=True).as_matrix()[:2].ravel()
    scan = read(ct_series(HU[:3], cosines=cosines), folder)
    peer = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)))
    assert same_grid(scan.image, peer)
    np.testing.assert_array_equal(voxels_of(scan), sitk.GetArrayFromImage(peer))


@pytest.mark.parametrize(
    ("tags", "stored", "expected", "dtype"),
    [
        ({"BitsStored": 12, "PixelRepresentation": 0}, 0xF005, -1019, np.int16),
        ({"BitsStored": 12, "RescaleIntercept": 0}, 0x0FFF, -1, np.int16),
        ({"PixelRepresentation": 0, "RescaleIntercept": -32768}, 40000, 7232, np.int16),
        ({"PixelRepresentation": 0}, 65535, 64511, np.float32),
        ({"RescaleSlope": 0.5}, 3, -1022.5, np.float32),
        ({"RescaleSlope": 2}, 600, 176, np.int16),
        ({"PhotometricInterpretation": "MONOCHROME1"}, 24, -1000, np.int16),
    ],
)
def test_stored_values_become_hu(tmp_path, tags, stored, expected, dtype):
    series = ct_series(HU[:2], **tags)
    for image in series:
        image.PixelData = np.full(HU.shape[1:], stored, "<u2").tobytes()
    voxels = voxels_of(read(series, tmp_path))
    assert (voxels.dtype, np.unique(voxels).tolist()) == (dtype, [expected])


@pytest.mark.parametrize(
    "syntax", [uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian, uid.RLELossless, uid.JPEGLSLossless]
)
def test_syntaxes_written_by_pydicom_may_be_mixed(tmp_path, syntax):
    series = ct_series(HU, RescaleIntercept=0)
    for image in series[::2]:
        if syntax.is_compressed:
            image.compress(syntax)
        image.file_meta.TransferSyntaxUID = syntax
    np.testing.assert_array_equal(voxels_of(read(series, tmp_path)), HU)


@pytest.mark.parametrize(("compressor", "syntax"), [("JPEG", uid.JPEGLosslessSV1), ("JPEG2000", uid.JPEG2000Lossless)])
def test_syntaxes_written_by_gdcm(tmp_path, compressor, syntax):
    writer = sitk.ImageFileWriter()
    writer.SetImageIO("GDCMImageIO")
    writer.KeepOriginalImageUIDOn()
    writer.SetCompressor(compressor)
    for path in save(ct_series(HU, RescaleIntercept=0), tmp_path):
        writer.Execute(sitk.ReadImage(path), str(path), True, -1)
        assert pydicom.dcmread(path).file_meta.TransferSyntaxUID == syntax
    np.testing.assert_array_equal(voxels_of(read_dicom_scan(tmp_path)), HU)


@pytest.mark.parametrize("name", ["bigendian", "implicit", "padded", "RLE", "jp2klossless", "jpeg_ls_lossless"])
def test_pydicoms_sample_files(name):
    expected = pydicom.dcmread(PYDICOM_FILES / "MR_small.dcm").pixel_array
    np.testing.assert_array_equal(
        FrameDecoder(pydicom.dcmread(PYDICOM_FILES / f"MR_small_{name}.dcm")).decode_frame(0), expected
    )


def test_enhanced_ct_in_one_file(tmp_path):
    scan = read([enhanced(ct_series(HU)[::-1])], tmp_path)
    np.testing.assert_array_equal(voxels_of(scan), HU)
    assert scan.image.GetOrigin() == ORIGIN


@pytest.mark.parametrize("lost", [[1], [5], [10], [4, 5], [2, 8]])
def test_missing_slices_are_filled_in_place(tmp_path, lost):
    scan = read([image for index, image in enumerate(ct_series(HU)) if index not in lost], tmp_path)
    # HU rises evenly from slice to slice, so interpolation restores it exactly.
    np.testing.assert_array_equal(voxels_of(scan), HU)
    assert scan.image.GetSpacing() == SPACING
    assert scan.notes == (f"{len(lost)} missing slice(s) interpolated",)


@pytest.mark.parametrize("lost", [[4, 5, 6], [2, 5, 8]])
def test_many_missing_slices_are_refused(tmp_path, lost):
    with pytest.raises(LungextError, match="lacks about 3 slices"):
        read([image for index, image in enumerate(ct_series(HU)) if index not in lost], tmp_path)


def test_uneven_steps_are_resampled_by_position(tmp_path):
    heights = np.array([0, 3, 6, 9, 13, 16, 19, 21, 24])
    scan = read(ct_series(np.broadcast_to(10 * heights[:, None, None], (9, 2, 2)), heights=heights), tmp_path)
    assert voxels_of(scan)[:, 0, 0].tolist() == list(range(0, 241, 30))
    assert scan.notes == ("steps of 2 to 4 mm resampled to 3 mm",)


def test_thicker_slices_are_not_missing_ones(tmp_path):
    heights = np.array([0, 3, 6, 9, 12, 15, 18, 24, 30, 36, 42])
    series = ct_series(np.broadcast_to(heights[:, None, None], (11, 2, 2)), heights=heights)
    for image in series[7:]:
        image.SliceThickness = 6
    scan = read(series, tmp_path)
    assert voxels_of(scan)[:, 0, 0].tolist() == list(range(0, 43, 3))
    assert scan.notes == ("steps of 3 to 6 mm resampled to 3 mm",)


def test_rounded_positions_leave_the_slices_untouched(tmp_path):
    hu, _ = chest(41)
    scan = read(ct_series(hu, heights=(0.625 * np.arange(41)).round(1), spacing=(1, 1, 0.625)), tmp_path)
    np.testing.assert_array_equal(voxels_of(scan), hu)
    assert (scan.image.GetSpacing()[2], scan.notes) == (0.625, ())


def test_copies_and_other_files_change_nothing(tmp_path):
    series = ct_series(HU)
    same_series = {"SeriesInstanceUID": series[0].SeriesInstanceUID}
    paths = save(series[:6], tmp_path / "a") + save(series[4:], tmp_path / "b" / "deeper")
    save(ct_series(HU[:1], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]), tmp_path)
    save(ct_series(HU[:1], cosines=CORONAL, **same_series) + pet_series(HU), tmp_path)
    save(ct_series(HU[1:2], PhotometricInterpretation="PALETTE COLOR", **same_series), tmp_path)
    (tmp_path / "metadata.csv").write_text("Series UID,Collection\n")
    (tmp_path / "b" / "empty.dcm").touch()
    FileSet().write(tmp_path)
    shutil.copy(paths[0], tmp_path / "._stub")
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    scan = read_dicom_scan(tmp_path)
    np.testing.assert_array_equal(voxels_of(scan), HU)
    assert scan.notes == ()


def test_files_without_a_preamble(tmp_path):
    for index, image in enumerate(ct_series(HU)):
        del image.file_meta
        image.save_as(tmp_path / str(index), implicit_vr=True, little_endian=True)
    np.testing.assert_array_equal(voxels_of(read_dicom_scan(tmp_path)), HU)


def test_different_slices_at_one_position_are_refused(tmp_path):
    with pytest.raises(LungextError, match=r"Images [23] and [23] .* differ but share the position z = 103\.0"):
        read(ct_series(HU[:4], heights=[0, 3, 3, 6]), tmp_path)


def test_a_tilted_gantry_is_refused(tmp_path):
    series = ct_series(HU)
    for image in series:
        image.ImageOrientationPatient = [1, 0, 0, 0, 0.96, 0.28]
    with pytest.raises(LungextError, match="gantry was tilted"):
        read(series, tmp_path)


def test_a_folder_must_hold_one_ct(tmp_path):
    with pytest.raises(LungextError, match="no DICOM series of modality CT"):
        read(pet_series(HU), tmp_path)
    with pytest.raises(LungextError, match="There are 2 CT series here"):
        read(ct_series(HU) + ct_series(HU), tmp_path)


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_last_slice_cut_anywhere_is_refused(tmp_path, compressed):
    series = ct_series(HU[:5])
    if compressed:
        series[-1].compress(uid.JPEGLSLossless)
    path = save(series, tmp_path)[-1]
    whole = path.read_bytes()
    for length in range(0, len(whole) - 8, 23):
        path.write_bytes(whole[:length])
        with pytest.raises(LungextError, match="truncated or corrupt"):
            read_dicom_scan(tmp_path)


@pytest.mark.parametrize("within_uid", [False, True])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_end_slices_that_cannot_name_their_series_are_refused(tmp_path, within_uid):
    ct, pet = ct_series(HU), pet_series(HU)
    last_two = save(ct, tmp_path / "ct")[-2:]
    for path, series in [*((path, ct) for path in last_two), (save(pet, tmp_path / "pet")[0], pet)]:
        whole = path.read_bytes()
        path.write_bytes(whole[: whole.index(series[0].SeriesInstanceUID.encode()) + 20 if within_uid else 0])
    advice = "is empty, truncated or corrupt, and may be a slice. Copy it again, or remove it."
    with pytest.raises(LungextError) as refusal:
        read_dicom_scan(tmp_path)
    assert str(refusal.value) == f"{tmp_path}: {max(last_two)} {advice}"
    with pytest.raises(LungextError) as refusal:
        read_dicom_pet(tmp_path)
    assert str(refusal.value) == f"{tmp_path}: A file beside PT series {pet[0].SeriesInstanceUID} {advice}"


def test_only_files_without_a_series_that_lie_beside_slices_are_checked_for_damage(tmp_path, monkeypatch):
    checked, series = [], ct_series(HU)
    monkeypatch.setattr(damage, "_is_damaged", checked.append)
    save([*series, seg(series, {"GTV": TUMOUR})], tmp_path / "ct")
    save([seg(series, {"GTV": TUMOUR})], tmp_path / "seg")
    for folder in (tmp_path, tmp_path / "ct", tmp_path / "seg"):
        (folder / "LICENSE").touch()
    assert len(find_series(tmp_path)) == 3
    assert checked == [str(tmp_path / "ct" / "LICENSE")]


def test_parallel_search_finds_the_same_series(tmp_path, monkeypatch):
    monkeypatch.setattr("nnunet_lungext.imaging.dicom.series._FILES_PER_JOB", 3)
    save(ct_series(HU, PatientID="B") + ct_series(HU, PatientID="A", cosines=CORONAL), tmp_path)
    (tmp_path / "empty.dcm").touch()
    found = group_series(sorted(tmp_path.iterdir()))
    assert found == find_series(tmp_path)
    assert [each.damaged_file for each in found] == [str(tmp_path / "empty.dcm")] * 2
    assert [(each.patient_id, len(each.files), each.axial_heights) for each in found] == [
        ("A", 12, None),
        ("B", 12, (100, 133)),
    ]
