"""Reads stored evaluations, and groups them into methods with several seeds."""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunet_lungext.analysis.evaluation import FORMAT, FORMAT_VERSION
from nnunet_lungext.analysis.metrics import METRICS
from nnunet_lungext.errors import LungextError, UsageError, name_some
from nnunet_lungext.files import read_json
from nnunet_lungext.spreadsheet import read_csv

Evaluations = Mapping[str, Path | str | Sequence[Path | str]] | Sequence[Path | str]


@dataclass(frozen=True)
class Run:
    """The scores of one seed: one evaluation, or those of its folds together."""

    source: str
    tolerance_mm: float
    scores: dict[str, dict[str, dict[str, float]]]
    """By label, case and metric."""
    model_hashes: frozenset[str]
    """Of the models and options that predicted the masks. Empty if that was not recorded."""

    @property
    def cases(self) -> set[str]:
        return set().union(*self.scores.values())


def read_methods(evaluations: Evaluations) -> dict[str, list[Run]]:
    """Returns the runs of each method.

    Raises:
        LungextError: If a folder is no evaluation, or the runs do not cover the same cases.
    """
    named = evaluations if isinstance(evaluations, Mapping) else _group_by_name(evaluations)
    groups = {name: [paths] if isinstance(paths, Path | str) else paths for name, paths in named.items()}
    if len(groups) < 2 or not all(groups.values()):
        raise UsageError("Give at least two methods to compare, each with an evaluation. The first is the baseline.")
    folders = {name: [run for path in paths for run in _run_folders(Path(path))] for name, paths in groups.items()}
    for name, paths in folders.items():
        if len({path.resolve() for path in paths}) < len(paths):
            raise UsageError(f"An evaluation is given twice for {name}, and would count as two seeds. Give it once.")
    methods = {
        name: _drop_duplicates(_join_folds([_read_run(path) for path in paths])) for name, paths in folders.items()
    }
    first, *others = (run for runs in methods.values() for run in runs)
    for run in others:
        if run.cases != first.cases:
            raise LungextError(
                f"{first.source} and {run.source} cannot be paired: only one has "
                f"{name_some(sorted(run.cases ^ first.cases))}. Evaluate both on the same cases."
            )
    return methods


def _group_by_name(arguments: Sequence[Path | str]) -> dict[str, list[Path]]:
    """Groups `NAME=FOLDER` by name, and names each plain folder by the part of its path that sets it apart."""
    named = [_name_and_folder(str(argument)) for argument in arguments]
    # Not resolved: a link's own name is the one that the user chose.
    plain = [Path(os.path.normpath(folder.absolute())) for name, folder in named if not name]
    if len(set(plain)) < len(plain):
        raise UsageError("One folder is given twice. Give each method's evaluation once.")
    names = iter(_short_names([folder.parts for folder in plain]))
    groups: dict[str, list[Path]] = {}
    for name, folder in named:
        groups.setdefault(name or next(names), []).append(folder)
    return groups


def _name_and_folder(argument: str) -> tuple[str, Path]:
    """Splits at the `=` that leaves a folder that exists, since names and folders such as `lr=0.01` hold one too."""
    # Path.expanduser would raise on a ~ that names no user.
    readings = [("", Path(argument))] + [
        (argument[: sign.start()], Path(os.path.expanduser(argument[sign.end() :])))  # noqa: PTH111
        for sign in re.finditer("(?<=.)=(?=.)", argument)
    ]
    return next((reading for reading in readings if reading[1].exists()), readings[:2][-1])


def _short_names(paths: list[tuple[str, ...]]) -> list[str]:
    while len(paths) > 1 and len({parts[-1] for parts in paths}) == 1 and min(map(len, paths)) > 1:
        paths = [parts[:-1] for parts in paths]
    depth = 1
    while len({parts[-depth:] for parts in paths}) < len(paths):
        depth += 1
    return ["/".join(parts[-depth:]) for parts in paths]


def _run_folders(path: Path) -> list[Path]:
    if path.name in ("cases.csv", "summary.json") and path.is_file():
        return [path.parent]
    if (path / "cases.csv").is_file():
        return [path]
    if not path.is_dir():
        raise LungextError(f"{path} is not a folder. Check the path.")
    seeds = sorted(file.parent for file in path.glob("*/cases.csv") if not file.parent.name.startswith("."))
    if not seeds:
        raise LungextError(f"{path} holds no evaluation, nor do its subfolders. Name the OUT of `lungext evaluate`.")
    return seeds


def _read_run(folder: Path) -> Run:
    remedy = "Run `lungext evaluate` again."
    summary = read_json(folder / "summary.json") if (folder / "summary.json").is_file() else None
    if not isinstance(summary, dict) or summary.get("format") != FORMAT:
        raise LungextError(f"{folder} is not a finished evaluation: it has no summary.json of ours. {remedy}")
    scores: dict[str, dict[str, dict[str, float]]] = {}
    try:
        if summary["version"] > FORMAT_VERSION:
            raise LungextError(f"{folder} was written by a later release of nnunet_lungext. Upgrade to read it.")
        rows = read_csv(folder / "cases.csv")
        for row in rows:
            values = {name: float(row[name] or math.nan) for name in METRICS if name in row}
            scores.setdefault(row["label"], {})[row["case"]] = values
        run = Run(str(folder), summary["tolerance_mm"], scores, frozenset(summary.get("models", ())))
        whole = len(rows) == summary["cases"] * len(scores) and len(run.cases) == summary["cases"]
    except (KeyError, ValueError) as error:
        raise LungextError(f"{folder} was changed after it was written ({error}). {remedy}") from error
    if not whole or any(len(cases) != summary["cases"] for cases in scores.values()):
        raise LungextError(f"{folder / 'cases.csv'} does not hold the {summary['cases']} cases evaluated. {remedy}")
    return run


def _drop_duplicates(runs: Sequence[Run]) -> list[Run]:
    """Keeps the first of the runs that share a model or all scores, which would pass for agreeing seeds."""
    return [run for index, run in enumerate(runs) if not any(_is_duplicate(run, other) for other in runs[:index])]


def _is_duplicate(run: Run, other: Run) -> bool:
    # Compared as text, since NaN differs from itself.
    same_scores = json.dumps(run.scores, sort_keys=True) == json.dumps(other.scores, sort_keys=True)
    return same_scores or (run.cases == other.cases and bool(run.model_hashes & other.model_hashes))


def _join_folds(runs: Sequence[Run]) -> list[Run]:
    """Joins evaluations that share no case, as the folds of a cross-validation do."""
    joined: list[Run] = []
    for run in runs:
        for index, other in enumerate(joined):
            if not run.cases & other.cases and run.tolerance_mm == other.tolerance_mm:
                labels = dict.fromkeys([*other.scores, *run.scores])
                scores = {label: other.scores.get(label, {}) | run.scores.get(label, {}) for label in labels}
                model_hashes = other.model_hashes | run.model_hashes
                joined[index] = Run(f"{other.source} + {run.source}", run.tolerance_mm, scores, model_hashes)
                break
        else:
            joined.append(run)
    return joined
