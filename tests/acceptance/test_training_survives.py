"""Kills, signals, several machines and several folds, through the installed commands."""

import json
import os
import random
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from support.planned import NAME, TINY, same_weights, write_raw
from support.runs import EVERY_TRAINER, all_weights, checkpoint, continued, needs_determinism
from support.stock_commands import DEVICE, plan, predict, run, train
from support.torchrun import ENVIRONMENT, TORCHRUN

from nnunet_lungext.checkpoint_files import FINAL, KEY, LATEST, open_checkpoint
from nnunet_lungext.planning.configure import configure

pytestmark = pytest.mark.acceptance
FSFMT, SUPERVISED = "nnUNetTrainerFSFMT", "nnUNetTrainerLungSupervised"


@pytest.fixture
def start(nnunet_paths):
    """Starts nnUNetv2_train in the background. Its output is in `process.log`."""
    processes = []

    def launch(configuration, trainer, *arguments, fold=0, launcher=(), environment=None):
        command = [Path(sys.executable).with_name("nnUNetv2_train"), 900, configuration, fold, "-tr", trainer]
        log = nnunet_paths / f"output {len(processes)}.txt"
        with log.open("w") as output:
            process = psutil.Popen(
                list(map(str, [*launcher, *command, "-device", DEVICE, *arguments])),
                env=os.environ | {"nnUNet_def_n_proc": "1"} | (environment or {}),
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        process.log = log
        processes.append(process)
        return process

    yield launch
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for each in [process, *process.children(recursive=True)]:
                each.kill()


def wait_for(process, event):
    while not event():
        assert process.poll() is None, process.log.read_text()[-4000:]
        time.sleep(0.001)


def wait_for_saves(process, path, count):
    def stamp():
        return path.stat().st_mtime_ns if path.exists() else None

    for _ in range(count):
        wait_for(process, lambda before=stamp(): stamp() != before)  # noqa: B008


def freeze_in_a_write(process, fold):
    def partial():
        return list(fold.glob(".partial-*"))

    while True:
        wait_for(process, partial)
        process.suspend()
        wait_for(process, lambda: process.status() == psutil.STATUS_STOPPED)
        if partial():
            return
        process.resume()


def finish(process):
    assert process.wait() == 0, process.log.read_text()[-4000:]


@needs_determinism
@pytest.mark.parametrize("trainer_class", EVERY_TRAINER)
def test_killed_at_random_moments_and_in_a_write_it_ends_as_an_unbroken_run(planned, start, trainer_class):
    configure(900, "long", base="tiny2d", settings={"iterations_per_epoch": 20, "save_minutes": 1e-9})
    # As nnUNetv2_train does.
    torch.set_num_threads(os.cpu_count())
    unbroken = planned.trainer(trainer_class, "long", labels="ignore")
    unbroken.run_training()
    fold, latest = Path(unbroken.output_folder), checkpoint(unbroken, "latest")
    shutil.rmtree(fold)

    seed = secrets.randbits(32)
    chance, steps = random.Random(seed), []
    for in_a_write in (False, True, False):
        process = start("long", trainer_class.__name__, "--c")
        wait_for_saves(process, latest, chance.randint(2, 10))
        if in_a_write:
            freeze_in_a_write(process, fold)
        else:
            time.sleep(chance.uniform(0, 0.1))
        process.kill()
        process.wait()
        steps.append(open_checkpoint(latest)[KEY]["step"])
    print(f"{trainer_class.__name__}, seed {seed}: killed after the steps {steps} of 40")
    assert 0 < steps[0] < steps[1] < steps[2]

    assert f"from after step {steps[2]} of 40" in train(900, "long", trainer_class.__name__, "--c")
    finished = continued(planned, trainer_class, "long", labels="ignore")
    assert same_weights(all_weights(finished), all_weights(unbroken))
    assert (fold / "validation" / "summary.json").is_file()
    assert list(fold.glob(".partial-*")) == []


def test_sigterm_saves_while_threads_read_ahead(planned, start):
    configure(900, "endless", base="tiny2d", settings={"iterations_per_epoch": 5, "epochs": 1000})
    process = start("endless", FSFMT, environment={"nnUNet_n_proc_DA": "2"})
    fold = planned.root / "nnUNet_results" / NAME / f"{FSFMT}__nnUNetPlans__endless" / "fold_0"
    wait_for(process, (fold / "losses.png").exists)
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 143
    step, output = open_checkpoint(fold / LATEST)[KEY]["step"], process.log.read_text()
    assert f"SIGTERM stopped training after step {step}." in output
    assert "Traceback" not in output


@needs_determinism
def test_two_torchruns_train_one_fold_stop_on_sigterm_resume_and_validate(planned, start):
    configure(900, "long", base="tiny2d", settings={"iterations_per_epoch": 40, "save_minutes": 0.005})
    (planned.preprocessed / "splits_final.json").write_text(json.dumps([{"train": ["a2"], "val": ["a0", "a1"]}]))
    fold = planned.root / "nnUNet_results" / NAME / f"{FSFMT}__nnUNetPlans__long" / "fold_0"

    def machines():
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        launcher = [*TORCHRUN, f"--rdzv-endpoint=127.0.0.1:{port}", "--nnodes=2", "--nproc-per-node=1", "--no-python"]
        environment = ENVIRONMENT | {"nnUNet_n_proc_DA": "1"}
        return [start("long", FSFMT, "--c", launcher=launcher, environment=environment) for _ in range(2)]

    first = machines()
    wait_for_saves(first[0], fold / LATEST, 2)
    for process in [each for launcher in first for each in [*launcher.children(recursive=True), launcher]]:
        process.terminate()
    assert all(launcher.wait() != 0 for launcher in first)
    step = open_checkpoint(fold / LATEST)[KEY]["step"]
    assert sum(f"SIGTERM stopped training after step {step}." in each.log.read_text() for each in first) == 1

    for launcher in machines():
        finish(launcher)
    assert open_checkpoint(fold / FINAL)[KEY]["step"] == 80
    assert len(json.loads((fold / "validation" / "summary.json").read_text())["metric_per_case"]) == 2
    assert len(list(fold.glob("training_log_*"))) == 2


def test_five_folds_at_once_and_nnunets_other_commands(nnunet_paths, start, monkeypatch):
    raw, results = nnunet_paths / "nnUNet_raw" / NAME, nnunet_paths / "nnUNet_results" / NAME
    write_raw(raw)
    # nnU-Net then draws the folds, in whichever process comes first.
    (raw / "splits_final.json").unlink()
    for old, new in (("a0", "a3"), ("a1", "a4")):
        for name in ("imagesTr/{}_0000.nii.gz", "labelsTr/{}.nii.gz"):
            shutil.copyfile(raw / name.format(old), raw / name.format(new))
    (raw / "dataset.json").write_text(json.dumps(json.loads((raw / "dataset.json").read_text()) | {"numTraining": 5}))
    plan(900)
    configure(900, "tiny", settings=TINY | {"patch_size": [16, 24, 32], "epochs": 1, "precision": "fp32"})
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")
    for process in [start("tiny", FSFMT, "--npz", fold=fold) for fold in range(5)]:
        finish(process)

    model, baseline = (results / f"{trainer}__nnUNetPlans__tiny" for trainer in (FSFMT, SUPERVISED))
    final = model / "fold_0" / FINAL
    written = final.stat().st_mtime_ns
    shutil.rmtree(final.with_name("validation"))
    assert "only validated" in train(900, "tiny", FSFMT, "--c", "--npz")
    assert final.stat().st_mtime_ns == written

    misfit = train(900, "tiny", SUPERVISED, "-pretrained_weights", final, status=1)
    assert "do not fit" in misfit
    assert "Traceback" not in misfit
    train(900, "tiny", SUPERVISED)
    train(900, "tiny", SUPERVISED, "--val", "--npz")
    pretrained = ["-pretrained_weights", baseline / "fold_0" / final.name]
    assert "were trained on the patients of" in train(900, "tiny", SUPERVISED, *pretrained, fold=1, status=1)
    assert "Starting from the weights" in train(900, "tiny", "nnUNetTrainerLungSemi", *pretrained)
    train(900, "tiny", SUPERVISED, "--npz", fold=1)

    run("nnUNetv2_find_best_configuration", 900, "-c", "tiny", "-tr", FSFMT, SUPERVISED, "-f", 0, 1, "-np", 1)
    assert len(json.loads((results / "inference_information.json").read_text())["all_results"]) == 3

    archive, outputs = nnunet_paths / "model.zip", [nnunet_paths / name for name in ("fsfmt", "baseline", "both")]
    run("nnUNetv2_export_model_to_zip", "-d", 900, "-c", "tiny", "-tr", FSFMT, "-o", archive)
    shutil.rmtree(model)
    run("nnUNetv2_install_pretrained_model_from_zip", archive)
    for trainer, output in zip((FSFMT, SUPERVISED), outputs, strict=False):
        predict(900, "tiny", trainer, output, "--save_probabilities")
    run("nnUNetv2_ensemble", "-i", *outputs[:2], "-o", outputs[2], "--save_npz", "-np", 1)
    first, second, both = (np.load(output / "t0.npz")["probabilities"] for output in outputs)
    np.testing.assert_allclose(both, (first + second) / 2, atol=1e-3)

    # A package of the same name that fails to import hides ours.
    exported, absent = nnunet_paths / "exported", nnunet_paths / "absent"
    run("lungext", "export", baseline, "-o", exported)
    absent.mkdir()
    (absent / "nnunet_lungext.py").write_text("raise ImportError('not installed')")
    monkeypatch.setenv("PYTHONPATH", str(absent), prepend=os.pathsep)
    options = ["-i", raw / "imagesTs", "-o", absent / "out", "-f", 0, "-device", DEVICE, "-npp", 1, "-nps", 1]
    run("nnUNetv2_predict_from_modelfolder", "-m", baseline, *options, status=1)
    run("nnUNetv2_predict_from_modelfolder", "-m", exported, *options, "--save_probabilities")
    np.testing.assert_allclose(np.load(absent / "out" / "t0.npz")["probabilities"], second, atol=0.02)
