"""Compares LMSA-Net's size and time for one tile with stock nnU-Net's, on MosMedData's 2d and small plans.

    python benchmarks/lmsa.py

training.py covers the 3d_fullres plans.
"""

import contextlib
import io
import tempfile
from pathlib import Path

import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager
from training_costs import measure_seconds
from training_data import MEDIAN_SCANS, plan_dataset

from nnunet_lungext.files import read_json
from nnunet_lungext.planning.plan_keys import PlanKeys, plan_changes
from nnunet_lungext.planning.small_preset import small_keys
from nnunet_lungext.trainers import nnUNetTrainerLMSA, nnUNetTrainerLungSupervised


def measure(trainer: type[nnUNetTrainer], configuration: dict, precision: str) -> tuple[int, float]:
    """Returns the number of parameters, and the seconds for one tile."""
    manager = ConfigurationManager(configuration | {"lungext_precision": precision})
    network = trainer.build_network_architecture(None, manager, 1, 2, False).eval()
    tile = torch.randn(1, 1, *manager.patch_size)
    with torch.inference_mode():
        seconds = measure_seconds(lambda: network(tile), 7, tile.device)
    return sum(parameter.numel() for parameter in network.parameters()), seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as root, contextlib.redirect_stdout(io.StringIO()):
        plan_dataset(Path(root), MEDIAN_SCANS["mosmed"], None)
        planned = read_json(next(Path(root).glob("*/*/nnUNetPlans.json")))["configurations"]
    full = planned["3d_fullres"]
    small = full | plan_changes(PlanKeys(**small_keys(full, {})), full)
    configurations = {"2d": planned["2d"], "small": small}
    # Stock goes first, since the fast path changes the allocator for the whole process.
    stock = {name: measure(nnUNetTrainer, configuration, "fp32") for name, configuration in configurations.items()}

    print("| Plans | Tile | Parameters | Stock | Precision | LMSA | Planned U-Net on the fast path |")
    print("|---" * 7 + "|")
    for name, configuration in configurations.items():
        stock_size, stock_seconds = stock[name]
        tile = "x".join(map(str, configuration["patch_size"]))
        for precision in ("fp32", "bf16"):
            size, seconds = measure(nnUNetTrainerLMSA, configuration, precision)
            _, unet_seconds = measure(nnUNetTrainerLungSupervised, configuration, precision)
            sizes = f"{size / 1e6:.2f} M ({size / stock_size:.0%} of stock's)"
            times = f"{seconds:.3f} s ({stock_seconds / seconds:.1f}x as fast as stock) | {unet_seconds:.3f} s"
            print(f"| `{name}` | {tile} | {sizes} | {stock_seconds:.3f} s | {precision} | {times} |")


if __name__ == "__main__":
    main()
