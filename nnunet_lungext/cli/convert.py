"""`lungext convert NAME SOURCE`."""

import argparse

from nnunet_lungext.cli.convert_nsclc import add_converters
from nnunet_lungext.cli.converter import add_converter, run_converter
from nnunet_lungext.datasets.covid19_p20 import TARGET_LABELS, convert_covid19_p20
from nnunet_lungext.datasets.folder import convert_folder
from nnunet_lungext.datasets.mosmed import convert_mosmed
from nnunet_lungext.datasets.msd_lung import convert_msd_lung


def add_arguments(parser: argparse.ArgumentParser) -> None:
    converters = parser.add_subparsers(required=True, metavar="NAME")

    folder = add_converter(converters, "folder", "your own images/, labels/, pet/ and cases.csv", convert_folder)
    folder.add_argument("--name", help="the dataset's name (default: the directory's, unless that names a patient)")
    folder.add_argument(
        "--window",
        nargs=2,
        type=float,
        metavar=("LOW", "HIGH"),
        help="the HU that 0 and 255 stand for in 8-bit scans; scans in HU are left as they are",
    )
    folder.add_argument(
        "--labels",
        nargs="+",
        metavar="NAME",
        help="the names of the mask values 1, 2, ...; for DICOM and Slicer masks, the structures",
    )
    folder.add_argument("--licence", help="the terms of the data, for dataset.json")
    folder.add_argument("--citation", help="what to cite for the data, for dataset.json")

    mosmed = add_converter(converters, "mosmed", "MosMedData (COVID19_1110)", convert_mosmed)
    mosmed.add_argument("--include-normal", action="store_true", help="add the normal scans (CT-0) to the pool")
    mosmed.add_argument("--paper-split", action="store_true", help="32 training, 8 validation and 10 test cases")

    p20 = add_converter(converters, "covid19-p20", "COVID-19-P20 (COVID-19-CT-Seg, 20 cases)", convert_covid19_p20)
    p20.add_argument("--target", choices=TARGET_LABELS, help="the masks to take (default: infection)")

    add_converter(converters, "msd-lung", "Medical Segmentation Decathlon, Task06_Lung", convert_msd_lung)

    add_converters(converters)


def run(arguments: argparse.Namespace) -> int:
    return run_converter(arguments)
