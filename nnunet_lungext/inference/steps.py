"""What is done to each scan of a folder: reading, computing and writing."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import SimpleITK as sitk
import torch
from isal import isal_zlib
from nnunetv2.postprocessing.remove_connected_components import apply_postprocessing
from torch import Tensor

from nnunet_lungext.errors import LungextError, UsageError
from nnunet_lungext.imaging.dicom import DicomScan, read_ct
from nnunet_lungext.imaging.holes import with_holes_filled
from nnunet_lungext.imaging.limits import check_size
from nnunet_lungext.imaging.values import checked_window
from nnunet_lungext.imaging.volumes import check_path, data_files, list_volumes
from nnunet_lungext.inference.case_files import CaseFiles, Format, mask_ending
from nnunet_lungext.inference.inputs import InputScan
from nnunet_lungext.inference.outputs import Origin, OutputFolder
from nnunet_lungext.inference.postprocessing import find_postprocessing, read_postprocessing
from nnunet_lungext.inference.predictor import LungextPredictor
from nnunet_lungext.inference.pseudo_pet import pet_network, pseudo_pet_of
from nnunet_lungext.inference.scan_labels import labels_on_scan
from nnunet_lungext.inference.scans import preprocess_for, refuse_empty_predictor
from nnunet_lungext.inference.tumour_area import Keep
from nnunet_lungext.planning.preprocessed_scan import PreprocessedScan
from nnunet_lungext.planning.preprocessing import PLANS_KEYS, digest


@dataclass(frozen=True)
class Options:
    """What is made of each scan.

    Attributes:
        format: Of the masks; by default that of the model's dataset. `dicom-seg` writes a SEG beside each.
        window: The HU that 0 and 255 stand for in 8-bit scans, which are refused without it.
        previous_stage: For the second stage of a cascade, the folder with the masks of the first.
        area_detection: Predicts again around `all` tumours, or around `one` and erases any other.
        postprocessing: A `postprocessing.json` or `.pkl` from `nnUNetv2_find_best_configuration`.
        fill_holes: Fills what a label encloses within an axial slice.
        save_probabilities: Writes `CASE.npz` and the case's properties, as `nnUNetv2_ensemble` takes them.
        save_pseudo_pet: Writes a connected U-Net's PET into the subfolder `pseudo_pet`.
    """

    format: Format | None = None
    window: Sequence[float] | None = None
    previous_stage: Path | str | None = None
    area_detection: Keep | None = None
    postprocessing: Path | str | None = None
    fill_holes: bool = False
    save_probabilities: bool = False
    save_pseudo_pet: bool = False


class _Read(NamedTuple):
    scan: PreprocessedScan
    series: DicomScan | None


class _Computed(NamedTuple):
    read: _Read
    logits: Tensor
    pseudo_pet: sitk.Image | None


class Steps:
    """Refuses options that do not suit the model, before any scan is read.

    Attributes:
        notes: What had to be repaired in the DICOM series that were read, by case.
    """

    def __init__(self, predictor: LungextPredictor, options: Options, output: OutputFolder) -> None:
        refuse_empty_predictor(predictor)
        if options.save_pseudo_pet:
            pet_network(predictor)
        if bool(predictor.configuration_manager.previous_stage_name) != bool(options.previous_stage):
            raise UsageError("The second stage of a cascade, and no other model, needs -prev_stage_predictions.")
        self.predictor, self.options, self.output = predictor, options, output
        self.notes: dict[str, Sequence[str]] = {}
        self._window = checked_window(options.window)
        self._ending = mask_ending(options.format, predictor.dataset_json)
        self._previous = list_volumes(Path(options.previous_stage)) if options.previous_stage else {}
        postprocessing_file = find_postprocessing(options.postprocessing) if options.postprocessing else None
        stored = postprocessing_file.read_bytes() if postprocessing_file else b""
        self._postprocessing = read_postprocessing(postprocessing_file) if postprocessing_file else ([], [])
        mask_options = [options.area_detection, options.fill_holes, isal_zlib.crc32(stored)]
        self._recipe = digest([version("nnunet_lungext"), _describe(predictor), self._window, mask_options])
        self._origins: dict[str, Origin] = {}

    def files(self, scan: InputScan, folder: Path | None = None) -> CaseFiles:
        folder, options = folder or self.output.folder, self.options
        return CaseFiles(
            folder / (scan.name + self._ending),
            folder / f"{scan.name}.dcm" if options.format == "dicom-seg" else None,
            folder / f"{scan.name}.npz" if options.save_probabilities else None,
            folder / "pseudo_pet" / (scan.name + self._ending) if options.save_pseudo_pet else None,
        )

    def is_wanted(self, scan: InputScan, *, keep_existing: bool) -> bool:
        """Returns whether a scan is still to be predicted, and raises whatever is known to keep it from that."""
        if scan.fault:
            raise LungextError(scan.fault)
        check_path(Path(scan.name))
        if scan.series:
            check_size(scan.voxels(), "The series")
        if self.options.format == "dicom-seg" and not (scan.series and scan.series.frame_of_reference):
            raise LungextError(
                "A SEG must refer to a DICOM series with a FrameOfReferenceUID. Leave out --format dicom-seg."
            )
        if self.options.previous_stage and scan.name not in self._previous:
            raise LungextError(f"{self.options.previous_stage} has no mask {scan.name}. Predict that stage first.")
        sources = [*scan.files, *([self._previous[scan.name]] if self._previous else [])]
        source = scan.series.uid if scan.series else str(scan.files[0].resolve())
        origin = Origin(source, [path for each in sources for path in data_files(each)], self._recipe)
        self._origins[scan.name], paths = origin, self.files(scan).paths
        if (keep_existing and all(path.is_file() for path in paths)) or self.output.is_done(scan.name, origin, paths):
            return False
        self.output.refuse_foreign(scan.name, origin, paths)
        return True

    def read(self, scan: InputScan) -> _Read:
        # Taken before the scan is read, so that a file which changes meanwhile is predicted again by the next run.
        _ = self._origins[scan.name].content
        series = read_ct(scan.series) if scan.series else None
        if series and series.notes:
            self.notes[scan.name] = series.notes
        channels = [series.image] if series else scan.files
        previous = self._previous.get(scan.name)
        preprocessed = preprocess_for(
            self.predictor, channels, name=scan.source, window=self._window, previous_stage=previous
        )
        return _Read(preprocessed, series)

    def compute(self, read: _Read) -> _Computed:
        logits = self.predictor.logits_of(read.scan, self.options.area_detection)
        pseudo_pet = pseudo_pet_of(self.predictor, read.scan) if self.options.save_pseudo_pet else None
        # It is as large as the logits, and writing does not need it.
        del read.scan.data
        return _Computed(read, logits, pseudo_pet)

    def write(self, scan: InputScan, computed: _Computed) -> None:
        (preprocessed, series), labels = computed.read, self.predictor.label_manager
        found, probabilities = labels_on_scan(
            computed.logits, preprocessed, labels, with_probabilities=self.options.save_probabilities
        )
        mask = preprocessed.as_stored(apply_postprocessing(found, *self._postprocessing))
        if self.options.fill_holes:
            mask = with_holes_filled(mask)
        with self.output.replacing(scan.name, self._origins[scan.name], self.files(scan).paths) as folder:
            self.files(scan, folder).write(
                mask, preprocessed, labels, series=series, probabilities=probabilities, pseudo_pet=computed.pseudo_pet
            )


def _describe(predictor: LungextPredictor) -> list[Any]:
    """Returns all that the masks depend on in a predictor. The weights count, and not the date of their file."""
    checksums = [
        [isal_zlib.crc32(tensor.cpu().flatten().view(torch.uint8).numpy().data) for tensor in fold.values()]
        for fold in predictor.list_of_parameters
    ]
    mirrored = predictor.use_mirroring and predictor.allowed_mirroring_axes
    tiling = [predictor.tile_step_size, predictor.use_gaussian, mirrored, predictor.crops, predictor.crop]
    plans = [predictor.configuration_manager.configuration, *map(predictor.plans_manager.plans.get, PLANS_KEYS)]
    labels = [predictor.dataset_json["labels"], predictor.dataset_json.get("regions_class_order")]
    return [plans, labels, checksums, tiling, predictor.precision]
