import json
import math
import subprocess
import sys

import numpy as np
import pytest
import SimpleITK as sitk
from support.predictions import ORIENTATIONS, boxes, save

from nnunet_lungext.analysis.evaluation import evaluate
from nnunet_lungext.cli.main import main
from nnunet_lungext.errors import LungextError, UsageError
from nnunet_lungext.spreadsheet import read_csv

s_ = np.s_
SHAPE, SPACING = (6, 12, 14), (5.0, 2.0, 1.0)
TRUTH = boxes(SHAPE, (1, s_[1:3, 2:6, 2:6]), (1, s_[5, 10, 10:12]))
PREDICTION = boxes(SHAPE, (1, s_[1:3, 2:6, 4:7]), (1, s_[4, 9, 0]))


@pytest.fixture
def folders(tmp_path):
    save(tmp_path / "labelsTs/a.nii.gz", TRUTH, SPACING)
    save(tmp_path / "predictions/a.nii.gz", PREDICTION, SPACING)
    return tmp_path / "labelsTs", tmp_path / "predictions", tmp_path / "out"


def declare(folder, **labels):
    (folder / "dataset.json").write_text(json.dumps({"labels": {"background": 0, **labels}}))


def add(folders, case, truth, prediction):
    for folder, mask in zip(folders, (truth, prediction), strict=False):
        save(folder / f"{case}.nii.gz", mask, SPACING)


def test_the_command_writes_tables_and_a_summary(folders, capsys):
    truth, predictions, output = folders
    add(folders, "=missed", TRUTH, boxes(SHAPE))
    add(folders, "healthy", boxes(SHAPE), boxes(SHAPE))
    save(predictions / "unlabelled.nii.gz", PREDICTION, SPACING)
    for name in ("plans.json", "a.npz", "a.pkl", "._a.nii.gz"):
        (predictions / name).write_text("{}")
    assert main(["evaluate", str(truth), str(predictions), "-o", str(output)]) == 0

    header, missed, *_ = (output / "cases.csv").read_text().splitlines()
    assert header.startswith("case,label,dice,jaccard,nsd,assd_mm,hd95_mm,")
    assert missed.startswith("'=missed,1,0.0,")
    rows = read_csv(output / "cases.csv")
    assert [row["dice"] for row in rows] == ["0.0", str(32 / 59), ""]
    assert float(rows[0]["hd95_mm"]) == pytest.approx(math.hypot(30, 24, 14))
    assert float(rows[1]["specificity"]) == pytest.approx(1 - 9 / (1008 - 34))
    label = json.loads((output / "summary.json").read_text(), parse_constant=pytest.fail)["labels"]["1"]
    assert label["metrics"]["dice"] == pytest.approx(
        {"mean": 16 / 59, "sd": 32 / 59 / 2**0.5, "median": 16 / 59, "n": 2}
    )
    assert label["empty"] == {"only_prediction": 1, "only_truth": 0, "both": 1}
    assert (label["lesions"]["lesion_recall"], label["lesions"]["false_positives_per_scan"]) == (1 / 4, 1 / 3)
    by_size = [(size["true_lesions"], size["lesion_recall"]) for size in label["lesions_by_size"]]
    assert by_size == [(2, 0), (2, 0.5), (0, None), (0, None)]
    assert len(read_csv(output / "matches.csv")) == 6
    assert "for lack of a true mask: unlabelled" in capsys.readouterr().out


def test_a_size_that_was_never_predicted_has_no_precision(folders):
    add(folders, "a", TRUTH, boxes(SHAPE, (1, s_[1:3, 2:6, 2:6])))
    smallest, larger, *_ = evaluate(*folders).summary["labels"]["1"]["lesions_by_size"]
    assert [(size["lesion_recall"], size["lesion_precision"]) for size in (smallest, larger)] == [(0, None), (1, 1)]


def test_no_result_depends_on_orientation_format_or_type(folders):
    truth, predictions, _ = folders
    for index, orientation in enumerate(ORIENTATIONS):
        ending, kind = [(".nii.gz", np.int16), (".nrrd", np.float32), (".mha", np.float64)][index % 3]
        save(truth / f"{orientation}.nii", TRUTH, SPACING, orientation)
        save(predictions / f"{orientation}{ending}", PREDICTION.astype(kind), SPACING, ORIENTATIONS[index * 7 % 48])
    rows = [row | {"case": ""} for row in evaluate(*folders).rows]
    assert rows == [rows[-1]] * 49


@pytest.mark.parametrize("cropped_index", [0, 1], ids=["truth", "prediction"])
def test_evaluate_pads_a_cropped_mask(folders, cropped_index):
    expected_rows = evaluate(*folders).rows
    path = folders[cropped_index] / "a.nii.gz"
    sitk.WriteImage(sitk.ReadImage(path)[:12, 2:11, 1:], path)
    assert evaluate(*folders).rows == expected_rows


def test_labels_blurred_by_a_scale_factor_are_rounded(folders):
    add(folders, "b", TRUTH, PREDICTION * 0.99999994 + 1e-9)
    add(folders, "c", TRUTH, np.full(SHAPE, 1e-9))
    add(folders, "d", TRUTH, np.zeros(SHAPE, np.int16))
    clean, blurred, *empty = evaluate(*folders).rows
    assert blurred | {"case": "a"} == clean
    assert [row["predicted_ml"] for row in empty] == [0, 0]


