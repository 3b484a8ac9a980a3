import csv
import importlib
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk


@pytest.fixture
def study_data(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module("study_data")


def balls(folder, roles):
    """Each case is a ball with a radius of 14 mm."""
    ball = sitk.GetImageFromArray((np.square(np.indices((32, 32, 32)) - 15.5).sum(0) < 14**2).astype(np.uint8))
    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True)
        for case in roles:
            sitk.WriteImage(ball, folder / kind / f"{case}.nii.gz")
    (folder / "cases.csv").write_text("case,role\n" + "".join(f"{case},{role}\n" for case, role in roles.items()))
    return folder


def roles_in(folder):
    with (folder / "cases.csv").open(encoding="utf-8-sig") as table:
        return {row["case"]: row["role"] for row in csv.DictReader(table)}


@pytest.fixture
def data(tmp_path):
    return balls(tmp_path / "data", {"a": "labelled", "b": "unlabelled", "c": "test"})


def test_scans_for_tuning_take_the_place_of_the_test_cases(study_data, data, tmp_path):
    source = tmp_path / "source"
    study_data.write_source(study_data.AS_GIVEN, data, balls(tmp_path / "tuning", {"d": "labelled"}), source)
    assert roles_in(source) == {"a": "labelled", "b": "unlabelled", "d": "test"}
    assert not list(source.glob("*/c.*"))


def test_scans_may_be_named_as_in_nnunet_and_be_missing_from_the_table(study_data, data, tmp_path):
    for scan in list(data.glob("images/*")):
        scan.rename(scan.with_name(scan.name.replace(".nii", "_0000.nii")))
    (data / "labels/b.nii.gz").unlink()
    (data / "cases.csv").write_text("case,role\nc,test\n")
    source = tmp_path / "source"
    study_data.write_source(study_data.AS_GIVEN, data, balls(tmp_path / "tuning", {"d": "test"}), source)
    assert roles_in(source) == {"a": "labelled", "b": "unlabelled", "d": "test"}
    assert sorted(path.name for path in source.glob("images/*")) == ["a.nii.gz", "b.nii.gz", "d.nii.gz"]
    assert sorted(path.name for path in source.glob("labels/*")) == ["a.nii.gz", "d.nii.gz"]


def test_a_training_scan_is_refused_for_tuning(study_data, data, tmp_path):
    with pytest.raises(SystemExit, match="b is in both"):
        study_data.write_source(study_data.AS_GIVEN, data, balls(tmp_path / "tuning", {"b": "test"}), tmp_path / "out")


def test_training_masks_are_corrupted_to_the_papers_dice_and_test_masks_are_not(study_data, data, tmp_path):
    source = tmp_path / "source"
    study_data.write_source(study_data.CORRUPTED, data, None, source)
    assert roles_in(source) == {"a": "labelled", "b": "labelled", "c": "test"}
    dice = {}
    for case in "abc":
        overlap = sitk.LabelOverlapMeasuresImageFilter()
        overlap.Execute(*(sitk.ReadImage(folder / "labels" / f"{case}.nii.gz") for folder in (data, source)))
        dice[case] = overlap.GetDiceCoefficient()
    assert (dice["a"] + dice["b"]) / 2 == pytest.approx(0.87, abs=0.01)
    assert dice["c"] == 1
