"""Folders as users have them: names, formats, bad scans, reruns and parts."""

import gzip
import json
import os
import shutil
import threading

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage
from support import dicom
from support.predictors import LESION_HU, image_of, lps_voxels, save_scan, spot_finder
from support.scans import names_in, snapshot

from nnunet_lungext.analysis.evaluation import evaluate
from nnunet_lungext.compat import get_properties_path
from nnunet_lungext.errors import LungextError, UsageError
from nnunet_lungext.imaging.geometry import same_grid
from nnunet_lungext.inference import case_files
from nnunet_lungext.inference.batch import Options, predict
from nnunet_lungext.inference.pipeline import overlapped

SPACING = dicom.SPACING[::-1]
TUMOUR = dicom.chest()[1]
HU = np.random.default_rng(0).choice([-1000, -850, -100, 40], TUMOUR.shape)
HU[TUMOUR > 0] = LESION_HU
GREY = (HU.clip(max=250) + 1250) / 1500 * 255


@pytest.fixture
def predictor():
    return spot_finder(spacing=SPACING, patch=[8, 16, 16])[0]


@pytest.fixture
def scans(tmp_path):
    for name in "ab":
        save_scan(HU, SPACING, tmp_path / f"in/{name}.nii.gz")
    return tmp_path / "in"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def is_the_tumour(path):
    return np.array_equal(lps_voxels(sitk.ReadImage(path)), TUMOUR)


def test_any_name_format_and_orientation_gives_a_mask_on_the_scans_grid(predictor, tmp_path, out):
    files = {
        "a": "a_0000.nii.gz",
        "Müller 1.2": "Müller 1.2.nii",
        "c": "c.nrrd",
        "d": "d.mha",
        "e": "e.mhd",
        "study_0000": "study_0000.nii.gz",
        "study_0255": "study_0255.nii.gz",
        "p1_ct": "p1/ct.nii.gz",
    }
    source = tmp_path / "in"
    for file, orientation in zip(files.values(), ["LPS", "RAS", "SAR", "PIL"] * 2, strict=True):
        save_scan(HU, SPACING, source / file, orientation)
    (source / "._a_0000.nii.gz").write_bytes(b"\0\5\26\7")
    (source / "notes.txt").touch()
    before = snapshot(source)
    outcome = predict(predictor, source, out)
    assert (outcome.failed, outcome.passed_over) == ({}, ["notes.txt"])
    assert outcome.predicted == {name: out / f"{name}.nii.gz" for name in files}
    for name, file in files.items():
        assert is_the_tumour(outcome.predicted[name])
        assert same_grid(sitk.ReadImage(outcome.predicted[name]), sitk.ReadImage(source / file))
    assert snapshot(source) == before


def test_series_are_named_after_their_folders(predictor, tmp_path, out):
    dicom.save(dicom.ct_series(HU), tmp_path / "in/p1/study/ct")
    dicom.save(dicom.ct_series(HU, Modality="MR"), tmp_path / "in/mri")
    for uid in ("1.2.3", "1.2.4"):
        dicom.save(dicom.ct_series(HU, SeriesInstanceUID=uid), tmp_path / "in/p2")
    outcome = predict(predictor, tmp_path / "in", out, Options(format="nrrd"))
    assert [path.name for path in outcome.predicted.values()] == ["p1.nrrd", "p2_1.2.3.nrrd", "p2_1.2.4.nrrd"]
    assert all(map(is_the_tumour, outcome.predicted.values()))
    assert outcome.passed_over == ["mri"]
    assert list(predict(predictor, tmp_path / "in/p1/study/ct", out).predicted) == ["ct"]


def cut_off(path):
    path.write_bytes(gzip.compress(gzip.decompress(save_scan(HU, SPACING, path).read_bytes()))[:-40])


def with_nan(path, order="<"):
    voxels = np.where(TUMOUR, np.nan, HU).T.astype(f"{order}f4")
    header = nibabel.Nifti1Header(endianness=order)
    nibabel.save(nibabel.Nifti1Image(voxels, np.diag([*SPACING[::-1], 1]), header), path)


def padded(hu):
    return np.pad(hu, ((0, 0), (2, 2), (2, 2)), constant_values=-3024)


