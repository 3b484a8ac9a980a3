"""How well the student has lately found the lesions of labelled patches."""

import torch
from torch import Tensor, nn

from nnunet_lungext.training.ranks import Ranks
from nnunet_lungext.training.schedules import ema_decay

RECENT_FIT = "recent fit"
_DECAY = 0.99


class RecentFit(nn.Module):
    """Moving averages for each foreground label or region, as shares of the voxels. They stay on the device."""

    shares: Tensor

    def __init__(self, channels: int, total_steps: int, ranks: Ranks) -> None:
        super().__init__()
        self.register_buffer("shares", torch.zeros(4, channels, device=ranks.device))
        self._total_steps = total_steps
        self._ranks = ranks

    @torch.no_grad()
    def note(self, step: int, predicted: Tensor, true: Tensor, valid: Tensor | None) -> None:
        """Takes maps (B, channels, ...). The predicted ones are hard; warped true ones may be soft."""
        best_known = true
        if valid is not None:
            best_known, predicted, true = true.where(valid, predicted), predicted * valid, true * valid
        means = [each.flatten(2).mean((0, 2)) for each in (predicted * true, predicted, true, best_known)]
        latest = self._ranks.mean(torch.stack(means))
        self.shares.lerp_(latest, 1 - ema_decay(step, _DECAY, self._total_steps))

    @property
    def usual_shares(self) -> Tensor:
        """Of whole patches. The prediction stands in for ignored voxels, since scribbles favour lesions."""
        return self.shares[3]

    @property
    def dice(self) -> Tensor:
        """That of the worst class, since a teacher that does not know one yet would teach that it is background.

        A class that no labelled patch has shown is left out. Until one has been shown, it is 0.
        """
        shared, predicted, true, _ = self.shares
        return (2 * shared / (predicted + true)).where(true > 0, 1).min() * true.any()
