"""FSFMT-Net's segmentation network, built around the planned U-Net."""

import math
from typing import Any

import torch
from dynamic_network_architectures.building_blocks.simple_conv_blocks import ConvDropoutNormReLU
from torch import Tensor, nn

from nnunet_lungext.networks.fast import FastNetwork
from nnunet_lungext.networks.fsfmt.fsfm import FeatureSelectionFusion
from nnunet_lungext.networks.fsfmt.fusion import AUXILIARY_AXES, AttentionFusion, halve
from nnunet_lungext.networks.layout import spatial_mean


class FsfmDecoder(nn.Module):
    """The planned decoder's layers, with FSFM in place of one level's concatenation.

    Args:
        planned: nnU-Net's plain or residual-encoder U-Net.
        fsfm_level: 0 is the finest level. None keeps every concatenation.
        bottom_head: Also give logits for the encoder's last map, as the paper's fourth scale does.
    """

    def __init__(self, planned: Any, fsfm_level: int | None, bottom_head: bool) -> None:
        super().__init__()
        encoder, decoder = planned.encoder, planned.decoder
        self.deep_supervision = decoder.deep_supervision
        self.transpconvs, self.stages, self.seg_layers = decoder.transpconvs, decoder.stages, decoder.seg_layers
        self.fsfm_level = fsfm_level
        if fsfm_level is not None:
            channels, kernel = encoder.output_channels[fsfm_level], encoder.kernel_sizes[fsfm_level]
            self.fsfm = FeatureSelectionFusion(channels, kernel)
            narrower = ConvDropoutNormReLU(
                encoder.conv_op,
                channels,
                channels,
                kernel,
                stride=1,
                conv_bias=encoder.conv_bias,
                norm_op=encoder.norm_op,
                norm_op_kwargs=encoder.norm_op_kwargs,
                dropout_op=encoder.dropout_op,
                dropout_op_kwargs=encoder.dropout_op_kwargs,
                nonlin=encoder.nonlin,
                nonlin_kwargs=encoder.nonlin_kwargs,
            )
            self.stages[-1 - fsfm_level].convs[0] = narrower.apply(planned.initialize)
            self.fsfm.apply(planned.initialize)
        if bottom_head:
            # Among the other heads, since nnU-Net leaves those out of pretrained weights by name.
            head = encoder.conv_op(encoder.output_channels[-1], decoder.num_classes, 1)
            self.seg_layers.insert(0, head.apply(planned.initialize))

    def forward(self, skips: list[Tensor]) -> Tensor | list[Tensor]:
        maps = [skips[-1]]
        for level, upsample, stage in zip(
            reversed(range(len(self.stages))), self.transpconvs, self.stages, strict=True
        ):
            pair = (upsample(maps[-1]), skips[level])
            maps.append(stage(self.fsfm(*pair) if level == self.fsfm_level else torch.cat(pair, 1)))
        if not self.deep_supervision:
            return self.seg_layers[-1](maps[-1])
        supervised_maps = maps[-len(self.seg_layers) :]
        return [head(features) for head, features in zip(self.seg_layers, supervised_maps, strict=True)][::-1]


class FsfmtSegmenter(FastNetwork):
    """One shared encoder on the image and two halved copies, attention fusion at each level, and the FSFM decoder.

    Returns logits: a list with the finest first under `decoder.deep_supervision`, otherwise the finest alone.
    """

    def __init__(self, planned: Any, *, three_inputs: bool, fsfm_level: int | None, bottom_head: bool) -> None:
        super().__init__()
        self.encoder = planned.encoder
        self.fusions = nn.ModuleList(map(AttentionFusion, self.encoder.output_channels) if three_inputs else [])
        self.decoder = FsfmDecoder(planned, fsfm_level, bottom_head)
        self.total_stride = [math.prod(strides) for strides in zip(*self.encoder.strides, strict=True)]

    def compute(self, x: Tensor) -> Tensor | list[Tensor]:
        skips = self.encoder(x)
        if len(self.fusions):
            inputs = [halve(x, axis, self.total_stride[axis]) for axis in AUXILIARY_AXES]
            auxiliary = [[spatial_mean(features) for features in self.encoder(halved)] for halved in inputs]
            skips = [fuse(skip, means) for fuse, skip, *means in zip(self.fusions, skips, *auxiliary, strict=True)]
        return self.decoder(skips)
