"""The preprocessed labelled cases of a configuration."""

import functools
import shutil
from pathlib import Path
from typing import Any

from nnunetv2.preprocessing.resampling.default_resampling import compute_new_shape
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from nnunetv2.utilities.utils import get_filenames_of_train_images_and_targets

from nnunet_lungext import compat
from nnunet_lungext.errors import LungextError
from nnunet_lungext.files import PARTIAL_PREFIX, file_stamp, read_json, write_json
from nnunet_lungext.paths import nnunet_root, raw_folder_at_hand
from nnunet_lungext.planning.preprocessing import (
    FastConfiguration,
    count_preprocessing_workers,
    create_preprocessing_pool,
    digest,
    preprocess_all,
    preprocessing_key,
    target_spacing,
)

# nnU-Net tolerates no other file among the cases, but ignores folders. Its own preprocessing wipes this one too.
_STAMP = Path("lungext", "made_from.json")


def _data_folder(plans: PlansManager, configuration: ConfigurationManager) -> Path:
    return nnunet_root("nnUNet_preprocessed") / plans.dataset_name / configuration.data_identifier


def _made_from(plans: PlansManager, configuration: ConfigurationManager) -> dict[str, str]:
    """Returns a hash of each thing that the data depends on, as far as it is at hand."""
    sources = {"plans": preprocessing_key(plans, configuration)}
    if raw := raw_folder_at_hand(plans.dataset_name):
        files = [path for folder in ("imagesTr", "labelsTr") for path in (raw / folder).glob("[!.]*") if path.is_file()]
        sources["scans and masks"] = digest({path.name: file_stamp(path) for path in files})
    return sources


def _has_planned_spacing(folder: Path, case: str, plans: PlansManager, configuration: ConfigurationManager) -> bool:
    data, properties = compat.open_case(folder / case)[0], compat.read_properties(folder / case)
    own = [properties["spacing"][axis] for axis in plans.transpose_forward]
    planned = target_spacing(own, configuration)
    shape = compute_new_shape(properties["shape_after_cropping_and_before_resampling"], own, planned)
    return tuple(shape) == tuple(data.shape[1:])


def labelled_data_fault(plans: PlansManager, configuration: ConfigurationManager, cases: int) -> str | None:
    """Says why a configuration's data cannot be trained on, or returns None if it can."""
    folder = _data_folder(plans, configuration)
    found = compat.list_cases(folder)
    if len(found) != cases:
        return f"{folder} holds {len(found)} labelled cases that this nnU-Net can read, but the dataset has {cases}."
    if not compat.has_foreground_locations(folder):
        return f"{folder} has no foreground locations, as after an interrupted preprocessing."
    # nnUNetv2_plan_and_preprocess renews only nnU-Net's own configurations, so ours carry a stamp.
    if (folder / _STAMP).exists():
        then = read_json(folder / _STAMP)
        if changed := [name for name, now in _made_from(plans, configuration).items() if then[name] != now]:
            return f"The {' and the '.join(changed)} have changed since {folder} was preprocessed."
    elif found and not _has_planned_spacing(folder, min(found), plans, configuration):
        return f"The planned spacing has changed since {folder} was preprocessed."
    return None


def _preprocess_case(
    plans: PlansManager, configuration: ConfigurationManager, dataset: dict[str, Any], job: tuple[Path, dict[str, Any]]
) -> None:
    stem, files = job
    preprocessor = configuration.preprocessor_class(verbose=False)
    preprocessor.run_case_save(str(stem), files["images"], files["label"], plans, configuration, dataset)


def preprocess_labelled_data(plans: PlansManager, configuration: ConfigurationManager, dataset: dict[str, Any]) -> None:
    """Does `nnUNetv2_preprocess` for one configuration. The old data stays until the new is whole."""
    raw = nnunet_root("nnUNet_raw") / plans.dataset_name
    if not raw.is_dir():
        raise LungextError(f"Preprocessing needs the raw dataset, but {raw} does not exist. Check nnUNet_raw.")
    cases = get_filenames_of_train_images_and_targets(str(raw), dataset)
    if len(cases) != dataset["numTraining"]:
        raise LungextError(
            f"{raw} has {len(cases)} labelled cases, but was planned with {dataset['numTraining']}. Check numTraining "
            "in its dataset.json, and run nnUNetv2_plan_and_preprocess again with --clean."
        )
    folder = _data_folder(plans, configuration)
    partial = folder.with_name(PARTIAL_PREFIX + folder.name)
    shutil.rmtree(partial, ignore_errors=True)
    (partial / _STAMP).parent.mkdir(parents=True)
    write_json(partial / _STAMP, _made_from(plans, configuration))
    job = functools.partial(_preprocess_case, plans, FastConfiguration(configuration.configuration), dataset)
    preprocess_all(
        job, [(partial / name, files) for name, files in cases.items()], plans, "Preprocessing labelled scans"
    )
    create_pool = functools.partial(create_preprocessing_pool, min(count_preprocessing_workers(plans), len(cases)))
    compat.write_foreground_locations(partial, plans.get_label_manager(dataset), create_pool)

    # Validation reads these, and they are missing after planning with --no_pp.
    truths = folder.with_name("gt_segmentations")
    truths.mkdir(exist_ok=True)
    for name, files in cases.items():
        shutil.copyfile(files["label"], truths / (name + dataset["file_ending"]))
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)
