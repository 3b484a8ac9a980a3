import json

import numpy as np
import pytest
import SimpleITK as sitk
from support.predictions import boxes, save

from nnunet_lungext.analysis.evaluation import evaluate
from nnunet_lungext.analysis.report import write_report
from nnunet_lungext.errors import LungextError
from nnunet_lungext.spreadsheet import read_csv

SHAPE = (4, 10, 10)
# 4 voxels of GGO and 9 of consolidation, of 0.001 ml each.
MASK = boxes(SHAPE, (1, np.s_[1, :2, :2]), (2, np.s_[2, 5:8, 5:8]))
SWAPPED = np.array([0, 2, 1], np.uint8)[MASK]
BINARY = np.minimum(MASK, 1)
PERFECT = {"ggo": (1, 4), "consolidation": (1, 9)}


def write_labels(directory, **labels):
    directory.mkdir(exist_ok=True)
    (directory / "dataset.json").write_text(json.dumps({"labels": {"background": 0, **labels}}))
    return directory / "dataset.json"


def write_segmentation(path, mask, **segments):
    image = sitk.GetImageFromArray(mask)
    for index, (name, value) in enumerate(segments.items()):
        image.SetMetaData(f"Segment{index}_Name", name)
        image.SetMetaData(f"Segment{index}_LabelValue", str(value))
    path.parent.mkdir(exist_ok=True)
    sitk.WriteImage(image, path)


def save_masks(directory, *masks, **labels):
    for case, mask in zip("ab", masks, strict=False):
        save(directory / f"{case}.nii.gz", mask)
    if labels:
        write_labels(directory, **labels)


def compute_scores(root, **options):
    """Returns the mean Dice and true voxel count of each label, by its name or else its key."""
    labels = evaluate(root / "truth", root / "predictions", root / "out", **options).summary["labels"]
    return {
        label["name"] or key: (label["metrics"]["dice"]["mean"], round(1000 * label["metrics"]["truth_ml"]["mean"]))
        for key, label in labels.items()
    }


@pytest.mark.parametrize("is_explicit", [False, True])
def test_evaluate_matches_two_dataset_jsons_by_name(tmp_path, is_explicit):
    save_masks(tmp_path / "truth", SWAPPED, consolidation=1, ggo=2)
    save_masks(tmp_path / "predictions", MASK, GGO=1, Consolidation=2)
    dataset_json = write_labels(tmp_path / "other", ggo=7, consolidation=3) if is_explicit else None
    assert compute_scores(tmp_path, dataset_json=dataset_json) == PERFECT


def test_evaluate_matches_regions_and_the_ignore_label_by_name(tmp_path):
    save_masks(tmp_path / "truth", np.where(MASK, SWAPPED, 3).astype("u1"), whole=[1, 2], core=1, ignore=3)
    save_masks(tmp_path / "predictions", MASK, whole=[1, 2], core=2)
    assert compute_scores(tmp_path) == {"whole": (1, 13), "core": (1, 9)}
    dataset_json = write_labels(tmp_path / "other", whole=[3, 4], core=4, ignore=5)
    assert compute_scores(tmp_path, dataset_json=dataset_json) == {"whole": (1, 13), "core": (1, 9)}


def test_evaluate_matches_each_slicer_file_by_name(tmp_path):
    write_segmentation(tmp_path / "truth/a.seg.nrrd", SWAPPED, consolidation=1, ggo=2, empty_segment=3)
    write_segmentation(tmp_path / "truth/b.seg.nrrd", MASK, ggo=1, consolidation=2)
    save_masks(tmp_path / "predictions", MASK, MASK)
    with pytest.raises(LungextError, match=r"differently from file to file, and .*a\.nii\.gz names none"):
        compute_scores(tmp_path)
    write_labels(tmp_path / "predictions", ggo=1, consolidation=2)
    assert compute_scores(tmp_path) == PERFECT


def test_evaluate_matches_slicer_files_without_a_dataset_json(tmp_path):
    write_segmentation(tmp_path / "truth/a.seg.nrrd", SWAPPED, consolidation=1, ggo=2)
    write_segmentation(tmp_path / "predictions/a.seg.nrrd", MASK, ggo=1, consolidation=2)
    assert compute_scores(tmp_path) == PERFECT


