"""The training loop. It can save and stop before any batch, and go on from there as if it had not."""

import copy
import functools
import shutil
import signal
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch.utils._pytree import tree_map_only

from nnunet_lungext import checkpoint_files, compat
from nnunet_lungext.checkpoint_files import BEST, LATEST, PREVIOUS
from nnunet_lungext.errors import LungextError
from nnunet_lungext.files import atomic_path, read_json, write_json
from nnunet_lungext.planning.label_extent import labels_lie_in_chest
from nnunet_lungext.progress import progress_bar
from nnunet_lungext.redaction import redact_dataset_json
from nnunet_lungext.trainers.distributed import DistributedTrainer
from nnunet_lungext.training import checkpoints, command_line, health, refusals
from nnunet_lungext.training.background_writer import BackgroundWriter, copy_to_host
from nnunet_lungext.training.batches import Patches
from nnunet_lungext.training.curves import Curves
from nnunet_lungext.training.interruptions import SaveTimer, StopRequests
from nnunet_lungext.training.optimisation import Updater
from nnunet_lungext.training.plot_schedule import LoggerWithoutPlots, PlotSchedule
from nnunet_lungext.training.recent_fit import RECENT_FIT
from nnunet_lungext.training.results_folder import ResultsFolder
from nnunet_lungext.training.seen_data import SeenData

_PREDICTED = "foreground voxels in validation"
_ATTRIBUTES_WITH_CASE_NAMES = {"training_cases", "held_out_cases", "_inventory", "results", "_pretrained"}
_ATTRIBUTES_WITH_CASE_NAMES |= {"my_init_kwargs", "seen_data"}
_FINGERPRINT = "dataset_fingerprint.json"


