"""Reads `cases.csv` as people and spreadsheets save it."""

import csv
import difflib
import re
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunet_lungext.datasets.layout import FIRST_CHANNEL, Role
from nnunet_lungext.datasets.patients import HASH_COLUMN, normalise_name
from nnunet_lungext.datasets.table_columns import (
    ROLE_OF_WORD,
    contradicts_role,
    find_columns,
    is_case_column,
    is_patient_column,
)
from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.volumes import VOLUME_ENDINGS
from nnunet_lungext.spreadsheet import FORMULA

CASE_TABLE = "cases.csv"
_DELIMITERS = ",;\t|"


@dataclass(frozen=True)
class CaseRow:
    """What the table says about a case: None where it says nothing. `patient_hashes` are written by a converter."""

    patient: str | None = None
    role: Role | None = None
    patient_hashes: tuple[str, ...] = ()


def read_case_table(path: Path, scans: Collection[str]) -> dict[str, CaseRow]:
    """Returns the rows by case. `scans` are the names of the cases that exist, whose spelling the result takes.

    Raises:
        LungextError: If the table is ambiguous or contradicts itself.
    """
    find_case = build_case_lookup(scans)
    header, cells_by_line = _read_cells(path, find_case)
    padded_rows = [cells + [""] * len(header) for cells in cells_by_line.values()]
    indices = find_columns(path, header, padded_rows)
    other_columns = {index: name for index, name in enumerate(header) if index not in indices.values()}
    if HASH_COLUMN in header:
        indices[HASH_COLUMN] = header.index(HASH_COLUMN)
    other_patient_columns = [
        index
        for index, name in other_columns.items()
        if is_patient_column(name, include_uncertain="patient" not in indices)
    ]
    first_spelling: dict[str, str] = {}
    patient_of_value: dict[tuple[int, str], str] = {}
    rows: dict[str, CaseRow] = {}
    for (line, unpadded_cells), cells in zip(cells_by_line.items(), padded_rows, strict=True):
        where = f"{path}, line {line}"
        if len(unpadded_cells) <= max(indices.values()):
            raise LungextError(f"{where}: fewer cells than columns. Complete the row, or delete it.")
        values = {column: cells[index] for column, index in indices.items()}
        if not any(values.values()) and not any(map(find_case, cells)):
            continue
        if not values["case"]:
            raise LungextError(f"{where}: the case is empty. Fill it in, or delete the row.")
        case = find_case(values["case"]) or values["case"]
        patient = values.get("patient")
        if patient == "":
            # It may stand for "same as above", as merged cells are saved, or for "nobody else".
            raise LungextError(f"{where}: {case} has no patient. Fill it in; the case's own name will do.")
        if patient:
            patient = first_spelling.setdefault(normalise_name(patient), patient)
        role = _parse_role(values["role"], header[indices["role"]], where) if "role" in values else None
        row = CaseRow(patient, role, tuple(values.get(HASH_COLUMN, "").split()))
        if rows.setdefault(case, row) != row:
            raise LungextError(f"{where}: {case} is listed again with another patient or role. Keep one row.")
        _validate_role(where, case, row, {name: cells[index] for index, name in other_columns.items()})
        for index in other_patient_columns:
            value = normalise_name(cells[index])
            if value and patient_of_value.setdefault((index, value), patient or case) != (patient or case):
                raise LungextError(
                    f"{where}: {case} has the same {header[index]!r} as an earlier row, but not the same patient. "
                    "Give both rows one value in a column named patient, or delete the other column."
                )
    strays = [case for case in rows if case not in scans]
    unlisted = sorted(set(scans) - set(rows))
    if strays and unlisted:
        nearest = difflib.get_close_matches(strays[0], unlisted, n=1, cutoff=0)[0]
        raise LungextError(
            f"{path} lists {strays[0]!r}, which has no scan, but not the scan {nearest!r}. Spell each case as its file "
            "is named (spreadsheets drop leading zeros), or delete the rows that have no scan."
        )
    return rows


