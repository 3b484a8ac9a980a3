"""Writes one self-contained HTML page about a cohort's lesions."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from nnunet_lungext.analysis.cohort import for_each_case, require_cases, volumes_in
from nnunet_lungext.analysis.findings import FALSE_POSITIVE, MISSED, Findings, ScanFiles, examine
from nnunet_lungext.analysis.label_matching import BINARY_FOREGROUND, match_labels, validate_binary_masks
from nnunet_lungext.analysis.labels import Label, check_values_agree
from nnunet_lungext.analysis.lesions import MIN_OVERLAP
from nnunet_lungext.analysis.output_directory import replace_files, validate_output_directory
from nnunet_lungext.analysis.pictures import colour_of
from nnunet_lungext.analysis.provenance import read_provenance
from nnunet_lungext.errors import LungextError, UsageError
from nnunet_lungext.spreadsheet import write_csv

LESIONS_LISTED = 20
_LESION_COLUMNS = (
    *("case", "lesion", "label", "volume_ml", "longest_axial_diameter_mm", "mean_hu", "side", "slice"),
    *("x_mm", "y_mm", "z_mm", "status"),
)
_SCAN_COLUMNS = (
    *("case", "lesions", "volume_ml", "true_volume_ml", "dice", "missed", "false_positives", "lungs_ml"),
    *("affected_percent", "right_affected_percent", "left_affected_percent", "outside_lungs_ml", "grade"),
    "added_to_lungs_ml",
)
_SIGNATURES = {"index.html": "lungext report", "lesions.csv": "case,lesion,label", "scans.csv": "case,lesions,volume"}


def write_report(
    images: Path | str,
    masks: Path | str,
    output: Path | str,
    *,
    truth: Path | str | None = None,
    lungs: Path | str | None = None,
    labels: Sequence[str] | None = None,
    cases: Sequence[str] | None = None,
    dataset_json: Path | str | None = None,
    grade: bool = False,
    allow_mixed_models: bool = False,
) -> Path:
    """Writes `index.html`, `lesions.csv` and `scans.csv`, and returns the page's path.

    Args:
        images: The folder of CT scans, named `CASE` or `CASE_0000`.
        masks: The folder of lesion masks, named `CASE`, in any orientation.
        output: The folder to write to. An earlier report there is replaced.
        truth: A folder of true masks, to show beside `masks`.
        lungs: A folder of lung masks, binary or by lung or lobe, for the affected shares.
        labels: The labels that are lesions, such as `["3"]`, or `["1+2"]` for a region. By default all.
        cases: The cases to show. By default all in `masks`.
        dataset_json: The file that names the labels, as for `evaluate`.
        grade: Adds MosMedData's grade of COVID-19 pneumonia. Needs `lungs`.
        allow_mixed_models: Accepts masks of several models or options.

    Raises:
        LungextError: If a case's file is missing, unreadable or on another grid, or the masks are from several models.
            Nothing is written then.
    """
    images, masks, output = Path(images), Path(masks), Path(output)
    truth_folder = Path(truth) if truth else None
    if grade and not lungs:
        raise UsageError("--grade needs lung masks. Add --lungs, or omit --grade.")
    files, without_mask = _pair_files(images, masks, truth_folder, Path(lungs) if lungs else None, cases)
    chosen = [str(label) for label in labels] if labels else None
    mask_files = {case: paths.mask for case, paths in files.items()}
    # Corrected masks may be shown, but must not be scored as the model's.
    provenance = read_provenance(mask_files, allow_mixed_models=allow_mixed_models, allow_edits=not truth)
    true_files = [paths.truth for paths in files.values() if paths.truth]
    matching = match_labels(
        [paths for paths in (true_files, list(mask_files.values())) if paths],
        Path(dataset_json) if dataset_json else None,
        provenance.labels,
        rescale_binary=str(BINARY_FOREGROUND) not in (chosen or ()),
    )
    label_set = matching.reference
    if label_set.source:
        _lesion_labels(label_set.declared, chosen)
    validate_output_directory(output, _SIGNATURES)

    volumes = {case: paths.image for case, paths in files.items()}
    scans = for_each_case(lambda case: examine(files[case], matching, chosen), volumes, "Drawing")
    values = set().union(*(scan.values for scan in scans.values()))
    true_values = set().union(*(scan.true_values for scan in scans.values()))
    validate_binary_masks([path for scan in scans.values() for path in scan.rescaled_paths], values | true_values)
    if truth_folder and not label_set.source:
        check_values_agree(true_values, values, truth_folder, masks)
    present = label_set.covering(values | true_values)
    shown_labels = _lesion_labels(present, chosen) if present else []
    scans = dict(sorted(scans.items(), key=lambda item: _worst_first(item[1])))

    rows = [_scan_row(case, scan, with_grade=grade) for case, scan in scans.items()]
    environment = Environment(
        loader=PackageLoader(__package__, "page"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("report.html").stream(
        scans=scans,
        rows=rows,
        with_truth=bool(truth),
        with_lungs=bool(lungs),
        with_grade=grade,
        provenance_groups=provenance.groups,
        renamings=matching.describe_renamings(),
        colours={label: colour_of(label) for label in shown_labels},
        without_mask=without_mask,
        lesions_listed=LESIONS_LISTED,
        min_overlap=MIN_OVERLAP,
    )
    with replace_files(output, list(_SIGNATURES)) as staging_directory:
        write_csv(staging_directory / "lesions.csv", _LESION_COLUMNS, _lesion_rows(scans))
        write_csv(staging_directory / "scans.csv", _SCAN_COLUMNS, rows)
        page.dump(str(staging_directory / "index.html"), encoding="utf-8")
    return output / "index.html"


def _pair_files(
    images: Path, masks: Path, truth: Path | None, lungs: Path | None, cases: Sequence[str] | None
) -> tuple[dict[str, ScanFiles], list[str]]:
    """Returns the files of each case, and the scans that have no mask."""
    mask_files = volumes_in(masks)
    chosen = sorted(set(cases or mask_files))
    require_cases(chosen, mask_files, masks, "mask")
    scans = _by_case(images, mask_files)
    require_cases(chosen, scans, images, "scan")
    extras = []
    for folder, what in ((truth, "true mask"), (lungs, "lung mask")):
        extras.append(_by_case(folder, mask_files) if folder else {})
        if folder:
            require_cases(chosen, extras[-1], folder, what)
    files = {case: ScanFiles(scans[case], mask_files[case], *(extra.get(case) for extra in extras)) for case in chosen}
    return files, [] if cases else [case for case in scans if case not in mask_files]


def _by_case(folder: Path, masks: Mapping[str, Path]) -> dict[str, Path]:
    """Returns a folder's volumes by case, where `CASE_0000` is the first channel of `CASE` and others are left out."""
    volumes = volumes_in(folder)
    by_case: dict[str, Path] = {}
    for name, path in volumes.items():
        channel = None if name in masks else re.fullmatch(r"(.+)_(\d{4})", name)
        case = channel[1] if channel and f"{channel[1]}_0000" in volumes else name
        if (case == name or name.endswith("_0000")) and by_case.setdefault(case, path) != path:
            raise LungextError(f"{by_case[case]} and {path.name} could both be case {case}. Move one of them away.")
    return by_case