class ResumableTrainer(DistributedTrainer):
    """A subclass provides `updater`, the loaders and `train_step`.

    Attributes:
        step: How many training steps are done.
        stateful: Whatever else has a `state_dict` that belongs in checkpoints, by name.
        resume_only: The same for what is large and can start afresh. Only a single process's latest checkpoint has it.
        seen_data: The cases and patients that the weights have been trained on.
        pretrained_from: The `PretrainedWeights.source` of a run that began with `-pretrained_weights`.
        labels_in_chest: Whether `lungext predict` may crop scans to the chest for this model.
        resources: What is released when training ends.
    """

    updater: Updater
    dataloader_train: Any
    dataloader_val: Any
    logger: Any
    current_epoch: int
    output_folder_base: str
    _best_ema: float | None

    def __init__(
        self, plans: dict, configuration: str, fold: int | str, dataset_json: dict, device: torch.device
    ) -> None:
        self.results = ResultsFolder.of(type(self).__name__, plans, configuration, fold, dataset_json)
        command_line.refuse_conflicting_flags(self.results.fold)
        self._to_continue = plans.get("continue_training", False)
        # Told of a new training, nnU-Net deletes the fold's Weights & Biases data, before that can be refused.
        plans["continue_training"] = self._to_continue or self.results.is_taken()
        self.stop_requests = StopRequests()
        # nnU-Net copies the description into checkpoints, debug.json and Weights & Biases.
        super().__init__(plans, configuration, fold, redact_dataset_json(dataset_json), device)
        self._install_exit_signal_handler()
        self.results.refuse_changed_plans()

        self.num_epochs = self.settings.epochs
        self.num_iterations_per_epoch = self.settings.iterations_per_epoch
        self.num_val_iterations_per_epoch = self.settings.val_iterations_per_epoch
        self.save_every = self.settings.save_every

        self.step = 0
        self.logger = LoggerWithoutPlots(self.logger)
        self.plot_schedule = PlotSchedule(self._plot_curves)
        self._best_writer = BackgroundWriter()
        self.curves = Curves(self.logger, self.ranks)
        self.stateful: dict[str, Any] = {"curves": self.curves}
        self.resume_only: dict[str, Any] = {}
        self.seen_data = SeenData()
        self.pretrained_from: dict[str, Any] | None = None
        self.labels_in_chest = False
        self.resources = ExitStack()
        self._save_timer = SaveTimer(self.settings.save_minutes)
        self._resumed_from: dict[str, list[int]] = {}
        self._finished = self._wrote_latest = False

    @property
    def total_steps(self) -> int:
        return self.num_epochs * self.num_iterations_per_epoch

    @property
    def _scores(self) -> list[float]:
        """The smoothed pseudo Dice of each finished epoch."""
        return self.logger.get_value("ema_fg_dice", None)

    # ---- The loop

    @refusals.without_traceback()
    def run_training(self) -> None:
        self.join_ranks()
        # nnU-Net does not look for the previous checkpoint.
        if self._to_continue and self.ranks.on_first(lambda: checkpoints.resumable_checkpoints(self.results.fold)):
            self.load_checkpoint(str(self.results.fold / PREVIOUS))
        self._to_continue = False
        if self._finished:
            self.print_to_log_file("This fold has finished its training, so it is only validated.")
            return
        if self.disable_checkpointing and self._resumed_from:
            raise LungextError("nnU-Net would delete the checkpoints at the end. Leave out --disable_checkpointing.")
        with self.resources:
            self.ranks.on_first(lambda: self.resources.enter_context(self.results.claimed(self._resumed_from)))
            self.resources.callback(self._stop_loaders)
            self.resources.enter_context(self._best_writer)
            self.on_train_start()
            # Or --c after an early failure would start from random weights.
            if command_line.train_flags().pretrained_weights:
                self.save_checkpoint(str(self.results.fold / LATEST))
            with self.stop_requests.held_back(), progress_bar() as bar:
                task = bar.add_task("Training", total=self.total_steps, completed=self.step)
                self._save_timer.restart()
                self._catch_up_on_best()
                while self.current_epoch < self.num_epochs and not self._stops_early():
                    self._train_epoch(lambda: bar.advance(task))
                    self._end_epoch()
                    if self.current_epoch < self.num_epochs:
                        self._exit_if_sigusr1_received(save=True)
                self.on_train_end()
        if number := max(self.ranks.gather(self.stop_requests.received)):
            self._exit(number)
        self._exit_if_sigusr1_received(save=False)

    def _read_split(self) -> tuple[list[str], list[str]]:
        # nnU-Net writes splits_final.json if there is none, and another fold must not read half of it.
        with self.results.one_at_a_time():
            return super()._read_split()

    def on_train_start(self) -> None:
        self.join_ranks()
        if self.step == 0:
            self.labels_in_chest = self.ranks.on_first(
                lambda: labels_lie_in_chest(self.plans_manager, self.results.dataset_json)
            )
        # nnU-Net would rewrite the files that all folds share in place, where a kill or a full disk cuts them off.
        with tempfile.TemporaryDirectory() as scratch:
            self.output_folder_base = scratch
            try:
                super().on_train_start()
            finally:
                self.output_folder_base = str(self.results.model)
            if self.ranks.rank == 0:
                self.results.store_plans()
                with atomic_path(self.results.model / _FINGERPRINT) as partial:
                    shutil.copyfile(Path(scratch, _FINGERPRINT), partial)
        # Its first record names the scratch folder.
        self._save_debug_information()

    def _save_debug_information(self) -> None:
        """nnU-Net writes every attribute into debug.json, and puts that file into a model's zip."""
        super()._save_debug_information()
        if self.ranks.rank == 0:
            attributes = read_json(path := self.results.fold / "debug.json")
            write_json(path, {key: attributes[key] for key in attributes if key not in _ATTRIBUTES_WITH_CASE_NAMES})

    def _train_epoch(self, count_step: Callable[[], None]) -> None:
        self.on_epoch_start()
        self.on_train_epoch_start()
        end = (self.current_epoch + 1) * self.num_iterations_per_epoch
        while self.step < end:
            self._save_or_stop()
            batch = next(self.dataloader_train)
            self.train_step(batch)
            count_step()
            # Reading the count makes the host wait for the device.
            if self.step % health.MOST_SKIPPED_STEPS == 0 or self.step == end:
                self._stop_if_diverged(batch)

    def _stop_if_diverged(self, batch: dict[str, Patches]) -> None:
        skipped = int(self.updater.skipped_in_a_row)
        if skipped >= min(health.MOST_SKIPPED_STEPS, self.total_steps):
            raise health.divergence(skipped, batch, self.curves.latest(), self.ranks)

    def _end_epoch(self) -> None:
        self.ranks.on_first(self._best_writer.wait)
        self.on_validation_epoch_start()
        outputs = []
        for _ in range(self.num_val_iterations_per_epoch):
            # Nothing of the validation is kept until it is complete, so a resumed run repeats it.
            self._save_or_stop()
            with torch.no_grad():
                outputs.append(self.validation_step(next(self.dataloader_val)["validation"]))
        outputs = tree_map_only(torch.Tensor, lambda tensor: tensor.cpu().numpy(), outputs)
        self.on_validation_epoch_end(outputs)
        for output in outputs:
            self.curves.record(_PREDICTED, float((output["tp_hard"] + output["fp_hard"]).sum()))

        means = self.curves.close_epoch(self.current_epoch)
        self.on_train_epoch_end([{"loss": means["total loss"]}])
        self.print_to_log_file(", ".join(f"{name} {mean:.4g}" for name, mean in means.items()))
        if warning := health.background_warning(self.curves.history()[_PREDICTED], self.num_epochs):
            self.print_to_log_file(warning)
        self.on_epoch_end()
        self.plot_schedule.add_epoch()

    def _plot_curves(self) -> None:
        if self.ranks.rank == 0:
            self.logger.wrapped.plot_progress_png(self.output_folder)
            self.curves.plot(self.results.fold / "losses.png")

    def _stops_early(self) -> bool:
        if stops := health.out_of_patience(self._scores, self.settings.patience):
            self.print_to_log_file(f"Stopping early: no new best pseudo Dice in {self.settings.patience} epochs.")
        return stops

    def on_train_end(self) -> None:
        super().on_train_end()
        self.plot_schedule.flush()
        if self.ranks.rank == 0:
            checkpoints.delete_previous(self.results.fold)

    def _stop_loaders(self) -> None:
        for loader in filter(None, (self.dataloader_train, self.dataloader_val)):
            loader.close()
        self.dataloader_train = self.dataloader_val = None

    # ---- Saving and resuming

    def _install_exit_signal_handler(self) -> None:
        """nnU-Net's own handler would stop only the rank that got the signal."""
        self.stop_requests.install_handlers()

    def _exit_if_sigusr1_received(self, *, save: bool) -> None:
        if any(self.ranks.gather(self.stop_requests.after_epoch)):
            if save:
                self.save_checkpoint(str(self.results.fold / LATEST))
            self._exit(signal.SIGUSR1)

    def _save_or_stop(self) -> None:
        """Signals and clocks differ between ranks, so all act when any has cause to."""
        self.stop_requests.install_handlers()
        number, due = max(self.ranks.gather((self.stop_requests.received, self._save_timer.is_due())))
        if number or due:
            self.save_checkpoint(str(self.results.fold / LATEST))
        if number:
            self._exit(number)

    def _exit(self, number: int) -> None:
        self.plot_schedule.flush()
        advice = "Checkpointing is disabled." if self.disable_checkpointing else "It is saved; continue with --c."
        self.print_to_log_file(f"{signal.Signals(number).name} stopped training after step {self.step}. {advice}")
        # As in nnU-Net 2.9, SIGUSR1 is a request and no failure.
        raise SystemExit(128 + number if number in (signal.SIGTERM, signal.SIGINT) else 0)

    def _catch_up_on_best(self) -> None:
        """nnU-Net writes an epoch's latest checkpoint before its best, and a kill may have come between them."""
        if self._scores and (self._best_ema is None or self._scores[-1] > self._best_ema):
            self._best_ema = self._scores[-1]
            self.save_checkpoint(str(self.results.fold / BEST))

    def save_checkpoint(self, filename: str) -> None:
        if self.disable_checkpointing:
            return
        path, save_stock = Path(filename).with_suffix(compat.CHECKPOINT_SUFFIXES[0]), super().save_checkpoint
        is_latest = path.name == LATEST
        extra = self.resume_only if is_latest and self.ranks.count == 1 else {}
        state = {
            "step": self.step,
            "epochs": len(self._scores),
            "seed": self.run_seed,
            **self.seen_data.to_state(),
            "pretrained_from": self.pretrained_from,
            "labels_in_chest": self.labels_in_chest,
            "parts": {name: part.state_dict() for name, part in self.stateful.items()},
            "resume_only": {name: part.state_dict() for name, part in extra.items()},
        }

        in_background = path.name == BEST and self._best_writer.is_open and self.ranks.rank == 0
        if in_background:
            state, save_stock = copy_to_host(state), super(ResumableTrainer, self._copy_saved_state()).save_checkpoint

        def write() -> None:
            # One that this process did not write may be the corrupt one that it fell back from.
            if is_latest and self._wrote_latest:
                checkpoints.keep_as_previous(path)
            with checkpoints.explain_write_errors(path):
                checkpoint_files.write_checkpoint(path, compat.capture_checkpoint(save_stock, path), state)

        # A later checkpoint records the best score, so the best checkpoint must be complete before it.
        self.ranks.on_first(self._best_writer.wait)
        self.ranks.on_first(functools.partial(self._best_writer.submit, write) if in_background else write)
        if is_latest:
            self._wrote_latest = True
            self._save_timer.restart()

    def _copy_saved_state(self) -> Self:
        """Returns a shallow copy of this trainer in which all that nnU-Net saves is frozen in host memory."""
        frozen = copy.copy(self)
        weights, moments, log = copy_to_host(
            (self.student.state_dict(), self.optimizer.state_dict(), self.logger.get_checkpoint())
        )
        frozen.network = SimpleNamespace(state_dict=lambda: weights)
        frozen.optimizer = SimpleNamespace(state_dict=lambda: moments)
        frozen.logger = SimpleNamespace(get_checkpoint=lambda: log)
        return frozen

    @refusals.without_traceback()
    def load_checkpoint(self, filename_or_checkpoint: str) -> None:
        """Under `--c`, takes the fold's newest intact checkpoint in place of the one that nnU-Net names."""
        self.join_ranks()
        stamps = self.ranks.on_first(self.results.checkpoint_stamps)
        path = self.ranks.on_first(lambda: self._checkpoint_to_load(Path(filename_or_checkpoint)))
        self._to_continue, self._finished = False, path.parent == self.results.fold and checkpoints.is_final(path)
        self._resumed_from = stamps if path.parent.samefile(self.results.fold) else {}
        # This also makes sure that nnU-Net 2.8, which unpickles without restriction, runs no code from the file.
        state = checkpoint_files.get_lungext_state(checkpoint_files.open_checkpoint(path), path)
        super().load_checkpoint(str(path))
        self.seen_data = SeenData.from_state(state)
        if self.fold != "all":
            refusals.refuse_changed_split(path, self.seen_data, self.do_split()[1])

        self.step, self.current_epoch, self.run_seed = state["step"], state["epochs"], state["seed"]
        self.pretrained_from, self.labels_in_chest = state.get("pretrained_from"), state["labels_in_chest"]
        # An unfinished epoch logs its start again.
        for values in self.logger.get_checkpoint().values():
            del values[self.current_epoch :]
        for name, part in self.stateful.items():
            # Some checkpoints are older than this average, which rebuilds itself in a hundred steps.
            if name != RECENT_FIT or name in state["parts"]:
                # An optimiser would keep the tensors that it is given, and with them the file.
                part.load_state_dict(copy.deepcopy(state["parts"][name]))
        for optimizer in self.updater.optimizers.values():
            checkpoints.restore_state_strides(optimizer)
        for name, part in self.resume_only.items():
            # Format 1's temporal ensemble belongs to patches that today's sampler places elsewhere.
            if self.ranks.count == 1 and state["format"] > 1 and name in state["resume_only"]:
                part.load_state_dict(state["resume_only"][name])
            elif not self._finished:
                self.print_to_log_file(f"The {name} starts afresh.")
        self.print_to_log_file(f"Loaded {path.name}, from after step {self.step} of {self.total_steps}.")

    def _checkpoint_to_load(self, named: Path) -> Path:
        if not self._to_continue:
            return checkpoint_files.find_checkpoint(named) or named
        newest, corrupt = checkpoints.newest_intact(self.results.fold)
        for path in corrupt:
            self.print_to_log_file(f"WARNING: {path} is corrupt, and is skipped.")
        return newest
