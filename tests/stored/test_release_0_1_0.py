"""What release 0.1.0 stored under nnU-Net 2.8.1 still opens, resumes and predicts. See write_archive.py."""

import json
import re
import shutil

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from nnunetv2.run.run_training import get_trainer_from_args, maybe_load_checkpoint
from support.runs import EVERY_TRAINER

from nnunet_lungext.analysis.comparison import compare
from nnunet_lungext.analysis.evaluation import evaluate
from nnunet_lungext.cli.main import main
from nnunet_lungext.export import export_model
from nnunet_lungext.inference.batch import predict
from nnunet_lungext.inference.predictor import LungextPredictor
from nnunet_lungext.planning.configure import configure
from nnunet_lungext.training.inventory import take_inventory

DATASET = "Dataset901_Stored"
TRAINER_NAMES = [trainer_class.__name__ for trainer_class in EVERY_TRAINER]


def get_model_directory(stored, trainer_name):
    return stored / "nnUNet_results" / DATASET / f"{trainer_name}__nnUNetPlans__tiny"


def load_predictor(model_directory):
    predictor = LungextPredictor(device="cpu")
    predictor.initialize_from_trained_model_folder(model_directory, [0])
    return predictor


def assert_stored_probabilities(stored, model_directory, trainer_name):
    scan = stored / "nnUNet_raw" / DATASET / "imagesTs" / "Haas_1_0000.nii.gz"
    probabilities = load_predictor(model_directory).predict_scan(scan, with_probabilities=True).probabilities
    np.testing.assert_allclose(probabilities[1], np.load(stored / "probabilities.npz")[trainer_name], atol=3e-3)


def load_trainer(trainer_name, fold):
    trainer = get_trainer_from_args(DATASET, "tiny", fold, trainer_name, "nnUNetPlans", True, torch.device("cpu"))
    maybe_load_checkpoint(trainer, continue_training=True, validation_only=False)
    return trainer


def read_masks(directory):
    return {path.name: sitk.GetArrayFromImage(sitk.ReadImage(path)) for path in directory.glob("*.nii.gz")}


def test_check_accepts_the_stored_raw_dataset(stored):
    assert not main(["check", "901"])


def test_take_inventory_reads_the_stored_patients_and_roles(stored):
    inventory = take_inventory(DATASET, json.loads((stored / "nnUNet_raw" / DATASET / "dataset.json").read_text()))
    assert inventory.patients["Abel_1"] == "patient_Abel"
    assert inventory.test_cases == ["Haas_1", "Imhof_1"]
    assert sorted(inventory.unlabelled) == ["Faber_1", "Gruber_1"]


def test_configure_inherits_from_the_stored_plans_without_preprocessing_again(stored):
    case_file = stored / "nnUNet_preprocessed" / DATASET / "nnUNetPlans_3d_fullres" / "Abel_1.b2nd"
    modified_ns = case_file.stat().st_mtime_ns
    configuration = configure(901, "longer", base="tiny", settings={"epochs": 7})
    assert (configuration["patch_size"], configuration["lungext_seed"]) == ([16, 16, 32], 1)
    assert case_file.stat().st_mtime_ns == modified_ns


@pytest.mark.parametrize("trainer_name", TRAINER_NAMES)
def test_predict_scan_gives_the_stored_probabilities(stored, trainer_name):
    assert_stored_probabilities(stored, get_model_directory(stored, trainer_name), trainer_name)


def test_export_model_keeps_the_stored_probabilities(stored):
    export_model(get_model_directory(stored, "nnUNetTrainerLungSemi"), stored / "export", folds=[0])
    assert_stored_probabilities(stored, stored / "export", "nnUNetTrainerLungSemi")


@pytest.mark.parametrize("trainer_name", TRAINER_NAMES)
def test_load_checkpoint_restores_an_interrupted_run_which_then_finishes(stored, without_plots, trainer_name):
    fold_directory = get_model_directory(stored, trainer_name) / "fold_1"
    expected = torch.load(fold_directory / "checkpoint_latest.pth", weights_only=False)
    trainer = load_trainer(trainer_name, 1)

    assert (trainer.step, trainer.current_epoch, trainer.run_seed) == (3, 1, expected["lungext"]["seed"])
    exactly = {"rtol": 0, "atol": 0}
    torch.testing.assert_close(trainer.student.state_dict(), expected["network_weights"], **exactly)
    torch.testing.assert_close(trainer.optimizer.state_dict()["state"], expected["optimizer_state"]["state"], **exactly)
    for name, state in expected["lungext"]["parts"].items():
        restored = trainer.stateful[name].state_dict()
        if name.endswith("optimizer"):
            restored, state = restored["state"], state["state"]
        torch.testing.assert_close(restored, state, **exactly)

    trainer.run_training()
    losses = trainer.curves.history()["total loss"]
    assert (trainer.step, len(losses), losses[:1]) == (4, 2, expected["logging"]["lungext/total loss"])
    assert np.isfinite(losses).all()
    assert len(list(fold_directory.glob("checkpoint_final.*"))) == 1
    assert not list(fold_directory.glob("checkpoint_latest.*"))


