import json

import numpy as np
import pytest
from support.downloads import build_msd, build_p20
from support.mosmed import build_mosmed
from support.scans import build_folder, column_in, hu, json_in, lesion, names_in, reasons, save, snapshot, voxels_in

from nnunet_lungext.cli.main import main
from nnunet_lungext.datasets.check import check_dataset
from nnunet_lungext.datasets.covid19_p20 import convert_covid19_p20
from nnunet_lungext.datasets.folder import convert_folder
from nnunet_lungext.datasets.join import join_datasets
from nnunet_lungext.datasets.mosmed import convert_mosmed
from nnunet_lungext.datasets.msd_lung import convert_msd_lung
from nnunet_lungext.errors import LungextError


@pytest.fixture
def dataset(nnunet_paths):
    def convert(dataset_id, labelled, unlabelled="", test="", **options):
        table = "case,role\n" + "".join(f"{case},test\n" for case in test)
        source = build_folder(nnunet_paths / str(dataset_id), labelled + test, unlabelled, table)
        return convert_folder(source, dataset_id=dataset_id, **options).folder

    return convert


def test_each_use_gives_its_roles_and_the_sources_are_unchanged(dataset):
    sources = [dataset(1, "ab", "c", "d", licence="A"), dataset(2, "e", "f", "g"), dataset(3, "h", "i", "j")]
    save(lesion(2, np.float32), sources[1] / "pet/e.nii.gz")
    before = list(map(snapshot, sources))
    done = join_datasets(dataset_id=9, labelled=[1], unlabelled=[2], test=[3])
    assert (done.labelled, done.unlabelled, done.test) == (["a", "b"], ["c", "e", "f"], ["d", "h", "j"])
    assert (list(reasons(done)), done.failed) == (["g", "i"], [])
    assert names_in(done.folder / "labelsTs") == ["d.nii.gz", "h.nii.gz", "j.nii.gz"]
    assert names_in(done.folder / "pet") == ["e.nii.gz"]
    assert np.array_equal(voxels_in(done.folder / "imagesTs/h_0000.nii.gz"), hu("h"))
    assert json_in(done, "dataset.json")["licence"].startswith("Dataset001: A | ")
    assert list(map(snapshot, sources)) == before
    assert check_dataset(9) == []


def test_p20_and_mosmed_get_new_folds_with_both_in_each(nnunet_paths):
    convert_mosmed(build_mosmed(nnunet_paths / "mosmed", labelled=10, unlabelled=1))
    convert_covid19_p20(build_p20(nnunet_paths / "p20", "kaggle"))
    assert main(["join", "-d", "510", "--labelled", "501", "--labelled", "502", "--name", "Covid"]) == 0
    folds = json.loads((nnunet_paths / "nnUNet_raw/Dataset510_Covid/splits_final.json").read_text())
    assert [sum(case.startswith("study") for case in fold["val"]) for fold in folds] == [2] * 5
    assert any({"radiopaedia_10_85902_1", "radiopaedia_10_85902_3"} <= set(fold["val"]) for fold in folds)


def test_equal_names_are_kept_apart_as_cases_and_together_as_a_patient(dataset):
    dataset(1, "ab", labels=["infection"])
    save(hu("other"), dataset(2, "ac", labels=["cancer"]) / "imagesTr/a_0000.nii.gz")
    done = join_datasets(dataset_id=9, labelled=[1, 2])
    assert column_in(done, "patient") == {"b": "b", "c": "c", "d001_a": "a", "d002_a": "a"}
    assert json_in(done, "dataset.json")["labels"] == {"background": 0, "lesion": 1}
    with pytest.raises(LungextError, match="Patient a has the labelled case d001_a and the test case d002_a"):
        join_datasets(dataset_id=10, labelled=[1], test=[2])


def test_labels_must_agree_unless_the_masks_are_not_used(dataset):
    dataset(1, "ab")
    dataset(2, "cd", labels=["left", "right"])
    with pytest.raises(LungextError, match="labels of the sources differ"):
        join_datasets(dataset_id=9, labelled=[1], test=[2])
    assert join_datasets(dataset_id=9, labelled=[1], unlabelled=[2]).unlabelled == ["c", "d"]


def test_msd_is_not_joined_unasked_with_radiogenomics_even_through_another_join(dataset, nnunet_paths):
    convert_msd_lung(build_msd(nnunet_paths / "msd"))
    description = dataset(1, "ab") / "dataset.json"
    description.write_text(description.read_text().replace('"folder"', '"nsclc-radiogenomics"'))
    dataset(2, "cd")
    assert join_datasets(dataset_id=9, labelled=[2], test=[506]).test == ["lung_001", "lung_003"]
    with pytest.raises(LungextError, match="drawn from NSCLC-Radiogenomics"):
        join_datasets(dataset_id=10, labelled=[1, 9])
    assert main(["join", "-d", "10", "--labelled", "1", "--test", "506", "--allow-overlap"]) == 0
    joined = json.loads((nnunet_paths / "nnUNet_raw/Dataset010_Joined/dataset.json").read_text())
    assert any("scores on either would be too high" in note for note in joined["lungext"]["notes"])


@pytest.mark.parametrize("words", ["-d 1 --labelled 1 --overwrite", "-d 9 --labelled 1 --test 1"])
def test_an_id_given_twice_is_wrong_usage(dataset, words):
    dataset(1, "ab")
    assert main(["join", *words.split()]) == 2


def test_join_datasets_reports_lateral_labels_and_does_not_rename_them(dataset):
    dataset(1, "ab", labels=["Lung_L"])
    dataset(2, "cd", labels=["Lung_R"])
    assert any("without left-right mirroring" in note for note in join_datasets(dataset_id=9, labelled=[1]).notes)
    with pytest.raises(LungextError, match="labels of the sources differ"):
        join_datasets(dataset_id=10, labelled=[1, 2])
