"""Size-preserving depthwise convolutions, in the shapes that oneDNN has fast kernels for.

Its bf16 kernel never returns from some filters that are 21 wide along the last axis, and it has no fast backward pass
in 3d or for filters that are over 3 wide along that axis. So it is given neither.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.grad import conv2d_weight

from nnunet_lungext.networks.convolution import convolve
from nnunet_lungext.networks.layout import channels_last

_WIDEST_FAST_GRADIENT = 3


def _depthwise(x: Tensor, kernel: Tensor) -> Tensor:
    size = kernel.shape[2:]
    return convolve(x, kernel, None, [1] * len(size), [width // 2 for width in size], groups=len(kernel))


def strip_convolution(x: Tensor, taps: Tensor, axis: int) -> Tensor:
    """Filters (B, C, ...) with (C, k) taps along one spatial axis, counted from 0. k is odd."""
    if axis == x.ndim - 3:
        # The kernel vectorises along the axes that follow the filtered one, so there must be some.
        return strip_convolution(x.mT, taps, axis - 1).mT
    channels, size = x.shape[1], x.shape[2:]
    # Taps that reach past the whole axis only ever meet padding.
    idle = max(0, taps.shape[1] // 2 - (size[axis] - 1))
    kernel = taps[:, None, idle : taps.shape[1] - idle, None]
    voxels = channels_last(x).movedim(1, -1)
    images = voxels.reshape(-1, size[axis], math.prod(size[axis + 1 :]), channels).movedim(-1, 1)
    return _depthwise(images, kernel).movedim(1, -1).reshape(voxels.shape).movedim(-1, 1)


def box_convolution(x: Tensor, kernel: Tensor) -> Tensor:
    """Filters (B, C, ...) with a (C, 1, ...) kernel whose widths are odd."""
    return _CpuBoxConvolution.apply(channels_last(x), kernel.to(x.dtype))


def _kernel_gradient(x: Tensor, gradient: Tensor, size: Sequence[int]) -> Tensor:
    """Puts the gradient of a 3d kernel together from those of narrow 2d kernels. All planes form one batch."""
    depth, height, width = size
    channels, piece = x.shape[1], min(width, _WIDEST_FAST_GRADIENT)

    def planes(volumes: Tensor, padding: Sequence[int]) -> Tensor:
        return channels_last(functional.pad(volumes, padding).transpose(1, 2).flatten(0, 1))

    # The zero planes after each sample keep it apart from the next.
    gradients = planes(gradient, (0, 0, 0, 0, 0, depth - 1))
    count = len(gradients) - (depth - 1)
    result = x.new_empty(channels, 1, *size)
    for start in (*range(0, width - piece, piece), width - piece):
        left = width // 2 - start
        images = planes(x, (left, piece - 1 - left, 0, 0, depth // 2, depth // 2))
        for plane in range(depth):
            result[:, :, plane, :, start : start + piece] = conv2d_weight(
                images[plane : plane + count],
                (channels, 1, height, piece),
                gradients[:count],
                padding=(height // 2, 0),
                groups=channels,
            )
    return result


class _CpuBoxConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Tensor) -> Tensor:
        ctx.save_for_backward(x, kernel)
        return _depthwise(x, kernel)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, kernel = ctx.saved_tensors
        gradient = channels_last(gradient)
        of_x = _depthwise(gradient, kernel.flip(list(range(2, kernel.ndim))))
        if x.ndim == 5:
            return of_x, _kernel_gradient(x, gradient, kernel.shape[2:])
        return of_x, _kernel_gradient(x[:, :, None], gradient[:, :, None], (1, *kernel.shape[2:]))[:, :, 0]
