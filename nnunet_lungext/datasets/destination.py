"""Reserves a dataset ID, and puts the finished dataset in its place in one step."""

import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from nnunet_lungext.datasets.folds import FoldAssignment, read_fold_assignment
from nnunet_lungext.errors import LungextError, UsageError
from nnunet_lungext.imaging.walking import walk_files
from nnunet_lungext.paths import Root, dataset_folders, nnunet_root


@dataclass(frozen=True)
class Destination:
    """Where a dataset is being written.

    Attributes:
        dataset_id: Its nnU-Net ID.
        folder: The folder that it will have.
        scratch: A hidden folder on the same disk that outlasts an interruption, and is deleted once all is done.
        overwrite: Whether a dataset of this ID may be replaced.
    """

    dataset_id: int
    folder: Path
    scratch: Path
    overwrite: bool

    def replace_name(self, name: str) -> Self:
        """Returns this destination with the directory `DatasetXXX_name`."""
        if not re.fullmatch(r"[\w-]+", name):
            raise UsageError(f"A dataset's name may hold only letters, digits, _ and -, so {name!r} will not do.")
        destination = replace(self, folder=self.folder.with_name(f"Dataset{self.dataset_id:03d}_{name}"))
        destination.check_free()
        return destination

    def check_free(self) -> None:
        """Rejects an ID that is in use. Models are compared only once the dataset has its name."""
        if (existing := self._list_existing()) and not self.overwrite:
            raise LungextError(f"{existing[0]} exists. Choose another ID with -d, or replace it with --overwrite.")
        for models in self._folders("nnUNet_results"):
            if "_" in self.folder.name and models.name != self.folder.name:
                raise LungextError(
                    f"{models} holds models of another dataset with this ID, which nnU-Net would refuse beside "
                    f"{self.folder.name}. Choose another ID with -d, or move that folder away."
                )

    def validate_sources(self, sources: Iterable[Path], *, allow_staged: bool = False) -> None:
        """Rejects sources that the conversion would delete or move, or that link to such.

        Args:
            sources: Files, and directories with all that is below them.
            allow_staged: Accepts paths in the staging directory, to which archives are extracted.
        """
        directories = self._list_existing() + ([] if allow_staged else [self.scratch])
        removed = [directory.resolve() for directory in directories if directory.exists()]

        def validate_path(path: Path) -> bool:
            for directory in removed:
                if any(step.is_relative_to(directory) for step in _follow_links(path)):
                    raise LungextError(
                        f"{path} lies in {directory}, which would be replaced. Move it out of there, or choose "
                        "another ID with -d."
                    )
            return True

        for source in sources if removed else ():
            validate_path(source)
            # A regular file is safe if its directory is.
            for path in walk_files(source, enter=validate_path) if source.is_dir() else ():
                if path.is_symlink():
                    validate_path(path)

    def read_previous_folds(self) -> FoldAssignment:
        """Returns the folds of the dataset that is replaced. Training uses those in `nnUNet_preprocessed`."""
        return read_fold_assignment(self._folders("nnUNet_preprocessed") + self._folders("nnUNet_raw"))

    def publish(self, built: Path) -> list[str]:
        """Moves a finished dataset into place, and returns notes on what it replaced."""
        self.check_free()
        notes = []
        # nnU-Net would go on training on the old preprocessed cases and folds. They are kept, since they include plans
        # and folds that may have been written by hand.
        for stale in self._folders("nnUNet_preprocessed"):
            aside = stale.with_name(f"outdated-{time.strftime('%Y%m%d-%H%M%S')}-{stale.name}")
            stale.rename(aside)
            notes.append(f"The old preprocessed data and plans are now in {aside}. Delete them when you like.")
        for models in self._folders("nnUNet_results"):
            notes.append(f"The models in {models} were trained on the earlier data. Do not continue their training.")
        shutil.rmtree(self.scratch / "replaced", ignore_errors=True)
        (self.scratch / "replaced").mkdir()
        for old in self._folders("nnUNet_raw"):
            old.rename(self.scratch / "replaced" / old.name)
        built.rename(self.folder)
        return notes

    def _list_existing(self) -> list[Path]:
        return self._folders("nnUNet_raw") + self._folders("nnUNet_preprocessed")

    def _folders(self, root: Root) -> list[Path]:
        folders = dataset_folders(root, self.dataset_id) if os.environ.get(root) else []
        # Such as Dataset5010_Other, or a backup copy: neither is ours to replace.
        if len(folders) > 1 or any(not re.fullmatch(r"Dataset\d{3}(_.*)?", folder.name) for folder in folders):
            raise LungextError(
                f"nnU-Net takes {' and '.join(map(str, folders))} for the ID {self.dataset_id}. "
                "Choose another ID with -d, or rename that."
            )
        return folders


def _follow_links(path: Path) -> Iterator[Path]:
    """Yields the real location of a path, and of each symbolic link in the chain from it to its target."""
    visited = set()
    while (path := Path(os.path.realpath(path.parent), path.name)) not in visited:
        visited.add(path)
        yield Path(os.path.normpath(path))
        if path.is_symlink():
            path = path.parent / path.readlink()


@contextmanager
def open_destination(
    dataset_id: int, name: str | None, *, overwrite: bool, sources: Iterable[Path | str]
) -> Iterator[Destination]:
    """Reserves `DatasetXXX_name` in `nnUNet_raw`. Enter it before any slow work, so that a refusal comes at once.

    Args:
        dataset_id: The nnU-Net ID to write.
        name: The dataset's name, or None if it is set later with `Destination.replace_name`.
        overwrite: Whether a dataset of this ID may be replaced.
        sources: The archives and directories that are converted.

    Raises:
        LungextError: If the ID is in use, another conversion is writing to it, or a source would be deleted.
    """
    if not 1 <= dataset_id <= 999:
        raise UsageError(f"A dataset ID runs from 1 to 999, so {dataset_id} will not do.")
    raw = nnunet_root("nnUNet_raw")
    scratch = raw / f".converting-{dataset_id:03d}"
    destination = Destination(dataset_id, raw / f"Dataset{dataset_id:03d}", scratch, overwrite)
    # Checked first, so that no message advises --overwrite for a directory that holds the source.
    destination.validate_sources(map(Path, sources))
    destination.check_free()
    if name is not None:
        destination = destination.replace_name(name)
    resumed = scratch.exists()
    scratch.mkdir(parents=True, exist_ok=True)
    lock = FileLock(scratch / "lock")
    try:
        lock.acquire(timeout=0)
    except Timeout as error:
        raise LungextError(
            f"Dataset {dataset_id} is being written by another process. Wait for that to end."
        ) from error
    keep_scratch = True
    try:
        yield destination
        keep_scratch = False
    except LungextError as error:
        # A refusal leaves nothing behind, but must not cost an interrupted run its progress.
        keep_scratch = resumed or isinstance(error.__cause__, BrokenExecutor)
        raise
    finally:
        if not keep_scratch:
            shutil.rmtree(scratch, ignore_errors=True)
        lock.release()
