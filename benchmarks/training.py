"""Times every trainer beside stock nnU-Net 2.9, with the full-size network that nnU-Net plans.

    python benchmarks/training.py results.jsonl [--device cuda] [--patch 16 128 128] [--trainers NAME ...]

On a GPU it times a whole epoch with its loading and validation, then steps with and without loading. All trainers
compile at once, so they need about 80 GB of GPU memory together; --jobs lowers that. On a CPU it times steps and one
tile of prediction, and the default patch needs about 16 GB of free memory.

Each row is measured in a process of its own and appended to the results file at once. A second run measures only the
rows that are missing, and prints the table.
"""

import argparse
import contextlib
import io
import json
import math
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import torch
from filelock import FileLock
from nnunetv2.run.run_training import get_trainer_from_args
from training_costs import measure_peak_bytes, measure_seconds, measure_tile, read_clock
from training_data import DATASET_ID, MEDIAN_SCANS, plan_dataset

from nnunet_lungext import trainers
from nnunet_lungext.planning.configure import configure

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.operation_counts import count_eager_operations

STOCK = "nnUNetTrainer"
# Rows that differ from a trainer's defaults.
VARIANTS = {
    "FSFMT-without-discriminator": ("nnUNetTrainerFSFMT", {"fsfmt_discriminator": False}),
    "ConnectedUNet-without-checkpointing": ("nnUNetTrainerConnectedUNet", {"connected_checkpointing": False}),
}
# The second epoch is timed. It lies past every ramp's start, and is not the last, which always plots.
EPOCH_COUNT = 3
WARM_UP_STEP_COUNT = 6
RESTRICTED_CORE_COUNT = 4
# More than stock's workers and queue hold.
PREFETCHED_BATCH_COUNT = 24


class EpochTimed(Exception):
    """Ends `run_training` after the timed epoch."""


def get_configuration_name(name: str, precision: str) -> str:
    return f"{name}_{precision}"


