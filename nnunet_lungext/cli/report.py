"""`lungext report IMAGES MASKS -o OUT`."""

import argparse
from pathlib import Path

from nnunet_lungext.analysis.report import write_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", metavar="IMAGES", type=Path, help="folder of CT scans, named CASE or CASE_0000")
    parser.add_argument("masks", metavar="MASKS", type=Path, help="folder of lesion masks, named CASE")
    parser.add_argument("-o", "--output", metavar="OUT", type=Path, required=True, help="folder for the report")
    parser.add_argument("--truth", metavar="FOLDER", type=Path, help="true masks, shown beside MASKS")
    parser.add_argument("--lungs", metavar="FOLDER", type=Path, help="lung masks, for affected shares")
    parser.add_argument("--grade", action="store_true", help="add MosMedData's COVID-19 grade; needs --lungs")
    parser.add_argument("--labels", metavar="LABEL", nargs="+", help="the labels that are lesions (default: all)")
    parser.add_argument("--cases", metavar="CASE", nargs="+", help="show only these (default: all in MASKS)")
    parser.add_argument("--dataset-json", metavar="FILE", type=Path, help="names the labels (default: nnU-Net's)")
    parser.add_argument("--allow-mixed-models", action="store_true", help="accept masks of several models or options")


def run(arguments: argparse.Namespace) -> int:
    page = write_report(
        arguments.images,
        arguments.masks,
        arguments.output,
        truth=arguments.truth,
        lungs=arguments.lungs,
        labels=arguments.labels,
        cases=arguments.cases,
        dataset_json=arguments.dataset_json,
        grade=arguments.grade,
        allow_mixed_models=arguments.allow_mixed_models,
    )
    print(f"Wrote {page}, with lesions.csv and scans.csv beside it")
    return 0
