"""What holds for each trainer, whatever its method."""

import math
from pathlib import Path

import pytest
import torch
from support.planned import LOGIT_TOLERANCE, load_current_batch, same_weights, stock_predictor, weights
from support.runs import EVERY_TRAINER, all_weights
from torch.utils._python_dispatch import TorchDispatchMode

from nnunet_lungext.networks import fast
from nnunet_lungext.trainers import base

pytestmark = pytest.mark.parametrize("trainer_class", EVERY_TRAINER)


@pytest.mark.parametrize(
    ("configuration", "labels", "residual", "heads"),
    [
        ("tiny", "classes", True, 4),
        ("tiny", "regions_ignore", False, 2),
        ("tiny2d", "ignore", False, 3),
        ("tiny2d", "regions", True, 2),
    ],
)
def test_trains_and_stock_nnunet_predicts_the_same_logits(
    planned, trainer_class, configuration, labels, residual, heads
):
    trainer = planned.trainer(trainer_class, configuration, labels=labels, residual=residual, epochs=1)
    trainer.initialize()
    before = weights(trainer.student)
    trainer.run_training()

    assert math.isfinite(trainer.curves.history()["total loss"][0])
    assert not same_weights(before, weights(trainer.student))
    patch = torch.randn(1, 1, *trainer.configuration_manager.patch_size, device=trainer.device)
    with torch.no_grad():
        trained = trainer.student.eval()(patch)[0]
        loaded = stock_predictor(trainer).network.to(trainer.device).eval()(patch)
    assert loaded.shape == (1, heads, *patch.shape[2:])
    assert loaded.dtype == torch.float32
    torch.testing.assert_close(loaded, trained, **LOGIT_TOLERANCE)


def test_a_seed_repeats_a_run_and_another_seed_does_not(planned, trainer_class):
    def train(seed):
        trainer = planned.started(trainer_class, "tiny2d", seed=seed)
        if trainer.device.type != "cpu":
            pytest.skip("only the CPU is deterministic")
        for _ in range(3):
            trainer.train_step(next(trainer.dataloader_train))
        return all_weights(trainer)

    first = train(1)
    assert same_weights(first, train(1))
    assert not same_weights(first, train(2))


def test_a_checkpoint_restores_every_network(planned, trainer_class):
    trainer = planned.trainer(trainer_class, "tiny2d", epochs=1, seed=None)
    trainer.run_training()

    restored = planned.trainer(trainer_class, "tiny2d", epochs=1, seed=None)
    restored.load_checkpoint(str(Path(trainer.output_folder, "checkpoint_final.pth")))
    assert same_weights(all_weights(trainer), all_weights(restored))
    assert (restored.step, restored.seed) == (2, trainer.seed)


class HostReads(TorchDispatchMode):
    """Collects the operations that would make the host wait for a GPU."""

    WAITING = ("aten._local_scalar_dense", "aten.nonzero", "aten.masked_select", "aten.equal", "aten._unique2")

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = str(operation.overloadpacket)
        by_mask = name.startswith("aten.index") and isinstance(args[1], list | tuple)
        by_mask = by_mask and any(index is not None and index.dtype == torch.bool for index in args[1])
        if name in self.WAITING or by_mask:
            self.seen.append(name)
        return operation(*args, **(kwargs or {}))


def test_a_step_never_waits_for_the_device(planned, trainer_class):
    trainer = planned.started(trainer_class, "tiny2d", labels="ignore", epochs=50)
    with HostReads() as reads:
        # At the start, while RCTE's generators learn, and past every warm-up.
        for step in (0, 5, 80):
            trainer.step = step
            loss = trainer.train_step(load_current_batch(trainer))["loss"]
        assert reads.seen == []
        loss.item()
    assert reads.seen == ["aten._local_scalar_dense"]


def test_the_network_compiles_whole_and_gives_the_same_logits(planned, trainer_class):
    trainer = planned.trainer(trainer_class, "tiny2d", precision="fp32")
    trainer.initialize()
    patches = torch.randn(2, 1, 24, 32, device=trainer.device)
    torch._dynamo.reset()
    compiled = torch.compile(trainer.student, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(patches), trainer.student(patches), atol=1e-3, rtol=1e-3)


def test_fp16_with_loss_scaling_follows_the_fp32_step(planned, trainer_class, monkeypatch):
    """CUDA's default precision, which the CPU can also compute, if slowly."""

    def first_update():
        trainer = planned.started(trainer_class, "tiny2d", precision="fp32")
        trainer.step = 2
        before, batch = weights(trainer.student), load_current_batch(trainer)
        for _ in range(12):
            trainer.step = 2
            trainer.train_step(batch)
            if not trainer.updater.skipped_in_a_row:
                break
        return torch.cat([(value - before[name]).flatten() for name, value in weights(trainer.student).items()])

    exact = first_update()
    for module in (fast, base):
        monkeypatch.setattr(module, "compute_dtype", lambda precision, device_type: torch.float16)
    assert 0 < (first_update() - exact).norm() < 0.2 * exact.norm()
