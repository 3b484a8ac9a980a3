"""`lungext predict -i IN -o OUT (-d ID -c CONFIG -tr TRAINER | -m MODEL_FOLDER)`."""

import argparse
import sys
from pathlib import Path

from nnunet_lungext.errors import UsageError, name_some


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-i", metavar="IN", type=Path, required=True, help="a NIfTI, NRRD or MHA file, or a folder of those or DICOM")
    add("-o", metavar="OUT", type=Path, required=True, help="folder for the masks")

    add = parser.add_argument_group("model").add_argument
    add("-d", metavar="DATASET", help="ID or name")
    add("-c", metavar="CONFIGURATION")
    add("-tr", metavar="TRAINER", help="(default: nnUNetTrainer)")
    add("-p", metavar="PLANS", help="(default: nnUNetPlans)")
    add("-m", metavar="MODEL_FOLDER", type=Path, help="in place of the four above")
    add("-f", metavar="FOLD", nargs="+", help="(default: every numbered fold, or else all)")
    add("-chk", metavar="FILE", help="(default: checkpoint_final, in either format)")
    add("-prev_stage_predictions", metavar="FOLDER", type=Path, help="for the second stage of a cascade")

    add = parser.add_argument_group("input and output").add_argument
    add("--window", metavar=("LOW", "HIGH"), type=float, nargs=2, help="the HU of 0 and 255 in 8-bit scans")
    add("--format", choices=("nifti", "nrrd", "mha", "dicom-seg"), help="dicom-seg writes a SEG beside each mask")
    add("--save_probabilities", "--save-probabilities", action="store_true", help="for nnUNetv2_ensemble")
    add("--save-pseudo-pet", action="store_true", help="of a connected U-Net")
    add(
        "--area-detection",
        nargs="?",
        const="all",
        choices=("all", "one"),
        help="predict again around all tumours (default), or around one and erase any other",
    )
    add("--postprocessing", metavar="FILE", type=Path, help="postprocessing.json of nnUNetv2_find_best_configuration")
    add("--fill-holes", action="store_true", help="within each axial slice")
    add("--overwrite", action="store_true", help="redo every scan, and replace files that others have written")
    add("--continue_prediction", "--c", action="store_true", help="keep existing masks, whatever made them")

    add = parser.add_argument_group("speed").add_argument
    add("-device", help="cpu, cuda or mps (default: cuda if there is one)")
    add("--precision", choices=("auto", "fp32", "bf16"), help="(default: the model's setting, or auto)")
    add("--exact", action="store_true", help="take no shortcut")
    add("--crop", action="store_true", help="move the tiles to fit the chest: faster, but the masks change")
    add("--disable_tta", action="store_true", help="do not mirror")
    add("-step_size", type=float, default=0.5, help="between tiles, as a share of their size (default: %(default)g)")
    add("-num_parts", type=int, default=1, help="how many processes share the scans")
    add("-part_id", type=int, default=0, help="which of them this is, from 0")
    add("--not_on_device", action="store_true", help="blend the tiles in main memory")
    add("-npp", "-nps", type=int, metavar="N", help="ignored, since no worker processes are needed")
    add("--disable_progress_bar", action="store_true")
    add("--verbose", action="store_true")


def run(arguments: argparse.Namespace) -> int:
    names = (arguments.d, arguments.c, arguments.tr, arguments.p)
    if any(names) if arguments.m else not (arguments.d and arguments.c):
        raise UsageError("Name the model either with -d, -c and -tr, or with -m.")
    if not arguments.i.exists():
        raise UsageError(f"{arguments.i} does not exist. Check the path.")
    # Only now, so that --help and a mistyped command need not wait for PyTorch.
    from nnunet_lungext.checkpoint_files import FINAL
    from nnunet_lungext.inference.batch import Options, predict
    from nnunet_lungext.inference.model_folder import model_folder
    from nnunet_lungext.inference.predictor import LungextPredictor

    predictor = LungextPredictor(
        arguments.step_size,
        use_mirroring=not arguments.disable_tta,
        perform_everything_on_device=not arguments.not_on_device,
        device=arguments.device,
        verbose=arguments.verbose,
        precision=arguments.precision,
        crop=arguments.crop,
        exact=arguments.exact,
    )
    folder = arguments.m or model_folder(
        arguments.d, arguments.c, arguments.tr or "nnUNetTrainer", arguments.p or "nnUNetPlans"
    )
    predictor.initialize_from_trained_model_folder(folder, arguments.f, arguments.chk or FINAL)
    extent = "skipping tiles outside the chest" if predictor.crops else "on whole scans"
    extent = "with tiles moved to fit the chest" if predictor.crop else extent
    print(f"Predicting with fold {', '.join(predictor.folds)} on {predictor.device}, {extent}.", flush=True)
    options = Options(
        format=arguments.format,
        window=arguments.window,
        previous_stage=arguments.prev_stage_predictions,
        area_detection=arguments.area_detection,
        postprocessing=arguments.postprocessing,
        fill_holes=arguments.fill_holes,
        save_probabilities=arguments.save_probabilities,
        save_pseudo_pet=arguments.save_pseudo_pet,
    )
    outcome = predict(
        predictor,
        arguments.i,
        arguments.o,
        options,
        num_parts=arguments.num_parts,
        part_id=arguments.part_id,
        overwrite=arguments.overwrite,
        keep_existing=arguments.continue_prediction,
        show_progress=not arguments.disable_progress_bar,
        on_failure=lambda message: print(f"lungext: {message}", file=sys.stderr),
    )
    for case, notes in outcome.notes.items():
        print(f"{case}: {'; '.join(notes)}.")
    if outcome.passed_over:
        print(f"No scan in: {name_some(outcome.passed_over)}.")
    kept = f", and kept {len(outcome.kept)} from an earlier run" if outcome.kept else ""
    print(f"Wrote {len(outcome.predicted)} mask(s) to {arguments.o}{kept}.")
    if outcome.failed:
        print(f"lungext: {len(outcome.failed)} scan(s) failed: {name_some(list(outcome.failed))}.", file=sys.stderr)
    return 1 if outcome.failed else 0