BAD = {
    "8-bit": (lambda path: save_scan(GREY, SPACING, path), "8-bit.*--window"),
    "shifted": (lambda path: save_scan(HU + 1024, SPACING, path), "not a CT in HU"),
    "shifted, padded": (lambda path: save_scan(padded(HU) + 1024, SPACING, path), "1024 too high"),
    "shifted down": (lambda path: save_scan(HU - 1024, SPACING, path), "1024 too low"),
    "soft-tissue window": (lambda path: save_scan(HU.clip(-160, 240), SPACING, path), "cut off at -160 HU"),
    "window, padded": (lambda path: save_scan(padded(HU.clip(-160, 240)), SPACING, path), "cut off at -160 HU"),
    "8-bit, padded": (lambda path: save_scan(padded(GREY), SPACING, path), "8-bit.*padded"),
    "8-bit, resampled": (lambda path: save_scan(ndimage.zoom(GREY, 1.5), SPACING, path), "8-bit.*resampled"),
    "blank": (lambda path: save_scan(HU * 0 - 1000, SPACING, path), "blank"),
    "NaN": (with_nan, "NaN"),
    "big-endian NaN": (lambda path: with_nan(path, ">"), "NaN"),
    "truncated": (cut_off, "truncated"),
    "empty file": (lambda path: path.touch(), "cannot be read"),
    "in metres": (lambda path: save_scan(HU, (0.003, 0.001, 0.001), path), "spacing that cannot be right"),
    "in microns": (lambda path: save_scan(HU, (3000, 1000, 1000), path), "spacing that cannot be right"),
    "huge": (lambda path: save_scan(np.tile(HU, (10, 6, 5)), (20, 20, 20), path), "the limit is 1,000,000,000"),
    "one slice": (lambda path: save_scan(HU[:1], SPACING, path), "under two voxels thick"),
}


@pytest.mark.parametrize(("write", "cause"), BAD.values(), ids=BAD)
def test_a_bad_scan_is_named_with_its_cause_and_the_rest_are_done(predictor, scans, out, write, cause):
    write(scans / "ab.nii.gz")
    told = []
    outcome = predict(predictor, scans, out, on_failure=told.append)
    assert list(outcome.predicted) == ["a", "b"]
    assert told == [outcome.failed["ab"]]
    with pytest.raises(LungextError, match=rf"ab\.nii\.gz.*{cause}"):
        raise LungextError(told[0])
    assert names_in(out) == [".lungext", "a.nii.gz", "b.nii.gz", "dataset.json", "plans.json"]


def test_padding_is_no_shift_and_a_window_maps_only_8_bit_scans(predictor, scans, out):
    save_scan(np.rint((HU + 1000) / 2000 * 255), SPACING, scans / "grey.nii.gz")
    outcome = predict(predictor, scans, out, Options(window=(-1000, 1000)))
    assert [is_the_tumour(path) for path in outcome.predicted.values()] == [True] * 3
    assert lps_voxels(predictor.predict_scan(image_of(padded(HU), SPACING)).mask).sum() == TUMOUR.sum()


def test_scans_that_would_share_a_mask_get_none(predictor, scans, out):
    save_scan(HU, SPACING, scans / "A.nrrd")
    outcome = predict(predictor, scans, out)
    assert list(outcome.predicted) == ["b"]
    assert "A.nrrd and " in outcome.failed["A"]


def test_a_rerun_does_only_what_is_missing_or_has_changed(predictor, scans):
    out = scans / "masks"
    predict(predictor, scans, out)
    again = predict(predictor, scans, out)
    assert (list(again.kept), again.predicted, again.failed) == (["a", "b"], {}, {})
    (out / "a.nii.gz").unlink()
    assert list(predict(predictor, scans, out).predicted) == ["a"]
    save_scan(HU[::-1], SPACING, scans / "b.nii.gz")
    assert list(predict(predictor, scans, out).predicted) == ["b"]
    assert list(predict(predictor, scans, out, Options(save_probabilities=True)).predicted) == ["a", "b"]

    predictor.list_of_parameters[0]["threshold"] += 9
    assert not predict(predictor, scans, out, keep_existing=True).predicted
    assert list(predict(predictor, scans, out).predicted) == ["a", "b"]
    assert not lps_voxels(sitk.ReadImage(out / "a.nii.gz")).any()
    assert not list(out.glob("*.npz"))
    assert list(predict(predictor, scans, scans / "other").predicted) == ["a", "b"]


