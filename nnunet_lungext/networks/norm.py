"""Norms that keep the channels-last layout. Torch's instance norm returns a channels-first copy."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_lungext.networks.layout import channels_last, from_voxel_rows, is_eager_cpu, voxel_rows

# Torch's CPU kernel adds voxel after voxel in fp32. Over a tile that is mostly air this drifts by a percent.
_LONGEST_SUM = 4096


class InstanceNorm(nn.Module):
    """Stands in for an affine `InstanceNorm2d` or `InstanceNorm3d`, with the same parameters.

    It is no `_BatchNorm`, so that nothing converts it to a norm across samples.
    """

    def __init__(self, num_features: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(num_features))
        self.bias = nn.Parameter(torch.zeros(num_features))

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return norm_by_formula(x, self.weight, self.bias, self.eps)
        if x.device.type == "cpu":
            return _CpuInstanceNorm.apply(channels_last(x), self.weight, self.bias, self.eps)
        return norm_by_sample(x, self.weight, self.bias, self.eps)


def norm_by_formula(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """The form for `torch.compile`, which fuses it with the activation."""
    values = x.movedim(1, -1).float()
    variance, mean = torch.var_mean(values, dim=tuple(range(1, x.ndim - 1)), correction=0, keepdim=True)
    return ((values - mean) * torch.rsqrt(variance + eps) * weight + bias).to(x.dtype).movedim(-1, 1)


def norm_by_sample(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """The form for an accelerator without `torch.compile`: batch norm on one sample is instance norm."""
    samples = [functional.batch_norm(sample, None, None, weight, bias, True, 0.0, eps) for sample in x.split(1)]
    return samples[0] if len(samples) == 1 else torch.cat(samples)


def _channel_moments(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the mean and the variance over the voxels of (B, voxels, C), each (B, C) in fp32."""
    batch, voxels, channels = rows.shape
    # Neighbouring voxels count as further channels, which shortens each sum.
    parts = math.gcd(voxels, 1 << (voxels // _LONGEST_SUM).bit_length())
    unused = rows.new_zeros(parts * channels, dtype=torch.float32)
    moments = [torch.batch_norm_update_stats(sample.view(-1, parts * channels), unused, unused, 0.0) for sample in rows]
    means, variances = (torch.stack(values).view(batch, parts, channels) for values in zip(*moments, strict=True))
    mean = means.mean(1)
    return mean, (variances + (means - mean[:, None]).square()).mean(1)


class _CpuInstanceNorm(torch.autograd.Function):
    """Runs torch's channels-last batch norm kernels on each sample, with accurate moments."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        rows = voxel_rows(x)
        mean, variance = _channel_moments(rows)
        output = torch.empty_like(x)
        for index, target in enumerate(voxel_rows(output)):
            outputs = (target, mean.new_empty(0), mean.new_empty(0))
            torch.native_batch_norm(rows[index], weight, bias, mean[index], variance[index], False, 0, eps, out=outputs)
        ctx.save_for_backward(x, weight, mean, torch.rsqrt(variance + eps))
        ctx.eps = eps
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, weight, means, inverse_deviations = ctx.saved_tensors
        samples = zip(voxel_rows(channels_last(gradient)), voxel_rows(x), means, inverse_deviations, strict=True)
        gradients = [
            torch.ops.aten.native_batch_norm_backward(
                sample_gradient, sample, weight, None, None, mean, inverse_deviation, True, ctx.eps, [True] * 3
            )
            for sample_gradient, sample, mean, inverse_deviation in samples
        ]
        of_x, of_weight, of_bias = (torch.stack(values) for values in zip(*gradients, strict=True))
        return of_x.unflatten(1, x.shape[2:]).movedim(-1, 1), of_weight.sum(0), of_bias.sum(0), None


class WholeSampleNorm(nn.GroupNorm):
    """Group norm with one group. It returns its input's type, even under CUDA's autocast."""

    def __init__(self, channels: int) -> None:
        super().__init__(1, channels)

    def forward(self, x: Tensor) -> Tensor:
        # CUDA's kernel gives each sample to one thread block, and so leaves nearly all of the GPU idle.
        return super().forward(x) if is_eager_cpu(x) else self.by_formula(x)

    def by_formula(self, x: Tensor) -> Tensor:
        rows = voxel_rows(x)
        variance, mean = torch.var_mean(rows.float(), dim=(1, 2), correction=0, keepdim=True)
        scale = self.weight * torch.rsqrt(variance + self.eps)
        return from_voxel_rows(rows * scale.to(x.dtype) + (self.bias - mean * scale).to(x.dtype), x)
