"""`lungext evaluate TRUTH PREDICTIONS -o OUT`."""

import argparse
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from nnunet_lungext.analysis.evaluation import evaluate
from nnunet_lungext.analysis.metrics import DEFAULT_TOLERANCE_MM, METRICS
from nnunet_lungext.errors import name_some

_SHOWN = ("dice", "jaccard", "nsd", "assd_mm", "hd95_mm", "precision", "sensitivity", "absolute_volume_error_ml")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("truth", metavar="TRUTH", type=Path, help="folder of true masks, such as labelsTs")
    parser.add_argument("predictions", metavar="PREDICTIONS", type=Path, help="folder of masks with the same names")
    parser.add_argument("-o", "--output", metavar="OUT", type=Path, required=True, help="folder for the results")
    parser.add_argument(
        "--tolerance",
        metavar="MM",
        type=float,
        default=DEFAULT_TOLERANCE_MM,
        help="of the normalised surface Dice (default: %(default)g)",
    )
    parser.add_argument("--cases", metavar="CASE", nargs="+", help="score only these (default: all, or the fold's)")
    parser.add_argument("--dataset-json", metavar="FILE", type=Path, help="declares the labels (default: nnU-Net's)")
    parser.add_argument("--allow-mixed-models", action="store_true", help="accept masks of several models or options")


def run(arguments: argparse.Namespace) -> int:
    summary = evaluate(
        arguments.truth,
        arguments.predictions,
        arguments.output,
        tolerance_mm=arguments.tolerance,
        cases=arguments.cases,
        dataset_json=arguments.dataset_json,
        allow_mixed_models=arguments.allow_mixed_models,
    ).summary
    console = Console(markup=False, emoji=False, highlight=False)
    for key, label in summary["labels"].items():
        print(f"Label {key}" + (f" ({label['name']})" if label["name"] else "") + f", {summary['cases']} case(s)")
        console.print(_metric_table(label), _lesion_table(label))
        empty = label["empty"]
        if empty["only_prediction"] or empty["only_truth"]:
            print(
                f"{empty['only_prediction']} case(s) with an empty prediction and {empty['only_truth']} with an empty "
                "truth score Dice 0, and the scan's diagonal as their distances."
            )
        if empty["both"]:
            print(f"{empty['both']} case(s) are empty in both masks, and have no Dice or distances.")
    for note in summary["notes"]:
        print(note)
    if summary["predictions_without_truth"]:
        print(f"Not scored, for lack of a true mask: {name_some(summary['predictions_without_truth'])}")
    print(f"Wrote cases.csv, matches.csv and summary.json to {arguments.output}")
    return 0


def _metric_table(label: dict[str, Any]) -> Table:
    table = _table("Per case", "Mean", "SD", "Median", "Cases")
    for name in _SHOWN:
        values, metric = label["metrics"][name], METRICS[name]
        numbers = (_number(values[key], metric.decimals) for key in ("mean", "sd", "median"))
        table.add_row(metric.title, *numbers, str(values["n"]))
    return table


def _lesion_table(label: dict[str, Any]) -> Table:
    table = _table("Lesions", "True", "Recall", "Precision", "False per scan", "Dice")
    sizes = {
        f"{size['from_ml']} to {size['below_ml']} ml" if size["below_ml"] else f"from {size['from_ml']} ml": size
        for size in label["lesions_by_size"]
    }
    for title, pooled in (sizes | {"all": label["lesions"]}).items():
        keys = ("lesion_recall", "lesion_precision", "false_positives_per_scan", "lesion_dice")
        table.add_row(title, str(pooled["true_lesions"]), *(_number(pooled[key], 2) for key in keys))
    return table


def _table(first: str, *others: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD)
    for title in others:
        table.add_column(title, justify="right")
    return table


def _number(value: float | None, decimals: int) -> str:
    return "-" if value is None else f"{value:.{decimals}f}"
