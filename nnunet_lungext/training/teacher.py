"""The mean teacher."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from nnunet_lungext.training.compilation import compile_static
from nnunet_lungext.training.schedules import ema_decay


def _floats(module: nn.Module) -> list[Tensor]:
    return [tensor for tensor in (*module.parameters(), *module.buffers()) if tensor.is_floating_point()]


class Teacher:
    """An fp32 moving average of a student, in eval mode and without gradients."""

    def __init__(self, student: nn.Module, decay: float, total_steps: int, *, compiled: bool = False) -> None:
        self.student = student
        self.network = copy.deepcopy(student).requires_grad_(False).eval()
        self._forward = compile_static(self.network) if compiled else self.network
        self._decay = decay
        self._total_steps = total_steps

    @torch.no_grad()
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._forward(*args, **kwargs)

    def copy_student(self) -> None:
        self.network.load_state_dict(self.student.state_dict())

    @torch.no_grad()
    def update(self, step: int, allowed: Tensor | None = None) -> None:
        """Moves towards the student, after the optimiser has taken the step of that number.

        Args:
            allowed: A boolean on the device, which the host never reads. False leaves the teacher as it is.
        """
        share = 1 - ema_decay(step, self._decay, self._total_steps)
        own, students = _floats(self.network), _floats(self.student)
        if allowed is None:
            torch._foreach_lerp_(own, students, share)
        else:
            # With a weight on the device, lerp would start one kernel for each tensor.
            moves = torch._foreach_sub(students, own)
            torch._foreach_mul_(moves, share * allowed)
            torch._foreach_add_(own, moves)
