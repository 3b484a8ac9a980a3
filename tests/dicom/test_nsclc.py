import csv
import gzip
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from support.dicom import CORONAL, chest, ct_series, pet_series, rectangle, rtstruct, save, seg, study_of

from nnunet_lungext.cli.main import main
from nnunet_lungext.datasets.nsclc_interobserver import convert_nsclc_interobserver
from nnunet_lungext.datasets.nsclc_radiogenomics import convert_nsclc_radiogenomics
from nnunet_lungext.datasets.nsclc_radiomics import convert_nsclc_radiomics
from nnunet_lungext.errors import LungextError, UsageError

HU, TUMOUR = chest()
HU[:, 14:] = -900
ELSEWHERE = np.roll(TUMOUR, 8, axis=2)
CONTOURS = [(index, rectangle(5, 4, 12, 9)) for index in (4, 5, 6)]
CONTOURED = np.zeros_like(TUMOUR)
CONTOURED[4:7, 4:9, 5:12] = 1
SUV = HU[:, :6, :6] % 5
ACTIVITY = 2000 * SUV


def voxels(conversion, place):
    return sitk.GetArrayFromImage(sitk.ReadImage(conversion.folder / f"{place}.nii.gz"))


def table(folder, name="cases.csv"):
    with (folder / name).open(encoding="utf-8-sig") as file:
        return {row["case"]: row for row in csv.DictReader(file)}


def lung1(number):
    """Returns a patient's CT, SEG and RTSTRUCT. The last two differ, so that a test sees which was used."""
    series = ct_series(HU + number, PatientID=f"LUNG1-{number:03d}")
    segments = seg(series, {"Lung-Left": ELSEWHERE, "GTV-1": TUMOUR}, series_description="Segmentation")
    return series, segments, rtstruct(series, {"gtv-2": [(9, rectangle(1, 1, 3, 3))], "GTV-1": CONTOURS})


@pytest.fixture
def download(nnunet_paths):
    return nnunet_paths / "download"


@pytest.mark.parametrize("route", ["nested", "flat", "one zip", "a zip per series", "zips beside their files"])
def test_every_route_gives_the_same_dataset(download, route):
    for number in (1, 2):
        series, segments, contours = lung1(number)
        for index, files in enumerate([series, [segments], [contours]]):
            folder = download if route == "flat" else download / "NSCLC Radiomics" / f"{number}" / f"{index}.0-NA"
            save(files, folder)
            (folder / "LICENSE").write_text("CC BY-NC 3.0")
            if route in ("a zip per series", "zips beside their files"):
                shutil.make_archive(download / f"{number}{index}", "zip", folder)
            if route == "a zip per series":
                shutil.rmtree(folder)
    conversion = convert_nsclc_radiomics(
        shutil.make_archive(download, "zip", download) if route == "one zip" else download
    )
    assert (conversion.labelled, conversion.skipped) == (["LUNG1-001", "LUNG1-002"], [])
    for number, case in enumerate(conversion.labelled, start=1):
        np.testing.assert_array_equal(voxels(conversion, f"imagesTr/{case}_0000"), HU + number)
        np.testing.assert_array_equal(voxels(conversion, f"labelsTr/{case}"), TUMOUR)
        assert table(conversion.folder)[case]["notes"] == ""


def test_machine_made_masks_are_left_out(download):
    series, original, _ = lung1(1)
    original.ContentDate = "20190101"
    described = seg(series, {"GTV-1": ELSEWHERE}, series_description="3d_fullres-tta_nnU-Net_Segmentation")
    corrected = seg(series, {"GTV-1": ELSEWHERE}, series_description="AIMI lung and nodule radiologist 1 corrected")
    save([*series, original, described, corrected, seg(series, {"GTV-1": ELSEWHERE}, automatic=True)], download)
    np.testing.assert_array_equal(voxels(convert_nsclc_radiomics(download), "labelsTr/LUNG1-001"), TUMOUR)


