"""A training that is stopped goes on as if it had not been."""

import errno
import resource
import shutil
import signal
import threading
import zipfile
from pathlib import Path

import pytest
import torch
from support.planned import same_weights
from support.runs import (
    EVERY_TRAINER,
    all_weights,
    checkpoint,
    continued,
    crash,
    during,
    edit_checkpoint,
    exit_status,
    needs_determinism,
    sigterm,
)

from nnunet_lungext import compat
from nnunet_lungext.checkpoint_files import BEST, FINAL, FORMAT_VERSION, KEY, LATEST, PREVIOUS, open_checkpoint
from nnunet_lungext.errors import LungextError
from nnunet_lungext.planning.configure import configure
from nnunet_lungext.trainers import nnUNetTrainerFSFMT as FSFMT
from nnunet_lungext.trainers import nnUNetTrainerLungSupervised as Supervised
from nnunet_lungext.trainers import nnUNetTrainerRCTE as RCTE
from nnunet_lungext.trainers import resumable
from nnunet_lungext.training import interruptions

pytestmark = pytest.mark.usefixtures("without_plots")
AT_EVERY_STEP = {"save_minutes": 1e-9, "save_every": 100}


def saved_step(trainer, name):
    return open_checkpoint(checkpoint(trainer, name))[KEY]["step"]


def logged(trainer):
    return {key: values for key, values in trainer.logger.get_checkpoint().items() if "timestamps" not in key}


def killed(trainer, *, step):
    with pytest.raises(ZeroDivisionError):
        during(trainer, "train_step", crash, step=step).run_training()
    return trainer


def test_a_checkpoint_without_the_recent_fit_goes_on(planned):
    stopped = during(planned.trainer(FSFMT, "tiny2d"), "train_step", sigterm, step=1)
    assert exit_status(stopped) == 143
    edit_checkpoint(checkpoint(stopped, "latest"), lambda state: state["parts"].pop("recent fit"))
    resumed = continued(planned, FSFMT)
    assert resumed.step == 2
    assert same_weights(all_weights(resumed) | stopped.fit.state_dict(prefix="recent fit."), all_weights(stopped))


@needs_determinism
@pytest.mark.parametrize("trainer_class", EVERY_TRAINER)
def test_stopped_anywhere_a_run_ends_as_an_unbroken_one(planned, trainer_class):
    """RCTE's generators learn in the second of these twelve steps."""
    configure(900, "normed", base="tiny2d", settings={"norm": "batch", "iterations_per_epoch": 4, "epochs": 3})
    options = {"val_iterations_per_epoch": 2}
    unbroken = planned.trainer(trainer_class, "normed", **options)
    unbroken.run_training()
    shutil.rmtree(unbroken.output_folder)

    def resumed():
        return continued(planned, trainer_class, "normed", **options)

    assert exit_status(during(resumed(), "train_step", sigterm, step=1)) == 143
    assert saved_step(unbroken, "latest") == 2
    assert exit_status(during(resumed(), "validation_step", sigterm, step=4)) == 143
    assert exit_status(during(resumed(), "train_step", sigterm, step=5)) == 143
    killed(resumed(), step=9)
    last = resumed()
    assert last.step == 8
    last.run_training()

    assert same_weights(all_weights(last), all_weights(unbroken))
    torch.testing.assert_close(logged(last), logged(unbroken), rtol=0, atol=0, equal_nan=True)
    assert sorted(path.name for path in Path(last.output_folder).glob("*checkpoint*")) == [BEST, FINAL]
    assert open_checkpoint(checkpoint(last, "final"))[KEY]["resume_only"] == {}


def test_sigterm_saves_and_joins_the_read_ahead_threads(planned, monkeypatch):
    monkeypatch.setenv("nnUNet_n_proc_DA", "1")
    trainer, counts = planned.trainer(Supervised, "tiny2d", iterations_per_epoch=8), []

    def count_threads():
        counts.append(sum(thread.name.startswith("read-ahead") for thread in threading.enumerate()))

    count_threads()
    during(during(trainer, "train_step", count_threads, step=0), "train_step", sigterm, step=5)
    assert exit_status(trainer) == 143
    assert saved_step(trainer, "latest") == 6
    count_threads()
    assert counts[1] > counts[0] >= counts[2]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_ctrl_c_saves_and_a_second_one_does_not_wait(planned, monkeypatch):
    def press(times):
        return lambda: [signal.raise_signal(signal.SIGINT) for _ in range(times)]

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        trainer = during(planned.trainer(Supervised, "tiny2d"), "train_step", press(2), step=0)
        assert exit_status(trainer) == 130
        monkeypatch.setattr(interruptions, "_ONE_PRESS_SECONDS", 0)
        with pytest.raises(KeyboardInterrupt):
            during(continued(planned, Supervised), "train_step", press(2), step=1).run_training()
    finally:
        signal.signal(signal.SIGINT, before)
    assert saved_step(trainer, "latest") == 1


