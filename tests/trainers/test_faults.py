"""What goes wrong within a run is contained, or reported with its cause."""

import math
from pathlib import Path

import pytest
import torch
from support.planned import next_batch, same_weights, weights
from support.runs import EVERY_TRAINER, all_weights, exit_status

from nnunet_lungext import compat
from nnunet_lungext.planning.configure import configure
from nnunet_lungext.trainers import nnUNetTrainerLungSupervised as Supervised

pytestmark = pytest.mark.usefixtures("without_plots")


def floats(module):
    return {name: value for name, value in weights(module).items() if value.is_floating_point()}


@pytest.mark.parametrize("trainer_class", EVERY_TRAINER)
def test_a_non_finite_step_is_skipped_and_reaches_no_network(planned, trainer_class):
    configure(900, "normed", base="tiny2d", settings={"norm": "batch", "epochs": 20})
    trainer = planned.started(trainer_class, "normed", precision="fp32")
    trainer.train_step(next_batch(trainer))
    # RCTE's generators are learning by now.
    before, batch = floats(trainer.student), next_batch(trainer)
    for patches in batch.values():
        for name in {"data", "anchor"} & patches.keys():
            patches[name][:, 0, 5, 5] = math.nan
    trainer.train_step(batch)
    assert same_weights(floats(trainer.student), before)
    assert [name for name, value in all_weights(trainer).items() if value.isnan().any()] == []

    trainer.train_step(next_batch(trainer))
    trainer.train_step(next_batch(trainer))
    assert trainer.curves.state_dict()["skipped student steps"] == [0, 1, 0, 0]
    assert not same_weights(floats(trainer.student), before)


def test_a_run_of_non_finite_steps_stops_training_and_names_the_loss(planned):
    trainer = planned.trainer(Supervised, "tiny2d", iterations_per_epoch=100)
    trainer.initialize()
    trainer.student.decoder.seg_layers[-1].bias.data.fill_(math.nan)
    message = exit_status(trainer)
    assert "last 25 steps had no finite gradient. The scans are sound" in message
    assert "the supervised loss" in message
    assert list(Path(trainer.output_folder).glob("checkpoint_*")) == []


def test_non_finite_scans_are_named(planned):
    trainer = planned.trainer(Supervised, "tiny2d", epochs=1)
    trainer.initialize()
    for case in ("a1", "a2"):
        stem = Path(trainer.preprocessed_dataset_folder, case)
        (data, mask), properties = compat.open_case(stem), compat.read_properties(stem)
        data, mask = data[:] * math.nan, mask[:]
        for path in Path(trainer.preprocessed_dataset_folder).glob(f"{case}*"):
            path.unlink()
        trainer.dataset_class.save_case(data, mask, properties, f"{trainer.preprocessed_dataset_folder}/{case}")
    with pytest.raises(SystemExit, match=r"last 2 steps .* Patches of a[12](, a2)? hold NaN"):
        trainer.run_training()


@pytest.mark.parametrize(("background_bias", "warnings"), [(1e3, 2), (-1e3, 0)])
def test_a_model_that_predicts_only_background_is_reported(planned, background_bias, warnings):
    trainer = planned.trainer(Supervised, "tiny2d", epochs=2)
    trainer.initialize()
    trainer.student.decoder.seg_layers[-1].bias.data[0] = background_bias
    trainer.run_training()
    assert Path(trainer.log_file).read_text().count("has predicted only background") == warnings


def test_run_training_names_a_case_that_a_thread_cannot_read(planned, monkeypatch):
    monkeypatch.setenv("nnUNet_n_proc_DA", "1")
    trainer = planned.trainer(Supervised, "tiny2d")
    trainer.initialize()
    for case in ("a1", "a2"):
        Path(trainer.preprocessed_dataset_folder, f"{case}.b2nd").unlink()
    with pytest.raises(SystemExit, match=r"Could not read the preprocessed case a[12]: FileNotFoundError"):
        trainer.run_training()


@pytest.mark.parametrize(
    ("settings", "processes", "message"),
    [({}, 3, "3 processes cannot share a batch of 2"), ({"unlabelled_batch_size": 1}, 2, "unlabelled_batch_size=2")],
)
def test_more_ranks_than_samples_are_refused(planned, monkeypatch, settings, processes, message):
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", str(processes))
    with pytest.raises(SystemExit, match=message):
        planned.trainer(Supervised, **settings)
    assert not torch.distributed.is_initialized()


def test_a_rank_that_torch_spawned_is_refused_without_a_traceback(planned, capfd):
    with pytest.raises(torch.multiprocessing.ProcessExitedException):
        torch.multiprocessing.start_processes(lambda rank: planned.trainer(Supervised, epochs=0), start_method="fork")
    assert capfd.readouterr().err.startswith("lungext: The setting 'epochs' cannot be 0")
