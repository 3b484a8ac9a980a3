"""Each trainer's step as it is compiled on a GPU. On a CPU, the same graphs run without generated kernels."""

import functools

import pytest
import torch
from support.operation_counts import count_eager_operations
from support.planned import DEVICE, load_current_batch
from support.runs import EVERY_TRAINER
from torch._dynamo.utils import counters

from nnunet_lungext.planning.configure import configure
from nnunet_lungext.trainers.base import LungextTrainer

# The forward graphs of one run: networks, then losses.
GRAPH_COUNTS = {
    "nnUNetTrainerLungSupervised": 1 + 1,
    "nnUNetTrainerLMSA": 1 + 1,
    "nnUNetTrainerLungSemi": 2 + 2,
    "nnUNetTrainerConnectedUNet": 3 + 2,
    "nnUNetTrainerFSFMT": 5 + 2,
    "nnUNetTrainerRCTE": 9 + 7,
}


@pytest.mark.parametrize("trainer_class", EVERY_TRAINER)
def test_train_step_has_no_graph_break_or_recompile_and_few_eager_operations(planned, monkeypatch, trainer_class):
    torch._dynamo.reset()
    counters.clear()
    monkeypatch.setattr(LungextTrainer, "_do_i_compile", lambda self: True)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    configure(900, "cube", base="tiny", settings={"patch_size": [16, 16, 16]})
    trainer = planned.started(trainer_class, "cube", epochs=100, precision="fp32", fsfmt_tadc_layers=1)

    def run_step():
        trainer.train_step(load_current_batch(trainer))

    # Before, while and after RCTE's generators learn.
    for trainer.step in (0, 10, 100):
        run_step()
    assert not counters["graph_break"]
    assert 0 < counters["stats"]["unique_graphs"] <= GRAPH_COUNTS[trainer_class.__name__]

    torch.cuda.set_sync_debug_mode("error") if DEVICE.type == "cuda" else None
    try:
        with torch._dynamo.config.patch(error_on_recompile=True):
            for trainer.step in (1, 2, 11, 12, 50, 60, 70, 150):
                run_step()
    finally:
        torch.cuda.set_sync_debug_mode("default") if DEVICE.type == "cuda" else None
    assert 50 < count_eager_operations(run_step) <= 1000
