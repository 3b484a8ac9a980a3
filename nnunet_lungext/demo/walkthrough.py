"""Runs the real commands on phantoms, in a folder of their own."""

import os
import shutil
import subprocess
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from PIL import Image

from nnunet_lungext.datasets.contact_sheet import draw_tile
from nnunet_lungext.demo.phantoms import chest_phantom
from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.volumes import read_volume, write_volume
from nnunet_lungext.paths import Root
from nnunet_lungext.spreadsheet import read_csv, write_csv

_MARKER = "SYNTHETIC.txt"
_NOTICE = "Written by `lungext demo`, which replaces this folder when it runs again. Every scan here is synthetic.\n"
_ROLES = ["labelled"] * 6 + ["unlabelled"] * 12 + ["test"] * 4
_DATASET = "nnUNet_raw/Dataset999_SyntheticChests"
_LOG_LINES_SHOWN = 20


@dataclass(frozen=True)
class DemoResult:
    """The Dice of each test phantom, and what there is to look at."""

    dice: dict[str, float]
    overlay: Path
    report: Path


def run_demo(
    folder: Path | str, *, device: str = "cpu", epochs: int = 6, announce: Callable[[str], None] | None = None
) -> DemoResult:
    """Converts phantoms, plans, trains FSFMT, predicts, evaluates and reports. It leaves your nnU-Net folders alone.

    Args:
        folder: Must be new or empty, or hold an earlier demo, which is then replaced.
        epochs: Of 80 steps each.
        announce: Receives each command line before it runs.
    """
    folder = Path(folder).absolute()
    _clear(folder)
    _write_phantoms(folder / "phantoms")
    settings = f"epochs={epochs} iterations_per_epoch=80 val_iterations_per_epoch=4 patch_size=16,48,48 seed=1"
    model = f"-tr nnUNetTrainerFSFMT -device {device}"
    lungs = "--lungs phantoms/lungs --grade"
    for command in (
        "lungext convert folder phantoms -d 999 --name SyntheticChests",
        "nnUNetv2_plan_and_preprocess -d 999 --no_pp -npfp 1",
        f"lungext configure 999 small --preset small --set {settings}",
        f"nnUNetv2_train 999 small 0 {model}",
        f"lungext predict -i {_DATASET}/imagesTs -o predictions -d 999 -c small -f 0 {model}",
        f"lungext evaluate {_DATASET}/labelsTs predictions -o evaluation",
        f"lungext report {_DATASET}/imagesTs predictions --truth {_DATASET}/labelsTs {lungs} -o report",
    ):
        if announce:
            announce(command)
        _run(command.split(), folder)
    dice = {row["case"]: float(row["dice"]) for row in read_csv(folder / "evaluation" / "cases.csv")}
    _draw_overlay(folder, dice).save(folder / "overlay.png")
    return DemoResult(dice, folder / "overlay.png", folder / "report" / "index.html")


def _clear(folder: Path) -> None:
    marker = folder / _MARKER
    if marker.is_file() and marker.read_bytes() == _NOTICE.encode():
        # Only what the demo writes, in case something else was put beside it.
        for name in ("phantoms", "predictions", "evaluation", "report", *get_args(Root)):
            shutil.rmtree(folder / name, ignore_errors=True)
    elif folder.exists() and any(folder.iterdir()):
        raise LungextError(f"{folder} is not empty, and no demo wrote it. Choose another folder with -o.")
    folder.mkdir(parents=True, exist_ok=True)
    marker.write_bytes(_NOTICE.encode())
    (folder / "commands.log").unlink(missing_ok=True)


def _write_phantoms(folder: Path) -> None:
    rows = [{"case": f"synthetic_{number:02d}", "role": role} for number, role in enumerate(_ROLES)]
    for seed, row in enumerate(rows):
        for kind, volume in zip(("images", "labels", "lungs"), chest_phantom(seed), strict=True):
            (folder / kind).mkdir(parents=True, exist_ok=True)
            write_volume(volume, folder / kind / f"{row['case']}.nii.gz")
    write_csv(folder / "cases.csv", ["case", "role"], rows)


def _run(command: list[str], folder: Path) -> None:
    environment = os.environ | {variable: str(folder / variable) for variable in get_args(Root)}
    # Each of nnU-Net's helper processes takes longer to start than these small scans take to process.
    environment["nnUNet_def_n_proc"] = "1"
    # The environment need not be activated.
    program = shutil.which(command[0], path=sysconfig.get_path("scripts")) or command[0]
    log = folder / "commands.log"
    with log.open("a") as output:
        # Training draws its progress bar on standard error.
        errors = None if command[0] == "nnUNetv2_train" else output
        status = subprocess.call([program, *command[1:]], cwd=folder, env=environment, stdout=output, stderr=errors)
    if status:
        ending = log.read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:]
        raise LungextError("\n".join([f"{command[0]} failed. The end of {log}:", *ending]))


def _draw_overlay(folder: Path, dice: dict[str, float]) -> Image.Image:
    """Returns a row per test phantom, with the truth in red and the prediction in blue."""
    tiles = []
    for case, score in dice.items():
        scan, truth = (read_volume(folder / "phantoms" / kind / f"{case}.nii.gz") for kind in ("images", "labels"))
        predicted = read_volume(folder / "predictions" / f"{case}.nii.gz")
        tiles.append(draw_tile(scan, truth, f"{case}: truth"))
        tiles.append(draw_tile(scan, predicted * 2, f"prediction, Dice {score:.2f}", through=truth))
    width, height = tiles[0].size
    picture = Image.new("RGB", (2 * width, len(dice) * height))
    for index, tile in enumerate(tiles):
        picture.paste(tile, (index % 2 * width, index // 2 * height))
    return picture