def test_sigterm_in_the_last_epochs_end_still_writes_the_final_checkpoint(planned):
    trainer = during(planned.trainer(Supervised, "tiny2d"), "on_epoch_end", sigterm, step=4)
    assert exit_status(trainer) == 143
    assert saved_step(trainer, "final") == 4


def test_run_training_finishes_the_epoch_on_sigusr1_and_exits_with_status_0(planned):
    def start(step):
        trainer = continued(planned, Supervised, iterations_per_epoch=3, save_every=100)
        return during(trainer, "train_step", lambda: signal.raise_signal(signal.SIGUSR1), step=step)

    trainer = start(step=0)
    assert exit_status(trainer) == 0
    state = open_checkpoint(checkpoint(trainer, "latest"))[KEY]
    assert (state["step"], state["epochs"]) == (3, 1)
    assert exit_status(start(step=4)) == 0
    assert saved_step(trainer, "final") == 6


def test_run_training_reinstalls_signal_handlers_that_a_compiler_replaced(planned):
    trainer = planned.trainer(Supervised, "tiny2d")
    during(trainer, "train_step", lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN), step=0)
    assert exit_status(during(trainer, "train_step", sigterm, step=1)) == 143


def test_the_clock_saves_within_an_epoch(planned):
    trainer = killed(planned.trainer(Supervised, "tiny2d", iterations_per_epoch=9, **AT_EVERY_STEP), step=3)
    assert (saved_step(trainer, "latest"), saved_step(trainer, "previous")) == (3, 2)


def cut_off(path):
    path.write_bytes(path.read_bytes()[:-100])


def flip_a_bit(path):
    """In the first convolution's weights, where torch would not notice."""
    kernel = next(iter(open_checkpoint(path)["network_weights"].values()))
    content = bytearray(path.read_bytes())
    content[content.index(kernel.numpy().tobytes())] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [cut_off, flip_a_bit, lambda path: path.write_bytes(b"")])
def test_a_damaged_checkpoint_is_passed_over_for_the_newest_intact_one(planned, damage):
    options = AT_EVERY_STEP | {"iterations_per_epoch": 4}
    trainer = killed(planned.trainer(Supervised, "tiny2d", **options), step=6)
    for name, step in (("latest", 5), ("previous", 4)):
        damage(checkpoint(trainer, name))
        resumed = continued(planned, Supervised, **options)
        assert resumed.step == step
        assert f"{checkpoint(trainer, name)} is corrupt" in Path(resumed.log_file).read_text()
    damage(checkpoint(trainer, "best"))
    with pytest.raises(LungextError, match=r"Every checkpoint in .*fold_0 is corrupt"):
        continued(planned, Supervised, **options)
    with pytest.raises(LungextError, match=f"{BEST} is corrupt"):
        planned.trainer(Supervised, "tiny2d", **options).load_checkpoint(str(checkpoint(trainer, "best")))


def test_a_best_checkpoint_that_is_newer_than_the_latest_is_preferred(planned):
    exit_status(during(planned.trainer(Supervised, "tiny2d"), "train_step", sigterm, step=0))
    trainer = killed(continued(planned, Supervised, save_every=100), step=2)
    assert (saved_step(trainer, "latest"), continued(planned, Supervised).step) == (1, 2)


def test_a_checkpoint_with_the_temporal_ensemble_is_preferred_to_a_newer_best(planned):
    exit_status(during(planned.trainer(RCTE, "tiny2d"), "train_step", sigterm, step=0))
    trainer = killed(continued(planned, RCTE, save_every=100), step=2)
    assert (saved_step(trainer, "best"), continued(planned, RCTE).step) == (2, 1)
    checkpoint(trainer, "latest").unlink()
    assert "The ensemble starts afresh" in Path(continued(planned, RCTE).log_file).read_text()


def test_a_latest_checkpoint_without_the_ensemble_is_preferred_to_an_older_one_with_it(planned):
    """As after a single process has been continued by several."""
    trainer = killed(planned.trainer(RCTE, "tiny2d", iterations_per_epoch=9, **AT_EVERY_STEP), step=3)
    edit_checkpoint(checkpoint(trainer, "latest"), lambda state: state.update(resume_only={}))
    assert continued(planned, RCTE, iterations_per_epoch=9).step == 3


