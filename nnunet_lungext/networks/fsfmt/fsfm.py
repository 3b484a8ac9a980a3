"""The feature selection and fusion module (FSFM)."""

from collections.abc import Sequence

import torch
from dynamic_network_architectures.building_blocks.helper import convert_dim_to_conv_op
from torch import Tensor, nn

from nnunet_lungext.networks.layout import from_voxel_rows, spatial_mean, voxel_rows
from nnunet_lungext.networks.norm import InstanceNorm


def _block(channels: int, kernel: Sequence[int]) -> nn.Sequential:
    padding = [width // 2 for width in kernel]
    convolution = convert_dim_to_conv_op(len(kernel))(channels, channels, kernel, padding=padding, bias=False)
    return nn.Sequential(convolution, InstanceNorm(channels), nn.ReLU(inplace=True))


class FeatureSelectionFusion(nn.Module):
    """Merges a decoder map and a skip, both (B, C, ...), into one map of that shape.

    Args:
        channels: C.
        kernel: The planned kernel at this level, for the one block that looks at neighbours.
    """

    def __init__(self, channels: int, kernel: Sequence[int]) -> None:
        super().__init__()
        self.channel_gate = nn.Linear(2 * channels, 2 * channels, bias=False)
        self.reduction = nn.Linear(2 * channels, channels, bias=False)
        self.spatial_gates = nn.ModuleList(nn.Linear(channels, 1) for _ in range(2))
        self.wide_block = _block(channels, kernel)
        self.point_block = _block(channels, [1] * len(kernel))
        self.output_block = _block(channels, [1] * len(kernel))

    def select(self, first: Tensor, second: Tensor) -> Tensor:
        """Gates [first; second] by channel, reduces it to C channels and gates that by voxel.

        The channel gate is folded into the reduction's weights, so the maps are neither joined nor rescaled.
        """
        gate = torch.sigmoid(self.channel_gate(torch.cat([spatial_mean(first), spatial_mean(second)], 1)))
        first_weights, second_weights = (gate[:, :, None] * self.reduction.weight.T).chunk(2, 1)
        # One matrix product per slice: with one per sample, the weight gradient would occupy only B thread blocks.
        first_rows, second_rows = (voxel_rows(x).unflatten(1, (x.shape[2], -1)) for x in (first, second))
        reduced = first_rows @ first_weights[:, None] + second_rows @ second_weights[:, None]
        spatial = torch.sigmoid(self.spatial_gates[0](first_rows) + self.spatial_gates[1](second_rows))
        return from_voxel_rows((spatial * reduced).flatten(1, 2), first)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        selected = self.select(first, second)
        return selected + self.output_block(self.wide_block(selected) * self.point_block(selected))