def build_case_lookup(scans: Collection[str]) -> Callable[[str], str | None]:
    """Returns a function that finds the scan that a cell names, also in another letter case or by its file name."""
    scan_of_key = {normalise_name(scan): scan for scan in scans}

    def find_case(cell: str) -> str | None:
        if cell in scans:
            return cell
        key = normalise_name(cell)
        stem = next((key.removesuffix(ending) for ending in VOLUME_ENDINGS if key.endswith(ending)), key)
        return scan_of_key.get(stem) or scan_of_key.get(stem.removesuffix(FIRST_CHANNEL))

    return find_case


def clean_cell(cell: str) -> str:
    """Returns a cell's text without padding, invisible characters and a spreadsheet's escapes."""
    cell = cell.removeprefix("'") if FORMULA.match(cell) else cell
    # Format characters, such as a zero-width space, come along with pasted text and cannot be seen.
    text = "".join(character for character in cell if unicodedata.category(character) != "Cf").strip()
    # ="007" is how a spreadsheet is made to keep leading zeros.
    return re.sub(r'^="(.*)"$', r"\1", text)


def _read_cells(path: Path, find_case: Callable[[str], str | None]) -> tuple[list[str], dict[int, list[str]]]:
    """Returns the header, and the cells of each non-empty data row by line number."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
        start, delimiter, header = _find_header(path, lines, find_case)
        reader = csv.reader(
            (f"{line}\n" for line in lines[start + 1 :]), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        rows = {}
        for raw_cells in reader:
            line, cells = start + 1 + reader.line_num, [clean_cell(cell) for cell in raw_cells]
            if any(cells[len(header) :]):
                raise LungextError(
                    f"{path}, line {line}: more cells than columns. Quote text that holds {delimiter!r}."
                )
            # A header comes again where tables were pasted together.
            if not any(cells) or (cells + [""] * len(header))[: len(header)] == header:
                continue
            if any(map(is_case_column, cells)) and not any(map(find_case, cells)):
                raise LungextError(f"{path}, line {line}: a second, different header. Keep one table in the file.")
            rows[line] = cells
    except (UnicodeDecodeError, csv.Error) as error:
        raise LungextError(f"{path} cannot be read ({error}). Save it as 'CSV UTF-8'.") from error
    return header, rows


def _find_header(
    path: Path, lines: Sequence[str], find_case: Callable[[str], str | None]
) -> tuple[int, str, list[str]]:
    """Returns the index of the header line, the delimiter that splits it best, and its cells."""
    candidates = []
    for index, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            cells = _split_line(line, delimiter)
            if any(map(is_case_column, cells)):
                candidates.append((index, delimiter, cells))
    if not candidates:
        raise LungextError(f"{path} has no column named case. Its header should be: case,patient,role")
    # A title above the table may be just "Case", and a data row may hold that word, as opposed to "control".
    start, delimiter, header = max(
        candidates, key=lambda candidate: (not any(map(find_case, candidate[2])), sum(map(bool, candidate[2])))
    )
    case_index = next(index for index, name in enumerate(header) if is_case_column(name))
    for index, line in enumerate(lines[:start]):
        cells = _split_line(line, delimiter)
        if any(map(find_case, cells[:1] + cells[case_index : case_index + 1])):
            raise LungextError(f"{path}, line {index + 1}: a case above the header. Keep one table, header first.")
    return start, delimiter, header


def _split_line(line: str, delimiter: str) -> list[str]:
    return [clean_cell(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _parse_role(cell: str, column_name: str, where: str) -> Role | None:
    if cell and normalise_name(cell) not in ROLE_OF_WORD:
        alternative = "" if normalise_name(column_name) == "role" else ", or in a new column named role"
        raise LungextError(
            f"{where}: {cell!r} is not a role. Write labelled, unlabelled or test in {column_name!r}{alternative}."
        )
    return ROLE_OF_WORD.get(normalise_name(cell))


def _validate_role(where: str, case: str, row: CaseRow, other_cells: Mapping[str, str]) -> None:
    for name, cell in other_cells.items():
        if cell not in (case, row.patient) and contradicts_role(name, cell, row.role):
            raise LungextError(
                f"{where}: {case} has {cell!r} in the column {name!r}, but its role is {row.role or 'not given'}. "
                "State the split in a column named role, and correct or delete the other column."
            )