def _lesion_labels(present: Sequence[Label], chosen: Sequence[str] | None) -> list[Label]:
    keys = [label.key for label in present]
    if unknown := [key for key in chosen or () if key not in keys]:
        raise UsageError(f"The masks have no label {unknown[0]}. Choose from {', '.join(keys)}.")
    return [label for label in present if not chosen or label.key in chosen]


def _worst_first(scan: Findings) -> tuple[float, ...]:
    """Orders by Dice if there is a truth, then by the affected share of the lungs, then by volume."""
    return 2 if scan.dice is None else scan.dice, -scan.lungs.both if scan.lungs else 0, -scan.volume_ml


def _lesion_rows(scans: Mapping[str, Findings]) -> Iterator[dict[str, object]]:
    for case, scan in scans.items():
        for lesion in scan.lesions:
            measured = lesion.measured
            cells = (
                *(case, lesion.number, lesion.label.key, round(measured.volume_ml, 6), round(measured.diameter_mm, 3)),
                round(measured.mean_intensity, 2) if scan.in_hounsfield else None,
                *(measured.side, lesion.slice_number, *(round(mm, 3) for mm in measured.centre_mm), lesion.status),
            )
            yield dict(zip(_LESION_COLUMNS, cells, strict=True))


def _scan_row(case: str, scan: Findings, *, with_grade: bool) -> dict[str, object]:
    row = {"case": case, "lesions": len(scan.predicted), "volume_ml": scan.volume_ml}
    if scan.true_volume_ml is not None:
        row |= {
            "true_volume_ml": scan.true_volume_ml,
            "dice": scan.dice,
            "missed": scan.count(MISSED),
            "false_positives": scan.count(FALSE_POSITIVE),
        }
    if scan.lungs:
        row |= {
            "lungs_ml": scan.lungs.lungs_ml,
            "affected_percent": scan.lungs.both,
            "right_affected_percent": scan.lungs.right,
            "left_affected_percent": scan.lungs.left,
            "outside_lungs_ml": scan.lungs.outside_ml,
            "grade": scan.lungs.grade if with_grade else None,
            "added_to_lungs_ml": scan.lungs.added_ml,
        }
    return row