def test_a_missing_prediction_is_an_error_unless_cases_are_chosen(folders):
    save(folders[0] / "b.nii.gz", TRUTH, SPACING)
    with pytest.raises(LungextError, match=r"no prediction for 1 case\(s\): b\..*such as a\..*--cases"):
        evaluate(*folders)
    assert not folders[2].exists()
    assert evaluate(*folders, cases=["a"]).summary["cases"] == 1


def test_all_bad_cases_are_named_at_once_and_nothing_is_written(folders):
    truth, predictions, output = folders
    for case, mask in (
        ("odds", PREDICTION * 0.7),
        ("wide", PREDICTION * np.int16(256)),
        ("neg", PREDICTION * -1.0),
    ):
        add(folders, case, TRUTH, mask)
    for case in ("size", "spacing", "moved", "cut"):
        add(folders, case, TRUTH, PREDICTION)
    save(predictions / "size.nii.gz", PREDICTION.transpose(0, 2, 1), SPACING)
    save(predictions / "spacing.nii.gz", PREDICTION)
    moved = sitk.ReadImage(predictions / "moved.nii.gz")
    moved.SetOrigin((1, 0, 0))
    sitk.WriteImage(moved, predictions / "moved.nii.gz")
    (predictions / "cut.nii.gz").write_bytes((truth / "a.nii.gz").read_bytes()[:-20])
    with pytest.raises(LungextError, match="7 of 8 cases failed") as error:
        evaluate(*folders)
    assert str(error.value).count("is not on the grid") == 3
    assert "odds.nii.gz is not a label mask" in str(error.value)
    assert not output.exists()


def test_every_case_gets_a_row_for_every_label_found(folders):
    add(folders, "b", TRUTH * 2, TRUTH * 2)
    dice = {(row["case"], row["label"]): row["dice"] for row in evaluate(*folders).rows}
    expected = {("a", "1"): 32 / 59, ("a", "2"): math.nan, ("b", "1"): math.nan, ("b", "2"): 1}
    assert dice == pytest.approx(expected, nan_ok=True)


def test_regions_and_the_ignore_label_come_from_the_dataset(folders):
    declare(folders[0].parent, whole=[1, 2], core=2, ignore=3)
    truth = boxes(SHAPE, (1, s_[0, 0, :6]), (2, s_[0, 0, :2]), (3, s_[1:]))
    add(folders, "a", truth, boxes(SHAPE, (2, s_[0, 0, :4]), (1, s_[3:])))
    rows = [(row["label"], row["label_name"], row["dice"], row["accuracy"]) for row in evaluate(*folders).rows]
    assert rows == [("1+2", "whole", 8 / 10, 166 / 168), ("2", "core", 4 / 6, 166 / 168)]


def test_labels_that_do_not_fit_are_refused(folders):
    truth, predictions, _ = folders
    add(folders, "a", TRUTH * 2, PREDICTION)
    with pytest.raises(LungextError, match=r"labels \[2\].*hold \[1\]"):
        evaluate(*folders)
    declare(predictions, lesion=1)
    with pytest.raises(LungextError, match=r"a\.nii\.gz holds the value 2, which is no foreground label"):
        evaluate(*folders)
    declare(truth.parent, lung=1, lesion=2)
    with pytest.raises(LungextError, match="declare different labels"):
        evaluate(*folders)
    (predictions / "dataset.json").write_text('{"labels": ["lesion"]}')
    with pytest.raises(LungextError, match="does not list labels as nnU-Net v2 does"):
        evaluate(*folders)


def test_a_folds_validation_folder_is_held_to_the_folds_cases(tmp_path):
    truth, validation = tmp_path / "labelsTr", tmp_path / "model/fold_0/validation"
    for case in "abc":
        save(truth / f"{case}.nii.gz", TRUTH, SPACING)
    for case in "ab":
        save(validation / f"{case}.nii.gz", PREDICTION, SPACING)
    declare(tmp_path / "model", lesion=1)
    listed = [{"prediction_file": f"/elsewhere/{case}.nii.gz"} for case in "ab"]
    (validation / "summary.json").write_text(json.dumps({"metric_per_case": listed}))
    rows = evaluate(truth, validation, tmp_path / "out").rows
    assert [(row["case"], row["label_name"]) for row in rows] == [("a", "lesion"), ("b", "lesion")]
    with pytest.raises(LungextError, match=r"summary\.json was not written by this command"):
        evaluate(truth, validation, validation)
    (validation / "b.nii.gz").unlink()
    with pytest.raises(LungextError, match=r"no prediction for 1 case\(s\): b"):
        evaluate(truth, validation, tmp_path / "out")


def test_only_an_earlier_evaluation_is_replaced(folders):
    evaluate(*folders)
    assert evaluate(*folders, tolerance_mm=100).rows[0]["nsd"] == pytest.approx(1)
    (folders[2] / "cases.csv").write_text("case,patient\n")
    with pytest.raises(LungextError, match=r"cases\.csv was not written by this command"):
        evaluate(*folders)
    assert (folders[2] / "cases.csv").read_text() == "case,patient\n"


def test_wrong_usage(folders):
    with pytest.raises(UsageError, match="tolerance"):
        evaluate(*folders, tolerance_mm=math.nan)


def test_the_decathlons_own_dataset_json_is_understood(folders):
    (folders[0].parent / "dataset.json").write_text('{"labels": {"0": "background", "1": "cancer"}}')
    (row,) = evaluate(folders[0], folders[0], folders[2]).rows
    assert (row["label_name"], row["dice"], row["hd95_mm"]) == ("cancer", 1, 0)


def test_the_commands_start_without_torch():
    modules = ", ".join(f"nnunet_lungext.cli.{name}" for name in ("evaluate", "compare", "report"))
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True)
