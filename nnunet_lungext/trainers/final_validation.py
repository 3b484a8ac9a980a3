"""Predicts a fold's validation cases with the fast predictor, into the files that nnU-Net writes."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nnunetv2.configuration import default_num_processes
from nnunetv2.evaluation.evaluate_predictions import compute_metrics_on_folder
from nnunetv2.inference.export_prediction import export_prediction_from_logits

from nnunet_lungext import compat
from nnunet_lungext.inference.predictor import LungextPredictor
from nnunet_lungext.planning.preprocessing import FastConfiguration


def predict_cases(trainer: Any, cases: Sequence[str], directory: Path, *, save_probabilities: bool) -> None:
    """Writes the masks of preprocessed `cases` into `directory`. Each is exported while the next is predicted."""
    plans, configuration = trainer.plans_manager, FastConfiguration(trainer.configuration_manager.configuration)
    predictor = LungextPredictor(device=trainer.device)
    # Uncompiled, since compiling another graph takes longer than a fold's cases do.
    predictor.manual_initialization(
        trainer.student,
        plans,
        configuration,
        [trainer.student.state_dict()],
        trainer.dataset_json,
        type(trainer).__name__,
        trainer.inference_allowed_mirroring_axes,
    )
    directory.mkdir(exist_ok=True)
    export: Future[None] | None = None
    with ThreadPoolExecutor(1) as executor:
        for case in cases:
            trainer.print_to_log_file(f"predicting {case}")
            stem = Path(trainer.preprocessed_dataset_folder, case)
            data = torch.from_numpy(np.require(compat.open_case(stem)[0][:], requirements="W"))
            logits = predictor.predict_sliding_window_return_logits(data).cpu()
            if export:
                export.result()
            export = executor.submit(
                export_prediction_from_logits,
                logits,
                compat.read_properties(stem),
                configuration,
                plans,
                trainer.dataset_json,
                str(directory / case),
                save_probabilities,
                torch.get_num_threads(),
            )
        if export:
            export.result()


def write_summary(trainer: Any, directory: Path, process_count: int) -> None:
    """Scores the masks in `directory` into nnU-Net's `summary.json`, and logs their Dice."""
    labels = trainer.label_manager
    metrics = compute_metrics_on_folder(
        str(Path(trainer.preprocessed_dataset_folder_base, "gt_segmentations")),
        str(directory),
        str(directory / "summary.json"),
        trainer.plans_manager.image_reader_writer_class(),
        trainer.dataset_json["file_ending"],
        labels.foreground_regions if labels.has_regions else labels.foreground_labels,
        labels.ignore_label,
        num_processes=min(process_count, default_num_processes),
    )
    for label, means in metrics["mean"].items():
        trainer.logger.log_summary(f"final_val/class_{label}_dice", means["Dice"])
    trainer.logger.log_summary("final_val/foreground_dice", dice := metrics["foreground_mean"]["Dice"])
    trainer.print_to_log_file("Validation complete")
    trainer.print_to_log_file("Mean Validation Dice: ", dice)
