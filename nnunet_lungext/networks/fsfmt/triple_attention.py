"""Triple attention: gates computed with the width, the height and the channels pooled away in turn."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_lungext.networks.banded import build_band_matrix
from nnunet_lungext.networks.convolution import convolve
from nnunet_lungext.networks.layout import channels_last
from nnunet_lungext.networks.norm import WholeSampleNorm

_TAPS = 7
_REACH = _TAPS // 2
_BLOCK = 16
# At least _TAPS - 1. Tensor cores need a channel count that is a multiple of 8.
_OVERLAP = 8


def banded_convolution(pooled: Tensor, kernel: Tensor) -> Tensor:
    """Convolves (B, 2, ...) with a size-preserving (1, 2, 7, ...) kernel to (B, ...), in 2d or 3d.

    With one output channel a convolution leaves most of the hardware idle. So the last axis is cut into blocks, the
    voxels of a block become channels, and a banded kernel does that axis's share of the work.
    """
    batch, _, *others, length = pooled.shape
    block = min(max(length, _OVERLAP), _BLOCK)
    blocks = math.ceil(length / block)
    window = block + _OVERLAP
    padded = functional.pad(pooled, (_REACH, (blocks + 1) * block - length - _REACH)).unflatten(-1, (blocks + 1, block))
    windows = torch.cat([padded[..., :-1, :], padded[..., 1:, :_OVERLAP]], -1).movedim(-2, 1)
    # (B, blocks, 2, *others, window) to (B * blocks, 2 * window, *others), with a unit axis added in 2d.
    plane = [1, *others][-2:]
    stacked = windows.movedim(2, -2).reshape(batch * blocks, *plane, 2 * window).movedim(-1, 1)

    rows = build_band_matrix(functional.pad(kernel[0], (0, _OVERLAP + 1 - _TAPS)), block).movedim(-2, 0)
    taps = [1, *kernel.shape[2:-1]][-2:]
    band = channels_last(rows.movedim(-1, 2).reshape(block, 2 * window, *taps))

    result = convolve(stacked, band, None, (1, 1), [width // 2 for width in taps]).movedim(1, -1)
    return result.reshape(batch, blocks, *others, block).movedim(1, -2).flatten(-2)[..., :length]


class _AxisGate(nn.Module):
    """sigmoid(norm(conv([max; mean]))) with one axis of (B, ..., C) pooled away; that axis is kept with length 1."""

    def __init__(self, dimensions: int, axis: int) -> None:
        super().__init__()
        self.axis = axis
        self.kernel = nn.Parameter(nn.init.kaiming_normal_(torch.empty(1, 2, *[_TAPS] * dimensions)))
        self.norm = WholeSampleNorm(1)

    def forward(self, x: Tensor) -> Tensor:
        # max() has a cheaper backward pass than amax(), and sum() a cheaper forward pass than mean().
        mean = (x.sum(self.axis) / x.shape[self.axis]).to(x.dtype)
        response = banded_convolution(torch.stack([x.max(self.axis).values, mean], 1), self.kernel)
        return torch.sigmoid(self.norm(response[:, None].float()))[:, 0].unsqueeze(self.axis).to(x.dtype)


class TripleAttention(nn.Module):
    """M = X * (gate_W(X) + gate_H(X) + gate_C(X)) / 3, then M * gate_C'(M) if `final_gate`.

    Each gate's kernel slides over the remaining axes in the order (D, H, W, C).
    """

    def __init__(self, dimensions: int, *, final_gate: bool) -> None:
        super().__init__()
        self.width_gate, self.height_gate, self.channel_gate = (_AxisGate(dimensions, axis) for axis in (-2, -3, -1))
        self.final_gate = _AxisGate(dimensions, -1) if final_gate else None

    def forward(self, x: Tensor) -> Tensor:
        x = channels_last(x).movedim(1, -1)
        # Dividing the small gates spares a pass over the whole map.
        attended = x * (self.width_gate(x) / 3 + self.height_gate(x) / 3 + self.channel_gate(x) / 3)
        if self.final_gate is not None:
            attended = attended * self.final_gate(attended)
        return attended.movedim(-1, 1)
