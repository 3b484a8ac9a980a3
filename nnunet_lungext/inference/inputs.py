"""Lists the scans in a file or a folder, and names them."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nnunet_lungext.errors import LungextError, UsageError
from nnunet_lungext.imaging.dicom import Series, group_series, is_dicom
from nnunet_lungext.imaging.dicom.series import volume_series
from nnunet_lungext.imaging.volumes import case_name, data_files, volume_ending, voxel_count
from nnunet_lungext.imaging.walking import walk_files
from nnunet_lungext.inference.outputs import written_files

_CHANNEL = re.compile(r"(.+)_(\d{4})")


@dataclass(frozen=True)
class InputScan:
    """A scan to predict: one file per channel, or the files of a DICOM series.

    Attributes:
        source: What messages call it.
        fault: Why it cannot be predicted, if that shows before it is read.
    """

    name: str
    source: str
    files: Sequence[Path]
    series: Series | None = None
    fault: str = ""

    def voxels(self) -> int:
        """Roughly, from the headers."""
        return self.series.voxels() if self.series else sum(map(voxel_count, self.files))


@dataclass
class Listing:
    """`passed_over` names the files and folders, at any depth, that hold no scan."""

    scans: list[InputScan]
    passed_over: list[str] = field(default_factory=list)


def list_inputs(source: Path, channels: int, *, output: Path) -> Listing:
    """Returns the scans in a file, or in a folder and below it, ordered by name. Predictions are left out."""
    if not source.exists():
        raise UsageError(f"{source} does not exist. Check the path.")
    root = source if source.is_dir() else source.parent
    if output.resolve() == root.resolve() and source.is_dir():
        raise UsageError(f"The masks cannot go into {source}, among the scans. Give another folder after -o.")
    listed, files = _files_below(source, output) if source.is_dir() else ([source], [source])
    volumes = [path for path in files if volume_ending(path.name)]
    if not source.is_dir() and channels > 1 and (match := _CHANNEL.fullmatch(case_name(source))):
        volumes = [
            path for path in sorted(root.iterdir()) if re.fullmatch(rf"{re.escape(match[1])}_\d{{4}}", case_name(path))
        ]
    others = [path for path in files if not volume_ending(path.name)]
    scans = _volume_scans(volumes, root, channels) + _dicom_scans(others, root, channels)
    if not scans:
        hint = "It is DICOM, but no CT volume: give the series' folder" if is_dicom(source) else "Unpack any archives"
        raise LungextError(f"{source} holds no NIfTI, NRRD or MHA file and no DICOM CT series. {hint}.")
    scans.sort(key=lambda scan: (scan.name, scan.source))
    return Listing(_with_clashes_marked(scans), _passed_over(listed, scans, root))


def _files_below(folder: Path, output: Path) -> tuple[list[Path], list[Path]]:
    """Returns the files that are no predictions, and those of them that may be scans."""
    listed = list(walk_files(folder))
    homes = {path.parent for path in listed}
    predicted = {file for home in homes for file in written_files(home)}
    listed = [path for path in listed if path not in predicted]
    # Whatever else lies in an output folder among the scans is more likely a mask than a scan.
    within = output.resolve().is_relative_to(folder.resolve())
    closed = {home for home in homes if within and home.resolve().is_relative_to(output.resolve())}
    return listed, [path for path in listed if path.parent not in closed]


def _passed_over(files: Sequence[Path], scans: Sequence[InputScan], root: Path) -> list[str]:
    """A folder without any scan stands for all its files."""

    def way_to(path: Path) -> list[tuple[str, ...]]:
        parts = path.relative_to(root).parts
        return [parts[: depth + 1] for depth in range(len(parts))]

    used = {step for scan in scans for file in scan.files for path in data_files(file) for step in way_to(path)}
    return sorted({"/".join(next((step for step in way_to(path) if step not in used), ())) for path in files} - {""})


def _volume_scans(paths: Sequence[Path], root: Path, channels: int) -> list[InputScan]:
    """A file in a subfolder has that in its name. nnU-Net's `_0000` is dropped, unless it counts scans."""
    groups: defaultdict[str, list[tuple[int | None, str, Path]]] = defaultdict(list)
    for path in paths:
        name = "_".join((*path.relative_to(root).parent.parts, case_name(path)))
        match = _CHANNEL.fullmatch(name)
        groups[match[1] if match else name].append((int(match[2]) if match else None, name, path))
    scans = []
    for stem, members in groups.items():
        numbers, files = [number for number, _, _ in members], [path for _, _, path in members]
        if channels > 1:
            fault = ""
            if numbers != list(range(channels)):
                fault = (
                    f"The model takes {channels} channels, as {stem}_0000 to {stem}_{channels - 1:04d}. Name them so."
                )
            scans.append(InputScan(stem, str(files[0]), files, fault=fault and f"{files[0]}: {fault}"))
        else:
            scans += [InputScan(name if any(numbers) else stem, str(path), [path]) for _, name, path in members]
    return scans


def _dicom_scans(paths: Sequence[Path], root: Path, channels: int) -> list[InputScan]:
    """A series is named after its folder directly below the root, and where that holds several also by its UID."""
    found = volume_series(group_series(paths), "CT")
    homes = []
    for series in found:
        tops = {Path(file).relative_to(root).parts[:-1][:1] for file in series.files}
        homes.append(root.joinpath(*tops.pop()) if len(tops) == 1 else root)
    counts, scans = Counter(homes), []
    for series, home in zip(found, homes, strict=True):
        name = home.resolve().name.lstrip(".") if home == root else home.name
        if counts[home] > 1 or not name:
            name += "_" + re.sub(r"[^\w.]", "-", series.uid)
        source = f"{home} ({series})"
        fault = series.damage(name_file=True)
        if channels > 1:
            fault = f"The model takes {channels} channels, and DICOM gives one. Convert them to NIfTI."
        scans.append(InputScan(name, source, sorted(map(Path, series.files)), series, fault))
    return scans


def _with_clashes_marked(scans: Sequence[InputScan]) -> list[InputScan]:
    # Letter case is ignored, since the disks of macOS and Windows ignore it.
    namesakes = defaultdict(list)
    for scan in scans:
        namesakes[scan.name.casefold()].append(scan)
    marked = []
    for first, *others in namesakes.values():
        fault = f"{' and '.join(each.source for each in (first, *others))} would share one mask. Rename or move one."
        marked.append(InputScan(first.name, first.source, first.files, fault=fault) if others else first)
    return marked
