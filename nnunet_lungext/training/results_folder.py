"""Keeps a new training from spoiling what a results folder already holds."""

import copy
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout
from nnunetv2.utilities.file_path_utilities import get_output_folder
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_lungext.compat import CHECKPOINT_SUFFIXES
from nnunet_lungext.errors import LungextError
from nnunet_lungext.files import PARTIAL_PREFIX, file_stamp, read_json, write_json
from nnunet_lungext.planning.preprocessing import PLANS_KEYS
from nnunet_lungext.redaction import redact_dataset_json
from nnunet_lungext.settings import PREFIX

_FOLD_LOCK = ".training.lock"
_FREE_SETTINGS = (
    "save_every",
    "save_minutes",
    "precision",
    "cache_gb",
    "val_iterations_per_epoch",
    "pretrained_on_other_patients",
)
_FREE_TO_CHANGE = {"inherits_from", "data_identifier", *(PREFIX + name for name in _FREE_SETTINGS)}


def _what_shapes_a_model(plans: dict[str, Any], configuration: str, dataset_json: dict[str, Any]) -> dict[str, Any]:
    values = {key: plans[key] for key in PLANS_KEYS} | PlansManager(plans).get_configuration(
        configuration
    ).configuration
    architecture = values.pop("architecture")
    values |= {"network": architecture["network_class_name"], **architecture["arch_kwargs"]}
    values |= {key: dataset_json.get(key) for key in ("labels", "regions_class_order")}
    return {key: value for key, value in values.items() if key not in _FREE_TO_CHANGE}


def _list_checkpoints(fold_directory: Path) -> list[Path]:
    return [path for suffix in CHECKPOINT_SUFFIXES for path in fold_directory.glob(f"checkpoint_*{suffix}")]


def _is_being_trained(fold_folder: Path) -> bool:
    try:
        with FileLock(fold_folder / _FOLD_LOCK, timeout=0):
            return False
    except Timeout:
        return True


@dataclass(frozen=True)
class ResultsFolder:
    """A fold's folder, and the files beside it by which all folds of the model predict."""

    fold: Path
    plans: dict[str, Any]
    configuration: str
    dataset_json: dict[str, Any]

    @classmethod
    def of(
        cls, trainer: str, plans: dict[str, Any], configuration: str, fold: int | str, dataset_json: dict[str, Any]
    ) -> Self:
        folder = get_output_folder(plans["dataset_name"], trainer, plans["plans_name"], configuration, fold)
        return cls(Path(folder), plans, configuration, dataset_json)

    @property
    def model(self) -> Path:
        return self.fold.parent

    @property
    def any_fold_has_checkpoint(self) -> bool:
        return any(map(_list_checkpoints, self.model.glob("fold_*/")))

    def one_at_a_time(self) -> FileLock:
        """Returns the lock under which folds that start together take turns."""
        return FileLock(self.model / ".starting.lock")

    def checkpoint_stamps(self) -> dict[str, list[int]]:
        return {path.name: file_stamp(path) for path in _list_checkpoints(self.fold)}

    def is_taken(self) -> bool:
        with self.one_at_a_time():
            return self.fold.is_dir() and (bool(self.checkpoint_stamps()) or _is_being_trained(self.fold))

    def refuse_changed_plans(self, *, of_running_folds: bool = False) -> None:
        """Compares with the folds that have a checkpoint, and if asked with those that have none yet."""
        others = (folder for folder in self.model.glob("fold_*/") if folder != self.fold)
        if not (self.any_fold_has_checkpoint or (of_running_folds and any(map(_is_being_trained, others)))):
            return
        old_plans, old_dataset = (read_json(self.model / name) for name in ("plans.json", "dataset.json"))
        old = _what_shapes_a_model(old_plans, self.configuration, old_dataset)
        new = _what_shapes_a_model(self.plans, self.configuration, self.dataset_json)
        changes = [f"  {key}: was {old[key]}, is now {new[key]}" for key in old if key in new and old[key] != new[key]]
        if changes:
            raise LungextError(
                "\n".join([f"{self.model} holds folds that were started with other settings:", *changes])
                + "\nChange them back, train a configuration with a new name, or move that folder away."
            )

    def store_plans(self) -> None:
        """Once a fold has needed fp32, all folds predict in it."""
        plans, stored, key = copy.deepcopy(self.plans), self.model / "plans.json", PREFIX + "precision"
        if self.any_fold_has_checkpoint and read_json(stored)["configurations"][self.configuration].get(key) == "fp32":
            plans["configurations"][self.configuration][key] = "fp32"
        write_json(stored, plans)
        write_json(self.model / "dataset.json", redact_dataset_json(self.dataset_json))

    @contextmanager
    def claimed(self, resumed_from: dict[str, list[int]]) -> Iterator[None]:
        """Reserves the fold for this process, and the model for its settings, unless that would spoil something.

        Args:
            resumed_from: The `checkpoint_stamps` from when this training loaded one. A new training has none.
        """
        with ExitStack() as held:
            with self.one_at_a_time():
                try:
                    held.enter_context(FileLock(self.fold / _FOLD_LOCK, timeout=0))
                except Timeout as error:
                    raise LungextError(f"Another process is training {self.fold}. Wait for it, or stop it.") from error
                if self.checkpoint_stamps() != resumed_from:
                    raise LungextError(
                        f"Another process has just saved in {self.fold}. Start again with --c."
                        if resumed_from
                        else f"{self.fold} holds a checkpoint. Add --c to continue it, or move that folder away to "
                        "start anew."
                    )
                self.refuse_changed_plans(of_running_folds=True)
                self.store_plans()
            for leftover in self.fold.glob(f"{PARTIAL_PREFIX}*"):
                if leftover.is_dir():
                    shutil.rmtree(leftover)
                else:
                    leftover.unlink()
            yield