def test_the_users_own_and_corrected_masks_are_never_replaced_unasked(predictor, scans, out):
    save_scan(TUMOUR[::-1], SPACING, out / "a.nii.gz")
    assert "--overwrite" in predict(predictor, scans, out).failed["a"]
    save_scan(TUMOUR[::-1], SPACING, out / "b.nii.gz")
    assert list(predict(predictor, scans, out).kept) == ["b"]
    assert list(predict(predictor, scans, out, Options(fill_holes=True)).failed) == ["a", "b"]
    assert not any(map(is_the_tumour, out.glob("*.nii.gz")))
    assert all(map(is_the_tumour, predict(predictor, scans, out, overwrite=True).predicted.values()))


@pytest.mark.parametrize("ending", [".nii.gz", ".nii"])
def test_a_namesake_never_gets_or_replaces_another_scans_mask_but_a_copy_keeps_it(predictor, tmp_path, out, ending):
    first, second = (save_scan(hu, SPACING, tmp_path / f"{i}/ct{ending}") for i, hu in enumerate([HU, HU[::-1]]))
    shutil.copystat(first, second)
    predict(predictor, first, out)
    assert "another scan of the same name" in predict(predictor, second, out).failed["ct"]
    assert is_the_tumour(out / "ct.nii.gz")
    assert list(predict(predictor, shutil.copyfile(first, second), out).kept) == ["ct"]


def test_a_mask_that_is_corrected_while_the_network_runs_is_kept(predictor, scans, out):
    predictor.network.register_forward_pre_hook(lambda *_: save_scan(TUMOUR[::-1], SPACING, out / "a.nii.gz") and None)
    assert "--overwrite" in predict(predictor, scans / "a.nii.gz", out).failed["a"]
    assert not is_the_tumour(out / "a.nii.gz")


def test_a_failed_rerun_leaves_the_old_mask_and_says_so(predictor, scans, out, monkeypatch):
    predict(predictor, scans, out)
    before = names_in(out), (out / "a.nii.gz").read_bytes()
    monkeypatch.setattr(case_files, "write_volume", lambda *_: 1 / 0)
    assert "is not from this run" in predict(predictor, scans, out, Options(save_probabilities=True)).failed["a"]
    assert (names_in(out), (out / "a.nii.gz").read_bytes()) == before


def test_asking_for_another_file_keeps_those_that_still_hold(predictor, scans, out):
    predict(predictor, scans, out, Options(save_probabilities=True))
    predict(predictor, scans, out, Options(format="nrrd"))
    assert sorted(path.name for path in out.glob("a[._]*")) == sorted(
        ["a.nii.gz", "a.npz", "a.nrrd", get_properties_path(out / "a").name]
    )


def test_a_run_that_is_killed_between_two_files_is_finished_by_the_next(predictor, scans, out, monkeypatch):
    def die_at_the_mask(path, target):
        if target == out / "a.nii.gz":
            raise KeyboardInterrupt
        os.replace(path, target)  # noqa: PTH105

    options = Options(save_probabilities=True)
    predict(predictor, scans, out, options)
    save_scan(HU[::-1], SPACING, scans / "a.nii.gz")
    with monkeypatch.context() as patch:
        patch.setattr(type(out), "replace", die_at_the_mask)
        predict(predictor, scans, out, options)
    (out / ".lungext/a.partial-killed").mkdir()
    assert list(predict(predictor, scans, out, options).predicted) == ["a"]
    assert np.array_equal(lps_voxels(sitk.ReadImage(out / "a.nii.gz")), TUMOUR[::-1])
    assert names_in(out / ".lungext") == ["a.json", "b.json", "descriptions", "records.lock"]


