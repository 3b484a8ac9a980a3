import json
from pathlib import Path

import pytest
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from PIL import Image
from support.planned import next_batch, stock_predictor, weights

from nnunet_lungext.planning.configure import configure
from nnunet_lungext.trainers import nnUNetTrainerFSFMT as FSFMT
from nnunet_lungext.trainers import nnUNetTrainerLungSupervised as Supervised


@pytest.mark.parametrize("labels", ["classes", "ignore", "regions_ignore"])
def test_the_supervised_trainer_takes_the_same_steps_as_stock_nnunet(planned, labels):
    ours = planned.started(Supervised, labels=labels, precision="fp32")
    stock = planned.trainer(nnUNetTrainer, labels=labels)
    stock.initialize()
    start = weights(ours.student)
    stock.network.load_state_dict(start)
    for _ in range(3):
        batch = next_batch(ours)
        assert ours.train_step(batch)["loss"].item() == pytest.approx(
            stock.train_step(batch["labelled"])["loss"].item(), abs=1e-3
        )
    moved = [
        torch.cat([(weights(each)[name] - start[name]).flatten() for name in start])
        for each in (ours.student, stock.network)
    ]
    assert (moved[0] - moved[1]).norm() < 0.02 * moved[1].norm()


def test_a_patch_that_is_all_ignored_has_a_finite_loss(planned):
    trainer = planned.started(Supervised, "tiny2d", labels="ignore")
    batch = next_batch(trainer)
    for target in batch["labelled"]["target"]:
        target.fill_(3)
    assert trainer.train_step(batch)["loss"].item() == pytest.approx(-1)


def test_read_ahead_threads_deliver_the_batches_of_a_single_thread(planned, monkeypatch):
    def batches():
        trainer = planned.started(FSFMT)
        return [{name: patches["data"] for name, patches in batch.items()} for batch in trainer.dataloader_train]

    alone = batches()
    monkeypatch.setenv("nnUNet_n_proc_DA", "2")
    torch.testing.assert_close(batches(), alone)
    assert len(alone) == 4
    assert not torch.equal(alone[0]["labelled"], alone[1]["labelled"])


def test_every_term_is_logged_and_plotted_under_a_progress_bar(planned, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    trainer = planned.trainer(FSFMT, "tiny2d")
    trainer.run_training()
    history, log = trainer.curves.history(), Path(trainer.log_file).read_text()
    for term in ("supervised", "weighted consistency", "weighted adversarial", "discriminator", "total"):
        assert [f"{term} loss {mean:.4g}" in log for mean in history[f"{term} loss"]] == [True, True]
    assert trainer.logger.get_value("train_losses", None) == history["total loss"]
    # Fifteen panels, three to a row.
    assert Image.open(Path(trainer.output_folder, "losses.png")).size == (1200, 5 * 280)
    bar = capsys.readouterr().err
    assert "4/4" in bar
    assert "left" in bar


def test_two_folds_predict_with_their_own_weights(planned):
    trained = [planned.trainer(Supervised, fold=fold, epochs=1, precision="fp32") for fold in (0, 1)]
    for trainer in trained:
        trainer.run_training()
    scan = torch.randn(1, 16, 24, 32)
    first, second, both = (
        stock_predictor(trained[0], folds).predict_logits_from_preprocessed_data(scan).float()
        for folds in ([0], [1], [0, 1])
    )
    middle = (slice(None), slice(6, 10), slice(8, 16), slice(12, 20))
    assert (first - second)[middle].abs().mean() > 0.1
    torch.testing.assert_close(both[middle], (first + second)[middle] / 2, atol=0.01, rtol=0.01)


def test_the_model_keeps_the_defaults_that_it_was_trained_with(planned):
    trainer = planned.started(FSFMT, "tiny2d")
    stored = json.loads(Path(trainer.output_folder_base, "plans.json").read_text())["configurations"]["tiny2d"]
    assert (stored["lungext_fsfmt_fsfm_level"], stored["lungext_fsfmt_three_inputs"]) == (0, True)


def add_configuration(planned, name, **entry):
    plans = json.loads((planned.preprocessed / "nnUNetPlans.json").read_text())
    plans["configurations"][name] = entry
    (planned.preprocessed / "nnUNetPlans.json").write_text(json.dumps(plans))


@pytest.mark.parametrize(
    ("entry", "fold", "message"),
    [
        ({"previous_stage": "3d_lowres"}, 0, "do not run the cascade"),
        ({"lungext_epoch": 3}, 0, "no setting 'epoch'. Did you mean 'epochs'"),
        ({"lungext_precision": "fp8"}, 0, "'precision' cannot be 'fp8'"),
        (
            {"data_identifier": "absent"},
            0,
            "holds 0 labelled cases .* the dataset has 3. Run `nnUNetv2_preprocess -d 900 .* -c odd`",
        ),
        ({}, 2, "no fold 2"),
    ],
)
def test_what_cannot_work_is_refused_without_a_traceback(planned, entry, fold, message):
    add_configuration(planned, "odd", inherits_from="tiny", **entry)
    with pytest.raises(SystemExit, match=message) as refusal:
        planned.trainer(FSFMT, "odd", fold=fold).run_training()
    assert refusal.value.code == f"lungext: {refusal.value}"


def test_lowres_trains_and_validates_without_a_next_stage(planned):
    configure(900, "coarse", base="tiny", settings={"spacing": [15, 12, 10], "epochs": 1})
    add_configuration(planned, "3d_lowres", inherits_from="coarse", next_stage="3d_cascade_fullres")
    trainer = planned.trainer(FSFMT, "3d_lowres")
    trainer.run_training()
    assert trainer.configuration_manager.next_stage_names is None
    assert trainer.unlabelled_pool().load_case("u0")[0].shape == (1, 16, 27, 32)
