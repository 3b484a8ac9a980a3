"""Pairs the files of a cohort by case name, and runs one job for each case."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TypeVar

from nnunet_lungext.errors import LungextError, name_some
from nnunet_lungext.files import read_json
from nnunet_lungext.imaging.volumes import VOLUME_ENDINGS, case_name, list_volumes, voxel_count
from nnunet_lungext.parallel import run_jobs, worker_count

Result = TypeVar("Result")
# A scan with its masks and their numbered lesions, when these span the whole scan.
_BYTES_PER_VOXEL = 16


def volumes_in(folder: Path) -> dict[str, Path]:
    """Returns a folder's volumes by case name, and refuses a folder that has none."""
    volumes = list_volumes(folder)
    if not volumes:
        raise LungextError(f"{folder} holds no volume ({', '.join(VOLUME_ENDINGS)}). Name the folder that they are in.")
    return volumes


def require_cases(cases: Iterable[str], volumes: Mapping[str, Path], folder: Path, what: str) -> None:
    """Refuses a folder that lacks one of the cases."""
    missing = [case for case in cases if case not in volumes]
    if missing:
        raise LungextError(
            f"{folder} has no {what} for {len(missing)} case(s): {name_some(missing)}. Files are paired by name, and "
            f"it holds names such as {min(volumes)}. Add or rename the missing ones, or choose the cases with --cases."
        )


def validated_cases(predictions: Path) -> list[str]:
    """Returns the cases of a fold, if this is its `validation` folder and nnU-Net has finished it; otherwise none."""
    summary = predictions / "summary.json"
    if not (predictions.resolve().parent.name.startswith("fold_") and summary.is_file()):
        return []
    try:
        files = [Path(case["prediction_file"].replace("\\", "/")) for case in read_json(summary)["metric_per_case"]]
    except (KeyError, TypeError) as error:
        raise LungextError(f"{summary} is not nnU-Net's list of a fold's cases. Choose them with --cases.") from error
    return sorted(map(case_name, files))


def for_each_case(job: Callable[[str], Result], volumes: Mapping[str, Path], description: str) -> dict[str, Result]:
    """Returns each case's result, in the order given. The cases' volumes tell how many jobs fit into memory.

    Raises:
        LungextError: With the faults of all cases, so that they can be mended in one go.
    """
    cases, workers = list(volumes), worker_count(_BYTES_PER_VOXEL * max(map(voxel_count, volumes.values())))
    outcomes = dict(run_jobs(job, cases, description=description, workers=workers))
    results = {case: outcome for case in cases if not isinstance(outcome := outcomes[case], LungextError)}
    if len(results) < len(cases):
        faults = "".join(f"\n  {outcomes[case]}" for case in cases if case not in results)
        raise LungextError(f"{len(cases) - len(results)} of {len(cases)} cases failed, so nothing was written:{faults}")
    return results
