"""Task-driven augmentation: one generator deforms patches, and another shifts their intensities."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from nnunet_lungext.losses.adversarial import critic_loss, fooling_loss
from nnunet_lungext.networks.fast import FastNetwork
from nnunet_lungext.networks.rcte.generators import Critic, Generator, Pyramid
from nnunet_lungext.training.optimisation import STUDENT, LossGroup
from nnunet_lungext.training.warping import displaced

DEFORMATION, INTENSITY = "deformation", "intensity"
# Shares of the run. The generators are off before the first, and frozen after the second.
_STARTS, _FREEZES = 0.01, 0.1
_LARGEST_DISPLACEMENT = 10
_REWARD_FOR_MAGNITUDE = 1e-3
# A warped mask of ones is this close to 1 only where no other voxel was mixed in.
_WHOLLY_VALID = 1 - 1e-3


class Generated(NamedTuple):
    """The images that one generator made, and the mean absolute value of its field."""

    images: Tensor
    magnitude: Tensor


@dataclass
class Changed:
    """A batch after the generators. `maps` and the boolean `valid` have moved with the images."""

    images: Tensor
    maps: Tensor
    valid: Tensor | None
    generated: dict[str, Generated] = field(default_factory=dict)


class LearnedAugmentation:
    """Holds a generator and a critic for each of `kinds`, which may be none.

    Args:
        moving_axes: Along how many of the last axes a deformation moves voxels.
    """

    def __init__(self, kinds: list[str], channels: int, moving_axes: int, pyramid: Pyramid) -> None:
        fields = {DEFORMATION: (moving_axes, _LARGEST_DISPLACEMENT), INTENSITY: (channels, 1)}
        self.generators = {kind: Generator(channels, *fields[kind], pyramid) for kind in kinds}
        self.critics = {kind: Critic(channels, pyramid) for kind in kinds}

    def networks(self) -> dict[str, FastNetwork]:
        """By the names under which their losses train them."""
        generators = {f"{kind} generator": network for kind, network in self.generators.items()}
        return {**generators, **{f"{kind} critic": network for kind, network in self.critics.items()}}

    def learns(self, share_done: float) -> bool:
        return bool(self.generators) and _STARTS <= share_done < _FREEZES

    def __call__(
        self, images: Tensor, maps: Tensor, valid: Tensor | None, share_done: float, *, learning: bool = False
    ) -> Changed:
        """Deforms a random half of the samples, and then shifts a half that is drawn anew.

        So each sample is as likely to be plain, deformed, shifted or both, while a step's shapes stay the same.
        """
        batch = Changed(images, maps, valid)
        if share_done < _STARTS:
            return batch
        with torch.set_grad_enabled(learning):
            for kind, generator in self.generators.items():
                if count := (len(images) + random.getrandbits(1)) // 2:
                    chosen = torch.randperm(len(images), device=images.device)[:count]
                    change = _deform if kind == DEFORMATION else _shift
                    # Each generator answers for its own field only.
                    values = generator.train(learning)(batch.images.detach().index_select(0, chosen))
                    batch.generated[kind] = Generated(change(batch, chosen, values), values.abs().mean())
        return batch

    def of_labelled(self, images: Tensor, maps: Tensor, valid: Tensor | None, share_done: float) -> Changed:
        """As a call, but the generators may learn, and a voxel counts if it is mostly made of annotated ones.

        Asking for wholly annotated ones would erase scribbles and single slices at the slightest deformation.
        """
        learning = self.learns(share_done)
        if valid is None:
            return self(images, maps, None, share_done, learning=learning)
        batch = self(images, torch.cat([maps * valid, valid], 1), None, share_done, learning=learning)
        weighted, annotated = batch.maps.split([maps.shape[1], 1], 1)
        batch.maps, batch.valid = weighted / annotated.clamp_min(0.5), annotated >= 0.5
        return batch

    def generator_loss(self, batch: Changed, supervised: Tensor) -> LossGroup:
        """The generators help the student, look like unlabelled patches, and are rewarded for large changes."""
        terms = {"supervised": supervised}
        for kind, made in batch.generated.items():
            fooling = fooling_loss(self.critics[kind](made.images))
            terms[f"{kind} generator"] = fooling - _REWARD_FOR_MAGNITUDE * made.magnitude
        return LossGroup(terms, trains=(STUDENT, *(f"{kind} generator" for kind in batch.generated)))

    def critic_losses(self, batch: Changed, unlabelled: Tensor) -> Iterator[LossGroup]:
        for kind, made in batch.generated.items():
            verdicts = self.critics[kind](torch.cat([unlabelled, made.images.detach()]))
            loss = critic_loss(*verdicts.split([len(unlabelled), len(made.images)]))
            yield LossGroup({f"{kind} critic": loss}, trains=(f"{kind} critic",))


def _deform(batch: Changed, chosen: Tensor, displacement: Tensor) -> Tensor:
    parts = [batch.images, batch.maps] + ([] if batch.valid is None else [batch.valid])
    stacked = torch.cat(parts, 1)
    moved = displaced(stacked.index_select(0, chosen), displacement)
    batch.images, batch.maps, *valid = stacked.index_copy(0, chosen, moved).split([part.shape[1] for part in parts], 1)
    batch.valid = valid[0] > _WHOLLY_VALID if valid else None
    # With the strides of the other critic's input, so that both share a compiled graph.
    return moved[:, : batch.images.shape[1]].clone(memory_format=torch.contiguous_format)


def _shift(batch: Changed, chosen: Tensor, shift: Tensor) -> Tensor:
    shifted = batch.images.detach().index_select(0, chosen) + shift
    batch.images = batch.images.index_add(0, chosen, shift)
    return shifted
