"""The generators of task-driven augmentation and their critics, after Chaitanya et al."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_lungext.networks.fast import FastNetwork
from nnunet_lungext.networks.layout import channels_last
from nnunet_lungext.networks.norm import InstanceNorm

_NOISE_VALUES = 100
# Finest first. The noise enters at the last.
_NOISE_WIDTHS = (16, 16, 32, 64, 128, 128)
_IMAGE_WIDTH = 16
_CRITIC_WIDTHS = (16, 32, 64, 128, 128)
_CRITIC_HIDDEN = 128
_LEVELS = len(_NOISE_WIDTHS)


@dataclass(frozen=True)
class Pyramid:
    """Six levels of a patch, finest first: the size of each, the stride that leads to it, and its kernel."""

    sizes: list[tuple[int, ...]]
    strides: list[tuple[int, ...]]
    kernels: list[tuple[int, ...]]

    @classmethod
    def of_plans(
        cls, patch_size: Sequence[int], strides: Sequence[Sequence[int]], kernels: Sequence[Sequence[int]]
    ) -> Self:
        """Follows the planned stages. Where they end, every axis is halved."""
        axes = len(patch_size)
        all_strides = [(1,) * axes, *map(tuple, strides[1:]), *[(2,) * axes] * _LEVELS][:_LEVELS]
        sizes = [tuple(patch_size)]
        for stride in all_strides[1:]:
            sizes.append(tuple(math.ceil(length / step) for length, step in zip(sizes[-1], stride, strict=True)))
        return cls(sizes, all_strides, [*map(tuple, kernels), *[(3,) * axes] * _LEVELS][:_LEVELS])


def _convolution(
    inputs: int, outputs: int, kernel: tuple[int, ...], stride: tuple[int, ...] | int = 1, *, bias: bool = True
) -> nn.Module:
    kind: type = nn.Conv3d if len(kernel) == 3 else nn.Conv2d
    return kind(inputs, outputs, kernel, stride, tuple(length // 2 for length in kernel), bias=bias)


def _block(inputs: int, outputs: int, kernel: tuple[int, ...]) -> nn.Sequential:
    norm = InstanceNorm(outputs) if len(kernel) == 3 else nn.BatchNorm2d(outputs)
    return nn.Sequential(_convolution(inputs, outputs, kernel, bias=False), norm, nn.ReLU(inplace=True))


def _two_blocks(inputs: int, kernel: tuple[int, ...]) -> nn.Sequential:
    return nn.Sequential(_block(inputs, _IMAGE_WIDTH, kernel), _block(_IMAGE_WIDTH, _IMAGE_WIDTH, kernel))


class Generator(FastNetwork):
    """Turns an image (B, channels, ...) and fresh uniform noise into a field (B, outputs, ...) within +-`bound`."""

    def __init__(self, channels: int, outputs: int, bound: float, pyramid: Pyramid) -> None:
        super().__init__()
        self.bound = bound
        self.coarsest = pyramid.sizes[-1]
        self.from_noise = nn.Linear(_NOISE_VALUES, _NOISE_WIDTHS[-1] * math.prod(self.coarsest))
        self.noise_stages = nn.Sequential()
        for level in reversed(range(_LEVELS - 1)):
            # A norm needs more than one voxel.
            size = tuple(max(2, length) for length in pyramid.sizes[level]) if level else pyramid.sizes[0]
            block = _block(_NOISE_WIDTHS[level + 1], _NOISE_WIDTHS[level], pyramid.kernels[level])
            self.noise_stages.extend([nn.Upsample(size), block])
        self.image_stage = _two_blocks(channels, pyramid.kernels[0])
        self.joint_stage = _two_blocks(_IMAGE_WIDTH + _NOISE_WIDTHS[0], pyramid.kernels[0])
        self.head = _convolution(_IMAGE_WIDTH, outputs, (1,) * len(self.coarsest))
        # It starts by changing nothing. A random field outlives a short training, and looks like ground glass.
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def compute(self, x: Tensor) -> Tensor:
        noise = x.new_empty(len(x), _NOISE_VALUES).uniform_(-1, 1)
        seed = channels_last(self.from_noise(noise).view(len(x), -1, *self.coarsest))
        field = self.head(self.joint_stage(torch.cat([self.image_stage(x), self.noise_stages(seed)], 1)))
        return self.bound * torch.tanh(field.float() / self.bound)


class Critic(FastNetwork):
    """Gives each image (B, channels, ...) a logit (B,), high if it looks like an unlabelled patch."""

    def __init__(self, channels: int, pyramid: Pyramid) -> None:
        super().__init__()
        widths = (channels, *_CRITIC_WIDTHS)
        self.convolutions = nn.ModuleList(
            _convolution(widths[level], widths[level + 1], tuple(5 if step > 1 else 1 for step in stride), stride)
            for level, stride in enumerate(pyramid.strides[1:])
        )
        self.verdict = nn.Sequential(
            nn.Linear(widths[-1] * math.prod(pyramid.sizes[-1]), _CRITIC_HIDDEN),
            nn.LeakyReLU(0.2),
            nn.Linear(_CRITIC_HIDDEN, _CRITIC_HIDDEN),
            nn.LeakyReLU(0.2),
            nn.Linear(_CRITIC_HIDDEN, 1),
        )

    def compute(self, x: Tensor) -> Tensor:
        for convolution in self.convolutions:
            x = functional.leaky_relu(convolution(x), 0.2, inplace=True)
        return self.verdict(x.flatten(1))[:, 0]
