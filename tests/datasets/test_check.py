import json
import os
import re
import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from support.scans import build_folder, hu, lesion, save, volume

from nnunet_lungext.cli.main import main
from nnunet_lungext.datasets.check import check_dataset
from nnunet_lungext.datasets.folder import convert_folder
from nnunet_lungext.errors import LungextError


@pytest.fixture
def raw(nnunet_paths):
    source = build_folder(nnunet_paths / "x", "abct", "u", "case,role\nt,test\n")
    return convert_folder(source, dataset_id=1).folder


def put(place, voxels):
    return lambda raw: save(voxels, raw / place)


def text(place, content):
    def write(raw):
        path = raw / place.replace("PREPROCESSED", "../../nnUNet_preprocessed/Dataset001_X")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))

    return write


def describe(**keys):
    return lambda raw: text("dataset.json", json.loads((raw / "dataset.json").read_text()) | keys)(raw)


def both(*changes):
    return lambda raw: [change(raw) for change in changes]


def moved(voxels, origin=(-10, 20, 30), spacing=(2, 2, 5)):
    image = volume(voxels)
    image.SetOrigin(origin)
    image.SetSpacing(spacing)
    return image


def edit_header(relative_path, **fields):
    def edit(raw):
        image = nibabel.load(raw / relative_path)
        edited = nibabel.Nifti1Image(np.asarray(image.dataobj), None, image.header)
        for key, value in fields.items():
            edited.header[key] = value
        nibabel.save(edited, raw / relative_path)

    return edit


def make_scan_with_air(*, is_enclosed):
    """Returns a scan with air at the lesion, and either soft tissue or more air around it."""
    voxels = hu("a")
    voxels[1:3] = 40 if is_enclosed else -1000
    return np.where(lesion(), np.int16(-1000), voxels)