def measure_on_cpu(trainer: Any, repeat_count: int) -> dict[str, float]:
    step_count = trainer.num_epochs * trainer.num_iterations_per_epoch
    trainer.step = step_count // 2
    trainer.on_train_start()
    start = time.perf_counter()
    batches = [next(trainer.dataloader_train) for _ in range(repeat_count + 2)]
    row, peaks = {"load_s": (time.perf_counter() - start) / len(batches)}, []

    def run_step() -> None:
        trainer.train_step(batches.pop())

    # RCTE's generators learn only early in the run, and LungSemi's teacher runs only later. Stock ignores `step`.
    for step in (step_count // 20, step_count // 2):
        trainer.step = step
        peaks.append(measure_peak_bytes(run_step, trainer.device))
    row |= {"peak_gb": max(peaks) / 1e9, "step_s": measure_seconds(run_step, repeat_count, trainer.device)}
    output_count = trainer.label_manager.num_segmentation_heads
    network = trainer.build_network_architecture(
        trainer.plans_manager, trainer.configuration_manager, 1, output_count, False
    )
    return row | measure_tile(network.eval(), repeat_count)


def restrict_cores(core_count: int) -> None:
    """Applies to every thread of this process and of its loader workers."""
    cores, process = sorted(os.sched_getaffinity(0))[:core_count], psutil.Process()
    for member in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
            for thread in member.threads():
                os.sched_setaffinity(thread.id, cores)


def measure_steps(trainer: Any, repeat_count: int) -> dict[str, float]:
    """Times steps on one preloaded batch, and then with loading on few cores."""
    device, batch = trainer.device, next(trainer.dataloader_train)
    trainer.network.train()
    row = {"step_s": measure_seconds(lambda: trainer.train_step(batch), repeat_count, device)}
    row["peak_gb"] = measure_peak_bytes(lambda: trainer.train_step(batch), device) / 1e9

    def run_loaded_step() -> None:
        trainer.train_step(next(trainer.dataloader_train))

    restrict_cores(RESTRICTED_CORE_COUNT)
    for _ in range(PREFETCHED_BATCH_COUNT):
        next(trainer.dataloader_train)
    row["loaded_step_s"] = measure_seconds(run_loaded_step, repeat_count, device)
    return row | {"eager_operations": count_eager_operations(run_loaded_step)}


def measure_on_gpu(
    trainer: Any, arguments: argparse.Namespace, wait_for_others: Callable[[], None]
) -> dict[str, float]:
    """Runs the trainer's own loop: a short epoch that compiles, and a timed one."""
    device, row, times = trainer.device, {}, {"start": time.perf_counter()}
    # Only one process at a time runs kernels, or cuDNN would choose its algorithms from disturbed timings.
    gpu_lock = FileLock(Path(os.environ["nnUNet_results"]).with_name("gpu.lock"), thread_local=False)
    torch._dynamo.on_compile_start(lambda *_: gpu_lock.release(force=True))
    torch._dynamo.on_compile_end(lambda *_: gpu_lock.acquire())
    torch.backends.cudnn.benchmark = True
    trainer.num_epochs = EPOCH_COUNT
    if type(trainer).__name__ == STOCK:
        trainer.num_iterations_per_epoch = WARM_UP_STEP_COUNT
    else:
        trainer.step = arguments.iterations - WARM_UP_STEP_COUNT
    start_epoch, start_validation = trainer.on_epoch_start, trainer.on_validation_epoch_start

    def on_epoch_start() -> None:
        if trainer.current_epoch == 0:
            gpu_lock.acquire()
        elif trainer.current_epoch == 1:
            row["start_up_s"] = read_clock(device) - times["start"]
            torch.cuda.empty_cache()
            gpu_lock.release(force=True)
            wait_for_others()
            gpu_lock.acquire()
            trainer.num_iterations_per_epoch = arguments.iterations
            # The timed epoch writes a best checkpoint, and no plot: neither trainer plots in most epochs.
            trainer._best_ema, trainer._last_progress_plot = -math.inf, time.time()
            if hasattr(trainer, "plot_schedule"):
                trainer.plot_schedule.next_time = math.inf
            times["epoch"] = read_clock(device)
        else:
            end = read_clock(device)
            row.update(epoch_s=end - times["epoch"], epoch_overhead_s=end - times["validation"])
            row.update(measure_steps(trainer, arguments.repeats))
            raise EpochTimed
        start_epoch()

    def on_validation_epoch_start() -> None:
        times["validation"] = read_clock(device)
        start_validation()

    trainer.on_epoch_start, trainer.on_validation_epoch_start = on_epoch_start, on_validation_epoch_start
    try:
        with contextlib.suppress(EpochTimed):
            trainer.run_training()
        if type(trainer).__name__ == STOCK:
            trainer._shutdown_dataloaders()
    finally:
        gpu_lock.release(force=True)
    return row


def append_row(identity: dict[str, Any], arguments: argparse.Namespace, barrier: Any) -> None:
    """Measures one row in this process."""
    name, pending_barriers = identity["name"], [barrier]

    def wait_for_others() -> None:
        # Once only, and after a failure too.
        if pending_barriers:
            pending_barriers.pop().wait()

    # As in nnUNetv2_train, whose loader workers are forked.
    multiprocessing.set_start_method("fork", force=True)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            configuration = get_configuration_name(name, identity["precision"])
            trainer_name = VARIANTS.get(name, (name,))[0]
            trainer = get_trainer_from_args(str(DATASET_ID), configuration, 0, trainer_name, device=arguments.device)
            if arguments.device.type == "cuda":
                torch.set_num_threads(1)
                row = measure_on_gpu(trainer, arguments, wait_for_others)
            else:
                os.environ["nnUNet_n_proc_DA"] = "0"
                row = measure_on_cpu(trainer, arguments.repeats)
    finally:
        wait_for_others()
    with arguments.results.open("a") as results:
        print(json.dumps(identity | row), file=results)


def print_table(rows: list[dict[str, Any]], device: torch.device) -> None:
    stock = next(row for row in rows if row["name"] == STOCK)
    if device.type == "cuda":
        columns = {
            "Epoch": lambda row: f"{row['epoch_s']:.1f} s ({row['epoch_s'] / stock['epoch_s']:.2f}x stock's)",
            "Not in steps": lambda row: f"{row['epoch_overhead_s'] / row['epoch_s']:.1%}",
            "Step alone": lambda row: f"{1000 * row['step_s']:.1f} ms",
            f"With loading, {RESTRICTED_CORE_COUNT} cores": lambda row: f"{1000 * row['loaded_step_s']:.1f} ms",
            "Eager operations": lambda row: row["eager_operations"],
            "Start-up": lambda row: f"{row['start_up_s']:.0f} s",
        }
    else:
        columns = {
            "Parameters": lambda row: f"{row['parameters_m']:.1f} M",
            "GFLOP a tile": lambda row: f"{row['tile_gflop']:.0f}",
            "Step": lambda row: f"{row['step_s']:.2f} s ({stock['step_s'] / row['step_s']:.2f}x as fast)",
            "Tile": lambda row: f"{row['tile_s']:.2f} s ({stock['tile_s'] / row['tile_s']:.2f}x as fast)",
            "Loading, one core": lambda row: f"{row['load_s']:.2f} s",
        }
    print("| Trainer | Precision |", " | ".join(columns), "| Peak memory |")
    print("|---" * (len(columns) + 3) + "|")
    for row in rows:
        cells = [row["name"], row["precision"], *(format_cell(row) for format_cell in columns.values())]
        print("|", " | ".join(map(str, cells)), f"| {row['peak_gb']:.2f} GB |")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("results", type=Path)
    add("--device", type=torch.device, default="cpu")
    add("--scans", choices=MEDIAN_SCANS, help="what to plan for (default: chest on a GPU, mosmed on a CPU)")
    add("--patch", type=int, nargs=3, help="of a training step (default: as planned)")
    add("--trainers", nargs="+", help="(default: all, and on a CPU two variants)")
    add("--precisions", nargs="+", help="(default: auto, and on a CPU fp32 too)")
    add("--repeats", type=int, help="steps per timing (default: 10 on a GPU, 3 on a CPU)")
    add("--iterations", type=int, default=250, help="steps in the timed epoch, on a GPU (default: %(default)s)")
    add("--jobs", type=int, help="trainers that compile at once, on a GPU (default: all)")
    if parser.parse_args().device.type == "cuda":
        parser.set_defaults(scans="chest", trainers=trainers.__all__, precisions=["auto"], repeats=10, jobs=sys.maxsize)
    else:
        names = [*trainers.__all__, *VARIANTS]
        parser.set_defaults(scans="mosmed", trainers=names, precisions=["auto", "fp32"], repeats=3, jobs=1)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    if version("nnunetv2").startswith("2.8."):
        sys.exit("Stock is nnU-Net 2.9, but 2.8 is installed. See docs/performance.md.")
    arguments.results.touch()
    setting = {"device": str(arguments.device), "scans": arguments.scans, "patch": arguments.patch}

    def read_rows() -> list[dict[str, Any]]:
        rows = map(json.loads, arguments.results.read_text().splitlines())
        return sorted((row for row in rows if setting.items() <= row.items()), key=lambda row: row["name"])

    measured = {(row["name"], row["precision"]) for row in read_rows()}
    requested = [(STOCK, "auto"), *((name, each) for name in arguments.trainers for each in arguments.precisions)]
    pending = [pair for pair in requested if pair not in measured]
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as root:
        with contextlib.redirect_stdout(io.StringIO()):
            plan_dataset(Path(root), MEDIAN_SCANS[arguments.scans], arguments.patch)
            for name, precision in pending:
                settings = {"precision": precision, **VARIANTS.get(name, (name, {}))[1]}
                if arguments.device.type == "cuda":
                    settings |= {"epochs": EPOCH_COUNT, "iterations_per_epoch": arguments.iterations}
                configure(DATASET_ID, get_configuration_name(name, precision), settings=settings)
        for start in range(0, len(pending), arguments.jobs):
            group = pending[start : start + arguments.jobs]
            barrier = context.Barrier(len(group))
            identities = [{"name": name, "precision": precision} | setting for name, precision in group]
            processes = [context.Process(target=append_row, args=(row, arguments, barrier)) for row in identities]
            for process in processes:
                process.start()
            for process in processes:
                process.join()
    rows = read_rows()
    if missing := set(requested) - {(row["name"], row["precision"]) for row in rows}:
        sys.exit(f"These rows failed: {sorted(missing)}.")
    print_table(rows, arguments.device)


if __name__ == "__main__":
    main()
