"""FSFMT-Net's discriminator, which tells predictions on labelled scans from those on unlabelled ones."""

from collections.abc import Sequence

import torch
from dynamic_network_architectures.building_blocks.helper import convert_dim_to_conv_op
from torch import Tensor, nn
from torch.nn import functional

from nnunet_lungext.networks.fast import FastNetwork
from nnunet_lungext.networks.fsfmt.dynamic_convolution import DynamicConvolution
from nnunet_lungext.networks.fsfmt.feature_selection import AdaptiveFeatureSelection
from nnunet_lungext.networks.fsfmt.triple_attention import TripleAttention
from nnunet_lungext.networks.layout import scale_channels, spatial_mean
from nnunet_lungext.networks.norm import WholeSampleNorm
from nnunet_lungext.settings import Settings

MOST_LAYERS = 4


class _Layer(nn.Module):
    """Triple attention and a dynamic convolution (TADC), or a plain convolution; then norm and activation."""

    def __init__(self, inputs: int, outputs: int, stride: Sequence[int], settings: Settings, *, tadc: bool) -> None:
        super().__init__()
        self.attention = TripleAttention(len(stride), final_gate=settings.fsfmt_final_gate) if tadc else None
        self.convolution = (
            DynamicConvolution(
                inputs, outputs, stride, kernels=settings.fsfmt_kernels, depthwise=settings.fsfmt_depthwise
            )
            if tadc
            else convert_dim_to_conv_op(len(stride))(inputs, outputs, 3, stride, padding=1, bias=False)
        )
        self.norm = WholeSampleNorm(outputs)

    def forward(self, x: Tensor, temperature: Tensor | float) -> Tensor:
        x = self.convolution(x) if self.attention is None else self.convolution(self.attention(x), temperature)
        return functional.leaky_relu(self.norm(x), 0.2)


class Discriminator(FastNetwork):
    """Maps an image (B, C, ...) and its predicted probabilities (B, K, ...) to one logit each, (B,).

    Args:
        strides: The planned encoder's strides. The first four that downsample give a layer each.
        first_width: Channels after the first layer. Each further layer doubles them.
    """

    def __init__(
        self, image_channels: int, classes: int, strides: Sequence[Sequence[int]], first_width: int, settings: Settings
    ) -> None:
        super().__init__()
        strides = [stride for stride in strides if max(stride) > 1][:MOST_LAYERS]
        widths = [image_channels + classes] + [first_width << layer for layer in range(len(strides))]
        self.feature_selection = (
            nn.Identity()
            if settings.fsfmt_afs == "off"
            else AdaptiveFeatureSelection(image_channels, len(strides[0]), settings.fsfmt_afs)
        )
        self.layers = nn.ModuleList(
            _Layer(widths[index], widths[index + 1], stride, settings, tadc=index < settings.fsfmt_tadc_layers)
            for index, stride in enumerate(strides)
        )
        self.output = nn.Linear(widths[-1], 1)

    def compute(self, image: Tensor, probabilities: Tensor, temperature: Tensor | float) -> Tensor:
        x = torch.cat([self.feature_selection(image), probabilities], 1)
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        for index, layer in enumerate(self.layers):
            if index and self.training:
                x = scale_channels(x, functional.dropout(x.new_ones(x.shape[:2]), 0.5))
            x = layer(x, temperature)
        return self.output(spatial_mean(x))[:, 0]