FOLD = [{"train": ["a", "b"], "val": ["c"]}]
TURNED_SCAN = put("imagesUnlabeled/u_0000.nii.gz", sitk.DICOMOrient(volume(hu("u")), "RAS"))
ERRORS = {
    "u_0000.nii.gz is truncated": lambda raw: os.truncate(raw / "imagesUnlabeled/u_0000.nii.gz", 700),
    "labelsTs/t.nii.gz is truncated": lambda raw: os.truncate(raw / "labelsTs/t.nii.gz", 60),
    "is not a CT in HU: its values run from 0 to 255": put("imagesTr/a_0000.nii.gz", lesion(255)),
    "no CT's spacing": put("imagesUnlabeled/u_0000.nii.gz", moved(hu("u"), spacing=(0.002, 0.002, 0.005))),
    "a.nii.gz .* not stored on the grid": put("labelsTr/a.nii.gz", moved(lesion(), origin=(-10, 20, 35))),
    "b.nii.gz .*RAS.* not stored on the grid": put("labelsTr/b.nii.gz", sitk.DICOMOrient(volume(lesion()), "RAS")),
    "c.nii.gz .* not stored on the grid": put("labelsTr/c.nii.gz", moved(lesion(), spacing=(2.001, 2, 5))),
    r"holds the values \[255\]": put("labelsTr/a.nii.gz", lesion(255)),
    "is not a label mask": put("labelsTr/a.nii.gz", lesion(0.5, np.float32)),
    "only nearly whole": put("labelsTr/a.nii.gz", lesion(0.9999999, np.float32)),
    "a.nii.gz is probably inverted: label 1 covers 97%": put("labelsTr/a.nii.gz", 1 - lesion()),
    "a.nii.gz has label 1 in air .* outside": put("imagesTr/a_0000.nii.gz", make_scan_with_air(is_enclosed=False)),
    "a_0000.nii.gz has an ambiguous header": edit_header("imagesTr/a_0000.nii.gz", sform_code=2, qoffset_z=37.5),
    "b.nii.gz has an ambiguous header": edit_header("labelsTr/b.nii.gz", qform_code=0, pixdim=[1] * 8),
    "u_0000.nii.gz has an ambiguous header": edit_header("imagesUnlabeled/u_0000.nii.gz", qform_code=0, sform_code=0),
    "c.nii.gz is ambiguous: its qform": edit_header("labelsTr/c.nii.gz", sform_code=2, qoffset_z=35),
    "a.nii.gz cannot be read by ITK": edit_header("labelsTr/a.nii.gz", qform_code=0, srow_y=[0, -2, 0.01, -20]),
    "b.nii.gz has a sheared grid": edit_header("labelsTr/b.nii.gz", srow_y=[0, -2, 1, -20]),
    "has no mask in labelsTr": lambda raw: (raw / "labelsTr/a.nii.gz").unlink(),
    "not a PET in SUV": put("pet/a.nii.gz", lesion(9000, np.float32)),
    "lies outside its scan": put("pet/a.nii.gz", moved(lesion(2, np.float32), origin=(0, 0, 500))),
    "pet/z.nii.gz belongs to no case": put("pet/z.nii.gz", lesion(2, np.float32)),
    "v.nii.gz belongs to no case. Name it CASE_0000": put("imagesUnlabeled/v.nii.gz", hu("v")),
    "hidden file": text("imagesTr/._a_0000.nii.gz", ""),
    "ends in _seg": put("imagesUnlabeled/v_seg_0000.nii.gz", hu("v")),
    "case a is in 2 of the image folders": put("imagesUnlabeled/a_0000.nii.gz", hu("a")),
    "numTraining 4, but imagesTr has 3": describe(numTraining=4),
    "without a gap": describe(labels={"background": 0, "a": 1, "b": 3}),
    "stored as LPS, RAS": both(describe(overwrite_image_reader_writer=None), TURNED_SCAN),
    "a and u are the same scan": put("imagesUnlabeled/u_0000.nii.gz", sitk.DICOMOrient(volume(hu("a")), "RAS")),
    "labelled case a and the test case t are one patient": text("cases.csv", "case,patient\na,p\nt,p"),
    "trains on a and validates on c": both(
        text("cases.csv", "case,patient\na,p\nc,p"), text("splits_final.json", FOLD)
    ),
    "trains on b and validates on c": both(put("imagesTr/c_0000.nii.gz", hu("b")), text("splits_final.json", FOLD)),
    "not in imagesTr: t": text("splits_final.json", [{"train": ["a", "b"], "val": ["c", "t"]}]),
    "no training or no validation": text("splits_final.json", [{"train": ["a", "b", "c"], "val": []}]),
    "not a JSON list of folds": text("splits_final.json", "{"),
    "has no splits_final.json": lambda raw: (raw / "splits_final.json").unlink(),
    "differ. Training uses the second": text("PREPROCESSED/splits_final.json", FOLD),
    "made from other cases": text("PREPROCESSED/gt_segmentations/a.nii.gz", ""),
    "no column named case": text("cases.csv", "name\na"),
}
WARNINGS = {
    "a.nii.gz has label 1 in air .* inside": put("imagesTr/a_0000.nii.gz", make_scan_with_air(is_enclosed=True)),
    "a.nii.gz has a qform that differs": edit_header("labelsTr/a.nii.gz", qoffset_z=0),
    "a.nii.gz is empty": put("labelsTr/a.nii.gz", lesion(0)),
    r"No mask in labelsTr holds the values \[2\]": describe(labels={"background": 0, "a": 1, "b": 2, "ignore": 3}),
    "unlabelled case u will not be used": text("cases.csv", "case,patient\nu,p\nt,p"),
    "does not name channel 0 CT": describe(channel_names={"0": "scan"}),
    "stored as LPS, and": describe(overwrite_image_reader_writer=None),
}


@pytest.mark.parametrize("change", [both(), TURNED_SCAN, describe(labels={"background": 0, "whole": [1]})])
def test_a_sound_dataset_has_no_findings(raw, change):
    change(raw)
    assert check_dataset(1) == []


@pytest.mark.parametrize("cause", ERRORS)
def test_errors_are_found(raw, cause, capsys):
    ERRORS[cause](raw)
    assert main(["check", "1"]) == 1
    assert re.search(f"^error: .*{cause}", capsys.readouterr().out, re.MULTILINE)


@pytest.mark.parametrize("cause", WARNINGS)
def test_warnings_do_not_fail_the_check(raw, cause, capsys):
    WARNINGS[cause](raw)
    assert main(["check", "1"]) == 0
    assert re.fullmatch(rf"warning: .*{cause}.*\nDataset 1: 0 error\(s\), 1 warning\(s\).\n", capsys.readouterr().out)


def test_a_mask_changed_after_preprocessing_is_noticed(raw, nnunet_paths):
    shutil.copytree(raw / "labelsTr", nnunet_paths / "nnUNet_preprocessed/Dataset001_X/gt_segmentations")
    for path in (nnunet_paths / "nnUNet_preprocessed").rglob("*.gz"):
        os.utime(path, (2e9, 2e9))
    assert check_dataset(1) == []
    os.utime(raw / "labelsTr/b.nii.gz", (2e9 + 5, 2e9 + 5))
    (finding,) = check_dataset(1)
    assert "b.nii.gz is newer than" in finding.message


def test_a_version_1_description_is_refused(raw):
    describe(labels={"0": "background", "1": "cancer"})(raw)
    with pytest.raises(LungextError, match="not as nnU-Net v2 needs it"):
        check_dataset(1)
