import math
from functools import partial
from typing import get_args

import pytest
import torch
from nnunetv2.training.loss.compound_losses import DC_and_BCE_loss, DC_and_CE_loss
from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from support.planned import DEVICE, LABELS
from torch.nn import functional

from nnunet_lungext.losses import segmentation
from nnunet_lungext.losses.pairing import Pair
from nnunet_lungext.settings import Settings
from nnunet_lungext.settings.common import LossName
from nnunet_lungext.training.supervised_loss import loss_of_pair, supervised_loss

every_loss = pytest.mark.parametrize("name", get_args(LossName))


def label_manager(kind):
    return LabelManager(LABELS[kind]["labels"], LABELS[kind].get("regions_class_order"))


def loss_module(name, labels, batch_dice=True):
    dice = {"batch_dice": batch_dice, "do_bg": labels.has_regions, "smooth": 1e-5, "ddp": False}
    if labels.has_regions:
        stock = DC_and_BCE_loss({}, dice, use_ignore_label=labels.has_ignore_label)
    else:
        stock = DC_and_CE_loss(dice, {}, ignore_label=labels.ignore_label, dice_class=MemoryEfficientSoftDiceLoss)
    return supervised_loss(Settings(loss=name), stock, labels)


def sample(labels):
    """Logits, nnU-Net's target, and the same target as foreground maps with a mask."""
    torch.manual_seed(0)
    logits = 2 * torch.randn(2, labels.num_segmentation_heads, 3, 4, 5, device=DEVICE)
    mask = torch.randint(4, (2, 1, 3, 4, 5), dtype=torch.int16, device=DEVICE)
    parts = labels.foreground_regions if labels.has_regions else labels.foreground_labels
    maps = torch.cat([torch.isin(mask, torch.tensor(part, device=DEVICE)) for part in parts], 1)
    valid = mask != 3 if labels.has_ignore_label else None
    regions = maps if valid is None else torch.cat([maps, ~valid], 1)
    return logits.requires_grad_(), regions if labels.has_regions else mask, maps.float(), valid


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (partial(segmentation.damped_squared_dice, usual_shares=torch.tensor([0.72])), 0.04 / 2),
        (segmentation.generalised_cross_entropy, 0.206589),
        (segmentation.reverse_cross_entropy, 0.2),
        (partial(segmentation.noise_aware_consistency, usual_shares=torch.tensor([0.72])), 0.426589),
        (segmentation.cross_entropy, 0.223144),
        (segmentation.mean_absolute_error, 0.4),
        (segmentation.noise_robust_dice, 0.2**1.5 / 1.8),
        (segmentation.joint, 0.147286),
        (segmentation.focal, 0.0089257),
        (segmentation.focal_dice, 0.0089257 + 0.2 / 2.8),
    ],
)
@pytest.mark.parametrize("regions", [False, True])
def test_one_foreground_voxel_predicted_at_0_8(loss, expected, regions):
    logits = torch.tensor([4.0] if regions else [0.2, 0.8]).log().view(1, -1, 1, 1)
    one = torch.ones(1, 1, 1, 1)
    for pair in (Pair.with_labels(logits, one, regions=regions), Pair.with_maps(logits, one, regions=regions)):
        assert loss(pair).item() == pytest.approx(expected, abs=1e-6)


def test_the_noise_aware_loss_is_nnunets_dice_and_the_bounded_terms():
    logits = torch.tensor([0.2, 0.8]).log().view(1, 2, 1, 1)
    loss = loss_module("noise_aware", label_manager("classes"))(logits, torch.ones(1, 1, 1, 1))
    assert loss.item() == pytest.approx(0.2 / 1.8 + 0.7 * 0.215839 + 0.1 * 0.2, abs=1e-5)


def test_a_wrong_label_costs_the_noise_aware_loss_no_more_than_its_bound():
    logits = torch.tensor([100.0, -100.0]).view(1, 2, 1, 1)
    loss = loss_module("noise_aware", label_manager("classes"))(logits, torch.ones(1, 1, 1, 1))
    assert loss.item() == pytest.approx(1 + 0.7 / 0.3 + 0.1, abs=1e-4)


def test_one_voxel_with_a_soft_target():
    logits = torch.tensor([0.2, 0.8]).log().view(1, 2, 1, 1)
    pair = Pair.with_maps(logits, torch.full((1, 1, 1, 1), 0.9), regions=False)
    gce = (0.1 * (1 - 0.2**0.7) + 0.9 * (1 - 0.8**0.7)) / 0.7
    rce = -(0.2 * math.log(0.1) + 0.8 * math.log(0.9)) / math.log(1e4)
    loss = segmentation.noise_aware_consistency(pair, torch.tensor([0.1]))
    assert loss.item() == pytest.approx(0.01 / 1.5 + gce + rce)
    assert segmentation.mean_squared_error(pair).item() == pytest.approx(0.01, abs=1e-7)