def test_bad_patients_stop_nobody_and_no_name_gets_out(download, capsys):
    folder = download / "Doe^Jane"
    patients = {number: lung1(number) for number in (1, 2, 3, 4, 5, 6, 7, 128)}
    save([*patients[1][0][:5], *patients[1][0][6:], patients[1][1]], folder)
    save([*patients[2][0], patients[2][2]], folder)
    cut_seg = save([patients[3][1], patients[3][2], *patients[3][0]], folder)[0]
    cut_slice = save([*patients[4][0], patients[4][1]], folder)[2]
    for path in (cut_seg, cut_slice):
        path.write_bytes(path.read_bytes()[:-100])
    save([patients[5][1], *patients[6][0], *patients[128][0], *ct_series(HU, PatientID="Doe")], folder)
    in_air = np.zeros_like(TUMOUR)
    in_air[3:6, 15:, :4] = 1
    save([*patients[7][0], seg(patients[7][0], {"GTV-1": in_air})], folder)

    assert main(["convert", "nsclc-radiomics", str(download)]) == 1
    assert "1 patient(s) of other collections" in capsys.readouterr().out
    dataset = download.parent / "nnUNet_raw" / "Dataset504_NSCLCRadiomics"
    cases, skipped = table(dataset), table(dataset, "skipped.csv")
    assert list(cases) == ["LUNG1-001", "LUNG1-002", "LUNG1-003"]
    for case, expected in zip(cases, [TUMOUR, CONTOURED, CONTOURED], strict=True):
        mask = sitk.ReadImage(dataset / "labelsTr" / f"{case}.nii.gz")
        np.testing.assert_array_equal(sitk.GetArrayFromImage(mask), expected)
    assert cases["LUNG1-001"]["notes"] == "1 missing slice(s) interpolated"
    assert cases["LUNG1-003"]["notes"].startswith(
        f"the mask is from RTSTRUCT series {patients[3][2].SeriesInstanceUID}"
    )
    reasons = {4: "truncated", 5: "fits 0 of the CT series", 6: "no original SEG", 7: "lies in air", 128: "no original"}
    for (number, reason), row in zip(reasons.items(), skipped.values(), strict=True):
        assert (row["case"], row["failed"]) == (f"LUNG1-{number:03d}", str(number != 128))
        assert reason in row["reason"]
    for path in dataset.rglob("*.*"):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        assert b"Jane" not in content
        assert path.suffix in (".gz", ".png") or b"Doe" not in content


def test_an_empty_last_slice_refuses_only_its_patient(download):
    for number in (1, 2):
        series, segments, _ = lung1(number)
        last = save([segments, *series], download / f"Doe^Jane {number}")[-1]
    last.write_bytes(b"")
    conversion = convert_nsclc_radiomics(download)
    assert conversion.labelled == ["LUNG1-001"]
    assert {each.case: each.reason for each in conversion.failed} == {
        "LUNG1-002": f"A file beside CT series {series[0].SeriesInstanceUID} is empty, truncated or corrupt, and may "
        "be a slice. Copy it again, or remove it."
    }


def test_a_seg_that_contradicts_its_rtstruct_is_refused(download):
    series, segments, contours = lung1(1)
    save([*series, segments, contours], download)
    series, _, contours = lung1(95)
    save([*series, seg(series, {"GTV-1": np.ascontiguousarray(TUMOUR[:, :, ::-1])}), contours], download)
    conversion = convert_nsclc_radiomics(download)
    assert (conversion.labelled, [each.case for each in conversion.failed]) == (["LUNG1-001"], ["LUNG1-095"])
    # 2 x 30 shared voxels of 169 and 105.
    assert "agree at only Dice 0.22" in conversion.failed[0].reason


def test_one_cut_off_archive_stops_no_other(download, tmp_path):
    for number in (1, 2):
        series, segments, _ = lung1(number)
        save([*series, segments], tmp_path / str(number))
        archive = Path(shutil.make_archive(download / f"patient{number}", "zip", tmp_path / str(number)))
    archive.write_bytes(archive.read_bytes()[:-200])
    conversion = convert_nsclc_radiomics(download)
    assert (conversion.labelled, [each.case for each in conversion.failed]) == (["LUNG1-001"], ["patient2.zip"])
    assert conversion.notes[:2] == [
        f"The download holds only 1 of the {all_}." for all_ in ("422 patients", "421 CTs with a mask")
    ]
    with pytest.raises(LungextError, match=r"patient2\.zip is truncated"):
        convert_nsclc_radiomics(archive, dataset_id=9)


