import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import uid
from support.dicom import (
    SPACING,
    chest,
    ct_series,
    enhanced,
    item,
    pet_series,
    rectangle,
    rtstruct,
    save,
    save_without_validation,
    seg,
    voxels_of,
)

from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.dicom import find_series, read_dicom_mask, read_dicom_pet, read_dicom_scan
from nnunet_lungext.imaging.dicom.seg_writer import write_seg

HU, TUMOUR = chest()
IDENTIFIERS = [
    *("SeriesInstanceUID", "StudyInstanceUID", "SOPInstanceUID", "SOPClassUID", "FrameOfReferenceUID"),
    *("ReferencedFrameOfReferenceUID", "PatientID", "PatientName", "InstanceNumber"),
]


def set_values(series, keyword, values):
    for image, value in zip(series, values, strict=True):
        setattr(image, keyword, value)


def remove_attributes(dataset, keywords, *, delete):
    def remove(parent, element):
        if element.keyword in keywords:
            element.clear()
            if delete:
                del parent[element.tag]

    dataset.walk(remove)


@pytest.mark.parametrize("delete", [False, True])
@pytest.mark.parametrize("keywords", [IDENTIFIERS, ["SeriesInstanceUID"], ["Modality"]])
@pytest.mark.parametrize("is_mask_anonymised", [False, True])
def test_read_dicom_mask_accepts_missing_identifiers(tmp_path, keywords, delete, is_mask_anonymised):
    series = ct_series(HU)
    dataset = seg(series, {"a": TUMOUR})
    for each in series + [dataset] * is_mask_anonymised:
        remove_attributes(each, keywords, delete=delete)
    save_without_validation([*series, dataset], tmp_path)
    scan = read_dicom_scan(str(tmp_path))
    np.testing.assert_array_equal(voxels_of(scan), HU)
    np.testing.assert_array_equal(voxels_of(read_dicom_mask(str(tmp_path), scan, "a")), TUMOUR)


def test_find_series_groups_files_without_a_uid_by_directory(tmp_path):
    for directory in "ab":
        save(ct_series(HU, SeriesInstanceUID="", StudyInstanceUID="", FrameOfReferenceUID=""), tmp_path / directory)
    partly_emptied = ct_series(HU)
    partly_emptied[-1].SeriesInstanceUID = ""
    save(partly_emptied, tmp_path / "c")
    assert [len(series.files) for series in find_series(str(tmp_path))] == [12, 12, 12]


@pytest.mark.parametrize(
    ("sop_class", "modality"),
    [(uid.RawDataStorage, "CT"), ("1.3.12.2.1107.5.9.1", "CT"), (uid.XRayRadiationDoseSRStorage, "SR")],
)
@pytest.mark.parametrize("has_series_uid", [False, True])
@pytest.mark.parametrize("position", [None, [0, 0, 0]])
def test_read_dicom_scan_ignores_non_image_objects(tmp_path, sop_class, modality, has_series_uid, position):
    series = ct_series(HU)
    series_uid = series[0].SeriesInstanceUID if has_series_uid else ""
    other = item(SOPClassUID=sop_class, Modality=modality, PatientID="P1", SeriesInstanceUID=series_uid)
    other.file_meta, other.ImagePositionPatient = series[0].file_meta, position
    save_without_validation([other, *series], tmp_path)
    np.testing.assert_array_equal(voxels_of(read_dicom_scan(tmp_path)), HU)


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ({"Modality": "MR", "SOPClassUID": uid.CTImageStorage}, r"\(found: MR\)"),
        ({"Modality": "CT", "SOPClassUID": uid.MRImageStorage}, r"\(found: MR\)"),
        ({"Modality": "", "SOPClassUID": uid.EnhancedMRImageStorage}, r"\(found: MR\)"),
        ({"RescaleType": "Z_EFF"}, "is not in HU: its RescaleType is Z_EFF"),
    ],
)
def test_read_dicom_scan_rejects_other_modalities(tmp_path, tags, message):
    save(ct_series(HU, **tags), tmp_path)
    with pytest.raises(LungextError, match=message):
        read_dicom_scan(tmp_path)


def test_read_dicom_scan_does_not_call_a_broken_link_corrupt(tmp_path):
    save(ct_series(HU), tmp_path)
    (tmp_path / "13.dcm").symlink_to(tmp_path / "absent")
    with pytest.raises(LungextError, match=r"13\.dcm cannot be opened"):
        read_dicom_scan(tmp_path)


