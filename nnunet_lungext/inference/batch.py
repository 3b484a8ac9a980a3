"""Predicts every scan in a file or a folder, as `lungext predict` does."""

import errno
import traceback
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch

from nnunet_lungext.errors import LungextError, UsageError
from nnunet_lungext.inference.inputs import InputScan, list_inputs
from nnunet_lungext.inference.outputs import OutputFolder
from nnunet_lungext.inference.pipeline import overlapped
from nnunet_lungext.inference.predictor import LungextPredictor
from nnunet_lungext.inference.scans import channel_count
from nnunet_lungext.inference.steps import Options, Steps
from nnunet_lungext.parallel import usable_cores
from nnunet_lungext.progress import progress_bar

# As many as one scan of 1000 slices has.
_VOXELS_UNDER_WAY = 1000 * 512 * 512
_MOST_THREADS = 4


@dataclass
class Outcome:
    """What became of the scans, by case name.

    Attributes:
        predicted: The masks that were written.
        kept: Those that an earlier run had written.
        failed: Why a scan has no new mask.
        notes: What had to be repaired in a DICOM series, and which masks in the output are from another model.
        passed_over: The files and folders in the input that hold no scan.
    """

    predicted: dict[str, Path] = field(default_factory=dict)
    kept: dict[str, Path] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    notes: dict[str, Sequence[str]] = field(default_factory=dict)
    passed_over: list[str] = field(default_factory=list)


def predict(
    predictor: LungextPredictor,
    source: Path | str,
    output: Path | str,
    options: Options | None = None,
    *,
    num_parts: int = 1,
    part_id: int = 0,
    overwrite: bool = False,
    keep_existing: bool = False,
    show_progress: bool = True,
    on_failure: Callable[[str], None] = lambda message: None,
) -> Outcome:
    """Checks and segments each scan. A bad one does not stop the others, and a rerun does only what is left.

    Args:
        predictor: Holds the model.
        source: A NIfTI, NRRD or MHA file, or a folder with such files or DICOM series in it or below it.
        output: The folder for the masks.
        num_parts: How many processes share the scans.
        part_id: Which of them this is, from 0.
        overwrite: Redoes every scan, and replaces files that were not written by this function.
        keep_existing: Skips each scan whose files exist, whatever made them.
        on_failure: Is told of each bad scan at once.

    Raises:
        LungextError: If no scan can be tried.
    """
    if not 0 <= part_id < num_parts:
        raise UsageError(f"Of {num_parts} part(s) there is no part {part_id}. They are counted from 0.")
    if overwrite and keep_existing:
        raise UsageError("Give only one of --overwrite and --continue_prediction.")
    steps = Steps(predictor, options or Options(), OutputFolder(Path(output), overwrite=overwrite))
    listing = list_inputs(Path(source), channel_count(predictor), output=Path(output))
    outcome = Outcome(notes=steps.notes, passed_over=listing.passed_over)

    def fail(scan: InputScan, error: BaseException) -> None:
        message, mask = _message(scan, error), steps.files(scan).mask
        # The name may be too long for the disk.
        with suppress(OSError):
            if str(mask) not in message and mask.exists() and mask.resolve() not in inputs:
                message += f" The mask {mask} is not from this run."
        outcome.failed[scan.name] = message
        on_failure(outcome.failed[scan.name])

    wanted, inputs = [], {path.resolve() for scan in listing.scans for path in scan.files}
    for scan in listing.scans[part_id::num_parts]:
        try:
            if any(path.resolve() in inputs for path in steps.files(scan).paths):
                raise LungextError("Its mask would replace a scan. Give another folder after -o.")
            if steps.is_wanted(scan, keep_existing=keep_existing):
                wanted.append(scan)
            else:
                outcome.kept[scan.name] = steps.files(scan).mask
        except (LungextError, OSError) as error:
            fail(scan, error)

    if wanted:
        steps.output.open(predictor.dataset_json, predictor.plans_manager.plans)

    # On a CPU the network has every core, and more threads would only take them from it.
    threads = 1 if predictor.device.type == "cpu" else max(1, min(_MOST_THREADS, usable_cores() // 2))
    three_steps = (steps.read, steps.compute, steps.write)
    done = overlapped(wanted, *three_steps, size=InputScan.voxels, budget=_VOXELS_UNDER_WAY, threads=threads)
    with progress_bar(shown=show_progress) as bar, closing(done):
        task = bar.add_task("Predicting", total=len(wanted))
        # Further passes would count a scan twice.
        one_pass = not (steps.options.area_detection or steps.options.save_pseudo_pet)
        predictor.on_progress = lambda share: bar.advance(task, share * one_pass)
        for scan, fault in done:
            if fault:
                fail(scan, fault)
            else:
                outcome.predicted[scan.name] = steps.files(scan).mask
            bar.advance(task, bool(fault) or not one_pass)
        bar.update(task, completed=len(wanted))
    # A listed scan's old mask is named in its failure message, or is replaced by another part.
    listed_cases = {scan.name for scan in listing.scans}
    for case, mask in steps.output.find_stale_masks(list(outcome.predicted)).items():
        if case not in listed_cases:
            outcome.notes[case] = [f"{mask} is from another model or other options, and has no scan in this run"]
    return outcome


def _message(scan: InputScan, error: BaseException) -> str:
    """Also frees the volumes that the error's frames hold."""
    traceback.clear_frames(error.__traceback__)
    # On a CPU, PyTorch raises a plain RuntimeError.
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
        return f"{scan.source}: There is not enough memory for it. Free some, or cut the scan down to the chest."
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        raise LungextError(f"The disk is full ({error}). Free some space and run again to go on.") from error
    if not isinstance(error, LungextError | OSError):
        return f"{scan.source} could not be predicted ({type(error).__name__}: {error})."
    return str(error) if scan.source in str(error) else f"{scan.source}: {error}"
