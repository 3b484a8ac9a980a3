"""Whole trainings in the test's own process, and ways to disturb them."""

import os
import signal
from pathlib import Path

import pytest
import torch
from nnunetv2.run.run_training import maybe_load_checkpoint
from support.planned import DEVICE, weights

from nnunet_lungext import trainers
from nnunet_lungext.checkpoint_files import KEY, open_checkpoint, write_checkpoint
from nnunet_lungext.compat import CHECKPOINT_SUFFIXES

EVERY_TRAINER = [getattr(trainers, name) for name in trainers.__all__]
needs_determinism = pytest.mark.skipif(DEVICE.type != "cpu", reason="only the CPU is deterministic")


def all_weights(trainer):
    modules = {"student": trainer.student} | {
        name: part for name, part in trainer.stateful.items() if isinstance(part, torch.nn.Module)
    }
    return {f"{name}.{key}": value for name, module in modules.items() for key, value in weights(module).items()}


def checkpoint(trainer, name):
    return Path(trainer.output_folder, f"checkpoint_{name}{CHECKPOINT_SUFFIXES[0]}")


def edit_checkpoint(path, change):
    """Rewrites a checkpoint after `change` has modified our part of it."""
    content = open_checkpoint(path)
    change(content[KEY])
    write_checkpoint(path, content, content[KEY])


def continued(planned, trainer_class, configuration="tiny2d", **options):
    """A trainer as `nnUNetv2_train --c` has it just before training."""
    built = planned.trainer(lambda *arguments: arguments, configuration, **options)
    trainer = trainer_class(built[0] | {"continue_training": True}, *built[1:])
    maybe_load_checkpoint(trainer, continue_training=True, validation_only=False)
    return trainer


def during(trainer, method, action, *, step):
    """Makes `action` happen right after a call of the trainer's method that began when `step` steps were done."""
    original = getattr(trainer, method)

    def disturbed(*arguments):
        due = trainer.step == step
        result = original(*arguments)
        if due:
            action()
        return result

    setattr(trainer, method, disturbed)
    return trainer


def sigterm():
    os.kill(os.getpid(), signal.SIGTERM)


def crash():
    """Stands for a kill: nothing is saved."""
    raise ZeroDivisionError


def exit_status(trainer):
    with pytest.raises(SystemExit) as stopped:
        trainer.run_training()
    return stopped.value.code
