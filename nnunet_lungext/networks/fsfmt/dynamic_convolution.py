"""Dynamic convolution: each sample is convolved with its own mixture of several kernels."""

from collections.abc import Sequence

import torch
from dynamic_network_architectures.building_blocks.helper import convert_dim_to_conv_op
from torch import Tensor, nn

from nnunet_lungext.networks.convolution import convolve
from nnunet_lungext.networks.layout import channels_last, spatial_mean


class DynamicConvolution(nn.Module):
    """A 3-wide convolution with the kernel sum_i pi_i W_i, where pi = softmax(gate(spatial mean) / temperature).

    Args:
        kernels: How many W_i there are.
        depthwise: ASE-Net's lighter form: depthwise W_i, then a static pointwise convolution, and a two-layer gate.
    """

    def __init__(self, inputs: int, outputs: int, stride: Sequence[int], *, kernels: int, depthwise: bool) -> None:
        super().__init__()
        self.stride = tuple(stride)
        self.groups = inputs if depthwise else 1
        shape = (inputs if depthwise else outputs, inputs // self.groups, *[3] * len(stride))
        drawn = torch.stack([nn.init.kaiming_normal_(torch.empty(shape)) for _ in range(kernels)])
        # Stored as (kernels, outputs, ..., inputs), so that a mixture is channels-last without a copy.
        self.kernels = nn.Parameter(drawn.movedim(2, -1).contiguous())
        self.gate: nn.Module = nn.Linear(inputs, kernels)
        self.pointwise: nn.Module = nn.Identity()
        if depthwise:
            hidden = inputs // 4 + 1
            self.gate = nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, kernels))
            self.pointwise = convert_dim_to_conv_op(len(stride))(inputs, outputs, 1, bias=False)

    def mixture(self, x: Tensor, temperature: Tensor | float) -> Tensor:
        """Returns pi, (B, kernels)."""
        return torch.softmax(self.gate(spatial_mean(x)).float() / temperature, 1)

    def forward(self, x: Tensor, temperature: Tensor | float) -> Tensor:
        mixed = (self.mixture(x, temperature) @ self.kernels.flatten(1)).unflatten(1, self.kernels.shape[1:])
        # The samples become the groups of one convolution, each with its own kernel.
        grouped = x.movedim(1, -1).movedim(0, -2).flatten(-2)[None].movedim(-1, 1)
        kernel, padding = mixed.flatten(0, 1).movedim(-1, 1), [1] * len(self.stride)
        output = convolve(channels_last(grouped), kernel, None, self.stride, padding, len(x) * self.groups)
        return self.pointwise(channels_last(output[0].unflatten(0, (len(x), -1))))
