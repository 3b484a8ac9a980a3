import json
import math
import re

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.distance import pdist
from skimage.measure import find_contours
from support.asymmetric_chest import LESION, LUNGS, SCAN, SHAPE, SPACING, save_case
from support.predictions import ORIENTATIONS, boxes, flawed_image, save

from nnunet_lungext.analysis.evaluation import evaluate
from nnunet_lungext.analysis.measurements import longest_axial_diameter
from nnunet_lungext.analysis.report import write_report
from nnunet_lungext.cli.main import main
from nnunet_lungext.errors import LungextError, UsageError
from nnunet_lungext.imaging.volumes import write_volume
from nnunet_lungext.spreadsheet import read_csv

s_ = np.s_


def report(root, *extras, **options):
    """Returns the rows of lesions.csv and scans.csv."""
    write_report(root / "images", root / "masks", root / "out", **{name: root / name for name in extras}, **options)
    return read_csv(root / "out/lesions.csv"), read_csv(root / "out/scans.csv")


def test_measurements_by_hand_in_all_48_orientations(tmp_path):
    for index, orientation in enumerate(ORIENTATIONS):
        save_case(tmp_path, orientation, orientations=[ORIENTATIONS[(index + 13 * step) % 48] for step in range(4)])
    lesions, scans = report(tmp_path, "truth", "lungs", grade=True)
    assert len(lesions) == len(scans) == 48
    # 3 x 3 x 5 voxels of 6 x 3 x 2 mm. The longest line joins the ends of opposite outer rows.
    expected = {"volume_ml": 1.62, "longest_axial_diameter_mm": max(math.hypot(10, 6), math.hypot(8, 9))}
    expected |= {"mean_hu": 120, "x_mm": 18, "y_mm": 21, "z_mm": 54}
    for lesion, scan in zip(lesions, scans, strict=True):
        assert {key: float(lesion[key]) for key in expected} == pytest.approx(expected, abs=1e-3)
        assert (lesion["side"], lesion["status"]) == ("right lung", "found")
        assert lesion["slice"] == ("10" if "S" in lesion["case"] else "3")
        shares = [float(scan[f"{side}affected_percent"]) for side in ("", "right_", "left_")]
        assert (shares, scan["grade"]) == (pytest.approx([4500 / 4800, 4500 / 2800, 0]), "CT-1")
    assert {lesion["side"] for lesion in report(tmp_path)[0]} == {"right of centre"}


def test_a_lesion_across_the_middle_of_a_crop_gets_no_side(tmp_path):
    save_case(tmp_path, "a", mask=boxes(SHAPE, (1, s_[1, 1, 15:35]), (1, s_[3, 1, 19:29]), (1, s_[5, 1, 19])))
    assert [row["side"] for row in report(tmp_path)[0]] == ["centre", "left of centre", "right of centre"]


@given(st.integers(0, 10**6), st.tuples(*[st.floats(0.4, 5)] * 3))
def test_the_diameter_is_the_longest_line_across_any_slices_contour(seed, spacing):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(4, 40, 20)), 2)
    mask = field > np.quantile(field, 0.5 + seed % 50 / 100)
    outlines = [np.vstack(find_contours(np.pad(section, 1), 0.5)) * spacing[1:] for section in mask if section.any()]
    diameter, focus = longest_axial_diameter(np.array(np.nonzero(mask)), spacing)
    assert diameter == pytest.approx(max(pdist(outline).max() for outline in outlines))
    assert mask[focus]


def test_errors_are_listed_and_the_worst_case_comes_first(tmp_path):
    save_case(tmp_path, "a_right")
    save_case(tmp_path, "b_healthy", mask=boxes(SHAPE), truth=boxes(SHAPE))
    save_case(tmp_path, "=wrong", mask=boxes(SHAPE, (1, s_[2:10, 4:24, 24:34])))
    folders = {name: str(tmp_path / name) for name in ("images", "masks", "truth", "lungs", "out")}
    command = "report {images} {masks} -o {out} --truth {truth} --lungs {lungs} --grade"
    assert main([word.format(**folders) for word in command.split()]) == 0
    lesions, scans = (read_csv(tmp_path / "out" / name) for name in ("lesions.csv", "scans.csv"))
    assert [(row["case"], row["dice"], row["grade"], row["left_affected_percent"]) for row in scans] == [
        ("=wrong", "0.0", "CT-2", "80.0"),
        ("a_right", "1.0", "CT-1", "0.0"),
        ("b_healthy", "", "CT-0", "0.0"),
    ]
    assert [(row["status"], row["side"]) for row in lesions[:2]] == [
        ("false positive", "left lung"),
        ("missed", "right lung"),
    ]
    for name in ("lesions.csv", "scans.csv"):
        assert (tmp_path / "out" / name).read_text().splitlines()[1].startswith("'=wrong,")


def test_write_report_gives_the_grade_only_on_request(tmp_path):
    save_case(tmp_path, "a", mask=LESION | boxes(SHAPE, (1, s_[:, 26:])))
    assert report(tmp_path, "lungs")[1][0]["grade"] == ""
    page = (tmp_path / "out/index.html").read_text(encoding="utf-8")
    assert not re.search(r"(?i)\bgrade\b|CT-\d", page)
    assert report(tmp_path, "lungs", grade=True)[1][0]["grade"] == "CT-1 to CT-2"
    with pytest.raises(UsageError, match="--grade needs lung masks"):
        report(tmp_path, grade=True)


