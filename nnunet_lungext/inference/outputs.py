"""The folder of predictions. It notes what each file was made from, so that a rerun redoes only what has changed."""

import glob
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from nnunet_lungext.errors import LungextError
from nnunet_lungext.files import content_stamp, read_json, write_json
from nnunet_lungext.imaging.volumes import check_path, has_ambiguous_geometry, volume_ending
from nnunet_lungext.planning.preprocessing import digest
from nnunet_lungext.prediction_records import (
    RECORDS_DIRECTORY,
    PredictionRecord,
    read_record,
    read_records,
    write_record,
)
from nnunet_lungext.redaction import redact_dataset_json

_DESCRIPTIONS = "descriptions"
_LOCK_TIMEOUT_SECONDS = 120
_REMEDY = "Give another folder after -o, or replace it with --overwrite."


@dataclass
class Origin:
    """What a case's files are made from. Only digests are stored, since paths may name patients.

    Attributes:
        source: Tells a scan that has changed from another scan of the same name.
        files: Those of the scan.
        recipe: The model and the options.
    """

    source: str
    files: Sequence[Path]
    recipe: str

    @cached_property
    def content(self) -> str:
        stamps = [content_stamp(path) for path in self.files]
        # Release 0.1.0 read such files with ITK's affine, so its predictions for them must not count as current.
        return digest([*stamps, "sform"] if any(map(has_ambiguous_geometry, self.files)) else stamps)


def written_files(folder: Path) -> set[Path]:
    """Returns the files that predictions into a folder have written. A scan that has taken a mask's name is none."""
    predicted_paths = {
        folder / key
        for record in read_records(folder).values()
        for key in record.files
        if not (volume_ending(Path(key).name) and (folder / key).is_file()) or record.matches_file(folder, key)
    }
    return predicted_paths | {folder / name for name in _described(folder / RECORDS_DIRECTORY)}


def _described(records: Path) -> dict[str, str]:
    return read_json(records / _DESCRIPTIONS) if (records / _DESCRIPTIONS).is_file() else {}


