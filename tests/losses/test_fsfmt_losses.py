import math

import pytest
import torch

from nnunet_lungext.losses.adversarial import critic_loss, fooling_loss
from nnunet_lungext.losses.consistency import multiscale_consistency, with_clipped_noise
from nnunet_lungext.losses.pooled_scales import PooledScalesLoss


def test_adversarial_losses():
    zero, three_to_one = torch.zeros(2), torch.tensor([math.log(3)])
    assert critic_loss(zero, zero).item() == pytest.approx(2 * math.log(2))
    assert critic_loss(three_to_one, zero).item() == pytest.approx(-math.log(0.75) + math.log(2))
    assert critic_loss(zero, three_to_one).item() == pytest.approx(math.log(2) - math.log(0.25))
    assert fooling_loss(three_to_one).item() == pytest.approx(-math.log(0.75))


@pytest.mark.parametrize(("regions", "squared_error"), [(False, 0.25**2), (True, 0.25**2 / 2)])
def test_consistency_is_a_weighted_mse_of_probabilities_that_skips_unweighted_scales(regions, squared_error):
    student = torch.tensor([0, math.log(3)]).view(1, 2, 1, 1)
    even, never_read, half = (torch.full_like(student, value) for value in (0, math.nan, 0.5))
    loss = multiscale_consistency([student, even, never_read], [half] * 3, [2 / 3, 1 / 3, 0], regions=regions)
    assert loss.item() == pytest.approx(2 / 3 * squared_error)


def test_noise_is_clipped_at_twice_its_deviation():
    torch.manual_seed(0)
    noise = with_clipped_noise(torch.ones(100_000), 0.1) - 1
    assert noise.abs().max().item() == pytest.approx(0.2, abs=1e-6)
    # The deviation of a unit normal that is clipped at 2.
    assert noise.std().item() == pytest.approx(0.0959, abs=1e-3)


def test_pooled_scales_keep_a_single_voxel_at_every_scale():
    target = torch.zeros(1, 1, 4, 4, dtype=torch.int16)
    target[0, 0, 0, 0] = 1
    logits = [torch.zeros(1, 2, size, size) for size in (4, 2, 1, 1)]
    loss = PooledScalesLoss(lambda _, pooled: pooled.float().mean(), 3)
    assert loss(logits, [target]).item() == pytest.approx((1 / 16 + 1 / 4 + 1) / 3)
