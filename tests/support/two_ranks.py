"""What each of two ranks does for tests/trainers/test_distributed.py. Starting them is slow, so they do it all at once.

The first trainer joins torchrun's group. The later ones find a group there already, as under -num_gpus.
"""

import functools
import math
import os
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import torch
from nnunetv2.run.run_training import maybe_load_checkpoint
from nnunetv2.training.logging.nnunet_logger import MetaLogger
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from support.planned import Planned, weights
from support.runs import EVERY_TRAINER, all_weights, continued, during, exit_status, sigterm
from torch.utils._pytree import tree_map_only

from nnunet_lungext import compat
from nnunet_lungext.files import read_json
from nnunet_lungext.trainers import nnUNetTrainerFSFMT as FSFMT
from nnunet_lungext.trainers import nnUNetTrainerLungSupervised as Supervised
from nnunet_lungext.training.curves import Curves
from nnunet_lungext.training.optimisation import STUDENT, LossGroup, Updater

LOSSES = ("dice_ce", "joint", "noise_aware", "noise_robust_dice")
VERDICTS = {"real": [0.3], "fake": [-1.0, 2.0]}


def allow_cpu_process_group():
    """nnU-Net 2.9's constructor rejects a CPU device within a process group, so it is not shown the group."""
    constructor = nnUNetTrainer.__init__

    def construct(*arguments):
        with mock.patch("torch.distributed.is_initialized", return_value=False):
            constructor(*arguments)

    nnUNetTrainer.__init__ = construct


def forget(trainer):
    trainer.ranks.on_first(lambda: shutil.rmtree(trainer.output_folder_base))


def pretrained(planned):
    trainer = planned.trainer(Supervised, "tiny2d", seed=None)
    maybe_load_checkpoint(trainer, False, False, str(planned.root / "pretrained.pth"))
    trainer.on_train_start()
    forget(trainer)
    return weights(trainer.student)


def whole_run(planned, trainer_class):
    """Unseeded, so that the ranks start with different weights. RCTE's generators learn in two of these steps."""
    trainer = planned.trainer(trainer_class, "normed", seed=None, iterations_per_epoch=11)
    trainer.initialize()
    before, patches, step = all_weights(trainer), [], trainer.train_step
    trainer.train_step = lambda batch: patches.append(batch) or step(batch)
    trainer.run_training()
    first = {name: stream["data"] for name, stream in patches[0].items()}
    return {"before": before, "after": all_weights(trainer), "curves": trainer.curves.history(), "patches": first}


def one_step(planned, rank, loss, *, spoiled=False):
    trainer = planned.started(Supervised, "tiny2d", loss=loss, precision="fp32")
    batch = torch.load(planned.root / "batch.pth", weights_only=False)
    batch = tree_map_only(torch.Tensor, lambda tensor: tensor[rank : rank + 1], batch)
    if spoiled and rank == 1:
        batch["labelled"]["data"].fill_(math.nan)
    trainer.train_step(batch)
    forget(trainer)
    return weights(trainer.student)


def compute_uneven_batch_dice(planned, rank):
    """Rank 0 has two of the three samples. Returns the Dice loss, and the gradient that the ranks' mean gives."""
    trainer = planned.started(Supervised, "uneven", labels="ignore")
    logits, target, mask = (tensor[trainer.ranks.share(3)] for tensor in create_dice_inputs())
    # As on a GPU, where nnU-Net compiles a part of the loss and we compile all of it.
    with (
        mock.patch.object(trainer, "_do_i_compile", lambda: True),
        mock.patch.object(torch, "compile", functools.partial(torch.compile, backend="aot_eager")),
    ):
        stock = trainer._build_loss().loss.dice
        compute_dice = trainer.compile(lambda: stock.dc(logits, target, loss_mask=mask))
    logits.requires_grad_()
    loss = compute_dice()
    loss.backward()
    trainer.train_step(next(trainer.dataloader_train))
    forget(trainer)
    return loss.detach(), logits.grad / 2