@pytest.mark.parametrize("name", ["TORSO_3D_NAC", "PET_BODY_NO_AC", "PET NoAC 2D WB", "PET WB Uncorrected"])
def test_an_uncorrected_pet_that_lists_attn_never_stands_in(download, name):
    for patient, description in {"AMC-001": name, "AMC-003": "WB MAC P690", "AMC-004": "PET AC 2D"}.items():
        own = ct_series(HU + int(patient[-1]), PatientID=patient)
        save(own + pet_series(ACTIVITY, SeriesDescription=description, **study_of(own)), download)
    save(radiogenomics_patient("R01-001", offset=9), download)
    (failed,) = convert_nsclc_radiogenomics(download).failed
    assert (failed.case, "not attenuation corrected" in failed.reason) == ("AMC-001_petct", True)


def test_another_collection_is_refused(download):
    save(ct_series(HU, PatientID="R01-001"), download)
    with pytest.raises(LungextError, match="holds no DICOM files of nsclc-radiomics"):
        convert_nsclc_radiomics(download)


def bar(width):
    mask = np.zeros_like(TUMOUR)
    mask[3:5, 2:4, :width] = 1
    return mask


@pytest.mark.parametrize(
    ("options", "widths"),
    [
        ([], {"interobs05": 1, "interobs19": 1}),
        (["--observers", "majority"], {"interobs05": 3, "interobs19": 2}),
        (["--observers", "4"], {"interobs05": 4, "interobs19": 4}),
        (["--outlines", "assisted", "--observers", "majority"], {"interobs05": 13}),
    ],
)
def test_observers_are_merged(download, options, widths):
    manual = {f"GTV-1vis-{observer}": bar(observer) for observer in (2, 5, 1, 4, 3)}
    assisted = {f"GTV-1auto-{observer}": bar(10 + observer) for observer in range(1, 6)}
    whole, partial = ct_series(HU, PatientID="interobs05"), ct_series(HU + 1, PatientID="interobs19")
    save([*whole, seg(whole, assisted | manual | {"GTV-2vis-1": TUMOUR})], download)
    del manual["GTV-1vis-5"]
    save([*partial, seg(partial, manual), *ct_series(HU, PatientID="interobs09")], download)
    assert main(["convert", "nsclc-interobserver", str(download), *options]) == 0
    dataset = download.parent / "nnUNet_raw" / "Dataset505_NSCLCInterobserver"
    assert list(table(dataset)) == list(widths)
    for case, width in widths.items():
        mask = sitk.ReadImage(dataset / "labelsTr" / f"{case}.nii.gz")
        np.testing.assert_array_equal(sitk.GetArrayFromImage(mask), bar(width))
    if not options:
        assert table(dataset)["interobs19"]["notes"] == "merged without GTV-1vis-5, which is absent"


def test_an_unknown_observer_is_wrong_usage(download):
    with pytest.raises(UsageError, match="observers cannot be '6'"):
        convert_nsclc_interobserver(download, observers=6)


