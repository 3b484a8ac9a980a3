"""Size-preserving depthwise filters as products with banded matrices, for a GPU.

CUDA's depthwise 3d kernels use no tensor cores, and their weight gradient takes longer than the rest of the network.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from nnunet_lungext.networks.banded import build_band_matrix
from nnunet_lungext.networks.layout import channels_last


def _build_filter_matrix(taps: Tensor, length: int) -> Tensor:
    """Maps taps (..., k) to the matrices (..., length, length) that apply them with zero padding."""
    return build_band_matrix(taps, length).narrow(-1, taps.shape[-1] // 2, length)


def apply_banded_strips(x: Tensor, taps_by_axis: Mapping[int, Tensor]) -> Tensor:
    """Filters a feature map along several axes.

    Each product filters the last axis and makes it the first, so a contiguous map is never transposed in memory.

    Args:
        x: (B, C, ...).
        taps_by_axis: Filters (C, k) with odd k, by spatial axis counted from 0.

    Returns:
        (B, C, ...), channels first.
    """
    for axis in reversed(range(x.ndim - 2)):
        if axis in taps_by_axis:
            matrix = _build_filter_matrix(taps_by_axis[axis], x.shape[-1]).repeat(len(x), 1, 1)
            x = matrix.bmm(x.reshape(len(matrix), -1, x.shape[-1]).mT).view(x.movedim(-1, 2).shape)
        else:
            x = x.movedim(-1, 2)
    return x


def apply_box_filter(x: Tensor, kernel: Tensor) -> Tensor:
    """Filters (B, C, ...) in 2d or 3d with a (C, 1, ...) kernel whose sizes are odd."""
    if x.ndim == 4:
        return functional.conv2d(x, kernel, padding=[size // 2 for size in kernel.shape[2:]], groups=len(kernel))
    if kernel.shape[2] > 1:
        return _apply_banded_box(x, kernel)
    # cuDNN has fast depthwise kernels in 2d only, so the slices become samples.
    slices = channels_last(x).movedim(1, -1).flatten(0, 1).movedim(-1, 1)
    return apply_box_filter(slices, kernel[:, :, 0]).movedim(1, -1).unflatten(0, (len(x), -1)).movedim(-1, 1)


def _apply_banded_box(x: Tensor, kernel: Tensor) -> Tensor:
    """Filters a 3d map with one product per sample and channel, whose banded matrices run along the depth.

    The taps along the height are further terms of that product's sums. Those along the width are further outputs,
    which are then shifted and added.

    Args:
        x: (B, C, D, H, W).
        kernel: (C, 1, kD, kH, kW) with odd sizes.

    Returns:
        (B, C, D, H, W), channels first.
    """
    (batch_size, channels, depth, height, width), (row_taps, column_taps) = x.shape, kernel.shape[3:]
    # (C, kW, D out, kH, D in)
    band = _build_filter_matrix(kernel[:, 0].movedim(1, -1), depth).permute(0, 2, 3, 1, 4)
    matrix = band.reshape(channels, column_taps * depth, row_taps * depth).repeat(batch_size, 1, 1)
    padded = functional.pad(x.contiguous(), (0, 0, row_taps // 2, row_taps // 2))
    rows = torch.stack([padded.narrow(3, shift, height) for shift in range(row_taps)], 2)
    products = matrix.bmm(rows.view(len(matrix), row_taps * depth, -1))
    terms = products.view(batch_size, channels, column_taps, depth, height, width).unbind(2)
    shifted = [
        functional.pad(term, (column_taps // 2, column_taps // 2)).narrow(-1, shift, width)
        for shift, term in enumerate(terms)
    ]
    return sum(shifted[1:], shifted[0])
