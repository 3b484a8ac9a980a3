"""Two U-Nets: the first predicts PET from CT, and the second segments the CT with the first one's decoder maps."""

from typing import Literal, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nnunet_lungext.networks.connected.layouts import Layers
from nnunet_lungext.networks.fast import FastNetwork
from nnunet_lungext.settings import Precision


class PetUNet(FastNetwork):
    """U1, which maps an image (B, C, ...) to its pseudo-PET (B, 1, ...)."""

    def __init__(self, layers: Layers) -> None:
        super().__init__()
        self.encoder = nn.ModuleList(layers.down)
        self.decoder = nn.ModuleList(layers.up)
        self.head = layers.heads[-1]

    def decoder_maps(self, x: Tensor, *, checkpointed: bool = False) -> list[Tensor]:
        """Returns the output of each decoder stage, finest first.

        Args:
            checkpointed: Keep only the stages' outputs, and compute the rest again in the backward pass.
        """

        def run(stage: nn.Module, *maps: Tensor) -> Tensor:
            return checkpoint(stage, *maps, use_reentrant=False) if checkpointed else stage(*maps)

        skips = [x]
        for stage in self.encoder:
            skips.append(run(stage, skips[-1]))
        maps = [skips.pop()]
        for stage in self.decoder:
            maps.append(run(stage, maps[-1], skips.pop()))
        return maps[:0:-1]

    def compute(self, x: Tensor) -> Tensor:
        return self.head(self.decoder_maps(x)[0])


class _Decoder(nn.Module):
    """U2's decoder, with the attribute names that nnU-Net looks for."""

    def __init__(self, layers: Layers, deep_supervision: bool) -> None:
        super().__init__()
        self.deep_supervision = deep_supervision
        self.stages = nn.ModuleList(layers.up)
        self.seg_layers = nn.ModuleList(layers.heads)

    def forward(self, skips: list[Tensor]) -> list[Tensor]:
        maps = [skips.pop()]
        for stage in self.stages:
            maps.append(stage(maps[-1], skips.pop()))
        heads = list(self.seg_layers)[::-1] if self.deep_supervision else [self.seg_layers[-1]]
        return [head(features) for head, features in zip(heads, maps[::-1][: len(heads)], strict=True)]


class ConnectedUNet(FastNetwork):
    """Returns logits: a list with the finest first under `decoder.deep_supervision`, otherwise the finest alone.

    Args:
        pet: U1's layers.
        segmentation: U2's layers, which must be linked.
        checkpointing: When both U-Nets run with gradients, recompute U1's activations rather than keep them.
    """

    def __init__(self, pet: Layers, segmentation: Layers, *, deep_supervision: bool, checkpointing: bool) -> None:
        super().__init__()
        self.pet_unet = PetUNet(pet)
        self.encoder = nn.ModuleList(segmentation.down)
        self.decoder = _Decoder(segmentation, deep_supervision)
        self.checkpointing = checkpointing

    def accelerate(self, precision: Precision) -> Self:
        # The teacher and the pseudo-PET's prediction run U1 by itself.
        self.pet_unet.accelerate(precision)
        return super().accelerate(precision)

    def compute(self, x: Tensor, output: Literal["logits", "pet", "both"] = "logits") -> Tensor | list[Tensor]:
        """`pet` runs U1 alone. `both` returns one list: the pseudo-PET, and then the logits."""
        if output == "pet":
            return self.pet_unet.compute(x)
        links = self.pet_unet.decoder_maps(x, checkpointed=self.checkpointing and torch.is_grad_enabled())
        pet = [self.pet_unet.head(links[0])] if output == "both" else []
        skips: list[Tensor] = []
        for stage in self.encoder:
            skips.append(stage(links.pop(0), skips[-1]) if skips else stage(x))
        outputs = pet + self.decoder(skips)
        return outputs if pet or self.decoder.deep_supervision else outputs[0]