def radiogenomics_patient(patient, offset=0):
    """Returns a diagnostic study and a PET/CT study. Each decoy has other values than the series that is wanted."""
    diagnostic = ct_series(HU + offset, PatientID=patient)
    own = ct_series(HU + offset + 1, PatientID=patient)
    study, longer, derived = study_of(own), np.concatenate([HU, HU]), ["DERIVED", "SECONDARY"]
    return [
        *diagnostic,
        seg(diagnostic, {"": TUMOUR}, label="Heart", series_description="3D Slicer segmentation result"),
        *ct_series(longer, **study_of(diagnostic)),
        seg(own, {"FDG tumour": ELSEWHERE}, series_description="AIMI lung and FDG tumor AI segmentation"),
        *own,
        *ct_series(longer, cosines=CORONAL, **study),
        *ct_series(HU[:4], **study),
        *ct_series(HU + 50, ImageType=derived, **study),
        *ct_series(HU + 60, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"], **study),
        *pet_series(3 * ACTIVITY, **study),
        *pet_series(ACTIVITY, Units="PROPCNTS", **study),
        *pet_series(ACTIVITY, CorrectedImage=["DECY", "ATTN"], **study),
        *pet_series(ACTIVITY, CorrectedImage=["DECY", "NORM", "RAN", "DTIM"], **study),
        *pet_series(ACTIVITY, ImageType=derived, **study),
        *pet_series(ACTIVITY, cosines=CORONAL, **study),
    ]


def test_radiogenomics_gives_both_sets(download):
    reformatted, weightless = (ct_series(HU + 2, PatientID=patient) for patient in ("AMC-001", "AMC-003"))
    axial_pet = {"ImageType": ["DERIVED", "SECONDARY"], "PhotometricInterpretation": "MONOCHROME1"}
    save(radiogenomics_patient("R01-001"), download)
    save(reformatted + pet_series(2 * ACTIVITY, **axial_pet, **study_of(reformatted)), download)
    save(weightless + pet_series(ACTIVITY, PatientWeight=None, **study_of(weightless)), download)
    save(ct_series(HU, PatientID="AMC-047") + pet_series(ACTIVITY, PatientID="AMC-047"), download)

    conversion = convert_nsclc_radiogenomics(download)
    patients = {case: row["patient"] for case, row in table(conversion.folder).items()}
    assert patients == {"R01-001": "R01-001", "AMC-001_petct": "AMC-001", "R01-001_petct": "R01-001"}
    np.testing.assert_array_equal(voxels(conversion, "imagesTr/R01-001_0000"), HU)
    np.testing.assert_array_equal(voxels(conversion, "labelsTr/R01-001"), TUMOUR)
    np.testing.assert_array_equal(voxels(conversion, "imagesUnlabeled/R01-001_petct_0000"), HU + 1)
    np.testing.assert_allclose(voxels(conversion, "pet/R01-001_petct"), 3 * SUV, rtol=1e-6)
    np.testing.assert_allclose(voxels(conversion, "pet/AMC-001_petct"), 2 * SUV, rtol=1e-6)
    assert not (conversion.folder / "pet" / "R01-001.nii.gz").exists()
    (failed,) = conversion.failed
    assert failed.case == "AMC-003_petct"
    assert "PatientWeight is missing" in failed.reason
    assert "no axial CT from the PET's own study" in table(conversion.folder, "skipped.csv")["AMC-047_petct"]["reason"]


def test_real_radiomics(unpacked, nnunet_paths):
    conversion = convert_nsclc_radiomics(unpacked("nsclc-radiomics"))
    row = table(conversion.folder)["LUNG1-001"]
    assert float(row["mask_ml"]) == pytest.approx(156, rel=0.01)
    # The file with four structures, and not the older one from planning.
    assert row["source"].endswith("578236")
    assert json.loads((conversion.folder / "dataset.json").read_text())["licence"] == "CC BY-NC 3.0"


def test_real_radiogenomics_fragments(real_data, unpacked, nnunet_paths):
    name = "nsclc-radiogenomics-petct-fragments"
    conversion = convert_nsclc_radiogenomics(real_data / "dicom" / f"{name}.tar.xz")
    assert (conversion.labelled, conversion.unlabelled, conversion.failed) == ([], ["R01-005_petct"], [])

    def read_with_itk(pattern):
        (folder,) = unpacked(name).rglob(pattern)
        return np.concatenate([sitk.GetArrayFromImage(sitk.ReadImage(path)) for path in sorted(folder.glob("1-*"))])

    np.testing.assert_array_equal(
        voxels(conversion, "imagesUnlabeled/R01-005_petct_0000"), read_with_itk("*CT Images*")
    )
    # 66 kg; 500147552 Bq at 16:12:00 with a half-life of 6588 s; scanned at 16:58:52.
    suv = read_with_itk("PETBODYCTAC*") * 66_000 / (500147552 * 2 ** (-2812 / 6588))
    np.testing.assert_allclose(voxels(conversion, "pet/R01-005_petct"), suv, rtol=1e-6)


@pytest.mark.acceptance
def test_the_script_writes_a_dataset_that_nnunet_accepts(download):
    for number in range(1, 6):
        save(radiogenomics_patient(f"R01-{number:03d}", offset=2 * number), download)
    script = Path(__file__).parents[2] / "dataset_conversion" / "Dataset503_NSCLCRadiogenomics.py"
    subprocess.run([sys.executable, script, download], check=True)
    planner = Path(sys.executable).with_name("nnUNetv2_plan_and_preprocess")
    subprocess.run([planner, "-d", "503", "--verify_dataset_integrity", "--no_pp", "-npfp", "1"], check=True)
    plans = download.parent / "nnUNet_preprocessed" / "Dataset503_NSCLCRadiogenomics" / "nnUNetPlans.json"
    assert json.loads(plans.read_text())["original_median_spacing_after_transp"] == pytest.approx([3, 1.25, 0.8])