@pytest.mark.parametrize("segments", [{"Segment_1": 1, "Segment_2": 2}, {"ggo": 1, "Segment_2": 2}])
def test_evaluate_matches_default_segment_names_by_number(tmp_path, segments):
    write_segmentation(tmp_path / "truth/a.seg.nrrd", MASK, **segments)
    save_masks(tmp_path / "predictions", MASK, ggo=1, consolidation=2)
    assert compute_scores(tmp_path) == PERFECT


def test_evaluate_matches_converted_label_numbers_by_number(tmp_path):
    save_masks(tmp_path / "truth", MASK, ggo=1, consolidation=2)
    save_masks(tmp_path / "predictions", MASK, label_1=1, label_2=2)
    assert compute_scores(tmp_path) == PERFECT


def test_evaluate_pairs_single_labels_with_different_names(tmp_path):
    write_segmentation(tmp_path / "truth/a.seg.nrrd", BINARY * 3, GTV=3)
    save_masks(tmp_path / "predictions", BINARY, BINARY, lesion=1)
    assert compute_scores(tmp_path) == {"lesion": (1, 13)}
    assert json.loads((tmp_path / "out/summary.json").read_text())["notes"] == [
        "The label 'GTV' was taken for 'lesion'."
    ]
    write_segmentation(tmp_path / "truth/b.seg.nrrd", BINARY, lung=1)
    with pytest.raises(LungextError, match=r"b\.seg\.nrrd names 'lung'\. That is none of the labels 'lesion' = 1"):
        compute_scores(tmp_path)


def test_evaluate_rejects_unmatched_names_unless_the_numbers_are_declared(tmp_path):
    save_masks(tmp_path / "truth", MASK, ggo=1, consolidation=2)
    save_masks(tmp_path / "predictions", MASK, ground_glass=1, dense=2)
    with pytest.raises(LungextError, match=r"declare different labels: 'ggo' = 1.*'ground_glass' = 1"):
        compute_scores(tmp_path)
    assert compute_scores(tmp_path, dataset_json=tmp_path / "truth/dataset.json") == PERFECT
    write_labels(tmp_path / "predictions", ground_glass=1, ggo=2)
    with pytest.raises(LungextError, match="names 'ground_glass'"):
        compute_scores(tmp_path, dataset_json=tmp_path / "truth/dataset.json")


@pytest.mark.parametrize("labels", [{}, {"lesion": 1}, {"lesion": 255}])
def test_evaluate_reads_255_as_the_only_label(tmp_path, labels):
    foreground = labels.get("lesion", 1)
    save_masks(tmp_path / "truth", BINARY * 255, BINARY * foreground)
    save_masks(tmp_path / "predictions", BINARY * foreground, BINARY * np.float32(255), **labels)
    assert list(compute_scores(tmp_path).values()) == [(1, 13)]


def test_evaluate_rejects_255_where_there_are_several_labels(tmp_path):
    grey_levels = np.array([0, 128, 255], np.uint8)[MASK]
    save_masks(tmp_path / "truth", grey_levels)
    save_masks(tmp_path / "predictions", grey_levels)
    assert compute_scores(tmp_path) == {"128": (1, 4), "255": (1, 9)}
    save_masks(tmp_path / "predictions", BINARY * 255)
    with pytest.raises(LungextError, match=r"a\.nii\.gz holds only 0 and 255, but other masks"):
        compute_scores(tmp_path)
    save_masks(tmp_path / "truth", MASK, ggo=1, consolidation=2)
    with pytest.raises(LungextError, match="holds the value 255, which is no foreground label"):
        compute_scores(tmp_path)


def test_write_report_matches_labels_as_evaluate_does(tmp_path):
    save_masks(tmp_path / "images", np.full(SHAPE, -800, np.int16))
    write_segmentation(tmp_path / "truth/a.seg.nrrd", SWAPPED, consolidation=1, ggo=2)
    save_masks(tmp_path / "predictions", MASK, ggo=1, consolidation=2)
    save_masks(tmp_path / "binary", BINARY * 255)
    images, output = str(tmp_path / "images"), tmp_path / "out"
    write_report(images, str(tmp_path / "predictions"), str(output), truth=str(tmp_path / "truth"), labels=["2"])
    assert [(row["dice"], row["true_volume_ml"][:5]) for row in read_csv(output / "scans.csv")] == [("1.0", "0.009")]
    for labels, expected_key in ((None, "1"), (["255"], "255")):
        write_report(images, tmp_path / "binary", output, labels=labels)
        assert [row["label"] for row in read_csv(output / "lesions.csv")] == [expected_key] * 2
