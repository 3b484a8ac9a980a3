"""What a raw dataset holds beyond nnU-Net's own layout, and whose scans they are."""

import re
from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from nnunet_lungext.datasets.case_table import CASE_TABLE
from nnunet_lungext.datasets.layout import PET_FOLDER, SCAN_FOLDERS, Role, list_raw_cases
from nnunet_lungext.datasets.patients import normalise_name
from nnunet_lungext.datasets.raw_table import read_raw_table
from nnunet_lungext.errors import LungextError
from nnunet_lungext.files import file_stamp, read_json, write_json
from nnunet_lungext.imaging.volumes import has_ambiguous_geometry, volume_ending
from nnunet_lungext.paths import nnunet_root, raw_folder_at_hand

_SAVED_AS = "lungext_inventory.json"


@dataclass(frozen=True)
class Inventory:
    """Paths are relative to the raw dataset's folder.

    Attributes:
        patients: The patient of each case that `cases.csv` lists. Any other case is its own patient.
        test_cases: Those in `imagesTs`, and those whose role is `test`.
        unlabelled: The files of each unlabelled case, one per channel.
        pet: For each labelled or unlabelled case with a PET, the files of its channels and then the PET's.
        stray_pet: What looks like a PET but is named after no case. Only a trainer that reads PET minds.
        stamps: The `file_stamp` of each file.
    """

    patients: dict[str, str]
    test_cases: list[str]
    unlabelled: dict[str, list[str]]
    pet: dict[str, list[str]]
    stray_pet: list[str]
    stamps: dict[str, list[int]]

    def trainable(self, cases: Collection[str], validation_cases: Collection[str] = ()) -> list[str]:
        """Returns those of `cases` whose patient has neither a test nor a validation case."""
        held_out = set(map(self._get_patient_key, (*self.test_cases, *validation_cases)))
        return sorted(case for case in cases if self._get_patient_key(case) not in held_out)

    def _get_patient_key(self, case: str) -> str:
        return normalise_name(self.patients.get(case, case))


def take_inventory(dataset_name: str, dataset_json: dict[str, Any]) -> Inventory:
    """Lists the raw dataset. Where only the preprocessed data is at hand, as on a cluster, returns the last listing."""
    saved = nnunet_root("nnUNet_preprocessed") / dataset_name / _SAVED_AS
    if saved.is_file() and not raw_folder_at_hand(dataset_name):
        return Inventory(**read_json(saved))
    raw = raw_folder(dataset_name)
    if not raw.is_dir():
        raise LungextError(f"This trainer reads the raw dataset on its first start, but {raw} does not exist.")
    cases = list_raw_cases(raw)
    rows = read_raw_table(raw)
    unlabelled = _unlabelled_files(raw, dataset_json)
    pet = {
        case.name: [*_channel_files(case.name, case.role, dataset_json), f"{PET_FOLDER}/{case.pet.name}"]
        for case in cases
        if case.pet and case.role is not Role.TEST
    }
    strays = set((raw / PET_FOLDER).glob("[!.]*")) - {case.pet for case in cases}
    inventory = Inventory(
        patients={case: row.patient for case, row in rows.items() if row.patient},
        test_cases=sorted(case for case, row in rows.items() if row.role is Role.TEST),
        unlabelled=unlabelled,
        pet=pet,
        stray_pet=sorted(f"{PET_FOLDER}/{path.name}" for path in strays if path.is_dir() or volume_ending(path.name)),
        stamps={file: _stamp(raw / file) for files in (*unlabelled.values(), *pet.values()) for file in files},
    )
    # The preprocessed folder may be shared and read-only.
    if not saved.is_file() or read_json(saved) != asdict(inventory):
        write_json(saved, asdict(inventory))
    return inventory


def names_patients(dataset_name: str) -> bool:
    """Returns whether there is a table of patients for `take_inventory` to read.

    Raises:
        LungextError: If the raw dataset has such a table only under another name.
    """
    raw = raw_folder_at_hand(dataset_name)
    if raw is None:
        return (nnunet_root("nnUNet_preprocessed") / dataset_name / _SAVED_AS).is_file()
    if (raw / CASE_TABLE).is_file():
        return True
    # Raises for a table under another name.
    read_raw_table(raw)
    return False


def raw_folder(dataset_name: str) -> Path:
    return nnunet_root("nnUNet_raw") / dataset_name


def _channel_files(case: str, role: Role, dataset_json: dict[str, Any]) -> list[str]:
    channels = range(len(dataset_json["channel_names"]))
    return [f"{SCAN_FOLDERS[role]}/{case}_{channel:04d}{dataset_json['file_ending']}" for channel in channels]


def _unlabelled_files(raw: Path, dataset_json: dict[str, Any]) -> dict[str, list[str]]:
    folder, ending = SCAN_FOLDERS[Role.UNLABELLED], dataset_json["file_ending"]
    channels = range(len(dataset_json["channel_names"]))
    files = {}
    for path in sorted((raw / folder).glob("[!.]*")):
        if match := re.fullmatch(rf"(.+)_(\d{{4}}){re.escape(ending)}", path.name):
            if int(match[2]) in channels:
                files[match[1]] = _channel_files(match[1], Role.UNLABELLED, dataset_json)
                continue
        elif not (path.is_dir() or volume_ending(path.name)):
            continue
        raise LungextError(f"{path} is not named as nnU-Net names this dataset's scans. Save it as CASE_0000{ending}.")
    return files


def _stamp(path: Path) -> list[int]:
    if not path.is_file():
        raise LungextError(f"{path} is missing. Add it, or move that case's other files away.")
    # Release 0.1.0 may have cached such a file with another affine.
    return file_stamp(path) + [1] * has_ambiguous_geometry(path)
