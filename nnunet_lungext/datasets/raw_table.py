"""Reads the patient and role of each case of a raw dataset, converted or written by hand."""

from dataclasses import replace
from pathlib import Path

from nnunet_lungext.datasets.case_table import CASE_TABLE, CaseRow, read_case_table
from nnunet_lungext.datasets.ignored_tables import validate_other_tables
from nnunet_lungext.datasets.layout import Role, list_raw_cases


def read_raw_table(dataset_directory: Path) -> dict[str, CaseRow]:
    """Returns a row for each scan of a raw dataset, and for each further case that its `cases.csv` lists.

    A case's role is `test` if the table or its directory says so, else `unlabelled` if either says so. A patient is
    None where the table states none.

    Raises:
        LungextError: If the table is ambiguous, or another table contradicts it.
    """
    cases = list_raw_cases(dataset_directory)
    path = dataset_directory / CASE_TABLE
    rows = read_case_table(path, {case.name for case in cases}) if path.is_file() else {}
    for case in cases:
        row = rows.get(case.name, CaseRow())
        rows[case.name] = replace(row, role=_select_strictest_role(row.role, case.role))
    validate_other_tables(dataset_directory, rows)
    return rows


def _select_strictest_role(*roles: Role | None) -> Role:
    """Returns the role under which training sees the least of a case."""
    return next((role for role in (Role.TEST, Role.UNLABELLED) if role in roles), Role.LABELLED)
