"""Compares methods with a baseline, case by case."""

import math
from collections.abc import Sequence
from pathlib import Path

from nnunet_lungext.analysis.comparison_rows import FALSE_ALARMS, tabulate
from nnunet_lungext.analysis.comparison_tables import SIGNATURES, Comparison
from nnunet_lungext.analysis.metrics import METRICS
from nnunet_lungext.analysis.output_directory import replace_files, validate_output_directory
from nnunet_lungext.analysis.runs import Evaluations, Run, read_methods
from nnunet_lungext.errors import LungextError, UsageError

DEFAULT_METRICS = ("dice", "nsd", "assd_mm", "hd95_mm")
RANKED_METRICS = tuple(name for name, metric in METRICS.items() if metric.perfect is not None)


def compare(
    evaluations: Evaluations,
    output: Path | str | None = None,
    *,
    metrics: Sequence[str] = DEFAULT_METRICS,
    labels: Sequence[str] | None = None,
) -> Comparison:
    """Compares each method with the first. A verdict of better or worse needs several seeds of both.

    Args:
        evaluations: Output folders of `evaluate`, by the method's name: one folder, or a list with one for each seed.
            Or a list of folders and `NAME=FOLDER`, as on the command line. A folder of evaluations stands for them all.
        output: A folder for `comparison.md`, `.csv`, `.tex` and `.png`. Without one, nothing is written.
        metrics: Columns of `cases.csv`. The first is the primary one: its p-values are corrected for the methods and
            labels alone. Those of the others are corrected together.
        labels: The labels to compare, as `cases.csv` names them. By default all.

    Raises:
        LungextError: If the evaluations differ in their cases, labels, true masks or tolerance.
    """
    if not metrics or set(metrics) - set(RANKED_METRICS):
        raise UsageError(f"Cannot compare by {', '.join(metrics)}. Choose from {', '.join(RANKED_METRICS)}.")
    methods = read_methods(evaluations)
    runs = [run for seeds in methods.values() for run in seeds]
    chosen = list(dict.fromkeys(map(str, labels or [label for run in runs for label in run.scores])))
    for run in runs:
        _check_alike(run, runs[0], chosen, metrics)
    if output is not None:
        validate_output_directory(Path(output), SIGNATURES)
    comparison = Comparison(tabulate(methods, chosen, list(dict.fromkeys(metrics))), runs[0].tolerance_mm)
    if output is not None:
        _write(comparison, Path(output))
    return comparison


def _write(comparison: Comparison, folder: Path) -> None:
    # Matplotlib takes longer to import than the comparison takes to run.
    from nnunet_lungext.analysis.comparison_plot import write_plot

    with replace_files(folder, list(SIGNATURES)) as staging_directory:
        comparison.write_tables(staging_directory)
        write_plot(comparison, staging_directory / "comparison.png")


def _check_alike(run: Run, first: Run, labels: Sequence[str], metrics: Sequence[str]) -> None:
    if "nsd" in metrics and run.tolerance_mm != first.tolerance_mm:
        raise LungextError(
            f"{first.source} has an NSD tolerance of {first.tolerance_mm:g} mm and {run.source} one of "
            f"{run.tolerance_mm:g} mm. Evaluate both with the same --tolerance."
        )
    for label in labels:
        if run.scores.get(label, {}).keys() != first.cases:
            raise LungextError(
                f"{run.source} lacks label {label}; it has {', '.join(run.scores)}. "
                "Choose with --labels, or evaluate all with one --dataset-json."
            )
        for case, scores in run.scores[label].items():
            if missing := {*metrics, "truth_ml", FALSE_ALARMS} - scores.keys():
                raise LungextError(f"{run.source} has no column {min(missing)}. Run `lungext evaluate` again.")
            if not math.isclose(scores["truth_ml"], first.scores[label][case]["truth_ml"], rel_tol=1e-5):
                raise LungextError(
                    f"{first.source} and {run.source} were scored against different true masks of {case}. "
                    "Evaluate both against the same truth."
                )