def create_dice_inputs():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(3, 3, 4, 5, generator=generator)
    return (
        logits,
        torch.randint(3, (3, 1, 4, 5), generator=generator),
        torch.rand(3, 1, 4, 5, generator=generator) > 0.2,
    )


def stop_on_sigusr1_and_validate(planned, rank):
    trainer = planned.trainer(Supervised, "tiny2d", fold="all")
    status = exit_status(during(trainer, "train_step", lambda: rank and signal.raise_signal(signal.SIGUSR1), step=0))
    resumed = continued(planned, Supervised, fold="all")
    resumed.run_training()
    resumed.perform_actual_validation()
    summary = resumed.ranks.on_first(lambda: read_json(resumed.results.fold / "validation" / "summary.json"))
    split = planned.trainer(Supervised, "tiny2d")
    validation_cases = split.do_split()[1]
    forget(resumed)
    return status, trainer.step, len(summary["metric_per_case"]), validation_cases


def stopped_on_one_rank(planned, rank):
    unbroken = planned.trainer(FSFMT, "tiny2d")
    unbroken.run_training()
    refusal = exit_status(planned.trainer(FSFMT, "tiny2d"))
    forget(unbroken)
    stopped = during(planned.trainer(FSFMT, "tiny2d"), "train_step", sigterm if rank else lambda: None, step=2)
    status = exit_status(stopped)
    resumed = continued(planned, FSFMT)
    resumed.run_training()
    forget(resumed)
    ends = [(all_weights(each), each.curves.history()) for each in (unbroken, resumed)]
    return {"status": status, "step": stopped.step, "refusal": refusal, "ends": ends}


def discriminator_loss(planned, rank):
    trainer = planned.started(FSFMT, "tiny2d")
    verdicts = torch.tensor([*VERDICTS["real"][: trainer.unforced_here], VERDICTS["fake"][rank]])
    trainer.discriminator.forward = lambda *inputs: verdicts
    maps = torch.rand(len(verdicts), 4, 2, 2)
    return trainer._discriminator_loss(maps, maps, labelled=trainer.unforced_here).terms["discriminator"].item()


def gradient_on_one_rank(ranks):
    updater = Updater(ranks, fp16=True)
    values = {name: torch.zeros(1, requires_grad=True) for name in (STUDENT, "critic", "unused")}
    updater.optimizers = {name: torch.optim.SGD([value], 1, fused=True) for name, value in values.items()}
    updater.backward(LossGroup({"loss": (1 + ranks.rank) * values[STUDENT].sum()}))
    if ranks.rank == 1:
        updater.backward(LossGroup({"loss": 4 * values["critic"].sum()}, trains=("critic",)))
    updater.step()
    return {name: value.item() for name, value in values.items()}


def separate_folders(planned, rank):
    os.environ["nnUNet_results"] = str(planned.root / f"results of rank {rank}")
    return exit_status(planned.trainer(Supervised, "tiny2d"))


if __name__ == "__main__":
    MetaLogger.plot_progress_png = Curves.plot = lambda self, where: None
    if compat.IS_NNUNET_2_9:
        allow_cpu_process_group()
    planned, rank = Planned(Path(sys.argv[1])), int(os.environ["RANK"])
    results = {"pretrained": pretrained(planned)}
    results |= {each.__name__: whole_run(planned, each) for each in EVERY_TRAINER}
    results |= {loss: one_step(planned, rank, loss) for loss in LOSSES}
    results["spoiled"] = one_step(planned, rank, "dice_ce", spoiled=True)
    results["stopped"] = stopped_on_one_rank(planned, rank)
    results["uneven"] = compute_uneven_batch_dice(planned, rank)
    results["sigusr1"] = stop_on_sigusr1_and_validate(planned, rank)
    results["discriminator"] = discriminator_loss(planned, rank)
    results["partly"] = gradient_on_one_rank(planned.started(Supervised, "tiny2d").ranks)
    results["separate"] = separate_folders(planned, rank)
    torch.save(results, planned.root / f"rank {rank}.pth")
