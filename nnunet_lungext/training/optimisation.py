"""Optimisers, their schedule, and the update of several networks in one step."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from nnunetv2.training.lr_scheduler.polylr import PolyLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer

from nnunet_lungext.settings import Settings
from nnunet_lungext.training.ranks import Ranks

STUDENT = "student"
_USUAL_LEARNING_RATES = {"sgd": 1e-2, "adam": 3e-4, "rmsprop": 1e-4}
# As in nnU-Net.
_LARGEST_GRADIENT_NORM = 12


@dataclass(frozen=True)
class LossGroup:
    """Losses that share a forward pass. They are logged as they are, and `weight` times their sum is minimised.

    Only the optimisers named in `trains` receive gradients; these pass through any other network and leave it alone.
    In all groups that train an optimiser, the same name must come first: it chooses the loss scale.
    """

    terms: dict[str, Tensor]
    weight: float | Tensor = 1.0
    trains: tuple[str, ...] = (STUDENT,)


def learning_rate(settings: Settings) -> float:
    return settings.learning_rate or _USUAL_LEARNING_RATES[settings.optimizer]


def student_optimizer(network: nn.Module, settings: Settings) -> Optimizer:
    """SGD and Adam are fused, which lets them skip a non-finite step without asking the device first."""
    parameters, rate, decay = list(network.parameters()), learning_rate(settings), settings.weight_decay
    if settings.optimizer == "adam":
        return torch.optim.Adam(parameters, rate, weight_decay=decay, fused=True)
    if settings.optimizer == "rmsprop":
        return torch.optim.RMSprop(parameters, rate, weight_decay=decay, momentum=0.9)
    optimizer = torch.optim.SGD(parameters, rate, weight_decay=decay, momentum=0.99, nesterov=True, fused=True)
    # Fused SGD leaves these uninitialised if its first step is skipped, as it often is under fp16.
    for parameter in parameters:
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


class _CosineSchedule(PolyLRScheduler):
    """Falls to a tenth of the initial rate."""

    def step(self, current_step: int | None = None) -> None:
        share = 0.55 + 0.45 * math.cos(math.pi * (current_step or 0) / self.max_steps)
        for group in self.optimizer.param_groups:
            group["lr"] = self.initial_lr * share


def learning_rate_schedule(optimizer: Optimizer, settings: Settings) -> PolyLRScheduler:
    """Returns a schedule that nnU-Net steps with the number of each epoch."""
    if settings.schedule == "cosine":
        return _CosineSchedule(optimizer, learning_rate(settings), settings.epochs)
    exponent = 0.9 if settings.schedule == "poly" else 0
    return PolyLRScheduler(optimizer, learning_rate(settings), settings.epochs, exponent)


def clip_gradients(parameters: Iterable[Tensor]) -> Tensor:
    """Equals `clip_grad_norm_` with nnU-Net's limit, without its operation per parameter. Returns the norm before."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
    torch._foreach_mul_(gradients, (_LARGEST_GRADIENT_NORM / (norm + 1e-6)).clamp_max(1))
    return norm


