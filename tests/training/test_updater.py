import math

import pytest
import torch

from nnunet_lungext.training.optimisation import STUDENT, LossGroup, Updater, clip_gradients
from nnunet_lungext.training.ranks import Ranks

ALONE = Ranks(torch.device("cpu"))


def test_under_fp16_an_overflow_lowers_only_its_own_networks_loss_scale():
    updater = Updater(ALONE, fp16=True)
    student, critic = (torch.ones(1, requires_grad=True) for _ in range(2))
    for name, parameter in ((STUDENT, student), ("critic", critic)):
        updater.optimizers[name] = torch.optim.SGD([parameter], 0.1, fused=True)

    # Scaled by 2^16, this gradient fits fp16 only after two halvings. The student's would vanish unscaled.
    skips = []
    for _ in range(3):
        updater.backward(LossGroup({"small": 2**-28 * student.half().float().sum()}))
        updater.backward(LossGroup({"large": 2 * critic.half().float().sum()}, trains=("critic",)))
        assert student.grad.item() == 2**-12
        skips.append({name: bool(skipped) for name, skipped in updater.step().items()})

    assert skips == [{STUDENT: False, "critic": skipped} for skipped in (True, True, False)]
    assert critic.item() == pytest.approx(0.8)

    for fp16, expected in ((True, {STUDENT: 16, "critic": 14}), (False, {})):
        resumed = Updater(ALONE, fp16=fp16)
        resumed.load_state_dict(updater.state_dict())
        assert {name: math.log2(scaler["scale"]) for name, scaler in resumed.state_dict().items()} == expected


@pytest.mark.parametrize(("spoil", "scale"), [(lambda x: x * math.nan, 2**16), (lambda x: (x - x.detach()).sqrt(), 1)])
def test_scattered_bad_steps_never_drive_the_loss_scale_to_zero(spoil, scale):
    """The first has no finite loss, and the second no finite gradient."""
    updater, weight = Updater(ALONE, fp16=True), torch.zeros(1, requires_grad=True)
    updater.optimizers[STUDENT] = torch.optim.SGD([weight], 1, fused=True)
    for step in range(400):
        updater.backward(LossGroup({"loss": (spoil(weight) if step % 2 else weight / 4).half().float().sum() / 2}))
        updater.step()
    assert (weight.item(), updater.state_dict()[STUDENT]["scale"]) == (-200 / 8, scale)


@pytest.mark.parametrize(("scale", "expected"), [(1, [3, 4]), (10, [7.2, 9.6])])
def test_clip_gradients_limits_the_joint_norm_to_12(scale, expected):
    first, second, unused = (torch.nn.Parameter(torch.zeros(1)) for _ in range(3))
    first.grad, second.grad = torch.tensor([3.0 * scale]), torch.tensor([4.0 * scale])
    assert clip_gradients([first, second, unused]).item() == 5 * scale
    assert [first.grad.item(), second.grad.item()] == pytest.approx(expected)
