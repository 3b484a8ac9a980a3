"""A prediction beside its target, in one form for labels and regions, and for hard and soft targets."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Pair:
    """Tensors are (B, classes, problems, voxels), and class 0 is the background.

    Labels pose one problem of K classes. K regions pose K problems of two classes each.

    Attributes:
        log_p: The logarithm of the predicted probabilities.
        target: The true class as an integer, with one entry along `classes`, or a probability for each class.
        valid: Which voxels count, (B, 1, 1, voxels). None for all.
    """

    log_p: Tensor
    target: Tensor
    valid: Tensor | None

    @classmethod
    def with_labels(cls, logits: Tensor, target: Tensor, *, regions: bool, ignore_label: int | None = None) -> Self:
        """Takes nnU-Net's target: labels (B, 1, ...), or a mask per region and then one of the ignored voxels."""
        target, valid = without_ignored(target, regions=regions, ignore_label=ignore_label)
        return cls(_log_probabilities(logits, regions=regions), target.flatten(2)[:, None].long(), _as_row(valid))

    @classmethod
    def with_maps(cls, logits: Tensor, maps: Tensor, valid: Tensor | None = None, *, regions: bool) -> Self:
        """Takes a probability map for each foreground label or region, and a mask (B, 1, ...)."""
        target = with_background(maps.flatten(2).unsqueeze(1 if regions else 2))
        return cls(_log_probabilities(logits, regions=regions), target, _as_row(valid))

    @property
    def is_soft(self) -> bool:
        return self.target.is_floating_point()

    @property
    def p(self) -> Tensor:
        return self.log_p.exp()

    @property
    def foreground(self) -> tuple[Tensor, Tensor]:
        """The predicted and the true probabilities of the foreground classes, 0 in voxels that do not count."""
        if self.is_soft:
            y = self.target[:, 1:]
        else:
            classes = torch.arange(1, self.log_p.shape[1], device=self.target.device)
            y = (self.target == classes[:, None, None]).to(self.log_p.dtype)
        p = self.log_p[:, 1:].exp()
        return (p, y) if self.valid is None else (p * self.valid, y * self.valid)

    def expected(self, cost: Callable[[Tensor], Tensor]) -> Tensor:
        """The mean over voxels of sum_c y_c * cost(ln p_c). A hard target needs only its own class's cost."""
        costs = self.target * cost(self.log_p) if self.is_soft else cost(self.log_p.gather(1, self.target))
        return self.voxel_mean(costs)

    def voxel_mean(self, values: Tensor) -> Tensor:
        """Sums over classes, and averages over problems and the voxels that count. It is 0 if none does."""
        if self.valid is None:
            return values.mean() * values.shape[1]
        return (values * self.valid).sum() / (values.shape[2] * self.valid.sum().clamp_min(1))


def with_background(foreground: Tensor) -> Tensor:
    """Puts the probability that is left over before those of the labels."""
    return torch.cat([1 - foreground.sum(1, keepdim=True), foreground], 1)


def without_ignored(target: Tensor, *, regions: bool, ignore_label: int | None) -> tuple[Tensor, Tensor | None]:
    """Splits nnU-Net's target into one without the ignore label, and a mask (B, 1, ...) of the other voxels."""
    if ignore_label is None:
        return target, None
    if regions:
        return target[:, :-1], target[:, -1:] == 0
    valid = target != ignore_label
    return target * valid, valid


def _log_probabilities(logits: Tensor, *, regions: bool) -> Tensor:
    logits = logits.flatten(2).float()
    if regions:
        return functional.logsigmoid(torch.stack([-logits, logits], 1))
    return torch.log_softmax(logits, 1)[:, :, None]


def _as_row(valid: Tensor | None) -> Tensor | None:
    return None if valid is None else valid.flatten(2)[:, None]