class Updater:
    """Backpropagates loss groups one by one and then steps their optimisers, without waiting for the device.

    Gradients are averaged over the ranks once per step. An optimiser whose gradients are not finite skips the step.

    Attributes:
        skipped_in_a_row: How many of the student's latest steps were skipped.
    """

    def __init__(self, ranks: Ranks, *, fp16: bool) -> None:
        self.optimizers: dict[str, Optimizer] = {}
        self._ranks = ranks
        # Other precisions need no scaling, but keep the scalers for their skipping.
        self._fixed_scale = None if fp16 else 1.0
        # A discriminator overflows fp16 at scales that the student needs for its small gradients, so each has its own.
        self._scalers: dict[str, torch.GradScaler] = {}
        self.skipped_in_a_row = torch.zeros((), device=ranks.device)
        # For each optimiser that has gradients, whose scaler scaled them.
        self._pending: dict[str, str] = {}
        self._losses: list[Tensor] = []

    def _scaler(self, name: str) -> torch.GradScaler:
        if name not in self._scalers:
            self._scalers[name] = torch.GradScaler(self._ranks.device.type, init_scale=self._fixed_scale or 2.0**16)
            # It sets itself up on first use, and a rank's first gradients may come from the other ranks.
            self._scalers[name].scale(self.skipped_in_a_row)
        return self._scalers[name]

    def _parameters(self, names: Iterable[str]) -> list[Tensor]:
        groups = [group for name in names for group in self.optimizers[name].param_groups]
        return [parameter for group in groups for parameter in group["params"] if parameter.requires_grad]

    def backward(self, group: LossGroup) -> Tensor:
        """Accumulates a group's gradients, and returns its weighted loss."""
        loss = group.weight * torch.stack(list(group.terms.values())).sum()
        self._scaler(group.trains[0]).scale(loss).backward(inputs=self._parameters(group.trains))
        self._pending |= dict.fromkeys(group.trains, group.trains[0])
        self._losses.append(loss.detach())
        return loss.detach()

    def _average_gradients(self) -> None:
        """A parameter that got no gradient here, but did on another rank, counts as having one of zero."""
        reached = {name: [each.grad is not None for each in self._parameters([name])] for name in self._pending}
        everyone = self._ranks.gather((self._pending, reached))
        self._pending = {name: scaler for pending, _ in everyone for name, scaler in pending.items()}
        gradients = []
        for name in self._pending:
            by_rank = [flags[name] for _, flags in everyone if name in flags]
            for parameter, *has_gradient in zip(self._parameters([name]), *by_rank, strict=True):
                if any(has_gradient):
                    if parameter.grad is None:
                        parameter.grad = torch.zeros_like(parameter)
                    gradients.append(parameter.grad)
        self._ranks.average(gradients)

    def step(self) -> dict[str, Tensor]:
        """Steps each optimiser that has gradients, and returns whether it had to skip."""
        if self._ranks.count > 1:
            self._average_gradients()
        skipped = {}
        for name, scaled_by in self._pending.items():
            optimizer, scaler = self.optimizers[name], self._scaler(scaled_by)
            scaler.unscale_(optimizer)
            skipped[name] = ~clip_gradients(self._parameters([name])).isfinite()
            scaler.step(optimizer)
            optimizer.zero_grad()
        self._update_scales([self._scalers[name] for name in set(self._pending.values())])
        self._pending, self._losses = {}, []
        if STUDENT in skipped:
            self.skipped_in_a_row = (self.skipped_in_a_row + 1) * skipped[STUDENT]
        return skipped

    def _update_scales(self, scalers: Iterable[torch.GradScaler]) -> None:
        """A NaN in a scan is no overflow. If each one halved the scale, the gradients would soon vanish in fp16."""
        if self._fixed_scale:
            for scaler in scalers:
                scaler.update(self._fixed_scale)
            return
        one = torch.ones((), device=self._ranks.device)
        losses_finite = self._ranks.mean(sum(self._losses, one)).isfinite()
        for scaler in scalers:
            before = scaler.scale(one)
            scaler.update()
            scaler.update(scaler.scale(one).where(losses_finite, before).clamp_min(1))

    def state_dict(self) -> dict[str, Any]:
        """Returns fp16's loss scales. Precision may change on resuming, and a fixed scale must never meet them."""
        return {} if self._fixed_scale else {name: scaler.state_dict() for name, scaler in self._scalers.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not self._fixed_scale:
            for name, scaler in state.items():
                self._scaler(name).load_state_dict(scaler)


@contextmanager
def sound_statistics(networks: Iterable[nn.Module], ranks: Ranks) -> Iterator[None]:
    """Keeps batch norm's running statistics equal on all ranks, and finite, which skipping a step would not."""
    buffers = [each for network in networks for each in network.named_buffers()]
    statistics = [buffer for name, buffer in buffers if name.endswith(("running_mean", "running_var"))]
    if not statistics:
        yield
        return
    before = torch.cat(statistics)
    yield
    after = ranks.mean(torch.cat(statistics))
    torch._foreach_copy_(statistics, after.where(after.isfinite(), before).split(list(map(len, statistics))))