def test_write_report_is_the_same_whether_or_not_the_lung_mask_excludes_the_lesions(tmp_path):
    missed = boxes(SHAPE, (1, s_[3:5, 10:12, 26:28]))
    save_case(tmp_path, "a", truth=LESION | missed)
    expected_lesions, (expected_scan,) = report(tmp_path, "truth", "lungs")
    save(tmp_path / "lungs/a.nii.gz", LUNGS * (1 - LESION), SPACING)
    (scan,) = report(tmp_path, "truth", "lungs")[1]
    assert float(scan["added_to_lungs_ml"]) == pytest.approx(1.62)
    assert scan | {"added_to_lungs_ml": "0.0"} == expected_scan
    save(tmp_path / "lungs/a.nii.gz", LUNGS * (1 - LESION - missed), SPACING)
    assert report(tmp_path, "truth", "lungs")[0] == expected_lesions


def test_a_scan_that_is_not_in_hounsfield_units_gets_no_mean_hu(tmp_path):
    save_case(tmp_path, "a", scan=((SCAN + 1250) // 6).astype(np.uint8))
    assert report(tmp_path)[0][0]["mean_hu"] == ""
    assert "not in Hounsfield units" in (tmp_path / "out/index.html").read_text(encoding="utf-8")


def test_labels_can_be_chosen(tmp_path):
    save_case(tmp_path, "a", mask=np.where(LESION, 3, LUNGS).astype(np.uint8))
    assert [row["label"] for row in report(tmp_path)[0]] == ["2", "1", "3"]
    lesions, scans = report(tmp_path, labels=["3"])
    assert (len(lesions), float(scans[0]["volume_ml"])) == (1, pytest.approx(1.62))
    with pytest.raises(UsageError, match=r"no label 4\. Choose from 1, 2, 3"):
        report(tmp_path, labels=["4"])


def test_ignored_voxels_are_measured_but_not_judged(tmp_path):
    truth = np.where(boxes(SHAPE, (1, s_[:9])), 2, LESION).astype(np.uint8)
    save_case(tmp_path, "a", mask=LESION | boxes(SHAPE, (1, s_[2, 9, 9])), truth=truth)
    (tmp_path / "masks/dataset.json").write_text(json.dumps({"labels": {"background": 0, "lesion": 1, "ignore": 2}}))
    lesions, scans = report(tmp_path, "truth")
    assert [(row["volume_ml"], row["status"]) for row in lesions] == [("1.62", "found"), ("0.036", "truth unknown")]
    assert scans[0]["dice"] == "1.0"


def test_scans_are_found_with_or_without_a_channel(tmp_path):
    for case in ("study_0000", "study_0001", "b"):
        save_case(tmp_path, case)
    for case in ("study_0000", "study_0001"):
        (tmp_path / f"images/{case}_0000.nii.gz").rename(tmp_path / f"images/{case}.nii.gz")
    save(tmp_path / "images/b_0001.nii.gz", SCAN * 0, SPACING)
    save(tmp_path / "images/spare_0000.nii.gz", SCAN, SPACING)
    assert [row["mean_hu"] for row in report(tmp_path)[0]] == ["120.0"] * 3
    assert "1 more without a mask, not shown</summary>spare<" in (tmp_path / "out/index.html").read_text("utf-8")
    save(tmp_path / "images/b.nii.gz", SCAN, SPACING)
    with pytest.raises(LungextError, match="could both be case b"):
        report(tmp_path)


def test_faults_stop_the_report(tmp_path):
    save_case(tmp_path, "a")
    save_case(tmp_path, "b")
    (tmp_path / "truth/b.nii.gz").unlink()
    with pytest.raises(LungextError, match=r"no true mask for 1 case\(s\): b"):
        report(tmp_path, "truth")
    save(tmp_path / "lungs/a.nii.gz", LUNGS * 0, SPACING)
    save(tmp_path / "lungs/b.nii.gz", LUNGS)
    with pytest.raises(LungextError, match=r"(?s)a\.nii\.gz is empty.*b\.nii\.gz .* is not on the grid"):
        report(tmp_path, "lungs")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/index.html").write_text("<p>Mine")
    with pytest.raises(LungextError, match=r"index\.html was not written by this command"):
        report(tmp_path)


def test_real_lesions_equal_simpleitks_and_the_evaluation(real_data, tmp_path):
    chests, name = real_data / "covid-chests", "coronacases_001.nii.gz"
    prediction = flawed_image(sitk.ReadImage(chests / "labels" / name), 0)
    write_volume(prediction, tmp_path / name)
    write_report(chests / "images", tmp_path, tmp_path / "out", truth=chests / "labels")
    peer = sitk.LabelIntensityStatisticsImageFilter()
    peer.Execute(sitk.ConnectedComponent(prediction, True), sitk.ReadImage(chests / "images" / name))
    expected = [(*peer.GetCentroid(n), peer.GetPhysicalSize(n) / 1000, peer.GetMean(n)) for n in peer.GetLabels()]
    rows = [row for row in read_csv(tmp_path / "out/lesions.csv") if row["status"] != "missed"]
    measured = [[float(row[key]) for key in ("x_mm", "y_mm", "z_mm", "volume_ml", "mean_hu")] for row in rows]
    np.testing.assert_allclose(*(np.sort(table, axis=0) for table in (measured, expected)), atol=0.01)

    (scan,) = read_csv(tmp_path / "out/scans.csv")
    (scores,) = evaluate(chests / "labels", tmp_path, tmp_path / "out", cases=["coronacases_001"]).rows
    missed = scores["true_lesions"] - scores["found_lesions"]
    counts = [float(scan[key]) for key in ("dice", "missed", "false_positives")]
    assert counts == [scores["dice"], missed, scores["false_positives"]]