def test_generalised_cross_entropy_tends_to_torchs_cross_entropy():
    logits, target, _, _ = sample(label_manager("ignore"))
    pair = Pair.with_labels(logits, target, regions=False, ignore_label=3)
    expected = functional.cross_entropy(logits, target[:, 0].long(), ignore_index=3)
    torch.testing.assert_close(segmentation.cross_entropy(pair), expected)
    torch.testing.assert_close(segmentation.generalised_cross_entropy(pair, q=1e-7), expected)


@every_loss
@pytest.mark.parametrize(("kind", "batch_dice"), [("classes", False), ("ignore", True), ("regions", False)])
def test_labels_and_their_maps_give_the_same_loss_and_gradient(name, kind, batch_dice):
    labels = label_manager(kind)
    logits, target, maps, valid = sample(labels)
    hard = loss_module(name, labels, batch_dice)(logits, target)
    pair = Pair.with_maps(logits, maps, valid, regions=labels.has_regions)
    soft = loss_of_pair(Settings(loss=name), pair, batch_dice=batch_dice)
    torch.testing.assert_close(hard, soft)
    torch.testing.assert_close(torch.autograd.grad(hard, logits), torch.autograd.grad(soft, logits))


def test_each_region_is_a_problem_of_two_classes():
    logits, target, _, valid = sample(label_manager("regions_ignore"))
    alone = [
        loss_module("noise_aware", label_manager("ignore"))(
            torch.stack([0 * one, one], 1), torch.where(valid, mask[:, None], 3)
        )
        for one, mask in zip(logits.unbind(1), target.unbind(1), strict=False)
    ]
    together = loss_module("noise_aware", label_manager("regions_ignore"))(logits, target)
    torch.testing.assert_close(together, sum(alone) / 2)


@every_loss
@pytest.mark.parametrize("kind", ["ignore", "regions_ignore"])
def test_ignored_voxels_get_no_gradient_and_extreme_logits_a_finite_one(name, kind):
    labels = label_manager(kind)
    logits, target, _, valid = sample(labels)
    loss = loss_module(name, labels)
    (gradient,) = torch.autograd.grad(loss(logits, target), logits)
    assert torch.equal(gradient.abs().sum(1, keepdim=True) > 0, valid)

    extreme = (100 * logits.detach().sign()).requires_grad_()
    all_ignored = torch.ones_like(target) if labels.has_regions else torch.full_like(target, 3)
    for truth in (target, all_ignored):
        value = loss(extreme, truth)
        assert value.isfinite()
        assert torch.autograd.grad(value, extreme)[0].isfinite().all()


@every_loss
def test_an_untrained_network_is_pushed_the_right_way_on_a_small_lesion(name):
    target = torch.zeros(1, 1, 32, 32, dtype=torch.int16)
    target[..., :2, :2] = 1
    logits = torch.zeros(1, 2, 32, 32, requires_grad=True)
    loss_module(name, LabelManager({"background": 0, "lesion": 1}, None))(logits, target).backward()
    assert torch.equal(logits.grad[:, 1:] < 0, target == 1)


@pytest.mark.parametrize("regions", [False, True])
def test_the_damped_dice_gives_each_class_its_own_usual_share(regions):
    logits = torch.zeros(1, 2, 10) if regions else torch.tensor([0.5, 0.25, 0.25]).log()[None, :, None].expand(1, 3, 10)
    maps, p = torch.zeros(1, 2, 10), 0.5 if regions else 0.25
    maps[0, 0, :2] = 1
    loss = segmentation.damped_dice(Pair.with_maps(logits, maps, regions=regions), torch.tensor([0.1, 0.3]))
    first, second = (2 * (1 - p) + 8 * p) / (10 * p + 2 + 0.5), 10 * p / (10 * p + 1.5)
    assert loss.item() == pytest.approx((first + second) / 2, rel=1e-5)


def test_a_class_that_no_label_has_shown_is_damped_too():
    pair = Pair.with_maps(torch.full((1, 1, 9), 0.001).logit(), torch.full((1, 1, 9), 0.002), regions=True)
    assert segmentation.damped_squared_dice(pair, torch.zeros(1)).item() == pytest.approx(1 / 55, rel=1e-3)


@pytest.mark.parametrize("loss", [segmentation.damped_dice, segmentation.damped_squared_dice])
def test_the_damped_dice_fights_a_false_speck_as_hard_as_it_keeps_a_true_one(loss):
    logits = torch.full((1, 1, 1000), -20.0)
    logits[..., 0] = 0
    slopes = []
    for taught in (0, 1):
        maps = torch.zeros_like(logits)
        maps[..., 0] = taught
        pair = Pair.with_maps(logits.requires_grad_(), maps, regions=True)
        slopes += [torch.autograd.grad(loss(pair, torch.tensor([0.05])), logits)[0][0, 0, 0].item()]
    assert slopes == pytest.approx([0.25 / 25, -0.25 / 25], rel=0.05)
