"""nnU-Net's intensity augmentation. Each transform takes one channel of a patch, and may overwrite it."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from scipy.ndimage import gaussian_filter1d
from torch import Tensor
from torch.nn import functional

from nnunet_lungext.training.sampling.transfer import upload_array

ChannelTransform = Callable[[Tensor], Tensor]

_EPSILON = 1e-7


def add_noise(channel: Tensor, *, sigma: float, seed: int) -> Tensor:
    generator = torch.Generator(channel.device).manual_seed(seed)
    return channel.add_(torch.empty_like(channel).normal_(0, sigma, generator=generator))


def blur_channel(channel: Tensor, *, sigmas: Sequence[float]) -> Tensor:
    """Applies a Gaussian filter with one of `sigmas` per axis, in voxels."""
    blurred = channel
    for length, sigma in zip(channel.shape, sigmas, strict=True):
        # A banded matrix, since cuDNN would benchmark a convolution for each new kernel size.
        weights = gaussian_filter1d(np.eye(length), sigma, mode="mirror", radius=int(3 * sigma + 0.25), axis=0)
        # Each product moves the filtered axis to the end, so the last one restores the order.
        blurred = blurred.view(length, -1).T @ upload_array(weights.T, channel.dtype, channel.device)
    return blurred.view_as(channel)


def scale_brightness(channel: Tensor, *, factor: float) -> Tensor:
    return channel.mul_(factor)


def scale_contrast(channel: Tensor, *, factor: float) -> Tensor:
    """Scales the distance from the mean by `factor`, within the channel's range."""
    mean, (low, high) = channel.mean(), channel.aminmax()
    return channel.mul_(factor).add_(mean, alpha=1 - factor).clamp_(low, high)


def reduce_resolution(channel: Tensor, *, scales: Sequence[float]) -> Tensor:
    """Downsamples by one of `scales` per axis, and interpolates back."""
    size = [max(1, round(length * scale)) for length, scale in zip(channel.shape, scales, strict=True)]
    small = functional.interpolate(channel.view(1, 1, *channel.shape), size, mode="nearest-exact")
    mode = "trilinear" if channel.ndim == 3 else "bilinear"
    return functional.interpolate(small, channel.shape, mode=mode).view_as(channel)


def apply_gamma(channel: Tensor, *, gamma: float, inverted: bool) -> Tensor:
    """Applies a gamma curve over the channel's range, from the maximum if `inverted`. Keeps mean and deviation."""
    # The ratio of two centred norms is that of the deviations, and the CPU's std is 10 times as slow.
    mean = channel.mean()
    norm, (low, high) = _compute_norm(channel.sub_(mean)), channel.aminmax()
    distance = channel.sub_(high).neg_() if inverted else channel.sub_(low)
    curved = distance.div_((high - low).clamp_(min=_EPSILON)).pow_(gamma)
    gain = norm / _compute_norm(curved.sub_(curved.mean())).clamp_(min=_EPSILON)
    return curved.mul_(gain.neg_() if inverted else gain).add_(mean)


def _compute_norm(channel: Tensor) -> Tensor:
    # Unlike the CPU's vector_norm, sum keeps its precision over millions of voxels.
    return channel.square().sum().sqrt_()


def draw_intensity_transforms(
    channel_count: int, axis_count: int, warped_axis_count: int, rng: np.random.Generator
) -> list[tuple[int, ChannelTransform]]:
    """Returns the transforms of one patch in order, each with its channel's index."""

    def draw_channels(patch_probability: float, channel_probability: float = 1) -> list[int]:
        if rng.random() >= patch_probability:
            return []
        return [index for index in range(channel_count) if rng.random() < channel_probability]

    def draw_factor(low: float, high: float) -> float:
        return rng.uniform(low, 1) if rng.random() < 0.5 else rng.uniform(1, high)

    transforms: list[tuple[int, ChannelTransform]] = []
    sigma = rng.uniform(0, 0.1)
    for index in draw_channels(0.1):
        transforms.append((index, partial(add_noise, sigma=sigma, seed=int(rng.integers(2**63)))))
    for index in draw_channels(0.2, 0.5):
        transforms.append((index, partial(blur_channel, sigmas=rng.uniform(0.5, 1, axis_count).tolist())))
    for transform in (scale_brightness, scale_contrast):
        for index in draw_channels(0.15):
            transforms.append((index, partial(transform, factor=draw_factor(0.75, 1.25))))
    for index in draw_channels(0.25, 0.5):
        scales = [1.0] * (axis_count - warped_axis_count) + [rng.uniform(0.5, 1)] * warped_axis_count
        transforms.append((index, partial(reduce_resolution, scales=scales)))
    for probability, inverted in ((0.1, True), (0.3, False)):
        for index in draw_channels(probability):
            transforms.append((index, partial(apply_gamma, gamma=draw_factor(0.7, 1.5), inverted=inverted)))
    return transforms


def apply_intensity_transforms(image: Tensor, transforms: Sequence[tuple[int, ChannelTransform]]) -> None:
    """Transforms the contiguous `image` (C, ...) in place."""
    channels = image.unbind() if transforms else ()
    for index, transform in transforms:
        if (result := transform(channels[index])) is not channels[index]:
            channels[index].copy_(result)
