"""Segmentation losses of a prediction p and a hard or soft target y.

Unless they say otherwise, overlap terms sum over the whole batch, on all ranks. They average over the foreground
classes, and are 0 where p and y are both empty. All other terms are means over voxels.
"""

import math

import torch
from torch import Tensor, distributed

from nnunet_lungext.losses.pairing import Pair

_BATCH_AND_VOXELS = (0, 3)
_SMALLEST_TARGET = 1e-4
# Keeps a class that labelled patches have not shown from going undamped.
_SMALLEST_SHARE = 1e-4


def _batch_sums(*terms: Tensor) -> Tensor:
    """Sums each term over the voxels of the batch. Under DDP every rank must call this, since it spans them all."""
    own = torch.stack([term.sum(_BATCH_AND_VOXELS) for term in terms])
    if not (distributed.is_available() and distributed.is_initialized()):
        return own
    total = own.detach().clone()
    distributed.all_reduce(total)
    # The ranks' gradients are averaged, so each must count in full for its part of the sum.
    return total + distributed.get_world_size() * (own - own.detach())


def cross_entropy(pair: Pair) -> Tensor:
    """-sum_c y_c ln p_c."""
    return pair.expected(torch.neg)


def generalised_cross_entropy(pair: Pair, q: float = 0.7) -> Tensor:
    """sum_c y_c (1 - p_c^q) / q, which tends to cross-entropy as q falls to 0."""
    # The power itself would have an infinite gradient at p = 0.
    return pair.expected(lambda log_p: -torch.expm1(q * log_p)) / q


def reverse_cross_entropy(pair: Pair) -> Tensor:
    """-sum_c p_c ln max(y_c, 1e-4) / ln 1e4, which is 1 - p_true for a hard target."""
    if not pair.is_soft:
        return pair.expected(lambda log_p: 1 - log_p.exp())
    return pair.voxel_mean(pair.p * pair.target.clamp_min(_SMALLEST_TARGET).log()) / math.log(_SMALLEST_TARGET)


def mean_absolute_error(pair: Pair) -> Tensor:
    """sum_c |p_c - y_c|, which is 2 (1 - p_true) for a hard target."""
    return pair.voxel_mean((pair.p - pair.target).abs()) if pair.is_soft else 2 * reverse_cross_entropy(pair)


def mean_squared_error(pair: Pair) -> Tensor:
    """mean_c (p_c - y_c)^2, for a soft target."""
    return pair.voxel_mean((pair.p - pair.target).square()) / pair.log_p.shape[1]


def focal(pair: Pair) -> Tensor:
    """-sum_c y_c (1 - p_c)^2 ln p_c."""
    return pair.expected(lambda log_p: -torch.expm1(log_p).square() * log_p)


def dice_score(pair: Pair, smooth: float = 1, *, per_sample: bool = False) -> Tensor:
    """(2 sum py + s) / (sum p + sum y + s), which is 1 at best."""
    p, y = pair.foreground
    shared, predicted, true = (term.sum(3) for term in (p * y, p, y)) if per_sample else _batch_sums(p * y, p, y)
    return ((2 * shared + smooth) / (predicted + true + smooth)).mean()


def _damped(errors: Tensor, sizes: Tensor, usual_shares: Tensor) -> Tensor:
    damping = usual_shares.clamp_min(_SMALLEST_SHARE).view(sizes.shape[1:3]) / 2
    return (errors.mean(3) / (sizes.mean(3) + damping)).mean()


def damped_dice(pair: Pair, usual_shares: Tensor) -> Tensor:
    """mean |p - y| / (mean (p + y) + s / 2) in each sample, where s is the share of voxels that a class usually takes.

    The plain Dice loss holds on to a speck in an empty patch as hard as to a large lesion, and lets a speck that is
    not in the target pass for almost nothing. Here a voxel too many costs about as much as a voxel too few.
    """
    p, y = pair.foreground
    return _damped((p - y).abs(), p + y, usual_shares)


def damped_squared_dice(pair: Pair, usual_shares: Tensor) -> Tensor:
    """The same with squares, for a soft target: mean (p - y)^2 / (mean (p^2 + y^2) + s / 2)."""
    p, y = pair.foreground
    return _damped((p - y).square(), p.square() + y.square(), usual_shares)


def noise_robust_dice(pair: Pair) -> Tensor:
    """sum |p - y|^1.5 / (sum p + sum y + 1e-5), as in PyMIC.

    With squares in the denominator it would fall as p rises in the background, wherever lesions are small.
    """
    p, y = pair.foreground
    errors, sizes = _batch_sums((p - y).abs().pow(1.5), p + y)
    return (errors / (sizes + 1e-5)).mean()


def bounded_cross_entropy(pair: Pair) -> Tensor:
    """Generalised plus reverse cross-entropy for a scan's own labels. A wrong one costs at most 0.7 / 0.3 + 0.1.

    A tighter bound gives up on a rare class: with the terms of `noise_aware_consistency`, sparse lesions are not found.
    """
    return 0.7 * generalised_cross_entropy(pair, q=0.3) + 0.1 * reverse_cross_entropy(pair)


def noise_aware_consistency(pair: Pair, usual_shares: Tensor) -> Tensor:
    """RCTE's loss for a teacher's soft target."""
    return damped_squared_dice(pair, usual_shares) + generalised_cross_entropy(pair) + reverse_cross_entropy(pair)


def joint(pair: Pair) -> Tensor:
    """LMSA-Net's loss: the mean of the Dice loss and cross-entropy."""
    return (1 - dice_score(pair) + cross_entropy(pair)) / 2


def focal_dice(pair: Pair) -> Tensor:
    """The connected U-Net's loss: the focal loss plus the Dice loss."""
    return focal(pair) + 1 - dice_score(pair)
