"""The records that `lungext predict` writes beside its masks, and that `evaluate` and `report` read."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from nnunet_lungext.errors import LungextError
from nnunet_lungext.files import content_stamp, read_json, write_json

RECORDS_DIRECTORY = ".lungext"
_FORMAT = 1


@dataclass(frozen=True)
class PredictionRecord:
    """The provenance of one case's files. It stores hashes, since paths may name patients.

    Attributes:
        source: A hash of the scan's path or series UID.
        content: A hash of the scan's content.
        recipe: A hash of the model and the options. None while the files are being replaced.
        files: The accepted `content_stamp`s of each file, by its path relative to the output directory.
        labels: The model's `labels`, as in `dataset.json`. Optional in format 1.
    """

    source: str = ""
    content: str = ""
    recipe: str | None = None
    files: dict[str, list[list[int]]] = field(default_factory=dict)
    labels: dict[str, Any] | None = None

    def matches_file(self, output_directory: Path, relative_path: str) -> bool:
        """Returns whether the existing file at `relative_path` has the content that was recorded."""
        stamps = self.files.get(relative_path)
        return stamps is not None and content_stamp(output_directory / relative_path) in stamps


def read_record(output_directory: Path, case: str) -> PredictionRecord:
    """Returns the record of `case` in `output_directory`, or a record without files if there is none.

    Raises:
        LungextError: If the record is invalid or has a later format.
    """
    path = _get_record_path(output_directory, case)
    if not path.is_file():
        return PredictionRecord()
    stored = read_json(path)
    try:
        if stored["format"] > _FORMAT:
            raise LungextError(f"{path} was written by a later release of nnunet_lungext. Upgrade to read it.")
        return PredictionRecord(
            stored["source"], stored["content"], stored["recipe"], dict(stored["files"]), stored.get("labels")
        )
    except (KeyError, TypeError, ValueError) as error:
        raise LungextError(f"{path} is not a prediction record ({error!r}). Delete it.") from error


def read_records(output_directory: Path) -> dict[str, PredictionRecord]:
    """Returns every record in `output_directory`, by case name."""
    paths = sorted((output_directory / RECORDS_DIRECTORY).glob("[!.]*.json"))
    return {path.stem: read_record(output_directory, path.stem) for path in paths}


def write_record(output_directory: Path, case: str, record: PredictionRecord) -> None:
    """Writes the record of `case` in `output_directory` atomically."""
    write_json(_get_record_path(output_directory, case), {"format": _FORMAT, **asdict(record)})


def _get_record_path(output_directory: Path, case: str) -> Path:
    return output_directory / RECORDS_DIRECTORY / f"{case}.json"
