"""Convolutions that always take the CPU's fast library."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nnunet_lungext.networks.layout import is_eager_cpu

_HAS_ONEDNN = torch.backends.mkldnn.is_available()


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int], groups: int = 1
) -> Tensor:
    """A 2d or 3d convolution with zero padding.

    Torch gives one small fp32 tile, which is what nnU-Net's predictor passes, to a kernel that is ten times slower than
    oneDNN's.
    """
    dilation = [1] * len(stride)
    plain_fp32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if is_eager_cpu(x) and plain_fp32 and _HAS_ONEDNN:
        return torch.mkldnn_convolution(x, weight, bias, padding, stride, dilation, groups)
    convolution = torch.conv3d if x.ndim == 5 else torch.conv2d
    return convolution(x, weight, bias, stride, padding, dilation, groups)


class _Convolving:
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    groups: int

    def _conv_forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return convolve(x, weight, bias, self.stride, self.padding, self.groups)


class Conv2d(_Convolving, nn.Conv2d):  # type: ignore[misc]
    """`nn.Conv2d` through `convolve`."""


class Conv3d(_Convolving, nn.Conv3d):  # type: ignore[misc]
    """`nn.Conv3d` through `convolve`."""


def use_fast_convolutions(network: nn.Module) -> None:
    """Turns a network's ordinary convolutions into the classes above, in place, keeping their parameters."""
    for module in network.modules():
        if type(module) is nn.Conv2d or type(module) is nn.Conv3d:
            ordinary = isinstance(module.padding, tuple) and module.padding_mode == "zeros"
            if ordinary and set(module.dilation) == {1}:
                # nnU-Net's blocks compare their convolution class with torch's, so they cannot be built with ours.
                module.__class__ = Conv2d if type(module) is nn.Conv2d else Conv3d