def replace_bytes(paths, replacements):
    for path in paths:
        content = path.read_bytes()
        for old, new in replacements.items():
            content = content.replace(old, new)
        path.write_bytes(content)


def test_readers_accept_decimal_commas(tmp_path):
    series = ct_series(HU)
    dataset = rtstruct(series, {"a": [(5, rectangle(5, 4, 12, 9))]})
    pet = pet_series(np.full((3, 2, 2), 2000), PatientWeight="70.000000", SeriesTime="110000.000000")
    replacements = {b".000000": b",000000", b"1.25\\0.8": b"1,25\\0,8", b"DS\4\x003.0": b"DS\4\x003,0"}
    replace_bytes(save([*series, dataset, *pet], tmp_path), replacements)
    scan = read_dicom_scan(tmp_path)
    mask = read_dicom_mask(tmp_path, scan)
    assert scan.image.GetSpacing() == SPACING
    assert voxels_of(mask)[5, 4:9, 5:12].sum() == 7 * 5
    np.testing.assert_allclose(voxels_of(read_dicom_pet(str(tmp_path))), 1, rtol=1e-6)
    write_seg(mask.image, scan, ["a"], str(tmp_path / "seg.dcm"))
    written = read_dicom_mask(tmp_path / "seg.dcm", scan)
    np.testing.assert_array_equal(voxels_of(written), sitk.GetArrayFromImage(mask.image))


def test_read_dicom_scan_names_an_invalid_number_only_if_it_is_needed(tmp_path):
    paths = save(ct_series(HU), tmp_path)
    replace_bytes(paths, {b"DS\4\x003.0": b"DS\4\x00n/a"})
    assert read_dicom_scan(tmp_path).image.GetSpacing() == SPACING
    replace_bytes(paths, {b"-20.000000": b"removed   "})
    with pytest.raises(LungextError, match="has the value 'removed' in ImagePositionPatient, which is not a number"):
        read_dicom_scan(tmp_path)


@pytest.mark.parametrize(
    ("keyword", "values"),
    [
        ("AcquisitionNumber", [1, 2] * 6),
        ("AcquisitionNumber", [1, 1, 1, 1, 2, 1, 2, 1, 2, 2, 2, 2]),
        ("AcquisitionNumber", [1, 2, 3] * 4),
        ("ConvolutionKernel", ["B30f", "B70f"] * 6),
        ("AcquisitionTime", [f"100{index % 2}0{index // 2}" for index in range(12)]),
        ("InstanceNumber", [1, 7, 2, 8, 3, 9, 4, 10, 5, 11, 6, 12]),
    ],
)
def test_read_dicom_scan_rejects_interleaved_acquisitions(tmp_path, keyword, values):
    series = ct_series(HU)
    set_values(series, keyword, values)
    save(series, tmp_path)
    with pytest.raises(LungextError, match=f"interleaves several acquisitions.* alternate in {keyword}"):
        read_dicom_scan(tmp_path)


def test_read_dicom_scan_rejects_interleaved_frames_and_values(tmp_path):
    dataset = enhanced(ct_series(HU))
    for index, frame in enumerate(dataset.PerFrameFunctionalGroupsSequence):
        frame.FrameContentSequence = [item(TemporalPositionIndex=1 + index % 2)]
    save([dataset], tmp_path / "TemporalPositionIndex")
    save(ct_series(HU + 80 * (np.arange(12) % 2)[:, None, None]), tmp_path / "pixel values")
    for directory in tmp_path.iterdir():
        with pytest.raises(LungextError, match=f"alternate in {directory.name}"):
            read_dicom_scan(directory)


@pytest.mark.parametrize(
    ("keyword", "values"),
    [
        ("AcquisitionNumber", [1] * 4 + [2] * 4 + [3] * 4),
        ("AcquisitionNumber", [1] * 4 + [2] * 4 + [1] * 4),
        ("AcquisitionNumber", range(12)),
        ("AcquisitionTime", [f"100{index // 4}00" for index in range(12)]),
        ("InstanceNumber", [1, 10, 11, 12, 2, 3, 4, 5, 6, 7, 8, 9]),
    ],
)
def test_read_dicom_scan_accepts_consecutive_acquisitions(tmp_path, keyword, values):
    series = ct_series(HU)
    set_values(series, keyword, values)
    save(series, tmp_path)
    np.testing.assert_array_equal(voxels_of(read_dicom_scan(tmp_path)), HU)
