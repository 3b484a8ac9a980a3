"""Deep supervision by maps of probabilities, which unlike labels can be warped with a gradient."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import Tensor
from torch.nn import functional

from nnunet_lungext.losses.consistency import probabilities
from nnunet_lungext.losses.pairing import Pair, with_background, without_ignored
from nnunet_lungext.settings import Settings
from nnunet_lungext.training.supervised_loss import loss_of_pair

Loss = Callable[[Pair], Tensor]


class SoftSupervision:
    """By default with the loss that the settings name. Maps are (B, foreground labels or regions, ...) in fp32."""

    def __init__(self, settings: Settings, labels: LabelManager, weights: Sequence[float], *, batch_dice: bool) -> None:
        self.regions = labels.has_regions
        self.channels = labels.num_segmentation_heads - (not self.regions)
        self._settings = settings
        self._ignore_label = labels.ignore_label
        self._weights = weights
        self._batch_dice = batch_dice

    @classmethod
    def of(cls, trainer: nnUNetTrainer, settings: Settings) -> Self:
        batch_dice = trainer.configuration_manager.batch_dice
        return cls(settings, trainer.label_manager, trainer.loss.weight_factors, batch_dice=batch_dice)

    def true_maps(self, target: Tensor) -> tuple[Tensor, Tensor | None]:
        """Turns nnU-Net's finest target into maps, and a mask of the voxels that are not ignored."""
        target, valid = without_ignored(target, regions=self.regions, ignore_label=self._ignore_label)
        if not self.regions:
            target = torch.cat([target == label for label in range(1, self.channels + 1)], 1)
        return target.float(), valid

    def predicted_maps(self, logits: Tensor) -> Tensor:
        return probabilities(logits, regions=self.regions)[:, -self.channels :]

    def hardened(self, maps: Tensor) -> Tensor:
        """Sets each region that is likelier than not to 1, or else the likeliest label, unless that is background."""
        if self.regions or self.channels == 1:
            return (maps > 0.5).float()
        likeliest = with_background(maps).max(1, keepdim=True).indices
        return self.true_maps(likeliest)[0]

    def found(self, logits: Tensor) -> Tensor:
        return self.hardened(self.predicted_maps(logits.detach()))

    def at_one_scale(self, logits: Tensor, maps: Tensor, valid: Tensor | None, loss: Loss | None = None) -> Tensor:
        if (size := logits.shape[2:]) != maps.shape[2:]:
            # As nnU-Net shrinks labels.
            maps = functional.interpolate(maps, size, mode="nearest-exact")
            valid = None if valid is None else functional.interpolate(valid.float(), size, mode="nearest-exact")
        pair = Pair.with_maps(logits, maps, valid, regions=self.regions)
        return loss(pair) if loss else loss_of_pair(self._settings, pair, batch_dice=self._batch_dice)

    def at_all_scales(
        self, logits: Sequence[Tensor], maps: Tensor, valid: Tensor | None, loss: Loss | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns the weighted sum, and the finest scale's own loss."""
        weighted = [(weight, scale) for weight, scale in zip(self._weights, logits, strict=False) if weight]
        losses = [self.at_one_scale(scale, maps, valid, loss) for _, scale in weighted]
        terms = [float(weight) * each for (weight, _), each in zip(weighted, losses, strict=True)]
        return torch.stack(terms).sum(), losses[0]