def test_predict_leaves_the_staging_directory_of_a_concurrent_run(predictor, scans, out, monkeypatch):
    write_volume, inner_outcomes = case_files.write_volume, []

    def write_and_run_again(mask, path):
        write_volume(mask, path)
        monkeypatch.undo()
        inner_outcomes.append(predict(predictor, scans / "a.nii.gz", out, show_progress=False))

    monkeypatch.setattr(case_files, "write_volume", write_and_run_again)
    outcomes = [predict(predictor, str(scans / "a.nii.gz"), str(out), show_progress=False), *inner_outcomes]
    assert [(list(outcome.predicted), outcome.failed) for outcome in outcomes] == [(["a"], {})] * 2
    assert is_the_tumour(out / "a.nii.gz")
    assert not list(out.glob(".lungext/*.partial-*"))


def test_predict_names_another_models_masks_and_evaluate_rejects_them(predictor, scans, out, tmp_path):
    for name in "ab":
        save_scan(TUMOUR, SPACING, tmp_path / f"truth/{name}.nii.gz")
        assert predict(predictor, scans / f"{name}.nii.gz", out).notes == {}
    assert [row["dice"] for row in evaluate(tmp_path / "truth", out, tmp_path / "scores").rows] == [1, 1]
    predictor.list_of_parameters[0]["threshold"] += 9
    assert predict(predictor, scans / "a.nii.gz", out).notes == {
        "b": [f"{out / 'b.nii.gz'} is from another model or other options, and has no scan in this run"]
    }
    with pytest.raises(LungextError, match=r"not all from one model.*\n.*: a\n.*: b\n"):
        evaluate(tmp_path / "truth", out, tmp_path / "scores")


def test_predict_writes_no_training_case_name(predictor, scans, out):
    expected = json.loads(json.dumps(predictor.dataset_json))
    predictor.dataset_json |= {
        "lungext": {"notes": ["The mask is empty in Doe_Jane."]},
        "dataset": {"Doe_Jane": {"images": ["Doe_Jane_0000.nii.gz"]}},
        "training": [{"image": "imagesTr/Doe_Jane.nii.gz"}],
    }
    out.mkdir()
    # As stock nnU-Net leaves it.
    (out / "dataset.json").write_text(json.dumps(predictor.dataset_json))
    predict(predictor, scans, out)
    assert json.loads((out / "dataset.json").read_text()) == expected
    assert not [path for path in out.rglob("*") if path.is_file() and b"Doe_Jane" in path.read_bytes()]


def test_scans_beside_earlier_masks_are_predicted_and_what_is_no_scan_is_listed(predictor, scans, out):
    predict(predictor, scans / "a.nii.gz", scans / "p1")
    save_scan(HU, SPACING, scans / "p1/ct.nii.gz")
    (scans / "p1/more").mkdir()
    (scans / "p1/more/ct.zip").touch()
    outcome = predict(predictor, scans, out)
    assert (list(outcome.predicted), outcome.failed, outcome.passed_over) == (["a", "b", "p1_ct"], {}, ["p1/more"])


def test_a_scan_that_takes_a_masks_name_is_predicted(predictor, scans, out):
    predict(predictor, scans, out)
    save_scan(HU, SPACING, out / "a.nii.gz")
    (out / ".lungext/._a.json").write_bytes(b"\0\5\26\7")
    assert list(predict(predictor, out, scans / "masks").predicted) == ["a"]


def test_a_scan_that_is_masked_with_zeros_and_a_series_beside_a_lock_file_are_predicted(predictor, scans, out):
    save_scan(np.pad(HU, ((0, 0), (20, 20), (20, 20))), SPACING, scans / "a.nii.gz")
    dicom.save(dicom.ct_series(HU), scans / "p1")
    (scans / "p1/LOCKFILE").touch()
    assert list(predict(predictor, scans, out).predicted) == ["a", "b", "p1"]


def test_a_name_that_is_not_utf_8_stops_only_its_scan(predictor, scans, out):
    shutil.copy(scans / "a.nii.gz", scans / os.fsdecode(b"M\xfcller.nii.gz"))
    outcome = predict(predictor, scans, out)
    assert list(outcome.predicted) == ["a", "b"]
    assert "not UTF-8" in "".join(outcome.failed.values())


