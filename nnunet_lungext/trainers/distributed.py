"""Lets nnU-Net's trainer run as one of several ranks, on GPUs or CPUs and on any number of machines.

nnU-Net's own DDP mode wraps one network, which would then exchange its gradients after every loss group. So it stays
off, and the `Updater` exchanges them.
"""

import secrets
from pathlib import Path
from typing import Any

import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_lungext import compat
from nnunet_lungext.errors import LungextError
from nnunet_lungext.parallel import usable_cores
from nnunet_lungext.settings import Settings
from nnunet_lungext.threads import limit_torch_threads
from nnunet_lungext.trainers import final_validation
from nnunet_lungext.training import refusals
from nnunet_lungext.training.batches import derived_seed
from nnunet_lungext.training.ranks import Ranks


class DistributedTrainer(nnUNetTrainer):
    """A subclass sets `settings` and `ranks` before it calls this constructor.

    Attributes:
        run_seed: What all of the run's random numbers derive from.
        unforced_in_batch: How many labelled samples, over all ranks, are not forced to hold foreground.
        unforced_here: How many of those this rank has. They are the first in its batch.
    """

    settings: Settings
    ranks: Ranks
    oversample_foreground_percent: float

    def __init__(
        self, plans: dict, configuration: str, fold: int | str, dataset_json: dict, device: torch.device
    ) -> None:
        super().__init__(plans, configuration, fold, dataset_json, device)
        ranks, self.device = self.ranks, self.ranks.device
        compat.set_ranks(self, rank=ranks.rank, world_size=ranks.count, local_world_size=ranks.on_this_machine)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        seed = secrets.randbits(32) if self.settings.seed is None else self.settings.seed
        self.run_seed = derived_seed(seed, f"fold {fold}")
        limit_torch_threads(self.own_cores)

    @property
    def seed(self) -> int:
        """The seed of this rank's patches and noise."""
        return derived_seed(self.run_seed, "rank", self.ranks.rank) if self.ranks.rank else self.run_seed

    @property
    def own_cores(self) -> int:
        return max(1, usable_cores() // self.ranks.on_this_machine)

    @property
    def student(self) -> Any:
        """`network` may be compiled, which hides its parts."""
        return getattr(self.network, "_orig_mod", self.network)

    def join_ranks(self) -> None:
        """Comes as late as it can: in a process group, nnU-Net loads pretrained weights to the global rank's GPU."""
        self.ranks.join()
        self.run_seed, log = self.ranks.gather((self.run_seed, Path(self.log_file).name))[0]
        if self.ranks.count > 1 and not all(self.ranks.gather(Path(self.output_folder, log).exists())):
            raise LungextError("The processes do not share one nnUNet_results. Put it where every machine sees it.")

    def print_to_log_file(self, *args: Any, **options: Any) -> None:
        if self.ranks.rank == 0:
            super().print_to_log_file(*args, **options)

    def _set_batch_size_and_oversample(self) -> None:
        whole = self.configuration_manager.batch_size
        own = self.ranks.share(whole)
        # nnU-Net's loader forces the last samples of a batch.
        self.unforced_in_batch = round(whole * (1 - self.oversample_foreground_percent))
        self.unforced_here = sum(sample < self.unforced_in_batch for sample in own)
        self.batch_size = len(own)
        if self.ranks.count > 1:
            self.oversample_foreground_percent = 1 - self.unforced_here / len(own)

    def do_split(self) -> tuple[list[str], list[str]]:
        """Rank 0 reads or creates the split for all ranks, in place of nnU-Net's own broadcast."""
        return self.ranks.on_first(self._read_split)

    def _read_split(self) -> tuple[list[str], list[str]]:
        return super().do_split()

    def set_deep_supervision_enabled(self, enabled: bool) -> None:
        self.student.decoder.deep_supervision = enabled

    def on_validation_epoch_end(self, val_outputs: list[dict]) -> None:
        super().on_validation_epoch_end([output for each in self.ranks.gather(val_outputs) for output in each])

    @refusals.without_traceback()
    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        self.join_ranks()
        cases, directory = self.do_split()[1], Path(self.output_folder, "validation")
        self.set_deep_supervision_enabled(False)
        local_cases = cases[self.ranks.rank :: self.ranks.count]
        final_validation.predict_cases(self, local_cases, directory, save_probabilities=save_probabilities)
        self.set_deep_supervision_enabled(True)
        # A barrier: every rank's masks must be complete before they are scored.
        self.ranks.gather(None)
        self.ranks.on_first(lambda: final_validation.write_summary(self, directory, min(len(cases), self.own_cores)))
        self.ranks.leave_at_exit()