def test_a_disk_that_fails_to_read_does_not_condemn_the_checkpoint(planned, monkeypatch):
    def fail(archive):
        raise OSError(errno.EIO, "Input/output error")

    planned.trainer(Supervised, "tiny2d").run_training()
    monkeypatch.setattr(zipfile.ZipFile, "testzip", fail)
    monkeypatch.setattr(compat, "load_safetensors_checkpoint", fail)
    with pytest.raises(SystemExit, match="Input/output error"):
        continued(planned, Supervised)


def test_continuing_without_checkpointing_is_refused(planned):
    killed(planned.trainer(Supervised, "tiny2d"), step=2)
    trainer = continued(planned, Supervised)
    trainer.disable_checkpointing = True
    assert "Leave out --disable_checkpointing" in exit_status(trainer)
    assert saved_step(trainer, "latest") == 2


def test_the_previous_checkpoint_serves_when_it_is_the_only_one(planned):
    options = AT_EVERY_STEP | {"iterations_per_epoch": 9}
    checkpoint(killed(planned.trainer(Supervised, "tiny2d", **options), step=3), "latest").unlink()
    resumed = killed(continued(planned, Supervised, **options), step=4)
    assert f"Loaded {PREVIOUS}, from after step 2" in Path(resumed.log_file).read_text()


def test_a_kill_between_the_latest_and_the_best_checkpoint_loses_no_best(planned):
    trainer = during(planned.trainer(Supervised, "tiny2d"), "save_checkpoint", crash, step=2)
    with pytest.raises(ZeroDivisionError):
        trainer.run_training()
    assert not checkpoint(trainer, "best").exists()
    killed(continued(planned, Supervised), step=2)
    assert saved_step(trainer, "best") == 2


def test_a_full_disk_keeps_the_last_checkpoint(planned):
    trainer = planned.trainer(Supervised, "tiny2d", iterations_per_epoch=9, **AT_EVERY_STEP)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (checkpoint(trainer, "latest").stat().st_size // 2, limits[1]))

    try:
        message = exit_status(during(trainer, "train_step", fill_the_disk, step=2))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"{LATEST} could not be written: File too large. Earlier" in message
    assert list(Path(trainer.output_folder).glob(".partial*")) == []
    assert continued(planned, Supervised, iterations_per_epoch=9).step == 2


def test_continuing_a_finished_run_writes_nothing_and_needs_no_unlabelled_scans(planned):
    finished = planned.trainer(FSFMT, "tiny2d")
    finished.run_training()
    before = finished.results.checkpoint_stamps()
    shutil.rmtree(planned.raw / "imagesUnlabeled")
    again = continued(planned, FSFMT)
    again.run_training()
    assert again.results.checkpoint_stamps() == before
    assert same_weights(all_weights(again), all_weights(finished))


def test_what_was_found_of_the_labels_at_the_start_is_kept(planned, monkeypatch):
    answers = [False, True]
    monkeypatch.setattr(resumable, "labels_lie_in_chest", lambda plans, dataset_json: answers.pop())
    killed(planned.trainer(Supervised, "tiny2d"), step=2)
    trainer = continued(planned, Supervised)
    trainer.run_training()
    assert open_checkpoint(checkpoint(trainer, "final"))[KEY]["labels_in_chest"] is True


def test_a_checkpoint_of_a_later_format_is_refused_and_not_passed_over(planned):
    path = checkpoint(killed(planned.trainer(Supervised, "tiny2d"), step=2), "latest")
    edit_checkpoint(path, lambda state: state.update(format=FORMAT_VERSION + 1))
    with pytest.raises(LungextError, match="written by a later nnunet_lungext"):
        continued(planned, Supervised)


def test_early_stopping_ends_the_run_and_survives_a_resume(planned):
    def scored(trainer):
        def score(outputs):
            hits = torch.tensor([[2, 9, 1, 1, 1, 1][trainer.current_epoch]]).numpy()
            Supervised.on_validation_epoch_end(
                trainer, [{"loss": 0.0, "tp_hard": hits, "fp_hard": 10 - hits, "fn_hard": 10 - hits}]
            )

        trainer.on_validation_epoch_end = score
        return trainer

    options = {"epochs": 6, "patience": 2}
    killed(scored(planned.trainer(Supervised, "tiny2d", **options)), step=6)
    trainer = scored(continued(planned, Supervised, **options))
    trainer.run_training()
    assert (saved_step(trainer, "best"), saved_step(trainer, "final")) == (4, 8)
