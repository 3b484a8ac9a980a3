"""Multi-scale convolutional attention (MSCA), after SegNeXt (Guo et al., arXiv:2209.08575)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nnunet_lungext.networks.layout import channels_last, is_eager_cpu
from nnunet_lungext.networks.lmsa.banded_filters import apply_banded_strips, apply_box_filter
from nnunet_lungext.networks.lmsa.depthwise import box_convolution, strip_convolution

_BOX_WIDTH = 5
_STRIP_LENGTHS = (7, 11, 21)


def _filters(channels: int, *size: int) -> Tensor:
    """No activation follows these, so they start with unit gain."""
    return torch.randn(channels, *size) / math.sqrt(math.prod(size))


class MultiScaleContext(nn.Module):
    """S = U + the sum over three lengths of U filtered by a strip along each axis, with U = box(F). All is depthwise.

    Args:
        channels: Of F and S, both (B, C, ...).
        kernel: The planned kernel of this stage. Nothing is filtered along an axis where it is 1.
    """

    def __init__(self, channels: int, kernel: Sequence[int]) -> None:
        super().__init__()
        self.axes = [axis for axis, width in enumerate(kernel) if width > 1]
        self.box = nn.Parameter(_filters(channels, 1, *(_BOX_WIDTH if width > 1 else 1 for width in kernel)))
        # Each is (axes, C, length).
        self.strips = nn.ParameterList(
            _filters(len(self.axes) * channels, length).unflatten(0, (-1, channels)) for length in _STRIP_LENGTHS
        )

    def forward(self, features: Tensor) -> Tensor:
        return self.compute_on_cpu(features) if is_eager_cpu(features) else self.compute_banded(features)

    def compute_banded(self, features: Tensor) -> Tensor:
        """Computes S with matrix products, for a GPU."""
        total = local = apply_box_filter(features, self.box).contiguous()
        for strips in self.strips:
            total = total + apply_banded_strips(local, dict(zip(self.axes, strips.unbind(), strict=True)))
        return channels_last(total)

    def compute_on_cpu(self, features: Tensor) -> Tensor:
        """Computes S with oneDNN's depthwise convolutions."""
        total = local = box_convolution(features, self.box)
        for strips in self.strips:
            branch = local
            for axis, taps in reversed(list(zip(self.axes, strips.unbind(), strict=True))):
                branch = strip_convolution(branch, taps, axis)
            total = total + branch
        return total


class MultiScaleAttention(nn.Module):
    """MSCA(F) = mixer(S) * F. The mixer is LCA in LMSA-Net, and a 1-wide convolution in SegNeXt."""

    def __init__(self, channels: int, kernel: Sequence[int], mixer: nn.Module) -> None:
        super().__init__()
        self.context = MultiScaleContext(channels, kernel)
        self.mixer = mixer

    def attention(self, features: Tensor) -> Tensor:
        return self.mixer(self.context(features))

    def forward(self, features: Tensor) -> Tensor:
        return self.attention(features) * features
