"""Rejects a table of patients or splits that is saved under a name or in a directory from which it is not read."""

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from nnunet_lungext.datasets.case_table import CASE_TABLE, CaseRow, build_case_lookup, clean_cell
from nnunet_lungext.datasets.layout import Role
from nnunet_lungext.datasets.patients import normalise_name
from nnunet_lungext.datasets.table_columns import contradicts_role, is_patient_column, is_test_value
from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.walking import is_hidden

_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".json")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_CASE_TABLE_NAME = re.compile(r"cases|cases?\b.*\.(csv|tsv|txt)")
_MAX_CHARACTERS_READ = 4 << 20
_JSON_LIST = re.compile(r'"([^"]{1,40})"\s*:\s*\[([^\[\]]*)\]')


def validate_other_tables(directory: Path, rows: Mapping[str, CaseRow]) -> None:
    """Validates that no table other than `cases.csv` states a split or a patient that is not in effect.

    Args:
        directory: A source or a raw dataset. It and its subdirectories are searched and, if it has no `cases.csv`,
            its parent too.
        rows: The patient and role in effect for every scan.

    Raises:
        LungextError: If there is such a table or, without a `cases.csv`, a workbook that could be one.
    """
    has_table = (directory / CASE_TABLE).is_file()
    paths = [*directory.glob("*"), *directory.glob("[!._]*/*")]
    if not has_table:
        paths += directory.resolve().parent.glob("[Cc]ases*")
    find_case = build_case_lookup(rows)
    for path in sorted(paths):
        name, suffix = path.name.lower(), path.suffix.lower()
        # Office keeps a lock file, ~$NAME, beside an open workbook.
        if is_hidden(name) or name.startswith("~$") or (has_table and path == directory / CASE_TABLE):
            continue
        is_misnamed = suffix in _WORKBOOK_SUFFIXES or (path.parent == directory and _CASE_TABLE_NAME.fullmatch(name))
        if not has_table and is_misnamed and path.is_relative_to(directory) and not path.is_dir():
            conflict = ""
        elif suffix in _TEXT_SUFFIXES and path.is_file() and (case := next(_find_conflicts(path, rows, find_case), "")):
            conflict = f", although it states another split or patient for {case}"
        else:
            continue
        raise LungextError(
            f"{path} would be ignored{conflict}. Only {directory / CASE_TABLE} is read: save the patients and roles "
            "there ('CSV UTF-8', columns case,patient,role), or move the file away."
        )


def _find_conflicts(path: Path, rows: Mapping[str, CaseRow], find_case: Callable[[str], str | None]) -> Iterator[str]:
    """Yields the cases whose split or patient a file contradicts. Its layout is unknown, so any cell may name one."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(_MAX_CHARACTERS_READ).replace("\0", "")
    if path.suffix.lower() == ".json":
        lines = [[key, value] for key, values in _JSON_LIST.findall(text) for value in values.split(",")]
    else:
        delimiter = r"[,;\t|]" if re.search(r"[,;\t|]", text) else " +"
        lines = [[line] if find_case(line) else re.split(delimiter, line) for line in text.splitlines()]
    patient_of_case = {case: normalise_name(row.patient or case) for case, row in rows.items()}
    case_of_patient = {patient: case for case, patient in patient_of_case.items()}
    header: dict[int, str] | None = None
    previous_cells: list[str] = []
    patient_of_value: dict[tuple[int, str], str] = {}
    for line in lines:
        cells = [clean_cell(cell).strip('"') for cell in line]
        names = [re.split(r"[/\\]", cell)[-1] for cell in cells]
        case = next(filter(None, [*map(find_case, names), *map(case_of_patient.get, map(normalise_name, cells))]), None)
        if case is None:
            previous_cells = cells if any(cells) else previous_cells
            continue
        header = dict(enumerate(previous_cells)) if header is None else header
        for index, cell in enumerate(cells):
            column_name = header.get(index, "")
            if listed_case := find_case(names[index]):
                # A list of test cases says so in its file name or its header.
                if rows[listed_case].role is not Role.TEST and any(map(is_test_value, (path.stem, column_name))):
                    yield listed_case
            elif rows[case].role is not Role.TEST and contradicts_role(column_name, cell, rows[case].role):
                yield case
            if cell and is_patient_column(column_name, include_uncertain=False):
                patient = patient_of_case[case]
                if patient_of_value.setdefault((index, normalise_name(cell)), patient) != patient:
                    yield case
