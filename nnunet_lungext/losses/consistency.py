"""Agreement between a student and its teacher."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional


def probabilities(logits: Tensor, *, regions: bool) -> Tensor:
    """A sigmoid per region, or a softmax over labels."""
    return torch.sigmoid(logits) if regions else torch.softmax(logits, 1)


def multiscale_consistency(
    student: Sequence[Tensor], targets: Sequence[Tensor], weights: Sequence[float], *, regions: bool
) -> Tensor:
    """sum_k w_k * mean((p_k - y_k)^2), for logits and target probabilities. Scales without a weight are skipped."""
    terms = [
        weight * functional.mse_loss(probabilities(logits, regions=regions), target)
        for logits, target, weight in zip(student, targets, weights, strict=False)
        if weight
    ]
    return torch.stack(terms).sum()


def with_clipped_noise(x: Tensor, deviation: float) -> Tensor:
    """Adds Gaussian noise that is clipped at two standard deviations."""
    return x + torch.randn_like(x).clamp_(-2, 2).mul_(deviation)
