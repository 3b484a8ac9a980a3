"""LMSA-Net, with one stage for each stage of the planned U-Net."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from dynamic_network_architectures.building_blocks.simple_conv_blocks import StackedConvBlocks
from dynamic_network_architectures.initialization.weight_init import InitWeights_He
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nnunet_lungext.networks.fast import FastNetwork
from nnunet_lungext.networks.lmsa.acon import AconC, MetaAcon
from nnunet_lungext.networks.lmsa.axis_gates import CoordinateAttention, LocalChannelAttention
from nnunet_lungext.networks.lmsa.msca import MultiScaleAttention
from nnunet_lungext.networks.upsampling import upsample
from nnunet_lungext.settings.lmsa import Activation, LmsaSettings

# A tuple, since torch 2.6 cannot compile a union of types.
_BATCH_NORMS = (nn.BatchNorm2d, nn.BatchNorm3d)
_ACTIVATIONS: dict[Activation, Callable[[int], nn.Module]] = {
    "meta_acon": MetaAcon,
    "acon_c": AconC,
    "swish": lambda _: nn.SiLU(),
    "relu": lambda _: nn.ReLU(inplace=True),
    "leaky_relu": lambda _: nn.LeakyReLU(inplace=True),
}


class NormAndActivation(nn.Module):
    def __init__(self, norm: nn.Module, activation: nn.Module) -> None:
        super().__init__()
        self.norm = norm
        self.activation = activation

    def forward(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """`dtype` is the type from the norm onwards, by default that of x."""
        normed = self.norm(x).to(dtype or x.dtype)
        if not isinstance(self.activation, MetaAcon):
            return self.activation(normed)
        # After instance norm every sample has the same mean, which would make Meta-ACON an ACON-C.
        return self.activation(normed, normed if isinstance(self.norm, _BATCH_NORMS) else x)


class EncoderStage(nn.Module):
    """F = act(norm(conv(x))), where conv strides and sets the width. Then out = act(norm(F + conv_1(MSCA(F)))).

    Without attention the second half is an ordinary block, act(norm(conv(F))).
    """

    def __init__(self, planned: Any, level: int, inputs: int, channels: int, settings: LmsaSettings) -> None:
        super().__init__()
        kernel = planned.kernel_sizes[level]
        padding = [width // 2 for width in kernel]
        conv = partial(planned.conv_op, out_channels=channels, bias=planned.conv_bias)
        norm = partial(planned.norm_op, **planned.norm_op_kwargs or {})
        activation = _ACTIVATIONS[settings.lmsa_activation]

        self.entry = nn.Sequential(
            conv(inputs, kernel_size=kernel, stride=planned.strides[level], padding=padding),
            NormAndActivation(norm(channels), activation(channels)),
        )
        self.residual = settings.lmsa_attention != "off"
        if self.residual:
            mixer = {
                "lca": lambda: LocalChannelAttention(channels),
                "coordinate": lambda: CoordinateAttention(channels, len(kernel), norm),
                "conv": lambda: conv(channels, kernel_size=1),
            }[settings.lmsa_attention]()
            self.body: Any = nn.Sequential(MultiScaleAttention(channels, kernel, mixer), conv(channels, kernel_size=1))
        else:
            self.body = conv(channels, kernel_size=kernel, padding=padding)
        self.exit = NormAndActivation(norm(channels), activation(channels))

    def forward(self, x: Tensor) -> Tensor:
        features = self.entry(x)
        if not self.residual:
            return self.exit(self.body(features))
        if features.dtype != torch.float16:
            return self.exit(features + self.body(features))
        msca, projection = self.body
        parts = (features, msca.attention(features), projection)
        # Recomputed in the backward pass, so that its fp32 maps are not kept.
        total = checkpoint(_residual_in_fp32, *parts, use_reentrant=False, preserve_rng_state=False)
        return self.exit(total, torch.float16)


def _residual_in_fp32(features: Tensor, attention: Tensor, projection: nn.Module) -> Tensor:
    """A norm turns a spot on a flat tile into values in the hundreds, and fp16 cannot hold their square."""
    with torch.autocast(features.device.type, enabled=False):
        return features + projection(attention.float() * features)


class InterpolatingDecoder(nn.Module):
    """At each level, from the coarsest: upsample, join the skip, and two blocks of convolution, norm and ReLU."""

    def __init__(self, planned: Any, widths: Sequence[int], outputs: int, deep_supervision: bool) -> None:
        super().__init__()
        self.deep_supervision = deep_supervision
        levels = range(len(widths) - 2, -1, -1)
        self.strides = [planned.strides[level + 1] for level in levels]
        self.stages = nn.ModuleList(
            StackedConvBlocks(
                num_convs=2,
                conv_op=planned.conv_op,
                input_channels=widths[level + 1] + widths[level],
                output_channels=widths[level],
                kernel_size=planned.kernel_sizes[level],
                initial_stride=1,
                conv_bias=planned.conv_bias,
                norm_op=planned.norm_op,
                norm_op_kwargs=planned.norm_op_kwargs,
                nonlin=nn.ReLU,
                nonlin_kwargs={"inplace": True},
            )
            for level in levels
        )
        # nnU-Net leaves the heads out of pretrained weights by this name.
        self.seg_layers = nn.ModuleList(planned.conv_op(widths[level], outputs, 1) for level in levels)

    def forward(self, skips: list[Tensor]) -> Tensor | list[Tensor]:
        x, logits = skips[-1], []
        for stride, stage, head, skip in zip(self.strides, self.stages, self.seg_layers, skips[-2::-1], strict=True):
            x = stage(torch.cat([upsample(x, stride), skip], 1))
            if self.deep_supervision:
                logits.append(head(x))
        return logits[::-1] if self.deep_supervision else self.seg_layers[-1](x)


class LmsaSegmenter(FastNetwork):
    """Returns logits: a list with the finest first under `decoder.deep_supervision`, otherwise the finest alone.

    Args:
        planned: The encoder of nnU-Net's plain or residual U-Net. It gives the widths, kernels, strides and norm.
    """

    def __init__(
        self, planned: Any, inputs: int, outputs: int, *, settings: LmsaSettings, deep_supervision: bool
    ) -> None:
        super().__init__()
        widths = [round(settings.lmsa_width * width) for width in planned.output_channels]
        self.encoder = nn.ModuleList(
            EncoderStage(planned, level, before, width, settings)
            for level, (before, width) in enumerate(zip([inputs, *widths], widths, strict=False))
        )
        self.decoder = InterpolatingDecoder(planned, widths, outputs, deep_supervision)
        self.apply(InitWeights_He())

    def compute(self, x: Tensor) -> Tensor | list[Tensor]:
        skips = []
        for stage in self.encoder:
            x = stage(x)
            skips.append(x)
        return self.decoder(skips)
