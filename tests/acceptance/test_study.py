import csv
import json
import sys
from pathlib import Path

import pytest
import SimpleITK as sitk
from support.stock_commands import DEVICE, run

from nnunet_lungext.demo.phantoms import chest_phantom
from nnunet_lungext.parallel import usable_cores

pytestmark = pytest.mark.acceptance
SCRIPT = Path(__file__).parents[2] / "benchmarks" / "study.py"
JOBS = min(2, usable_cores()) if sys.platform == "linux" else 1
TINY = ["epochs=1", "iterations_per_epoch=3", "val_iterations_per_epoch=1", "features=8,8,8", "patch_size=16,16,16"]


def test_the_study_compares_its_arms_and_repeats_nothing(nnunet_paths):
    data, work = nnunet_paths / "data", nnunet_paths / "work"
    roles = ["labelled", "labelled", "unlabelled", "test", "test", "test"]
    for folder in ("images", "labels"):
        (data / folder).mkdir(parents=True)
    for number in range(len(roles)):
        phantom = chest_phantom(number, (16, 32, 32))
        sitk.WriteImage(phantom.scan, data / "images" / f"c{number}.nii.gz")
        sitk.WriteImage(phantom.lesions, data / "labels" / f"c{number}.nii.gz")
    (data / "cases.csv").write_text("case,role\n" + "".join(f"c{n},{role}\n" for n, role in enumerate(roles)))

    def study(*options, **expected):
        arms = ["--arms", "supervised", "rcte-paper-constants", "--seeds", 1, "--jobs", JOBS, "--device", DEVICE]
        return run(
            sys.executable, SCRIPT, work, data, *arms, "--labels", "nodule", "--set", *TINY, *options, **expected
        )

    study()
    (plans,) = work.glob("nnUNet_results/*/*RCTE*/plans.json")
    stored = json.loads(plans.read_text())["configurations"]["rcte_paper_constants_1"]
    assert [stored[f"lungext_{name}"] for name in ("rcte_weight", "rcte_strong_views", "epochs")] == [0.01, False, 1]
    with (work / "scores/supervised/seed1/cases.csv").open(encoding="utf-8-sig") as table:
        assert [(row["case"], row["label_name"]) for row in csv.DictReader(table)] == [
            (f"c{n}", "nodule") for n in (3, 4, 5)
        ]
    assert any("rcte-paper-constants" in path.read_text() for path in work.glob("comparisons/against-supervised/*.csv"))

    logs = {path: path.read_bytes() for path in work.glob("logs/*")}
    study()
    assert {path: path.read_bytes() for path in work.glob("logs/*")} == logs
    (data / "images").rename(data / "scans")
    assert "Traceback" not in (message := study("--arms", "every-label", status=1)) and "no folder images/" in message
    assert "holds a study with other options" in study("epochs=2", status=1)
