"""The loss on labelled patches at one scale, as the setting `loss` chooses it."""

import functools
from collections.abc import Callable
from typing import Any

from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import Tensor, nn
from torch.nn import functional

from nnunet_lungext.losses import segmentation
from nnunet_lungext.losses.pairing import Pair
from nnunet_lungext.settings import Settings

_OWN_LOSSES: dict[str, Callable[[Pair], Tensor]] = {
    "ce": segmentation.cross_entropy,
    "mae": segmentation.mean_absolute_error,
    "gce": segmentation.generalised_cross_entropy,
    "noise_robust_dice": segmentation.noise_robust_dice,
    "joint": segmentation.joint,
    "focal_dice": segmentation.focal_dice,
}
# As in nnU-Net.
_DICE_SMOOTHING = 1e-5


class _OnLabels(nn.Module):
    def __init__(self, loss: Callable[[Pair], Tensor], labels: LabelManager) -> None:
        super().__init__()
        self.loss = loss
        self.regions = labels.has_regions
        self.ignore_label = labels.ignore_label

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return self.loss(Pair.with_labels(logits, target, regions=self.regions, ignore_label=self.ignore_label))


class _WithMaskedCrossEntropy(nn.Module):
    """Adds cross-entropy over the voxels that are not ignored. nnU-Net's own waits for the device to count them."""

    def __init__(self, dice: nn.Module, ignore_label: int) -> None:
        super().__init__()
        self.dice = dice
        self.ignore_label = ignore_label

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        total = functional.cross_entropy(logits, target[:, 0].long(), ignore_index=self.ignore_label, reduction="sum")
        return self.dice(logits, target) + total / (target != self.ignore_label).sum().clamp_min(1)


def supervised_loss(settings: Settings, stock: Any, labels: LabelManager) -> nn.Module:
    """Returns a module that takes logits and nnU-Net's target. `stock` is nnU-Net's Dice plus cross-entropy."""
    if settings.loss not in ("dice", "dice_ce"):
        return _OnLabels(functools.partial(loss_of_pair, settings, batch_dice=stock.dc.batch_dice), labels)
    if settings.loss == "dice":
        stock.weight_ce = 0
    elif labels.has_ignore_label and not labels.has_regions:
        stock.weight_ce = 0
        return _WithMaskedCrossEntropy(stock, labels.ignore_label)
    return stock


def loss_of_pair(settings: Settings, pair: Pair, *, batch_dice: bool) -> Tensor:
    """The same loss for a target that may be soft and may need a gradient, which nnU-Net's own cannot be given."""
    if settings.loss in _OWN_LOSSES:
        return _OWN_LOSSES[settings.loss](pair)
    dice = -segmentation.dice_score(pair, _DICE_SMOOTHING, per_sample=not batch_dice)
    if settings.loss == "noise_aware":
        return 1 + dice + segmentation.bounded_cross_entropy(pair)
    return dice if settings.loss == "dice" else dice + segmentation.cross_entropy(pair)
