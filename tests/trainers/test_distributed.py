"""Two gloo ranks under torchrun. tests/support/two_ranks.py is what they run."""

import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss
from support.planned import Planned, next_batch, same_weights, weights
from support.runs import EVERY_TRAINER, needs_determinism
from support.torchrun import ENVIRONMENT, TWO_RANKS
from support.two_ranks import LOSSES, VERDICTS, create_dice_inputs

from nnunet_lungext.losses.adversarial import critic_loss
from nnunet_lungext.planning.configure import configure
from nnunet_lungext.trainers import nnUNetTrainerLungSupervised as Supervised
from nnunet_lungext.training.ranks import Ranks

pytestmark = needs_determinism


@pytest.fixture(scope="module")
def run(planned_once, tmp_path_factory):
    """What the two ranks found, and what a single process makes of the batch that they shared."""
    planned = Planned(tmp_path_factory.mktemp("ranks"))
    shutil.copytree(planned_once, planned.root, dirs_exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        for variable in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"):
            patch.setenv(variable, str(planned.root / variable))
        patch.setenv("nnUNet_n_proc_DA", "0")
        configure(900, "normed", base="tiny2d", settings={"norm": "batch"})
        configure(900, "uneven", base="tiny2d", settings={"batch_size": 3})
        alone = {}
        for loss in LOSSES:
            trainer = planned.started(Supervised, "tiny2d", loss=loss, precision="fp32")
            assert trainer.configuration_manager.batch_dice
            start, batch = weights(trainer.student), next_batch(trainer)
            trainer.train_step(batch)
            alone[loss] = weights(trainer.student)
        torch.save(batch, planned.root / "batch.pth")
        torch.save({"network_weights": start}, planned.root / "pretrained.pth")
        search = os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])])
        result = subprocess.run(
            [*TWO_RANKS, "-m", "support.two_ranks", planned.root],
            env=os.environ | ENVIRONMENT | {"PYTHONPATH": search, "nnUNet_def_n_proc": "1"},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            timeout=900,
            text=True,
        )
    assert result.returncode == 0, result.stderr[-6000:]
    ranks = [torch.load(planned.root / f"rank {rank}.pth", weights_only=False) for rank in (0, 1)]
    return SimpleNamespace(start=start, alone=alone, of=lambda name: [each[name] for each in ranks])


@pytest.mark.parametrize("trainer_class", EVERY_TRAINER)
def test_ranks_train_on_different_patches_and_end_with_equal_networks(run, trainer_class):
    first, second = run.of(trainer_class.__name__)
    for name, patches in first["patches"].items():
        mixed_in = (trainer_class.__name__, name) == ("nnUNetTrainerLungSemi", "unlabelled")
        assert len(patches) == len(second["patches"][name]) == 1 + mixed_in
        assert not torch.equal(patches, second["patches"][name])
    # Batch norm never reads its count of batches, and one of RCTE's ranks may have had no patch to change.
    names = [name for name in first["after"] if not name.endswith("num_batches_tracked")]
    assert [name for name in names if not torch.equal(first["after"][name], second["after"][name])] == []
    assert not same_weights(first["before"], second["before"])
    moved = {name.partition(".")[0] for name in names if not torch.equal(first["before"][name], first["after"][name])}
    assert moved >= {name.partition(".")[0] for name in names} & {"student", "teacher", "discriminator"}
    torch.testing.assert_close(first["curves"], second["curves"], equal_nan=True)


@pytest.mark.parametrize("loss", LOSSES)
def test_two_ranks_take_the_step_of_one_process_on_the_whole_batch(run, loss):
    together, alone = (
        torch.cat([(each[name] - run.start[name]).flatten() for name in run.start])
        for each in (run.of(loss)[0], run.alone[loss])
    )
    assert (together - alone).norm() < 0.01 * alone.norm()


def test_batch_dice_over_unequal_shares_equals_that_of_one_process(run):
    logits, target, mask = create_dice_inputs()
    dice = MemoryEfficientSoftDiceLoss(torch.nn.Softmax(1), batch_dice=True, do_bg=False, smooth=1e-5, ddp=False)
    expected = dice(logits.requires_grad_(), target, mask)
    expected.backward()
    losses, gradients = zip(*run.of("uneven"), strict=True)
    torch.testing.assert_close(losses, (expected, expected))
    torch.testing.assert_close(torch.cat(gradients), logits.grad)


def test_run_training_stops_all_ranks_on_one_ranks_sigusr1_and_they_later_share_the_validation(run):
    assert run.of("sigusr1") == [(0, 2, 3, ["a0"])] * 2


def test_a_non_finite_patch_on_one_rank_makes_both_skip(run):
    assert [same_weights(each, run.start) for each in run.of("spoiled")] == [True, True]


def test_sigterm_to_one_rank_stops_both_and_they_resume_exactly(run):
    for each in run.of("stopped"):
        assert (each["status"], each["step"]) == (143, 3)
        torch.testing.assert_close(*each["ends"], rtol=0, atol=0, equal_nan=True)


def test_every_rank_gets_the_refusal(run):
    assert ["Add --c" in each["refusal"] for each in run.of("stopped")] == [True, True]
    assert ["do not share one nnUNet_results" in each for each in run.of("separate")] == [True, True]


def test_pretrained_weights_load_under_torchrun(run):
    first, second = run.of("pretrained")
    assert same_weights(first, second)
    assert all(torch.equal(first[name], value) for name, value in run.start.items() if "seg_layers" not in name)


def test_the_discriminator_weighs_real_and_fake_alike_though_one_rank_has_no_real_patch(run):
    whole = critic_loss(torch.tensor(VERDICTS["real"]), torch.tensor(VERDICTS["fake"]))
    assert sum(run.of("discriminator")) / 2 == pytest.approx(whole.item())


def test_a_network_that_only_one_rank_trained_moves_on_both(run):
    assert run.of("partly") == [{"student": -1.5, "critic": -2, "unused": 0}] * 2


def test_a_rank_on_a_second_machine_takes_its_local_gpu_and_its_share(monkeypatch):
    shares = []
    for rank in range(4):
        for name, value in {"RANK": rank, "LOCAL_RANK": rank % 2, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 2}.items():
            monkeypatch.setenv(name, str(value))
        ranks = Ranks(torch.device("cuda"))
        shares.append((ranks.device.index, list(ranks.share(6))))
    assert shares == [(0, [0, 1]), (1, [2, 3]), (0, [4]), (1, [5])]


def test_under_num_gpus_an_inherited_local_rank_is_ignored(monkeypatch):
    for name, value in {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "LOCAL_WORLD_SIZE": 1}.items():
        monkeypatch.setenv(name, str(value))
    for name, value in {"is_initialized": True, "get_rank": 1, "get_world_size": 2}.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    ranks = Ranks(torch.device("cuda"))
    assert (ranks.device.index, ranks.on_this_machine) == (1, 2)