class OutputFolder:
    """Each case has a record of its own, so that several processes can share the folder.

    Args:
        overwrite: Redoes every case, and replaces files that were not written here or have been edited since.
    """

    def __init__(self, folder: Path, *, overwrite: bool) -> None:
        check_path(folder)
        if folder.exists() and not folder.is_dir():
            raise LungextError(f"{folder} is a file. Give a folder for the masks after -o.")
        self.folder, self._records, self._overwrite = folder, folder / RECORDS_DIRECTORY, overwrite
        self._labels: dict[str, Any] | None = None
        # Held only while a record is compared with its files, or both are replaced.
        self._lock = FileLock(self._records / "records.lock", timeout=_LOCK_TIMEOUT_SECONDS)

    def open(self, dataset_json: dict[str, Any], plans: dict[str, Any]) -> None:
        """Writes the `dataset.json` and `plans.json` that nnU-Net's ensembling and postprocessing read.

        Args:
            dataset_json: The model's. Keys that can name training cases are omitted.
            plans: The model's.

        Raises:
            LungextError: If another program wrote one of the files with other content.
        """
        contents = {"dataset.json": redact_dataset_json(dataset_json), "plans.json": plans}
        digests = {name: digest(content) for name, content in contents.items()}
        replaceable_digests = {digest(dataset_json), *digests.values(), *_described(self._records).values()}
        for path in (self.folder / name for name in contents):
            if not self._overwrite and path.exists() and digest(read_json(path)) not in replaceable_digests:
                raise _foreign(path)
        self._records.mkdir(parents=True, exist_ok=True)
        with self._lock_records():
            for name, content in contents.items():
                write_json(self.folder / name, content)
            write_json(self._records / _DESCRIPTIONS, digests)
        self._labels = dataset_json["labels"]

    def is_done(self, case: str, origin: Origin, files: Sequence[Path]) -> bool:
        record = read_record(self.folder, case)
        finished = all(self._key(path) in record.files and path.is_file() for path in files)
        return not self._overwrite and finished and _is_current(record, origin)

    def refuse_foreign(self, case: str, origin: Origin, files: Sequence[Path]) -> None:
        """Refuses to redo a case if that would cost a file that this run does not make again."""
        with self._lock_records():
            record = read_record(self.folder, case)
            for path in sorted({*files, *self._outdated(record, origin)}):
                if self._overwrite or not path.exists():
                    continue
                if not record.matches_file(self.folder, self._key(path)):
                    raise _foreign(path)
                if record.source != digest(origin.source) and record.content != origin.content:
                    raise LungextError(f"{path} was predicted from another scan of the same name. {_REMEDY}")

    def find_stale_masks(self, current_cases: Sequence[str]) -> dict[str, Path]:
        """Returns, by case, the masks that another model or other options predicted than those of `current_cases`."""
        records = read_records(self.folder)
        recipes = {records[case].recipe for case in current_cases if case in records}
        return {
            case: self.folder / key
            for case, record in records.items()
            for key in record.files
            if recipes and record.recipe not in recipes
            if key == case + (volume_ending(key) or "") and (self.folder / key).exists()
        }

    @contextmanager
    def replacing(self, case: str, origin: Origin, files: Sequence[Path]) -> Iterator[Path]:
        """Yields a hidden folder to write a case's files to. Only once all are there do they replace the old ones.

        Args:
            files: Where they belong. The first is moved last, so that whoever finds it finds the rest.
        """
        with self._create_staging_directory(case) as staging_directory:
            staged = {path: staging_directory / self._key(path) for path in reversed(files)}
            for path in staged.values():
                path.parent.mkdir(exist_ok=True)
            yield staging_directory
            new = {self._key(path): [content_stamp(written)] for path, written in staged.items()}
            with self._lock_records():
                # The network may have run for hours since the last look.
                self.refuse_foreign(case, origin, files)
                record = read_record(self.folder, case)
                for path in set(self._outdated(record, origin)) - set(files):
                    path.unlink(missing_ok=True)
                old = {key: stamps for key, stamps in record.files.items() if (self.folder / key).exists()}
                # A kill may leave either version of each file, and the next run must know both for its own.
                self._note(case, origin, None, old | {key: [*old.get(key, []), *new[key]] for key in new})
                for path, written in staged.items():
                    path.parent.mkdir(exist_ok=True)
                    written.replace(path)
                self._note(case, origin, origin.recipe, old | new)

    @contextmanager
    def _lock_records(self) -> Iterator[None]:
        """Locks nothing until the records directory exists, so that a rejected run creates no file."""
        try:
            with self._lock if self._records.is_dir() else nullcontext():
                yield
        except Timeout as error:
            raise LungextError(
                f"Another process has held {error.lock_file} for {_LOCK_TIMEOUT_SECONDS} s. Resume it, or stop it."
            ) from error

    @contextmanager
    def _create_staging_directory(self, case: str) -> Iterator[Path]:
        """Yields a new directory, locked while in use. Deletes the unlocked ones of `case`, left by kills."""
        staging_directory = self._records / f"{case}.partial-{uuid.uuid4().hex[:8]}"
        with ExitStack() as cleanup:
            with self._lock_records():
                for other_directory in self._records.glob(f"{glob.escape(case)}.partial-*/"):
                    # The owner may be deleting it at this moment.
                    with suppress(Timeout, FileNotFoundError):
                        lock = FileLock(other_directory / ".lock")
                        lock.acquire(timeout=0)
                        lock.release()
                        shutil.rmtree(other_directory, ignore_errors=True)
                staging_directory.mkdir()
                cleanup.callback(shutil.rmtree, staging_directory, ignore_errors=True)
                cleanup.enter_context(FileLock(staging_directory / ".lock"))
            yield staging_directory

    def _outdated(self, record: PredictionRecord, origin: Origin) -> list[Path]:
        return [] if _is_current(record, origin) else [self.folder / key for key in record.files]

    def _note(self, case: str, origin: Origin, recipe: str | None, stamps: dict[str, list[list[int]]]) -> None:
        record = PredictionRecord(digest(origin.source), origin.content, recipe, stamps, self._labels)
        write_record(self.folder, case, record)

    def _key(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()


def _is_current(record: PredictionRecord, origin: Origin) -> bool:
    return record.recipe == origin.recipe and record.content == origin.content


def _foreign(path: Path) -> LungextError:
    return LungextError(f"{path} was not written by `lungext predict`, or has been changed since. {_REMEDY}")
