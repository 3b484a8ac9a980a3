"""No training spoils what another has stored."""

import json
import sys
from pathlib import Path

import pytest
from nnunetv2.run.run_training import maybe_load_checkpoint
from nnunetv2.training.nnUNetTrainer import nnUNetTrainer as stock_module
from support.planned import SPLITS, same_weights, stock_predictor, weights
from support.runs import checkpoint, continued, crash, during, exit_status, sigterm

from nnunet_lungext.errors import LungextError
from nnunet_lungext.planning.configure import configure
from nnunet_lungext.trainers import nnUNetTrainerFSFMT as FSFMT
from nnunet_lungext.trainers import nnUNetTrainerLungSupervised as Supervised

pytestmark = pytest.mark.usefixtures("without_plots")


def test_a_trained_fold_is_not_overwritten_and_its_settings_cannot_change(planned):
    planned.trainer(Supervised, "tiny2d", epochs=1).run_training()
    with pytest.raises(LungextError, match=r"fold_0 holds a checkpoint. Add --c to continue it, or move that folder"):
        planned.trainer(Supervised, "tiny2d", epochs=1).run_training()
    with pytest.raises(LungextError, match="lungext_epochs: was 1, is now 3"):
        planned.trainer(Supervised, "tiny2d", fold=1, epochs=3)


def test_a_running_fold_keeps_out_its_twin_and_other_settings_before_it_has_saved(planned):
    refusals = []

    def start_others():
        for options in ({}, {"fold": 1, "epochs": 3}):
            refusals.append(exit_status(planned.trainer(Supervised, "tiny2d", **options)))
        planned.trainer(Supervised, "tiny2d", fold=1).run_training()

    during(planned.trainer(Supervised, "tiny2d"), "train_step", start_others, step=0).run_training()
    assert "Another process is training" in refusals[0]
    assert "lungext_epochs: was 2, is now 3" in refusals[1]


def test_a_start_that_saved_nothing_binds_no_settings(planned):
    planned.started(Supervised, "tiny2d", epochs=3)
    trainer = planned.trainer(Supervised, "tiny2d", fold=1, epochs=1)
    trainer.run_training()
    stored = json.loads(Path(trainer.output_folder_base, "plans.json").read_text())
    assert stored["configurations"]["tiny2d"]["lungext_epochs"] == 1


def test_a_slow_start_does_not_undo_what_another_process_saved_meanwhile(planned):
    exit_status(during(planned.trainer(Supervised, "tiny2d"), "train_step", sigterm, step=0))
    slow = continued(planned, Supervised)
    continued(planned, Supervised).run_training()
    assert "Another process has just saved" in exit_status(slow)


def test_a_failed_start_does_not_cut_off_the_plans_of_trained_folds(planned, monkeypatch):
    trained = planned.trainer(Supervised, "tiny2d", epochs=1)
    trained.run_training()
    plans = Path(trained.output_folder_base, "plans.json")
    before = plans.read_bytes()

    def disk_is_full(content, path, **options):
        Path(path).write_text("{")
        raise OSError("No space left on device")

    monkeypatch.setattr(stock_module, "save_json", disk_is_full)
    assert "No space" in exit_status(planned.trainer(Supervised, "tiny2d", fold=1, epochs=1))
    assert plans.read_bytes() == before


def test_a_changed_split_cannot_validate_a_fold_on_its_training_cases(planned):
    exit_status(during(planned.trainer(Supervised, "tiny2d"), "train_step", sigterm, step=0))
    (planned.preprocessed / "splits_final.json").write_text(json.dumps(SPLITS[::-1]))
    with pytest.raises(LungextError, match="was trained on a1, which this fold now validates on"):
        continued(planned, Supervised)


def test_pretrained_weights_reach_student_and_teacher_and_a_misfit_gets_a_message(planned, monkeypatch):
    def start_from(path, trainer_class):
        monkeypatch.setattr(sys, "argv", ["nnUNetv2_train", f"-pretrained_weights={path}"])
        trainer = planned.trainer(trainer_class, "finetuned", epochs=1)
        maybe_load_checkpoint(trainer, False, False, str(path))
        trainer.on_train_start()
        return trainer

    configure(900, "finetuned", base="tiny2d")
    source = planned.trainer(FSFMT, "tiny2d", epochs=1)
    source.run_training()
    trainer = start_from(checkpoint(source, "final"), FSFMT)
    assert same_weights(weights(trainer.student.encoder), weights(source.student.encoder))
    assert same_weights(weights(trainer.teacher.network), weights(trainer.student))

    with pytest.raises(SystemExit, match=r"checkpoint_final\.\w+ do not fit: Key \S+ is missing"):
        start_from(checkpoint(source, "final"), Supervised)
    with pytest.raises(SystemExit, match=r"debug.json is corrupt, or no checkpoint"):
        start_from(Path(source.output_folder, "debug.json"), FSFMT)
    with pytest.raises(SystemExit, match=r"No such file.*checkpoint_absent"):
        start_from(checkpoint(source, "absent"), FSFMT)


def test_pretrained_weights_are_saved_before_the_first_step(planned, monkeypatch):
    source = planned.trainer(Supervised, "tiny2d", epochs=1)
    source.run_training()
    monkeypatch.setattr(sys, "argv", ["nnUNetv2_train", "-pretrained_weights", str(checkpoint(source, "final"))])
    configure(900, "finetuned", base="tiny2d")
    with pytest.raises(ZeroDivisionError):
        during(planned.trainer(Supervised, "finetuned", epochs=1), "train_step", crash, step=0).run_training()
    monkeypatch.setattr(sys, "argv", ["nnUNetv2_train", "--c"])
    resumed = continued(planned, Supervised, "finetuned", epochs=1)
    assert same_weights(weights(resumed.student.encoder), weights(source.student.encoder))


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--val", "has not finished"), ("--c --val", "only one of"), ("--c -pretrained_weights w", "--c alone")],
)
def test_flags_that_nnunet_would_crash_on_get_a_message(planned, monkeypatch, flags, message):
    monkeypatch.setattr(sys, "argv", ["/bin/nnUNetv2_train", "900", "2d", "0", "-p", "nnUNetPlans", *flags.split()])
    with pytest.raises(SystemExit, match=message):
        planned.trainer(Supervised, "tiny2d")


def test_a_start_without_c_leaves_a_trained_folds_logger_data(planned):
    first = planned.trainer(Supervised, "tiny2d", epochs=1)
    first.run_training()
    assert (first.logger.resume, planned.trainer(Supervised, "tiny2d", epochs=1).logger.resume) == (False, True)


def test_a_fold_that_was_trained_in_fp32_goes_on_predicting_in_it(planned):
    for fold, precision in enumerate(("fp32", "auto")):
        trainer = planned.trainer(Supervised, "tiny2d", fold=fold, epochs=1, precision=precision)
        trainer.run_training()
    assert stock_predictor(trainer).configuration_manager.configuration["lungext_precision"] == "fp32"