@pytest.mark.parametrize("trainer_name", TRAINER_NAMES)
def test_run_training_leaves_a_stored_finished_run_unchanged(stored, trainer_name):
    checkpoint = get_model_directory(stored, trainer_name) / "fold_0" / "checkpoint_final.pth"
    content = checkpoint.read_bytes()
    trainer = load_trainer(trainer_name, 0)
    trainer.run_training()
    assert (trainer.step, checkpoint.read_bytes()) == (4, content)


def test_load_checkpoint_restarts_a_temporal_ensemble_of_format_1(stored):
    checkpoint = get_model_directory(stored, "nnUNetTrainerRCTE") / "fold_1" / "checkpoint_latest.pth"
    assert torch.load(checkpoint, weights_only=False)["lungext"]["resume_only"]["ensemble"]["seen"]
    assert load_trainer("nnUNetTrainerRCTE", 1).ensemble.state_dict()["seen"] == {}


def find_case_names(paths):
    """Returns the files that hold the name of a stored case or patient."""
    return [
        path.name for path in paths if re.search(rb"(Abel|Brandt|Costa|Dietz|Eder|Faber)_1|patient_", path.read_bytes())
    ]


@pytest.mark.parametrize("trainer_name", TRAINER_NAMES)
def test_run_training_writes_no_case_name_after_resuming_from_format_1(stored, without_plots, trainer_name):
    model_directory = get_model_directory(stored, trainer_name)
    add_named_note(stored, model_directory / "fold_1" / "checkpoint_latest.pth")
    load_trainer(trainer_name, 1).run_training()
    shared_files = [*model_directory.glob("*.json"), *model_directory.glob("fold_1/[cd]*")]
    assert len(shared_files) >= 5
    assert find_case_names(shared_files) == []


def test_export_model_writes_no_case_name_from_format_1(stored):
    model_directory = get_model_directory(stored, "nnUNetTrainerLungSemi")
    add_named_note(stored, model_directory / "fold_0" / "checkpoint_final.pth")
    export_model(model_directory, stored / "export", folds=[0])
    assert find_case_names(model_directory.glob("*.json")) == ["dataset.json"]
    assert find_case_names((stored / "export").rglob("*.*")) == []


def add_named_note(stored, checkpoint_file):
    """Adds what the release's converter noted of a case with an empty mask, to every copy of dataset.json."""
    checkpoint = torch.load(checkpoint_file, weights_only=False)
    dataset_json = checkpoint["init_args"]["dataset_json"]
    dataset_json["lungext"]["notes"].append("The mask is empty in Costa_1.")
    torch.save(checkpoint, checkpoint_file)
    for path in stored.glob("nnUNet_*/**/dataset.json"):
        path.write_text(json.dumps(dataset_json))


def test_predict_recognises_the_stored_record_and_repeats_the_stored_masks(stored):
    output_directory = stored / "predictions"
    expected = read_masks(output_directory)
    (output_directory / "Imhof_1.nii.gz").unlink()
    predictor = load_predictor(get_model_directory(stored, "nnUNetTrainerRCTE"))

    # Without its record, the remaining mask would be rejected as another program's file.
    outcome = predict(predictor, stored / "nnUNet_raw" / DATASET / "imagesTs", output_directory)
    assert (outcome.failed, sorted(outcome.kept | outcome.predicted)) == ({}, ["Haas_1", "Imhof_1"])
    masks = read_masks(output_directory)
    # An almost untrained network has near ties, which another processor rounds differently.
    assert all(np.mean(masks[name] != mask) < 0.002 for name, mask in expected.items())


def test_evaluate_repeats_the_stored_summary(stored):
    expected = json.loads((stored / "evaluation" / "summary.json").read_text())["labels"]["1"]["metrics"]
    truth_directory = stored / "nnUNet_raw" / DATASET / "labelsTs"
    summary = evaluate(truth_directory, stored / "predictions", stored / "evaluation").summary
    means = {name: summary["labels"]["1"]["metrics"][name]["mean"] for name in expected}
    assert means == pytest.approx({name: statistics["mean"] for name, statistics in expected.items()})


def test_compare_reads_the_stored_evaluation(stored):
    dice = json.loads((stored / "evaluation" / "summary.json").read_text())["labels"]["1"]["metrics"]["dice"]["mean"]
    copy = shutil.copytree(stored / "evaluation", stored / "copy")
    assert f"{dice:.3f}" in compare({"stored": stored / "evaluation", "copy": copy}).markdown()
