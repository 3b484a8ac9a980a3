"""Measures a labelled batch of our sampler beside nnU-Net's loader, in CPU time on one core.

    python benchmarks/sampling.py [--batches 50] [--patch-size 64 192 160]

"Host work" is what a GPU run leaves to the CPU: the draws and reads, plus the Python time of the device operations.
The latter is measured on a patch of 16 voxels per axis, where their arithmetic is negligible. The scan is synthetic,
and each case of a pool is a link to it. Linux only.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2

from nnunet_lungext.networks.allocator import reuse_large_blocks
from nnunet_lungext.training.batches import seed_generators
from nnunet_lungext.training.sampling import PatchSource, load_batches

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.sampling import OperationRecorder, SamplingTrainer, build_stock_loader, build_stock_transforms, store_cases

CPU = torch.device("cpu")
LABELS = {"labels": {"background": 0, "lesion": 1}}


def store_scan(directory: Path, patch_size: list[int]) -> nnUNetDatasetBlosc2:
    """Stores one case of noise with a box as its lesion, 1.75 times as long as the patch along each axis."""
    shape = (1, *(round(1.75 * length) for length in patch_size))
    segmentation = np.zeros(shape, np.int8)
    segmentation[(0, *(slice(length // 3, length // 2) for length in shape[1:]))] = 1
    data = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
    directory.mkdir()
    return store_cases(directory, [(data, segmentation)], class_keys=(1,), patch_size=patch_size)


def build_trainer(patch_size: list[int]) -> Any:
    return SamplingTrainer(patch_size, labels=LABELS, scale_count=5, device=CPU)


def time_call(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """Returns the result and the CPU time in milliseconds."""
    start = time.process_time()
    return function(*arguments), 1000 * (time.process_time() - start)


def time_phases(stream: Any, batch_count: int) -> tuple[float, float]:
    """Returns the mean milliseconds of a batch's reads and of its device operations, once the cache is filled."""
    stream(0)
    times = []
    for step in range(batch_count):
        render, read_time = time_call(stream.read, step, np.random.default_rng(step))
        times.append((read_time, time_call(render)[1]))
    read_time, render_time = np.mean(times, 0)
    return read_time, render_time


def time_stock(trainer: Any, cases: nnUNetDatasetBlosc2, batch_count: int) -> float:
    """Returns the mean milliseconds of a batch from nnU-Net's loader."""
    transforms = build_stock_transforms(trainer)
    for transform in transforms.transforms:
        # The blur would otherwise time its two algorithms in the first batches, which a long run amortises.
        getattr(transform, "transform", transform).benchmark = False
    loader = build_stock_loader(trainer, cases, transforms)
    seed_generators(0)
    return statistics.mean(time_call(loader.generate_train_batch)[1] for _ in range(batch_count))


def count_operations(stream: Any, batch_count: int) -> list[int]:
    counts = []
    for step in range(batch_count):
        render = stream.read(step, np.random.default_rng(step))
        with OperationRecorder() as recorder:
            render()
        counts.append(len(recorder.names))
    return counts


def measure_memory_growth(directory: Path, patch_size: list[int], case_count: int, budget_bytes: float) -> float:
    """Returns the growth of resident memory in MB while 500 batches are drawn from `case_count` cases."""
    cases = store_scan(directory, patch_size)
    for file in list(directory.glob("case0*")):
        for index in range(1, case_count):
            file.with_name(file.name.replace("case0", f"case{index}")).symlink_to(file)
    cases.identifiers = [f"case{index}" for index in range(case_count)]
    before = psutil.Process().memory_info().rss
    stream = PatchSource(build_trainer(patch_size), cache_bytes=budget_bytes).unaugmented(cases, 2)
    for _ in load_batches({"pool": stream}, range(500), seed=0, device=CPU):
        pass
    return (psutil.Process().memory_info().rss - before) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batches", type=int, default=50)
    parser.add_argument("--patch-size", type=int, nargs=3, default=[64, 192, 160])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        for case_count in (100, 1000):
            # A forked process, so that no measurement reuses the memory that another has freed.
            with get_context("fork").Pool(1) as pool:
                growth = pool.apply(measure_memory_growth, (root / f"pool{case_count}", [32] * 3, case_count, 20e6))
            print(f"pool of {case_count} cases of 0.9 MB, budget 20 MB: resident memory grows by {growth:.0f} MB")

        trainer, cases = build_trainer(arguments.patch_size), store_scan(root / "large", arguments.patch_size)
        print(f"stock from disk: whole batch {time_stock(trainer, cases, arguments.batches):.1f} ms")

        # Our networks do this on the CPU. On CUDA, torch's allocator of pinned memory reuses its blocks likewise.
        reuse_large_blocks()
        small = PatchSource(build_trainer([16] * 3)).labelled(store_scan(root / "small", [16] * 3))
        _, dispatch_time = time_phases(small, 300)
        counts = count_operations(small, 300)
        print(f"operations per batch, views included: mean {statistics.mean(counts):.0f}, maximum {max(counts)}")

        for tier, budget_bytes in (("host memory", 4e9), ("disk", 0)):
            stream = PatchSource(trainer, cache_bytes=budget_bytes).labelled(cases)
            read_time, render_time = time_phases(stream, arguments.batches)
            host_time, total_time = read_time + dispatch_time, read_time + render_time
            print(f"ours from {tier}: host work {host_time:.1f} ms, whole batch {total_time:.1f} ms")


if __name__ == "__main__":
    main()
