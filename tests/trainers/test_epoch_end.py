"""The best checkpoint, which a thread writes, and the final validation."""

import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from support.planned import same_weights, weights
from support.runs import checkpoint, during, exit_status

from nnunet_lungext import checkpoint_files, compat
from nnunet_lungext.planning.configure import configure
from nnunet_lungext.trainers import nnUNetTrainerLungSemi as Semi
from nnunet_lungext.trainers import nnUNetTrainerLungSupervised as Supervised
from nnunet_lungext.training.background_writer import copy_to_host

pytestmark = pytest.mark.usefixtures("without_plots")


def test_copy_to_host_copies_a_shared_tensor_once():
    tensor, log = torch.ones(3), [1.0]
    copied = copy_to_host({"a": tensor, "b": tensor.detach(), "log": log})
    tensor.zero_(), log.append(2.0)
    assert copied["a"] is copied["b"]
    assert (copied["a"].tolist(), copied["log"]) == ([1, 1, 1], [1.0])


def test_save_checkpoint_writes_the_best_state_while_training_continues(planned, monkeypatch):
    trainer, stepped, expected = planned.trainer(Semi, "tiny2d"), threading.Event(), []
    capture = compat.capture_checkpoint

    def capture_after_next_step(save, path):
        assert path.name != checkpoint_files.BEST or stepped.wait(timeout=120)
        return capture(save, path)

    def resume_writing():
        stepped.set()
        # No later epoch replaces this checkpoint.
        trainer._best_ema = 2

    monkeypatch.setattr(compat, "capture_checkpoint", capture_after_next_step)
    during(
        trainer, "train_step", lambda: expected.extend(map(weights, (trainer.student, trainer.teacher.network))), step=1
    )
    during(trainer, "train_step", resume_writing, step=2).run_training()
    best = checkpoint_files.open_checkpoint(checkpoint(trainer, "best"))
    student, teacher = copy_to_host(expected)
    assert same_weights(best["network_weights"], student)
    assert same_weights(best["lungext"]["parts"]["teacher"], teacher)
    assert (best["lungext"]["step"], best["current_epoch"], len(best["logging"]["ema_fg_dice"])) == (2, 1, 1)


def test_run_training_reports_a_failed_write_of_the_best_checkpoint(planned, monkeypatch):
    write = checkpoint_files.write_checkpoint

    def fail_on_best(path, *arguments):
        if path.name == checkpoint_files.BEST:
            raise OSError("No space left on device")
        write(path, *arguments)

    monkeypatch.setattr(checkpoint_files, "write_checkpoint", fail_on_best)
    message = exit_status(planned.trainer(Supervised, "tiny2d"))
    assert f"{checkpoint_files.BEST} could not be written: No space left on device" in message


def test_perform_actual_validation_writes_what_stock_writes(planned, monkeypatch):
    monkeypatch.setenv("nnUNet_def_n_proc", "1")
    monkeypatch.setattr("nnunetv2.training.nnUNetTrainer.nnUNetTrainer.default_num_processes", 1)
    configure(900, "coarse", base="tiny", settings={"spacing": [13, 12, 9], "precision": "fp32"})
    trainer = planned.started(Supervised, "coarse")
    directory, results = Path(trainer.output_folder, "validation"), []
    for validate in (Supervised.perform_actual_validation, nnUNetTrainer.perform_actual_validation):
        validate(trainer, save_probabilities=True)
        results.append(
            {
                "names": sorted(path.name for path in directory.iterdir()),
                "mask": sitk.GetArrayFromImage(sitk.ReadImage(directory / "a0.nii.gz")),
                "probabilities": np.load(directory / "a0.npz")["probabilities"],
                "dice": json.loads((directory / "summary.json").read_text())["foreground_mean"]["Dice"],
            }
        )
        shutil.rmtree(directory)
    actual, expected = results
    assert actual["names"] == expected["names"]
    assert len(np.unique(expected["mask"])) > 1
    assert (actual["mask"] == expected["mask"]).mean() > 0.995
    # Both blend the tiles in fp16, whose rounding is coarse where the Gaussian weights are small.
    assert np.abs(actual["probabilities"] - expected["probabilities"]).mean() < 1e-3
    assert actual["dice"] == pytest.approx(expected["dice"], abs=0.005)
