"""Trains every method on the same plans, cases and steps, and compares their test Dice with the baseline's.

    python benchmarks/study.py WORK DATA [--arms ARM ...] [--seeds 1 2 3] [--preset small] [--set epochs=10] ...

DATA is a folder as `lungext convert folder` takes it, with a cases.csv that has `test` cases. Everything is done by the
product's own commands and kept in WORK. Stop it at any time: the same command goes on where it was, even within a
training. The comparisons are written to WORK/comparisons.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from study_data import AS_GIVEN, CORRUPTED, EVERY_LABEL, write_source

from nnunet_lungext import checkpoint_files
from nnunet_lungext.errors import LungextError
from nnunet_lungext.files import read_json, write_json
from nnunet_lungext.parallel import usable_cores
from nnunet_lungext.paths import dataset_folder, dataset_folders
from nnunet_lungext.settings import fsfmt, rcte


class Arm(NamedTuple):
    trainer: str
    settings: Mapping[str, object] = {}
    dataset: int = AS_GIVEN
    baseline: str = "supervised"


FINAL = f"fold_all/{checkpoint_files.FINAL}"
# The configuration that all arms inherit, so that they share their preprocessed scans.
COMMON = "study"
# The options that a study cannot change once it has begun.
DESIGN = ("data", "tuning", "window", "labels", "base", "preset", "settings", "disable_tta", "device", "jobs")
EQUAL_TIME = "equal-time"
ARMS = {
    "supervised": Arm("LungSupervised"),
    "semi": Arm("LungSemi"),
    "every-label": Arm("LungSupervised", dataset=EVERY_LABEL),
    "fsfmt": Arm("FSFMT"),
    "rcte": Arm("RCTE"),
    "lmsa": Arm("LMSA"),
    "fsfmt-paper-constants": Arm("FSFMT", fsfmt.PAPER_CONSTANTS),
    "rcte-paper-constants": Arm("RCTE", rcte.PAPER_CONSTANTS),
    "noise-aware": Arm("LungSupervised", {"loss": "noise_aware"}),
    EQUAL_TIME: Arm("LungSupervised"),
    "corrupted": Arm("LungSupervised", dataset=CORRUPTED, baseline="corrupted"),
    "corrupted-noise-aware": Arm("LungSupervised", {"loss": "noise_aware"}, CORRUPTED, "corrupted"),
    "connected-without-pet": Arm("ConnectedUNet", {"connected_pet": False}, baseline="connected-without-pet"),
    "connected": Arm("ConnectedUNet", baseline="connected-without-pet"),
}
USUAL_ARMS = ["supervised", "semi", "every-label", "fsfmt", "rcte", "lmsa", EQUAL_TIME]


class Study:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.work = arguments, arguments.work.resolve()
        if self.work.is_dir() and any(self.work.iterdir()) and not (self.work / "design.json").exists():
            sys.exit(f"{self.work} is neither empty nor a study's folder. Give a new one.")
        for variable in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"):
            os.environ[variable] = str(self.work / variable)
        for folder in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results", "logs"):
            (self.work / folder).mkdir(parents=True, exist_ok=True)
        if arguments.device == "cpu":
            os.environ["nnUNet_def_n_proc"] = "1"
        options = {key: getattr(arguments, key) for key in DESIGN}
        design = json.loads(json.dumps(options, default=lambda path: str(path.resolve())))
        stored = self.work / "design.json"
        # Before the first dataset is ready, nothing depends on the options that may have been mistyped.
        if (self.work / f"dataset{AS_GIVEN}.done").exists() and read_json(stored) != design:
            sys.exit(f"{self.work} holds a study with other options: see {stored}. Give another folder.")
        write_json(stored, design)

    def run(self, log: str, *command: object, **variables: str) -> None:
        path = self.work / "logs" / f"{log}.log"
        with path.open("a") as output:
            words = list(map(str, command))
            if subprocess.run(words, stdout=output, stderr=subprocess.STDOUT, env=os.environ | variables).returncode:
                sys.exit(f"{command[0]} failed. See {path}.")

    def prepare(self, dataset: int) -> None:
        """Every dataset gets the plans that were made from the given labels alone."""
        done, source, log = self.work / f"dataset{dataset}.done", self.work / f"source{dataset}", f"dataset{dataset}"
        if done.exists():
            return
        for variable in ("nnUNet_raw", "nnUNet_preprocessed"):
            for unfinished in dataset_folders(variable, dataset):
                shutil.rmtree(unfinished)
        write_source(dataset, self.arguments.data, self.arguments.tuning, source)
        window = ["--window", *self.arguments.window] if self.arguments.window else []
        labels = ["--labels", *self.arguments.labels] if self.arguments.labels else []
        self.run(log, "lungext", "convert", "folder", source, "-d", dataset, *window, *labels)
        self.run(log, "nnUNetv2_plan_and_preprocess", "-d", dataset, "--no_pp", "-npfp", min(4, usable_cores()))
        if dataset != AS_GIVEN:
            plans = ["-sp", "nnUNetPlans", "-tp", "nnUNetPlans"]
            self.run(log, "nnUNetv2_move_plans_between_datasets", "-s", AS_GIVEN, "-t", dataset, *plans)
        preset = ["--preset", self.arguments.preset] if self.arguments.preset else []
        settings = ["--set", *self.arguments.settings] if self.arguments.settings else []
        self.run(log, "lungext", "configure", dataset, COMMON, "--from", self.arguments.base, *preset, *settings)
        done.touch()

    def model(self, name: str, seed: int) -> Path:
        results = self.work / "nnUNet_results" / dataset_folder("nnUNet_raw", ARMS[name].dataset).name
        return results / f"nnUNetTrainer{ARMS[name].trainer}__nnUNetPlans__{configuration(name, seed)}"

    def find_final_checkpoint(self, name: str, seed: int) -> Path | None:
        return checkpoint_files.find_checkpoint(self.model(name, seed) / FINAL)

    def scores(self, name: str, seed: int) -> Path:
        return self.work / "scores" / name / f"seed{seed}"

    def epoch_seconds(self, name: str, seed: int) -> list[float]:
        log = checkpoint_files.open_checkpoint(self.find_final_checkpoint(name, seed))["logging"]
        return [
            end - start for start, end in zip(log["epoch_start_timestamps"], log["epoch_end_timestamps"], strict=True)
        ]

    def measure(self, name: str, seed: int) -> None:
        arm, arguments, config = ARMS[name], self.arguments, configuration(name, seed)
        if not self.find_final_checkpoint(name, seed):
            settings = {**arm.settings, "seed": seed}
            if name == EQUAL_TIME:
                plain, semi = (self.epoch_seconds(each, seed) for each in ("supervised", "semi"))
                settings["epochs"] = round(len(plain) * sum(semi) / sum(plain))
            pairs = [f"{key}={json.dumps(value)}" for key, value in settings.items()]
            self.run(config, "lungext", "configure", arm.dataset, config, "--from", COMMON, "--set", *pairs)
            # On one core, loader workers would only take turns with the network.
            loaders = {"nnUNet_n_proc_DA": "0"} if usable_cores() == 1 else {}
            train = ["nnUNetv2_train", arm.dataset, config, "all", "-tr", f"nnUNetTrainer{arm.trainer}", "--c"]
            self.run(config, *train, "-device", arguments.device, **loaders)
        if not (self.scores(name, seed) / "summary.json").exists():
            raw, masks = dataset_folder("nnUNet_raw", arm.dataset), self.work / "masks" / config
            places = ["-i", raw / "imagesTs", "-o", masks, "-m", self.model(name, seed)]
            mirroring = ["--disable_tta"] if arguments.disable_tta else []
            self.run(config, "lungext", "predict", *places, *mirroring, "-device", arguments.device)
            self.run(config, "lungext", "evaluate", raw / "labelsTs", masks, "-o", self.scores(name, seed))
        labels = read_json(self.scores(name, seed) / "summary.json")["labels"].values()
        dice = " ".join(f"{label['metrics']['dice']['mean']:.4f}" for label in labels)
        print(f"{name}, seed {seed}: Dice {dice} after {sum(self.epoch_seconds(name, seed)):.0f} s", flush=True)

    def compare(self) -> None:
        """Takes in every arm that has all the seeds, whichever run of this script trained it."""
        seeds = self.arguments.seeds
        ready = [name for name in ARMS if all((self.scores(name, seed) / "summary.json").exists() for seed in seeds)]
        groups = {name: [each for each in ready if ARMS[each].baseline == name and each != name] for name in ready}
        for baseline, others in (groups | {EQUAL_TIME: ["semi"]} if EQUAL_TIME in ready else groups).items():
            if others:
                runs = [f"{name}={self.scores(name, seed)}" for name in (baseline, *others) for seed in seeds]
                output = self.work / "comparisons" / f"against-{baseline}"
                subprocess.run(["lungext", "compare", *runs, "--metrics", "dice", "-o", output], check=True)


def configuration(name: str, seed: int) -> str:
    return f"{name.replace('-', '_')}_{seed}"


def job_pool(jobs: int) -> ThreadPoolExecutor:
    """Gives each job cores of its own. Trainings that share cores wait for each other's threads, six times as long."""
    if jobs == 1:
        return ThreadPoolExecutor(1)
    if not hasattr(os, "sched_setaffinity") or not 0 < jobs <= usable_cores():
        sys.exit("--jobs needs Linux, and a core for each job.")
    cores = sorted(os.sched_getaffinity(0))
    # Equal shares, or the equal-time arm would get the wrong length.
    shares = [cores[first::jobs][: len(cores) // jobs] for first in range(jobs)]
    return ThreadPoolExecutor(jobs, initializer=lambda: os.sched_setaffinity(0, shares.pop()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", metavar="WORK", type=Path)
    parser.add_argument("data", metavar="DATA", type=Path)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=USUAL_ARMS, metavar="ARM", help="of %(choices)s")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--tuning", type=Path, help="score on this folder's scans, and leave the test cases alone")
    parser.add_argument("--window", nargs=2, metavar=("LOW", "HIGH"), help="for 8-bit scans")
    parser.add_argument("--labels", nargs="+", metavar="NAME", help="as for lungext convert folder")
    parser.add_argument("--from", dest="base", default="3d_fullres", help="as for lungext configure")
    parser.add_argument("--preset", help="as for lungext configure")
    parser.add_argument("--set", dest="settings", nargs="+", default=[], metavar="KEY=VALUE", help="for every arm")
    parser.add_argument("--disable_tta", action="store_true", help="predict without mirroring")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--jobs", type=int, default=1, help="trainings at once; on a CPU, one per core is fastest")
    arguments = parser.parse_args()
    pool, study = job_pool(arguments.jobs), Study(arguments)
    wanted = {*arguments.arms, *(("supervised", "semi") if EQUAL_TIME in arguments.arms else ())}
    for dataset in sorted({AS_GIVEN, *(ARMS[name].dataset for name in wanted)}):
        study.prepare(dataset)
    with pool:
        # The length of the equal-time arm is known only after the others.
        for names in (wanted - {EQUAL_TIME}, wanted & {EQUAL_TIME}):
            runs = [(name, seed) for seed in arguments.seeds for name in ARMS if name in names]
            list(pool.map(lambda run: study.measure(*run), runs))
    study.compare()


if __name__ == "__main__":
    try:
        main()
    except LungextError as error:
        sys.exit(str(error))