@pytest.mark.parametrize("kept", [0, 100, 200, 560])
def test_a_series_with_a_damaged_last_slice_is_refused(predictor, tmp_path, out, kept):
    last = dicom.save(dicom.ct_series(HU), tmp_path / "in/p1")[-1]
    last.write_bytes(last.read_bytes()[:kept])
    assert "truncated or corrupt" in predict(predictor, tmp_path / "in", out).failed["p1"]
    with pytest.raises(LungextError, match="truncated or corrupt"):
        predictor.predict_scan(tmp_path / "in")


def test_an_enhanced_ct_is_predicted_beside_a_classic_one_and_a_dose_report(predictor, tmp_path, out):
    (report,) = dicom.ct_series(HU[:1])
    del report.ImagePositionPatient
    dicom.save([dicom.enhanced(dicom.ct_series(HU)), report], tmp_path / "in/p1")
    dicom.save(dicom.ct_series(HU), tmp_path / "in/p2")
    outcome = predict(predictor, tmp_path / "in", out)
    assert (list(outcome.predicted), outcome.failed) == (["p1", "p2"], {})
    assert all(map(is_the_tumour, outcome.predicted.values()))


def test_a_series_over_the_limit_is_refused_unread(predictor, tmp_path, out):
    dicom.save(dicom.ct_series(HU, Rows=10_000, Columns=10_000), tmp_path / "in/p1")
    assert "has 1,200,000,000 voxels" in predict(predictor, tmp_path / "in", out).failed["p1"]
    assert not out.exists()


def test_scans_and_datasets_are_never_replaced(predictor, scans, out):
    before = snapshot(scans)
    with pytest.raises(UsageError, match="among the scans"):
        predict(predictor, scans, scans, overwrite=True)
    out.mkdir()
    (out / "dataset.json").write_text("{}")
    with pytest.raises(LungextError, match=r"dataset\.json was not written"):
        predict(predictor, scans, out)
    assert "would replace a scan" in predict(predictor, scans / "a.nii.gz", scans, overwrite=True).failed["a"]
    assert before.items() <= snapshot(scans).items()


def test_a_full_disk_leaves_no_half_file_and_the_rerun_finishes(predictor, scans, out, monkeypatch):
    def fill_up(path, **arrays):
        path.write_bytes(b"PK")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(case_files.np, "savez_compressed", fill_up)
        with pytest.raises(LungextError, match="disk is full"):
            predict(predictor, scans, out, Options(save_probabilities=True))
    assert names_in(out) == [".lungext", "dataset.json", "plans.json"]
    assert list(predict(predictor, scans, out, Options(save_probabilities=True)).predicted) == ["a", "b"]


def test_parts_share_the_scans_out(predictor, scans, out):
    save_scan(HU, SPACING, scans / "c.nii.gz")
    parts = [list(predict(predictor, scans, out, num_parts=2, part_id=part).predicted) for part in (1, 0)]
    assert parts == [["b"], ["a", "c"]]


def test_a_network_that_gives_nan_writes_no_mask(predictor, scans, out):
    predictor.list_of_parameters[0]["threshold"] *= np.nan
    assert "not finite" in predict(predictor, scans, out).failed["a"]
    assert not list(out.glob("*.nii.gz"))


def test_the_next_scan_is_read_and_the_last_written_while_the_network_runs():
    third_read, second_running = threading.Event(), threading.Event()

    def compute(item):
        if item == 1:
            second_running.set()
            assert third_read.wait(60)
        return item

    def read(item):
        if item == 2:
            assert second_running.wait(60)
            third_read.set()
        return item

    def write(item, result):
        assert second_running.wait(60)

    done = overlapped(range(3), read, compute, write, size=lambda item: 1, budget=3, threads=1)
    assert list(done) == [(0, None), (1, None), (2, None)]


def test_scans_over_the_budget_take_turns():
    events = []
    steps = (lambda item: events.append(f"read {item}"), lambda _: None, lambda item, _: events.append(f"write {item}"))
    list(overlapped("ab", *steps, size=lambda item: 2, budget=3, threads=2))
    assert events == ["read a", "write a", "read b", "write b"]
