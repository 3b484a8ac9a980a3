"""What a converter hands to the writer, and what it gets back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import SimpleITK as sitk

from nnunet_lungext.datasets.folds import FoldAssignment
from nnunet_lungext.datasets.layout import Role
from nnunet_lungext.errors import LungextError


class StopConversion(LungextError):
    """Raised while loading a case if the remedy is an option for the whole dataset, so that skipping it won't do."""


@dataclass(frozen=True)
class Volumes:
    """One case in memory.

    Attributes:
        scan: The CT in HU.
        mask: Labels on the scan's grid, in any orientation. Needed for a labelled case, ignored for an unlabelled one.
        pet: SUV, on any grid in the scan's space.
        notes: What the user should know about this case; goes into `cases.csv`.
    """

    scan: sitk.Image
    mask: sitk.Image | None = None
    pet: sitk.Image | None = None
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Case:
    """One scan to convert. All its text is written to the dataset, so none of it may name a patient.

    Attributes:
        name: Unique, and usable as a file name.
        patient: Shared by all scans of one person.
        role: Where the case goes.
        load: Reads the case, in a worker. Its `LungextError` skips the case, with the message as the reason.
        files: Every file that `load` reads. A resumed run converts the case again if one has changed.
        source: Where the case came from, for `cases.csv`.
        columns: Further columns for `cases.csv`.
        patient_hashes: The `hash_identifier` of the patient's other identifiers, by which `join` recognises them.
    """

    name: str
    patient: str
    role: Role
    load: Callable[[], Volumes]
    files: Sequence[Path]
    source: str
    columns: Mapping[str, str] = field(default_factory=dict)
    patient_hashes: Sequence[str] = ()


@dataclass(frozen=True)
class Skipped:
    """A case that is not in the dataset.

    Attributes:
        failed: False if that is as it should be, and no fault of the files.
        may_identify: Whether `case` is the name of an archive or directory that no header could be compared with.
            It is then printed, but not written to `skipped.csv`.
    """

    case: str
    reason: str
    failed: bool = True
    may_identify: bool = False


@dataclass(frozen=True)
class Collection:
    """All that a converter found.

    Attributes:
        origins: The converter's name, as in `lungext convert NAME`; for a joined dataset, those of all its sources.
        labels: The names of the mask values 1, 2, ...; None numbers the values that the masks turn out to hold.
        licence: The terms of the data.
        citation: What to cite for it.
        cases: The cases to convert.
        largest_scan_voxels: Decides how many cases fit into the free memory at once. An estimate will do.
        skipped: The cases that are known beforehand to be left out.
        options: Every option that changes what `load` returns, as JSON values. Recorded, and compared on resuming.
        notes: What the user should know about the dataset. They are stored with every model, so they name no case.
        source_folds: The folds that the cases had in other datasets, to be kept.
        keep_folds: Whether the cases keep their folds from the dataset that is replaced.
    """

    origins: Sequence[str]
    labels: Sequence[str] | None
    licence: str
    citation: str
    cases: Sequence[Case]
    largest_scan_voxels: int
    skipped: Sequence[Skipped] = ()
    options: Mapping[str, object] = field(default_factory=dict)
    notes: Sequence[str] = ()
    source_folds: Sequence[FoldAssignment] = ()
    keep_folds: bool = True


@dataclass(frozen=True)
class Conversion:
    """A finished dataset: its folder, the names of its cases by role, and what was left out."""

    folder: Path
    labelled: Sequence[str]
    unlabelled: Sequence[str]
    test: Sequence[str]
    folds: int
    skipped: Sequence[Skipped]
    notes: Sequence[str]

    @property
    def failed(self) -> list[Skipped]:
        """The skipped cases that should have been converted."""
        return [skipped for skipped in self.skipped if skipped.failed]
