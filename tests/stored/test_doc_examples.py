"""Runs the Python examples in README.md and docs/ as they are written, among the files that they name."""

import json
import re
import shutil
from pathlib import Path

import pytest
import SimpleITK as sitk
from support.dicom import chest, ct_series, pet_series, rectangle, rtstruct, save, seg

from nnunet_lungext.analysis.evaluation import evaluate

ROOT = Path(__file__).parents[2]
EXAMPLES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL))
}
EXPECTED_OUTPUTS = {
    "connected-unet.md": "pseudo_pet.nii.gz",
    "dicom.md": "nnUNet_raw/Dataset504_*/labelsTr/*.nii.gz",
    "evaluation.md": "scores/fsfmt/summary.json",
    "prediction.md": "OUT/Haas_1.nii.gz",
    "report.md": "report/index.html",
}


def write_dicom_inputs():
    hu, tumour = chest()
    series = ct_series(hu, PatientID="LUNG1-001")
    save([*series, seg(series, {"GTV-1": tumour}, series_description="Segmentation")], Path("NSCLC-Radiomics"))
    save(series, Path("patient/ct"))
    save(pet_series(2000 * (hu[:, :6, :6] % 5)), Path("patient/pet"))
    contours = rtstruct(series, {"GTV-1": [(index, rectangle(5, 4, 12, 9)) for index in (4, 5, 6)]})
    contours.save_as("patient/rtstruct.dcm", enforce_file_format=True)


def write_example_inputs():
    """Gives the stored dataset, models and masks the names that the examples use."""
    raw = Path("nnUNet_raw/Dataset901_Stored")
    for source, destination in [("imagesTs", "IN"), ("imagesTs", "imagesTs"), ("labelsTs", "labelsTs")]:
        shutil.copytree(raw / source, destination)
    for name in ("scan.nii.gz", "scan.nrrd", "chest.nii.gz"):
        sitk.WriteImage(sitk.ReadImage(raw / "imagesTs/Haas_1_0000.nii.gz"), name)
    shutil.copytree(raw / "labelsTs", "predictions/fsfmt")
    evaluate("labelsTs", "predictions", "scores/baseline")

    models = Path("nnUNet_results/Dataset901_Stored")
    shutil.copytree(models / "nnUNetTrainerConnectedUNet__nnUNetPlans__tiny", "MODEL_FOLDER")
    model = Path("nnUNet_results/Dataset501_Example/nnUNetTrainerFSFMT__nnUNetPlans__3d_fullres")
    shutil.copytree(models / "nnUNetTrainerFSFMT__nnUNetPlans__tiny", model, ignore=shutil.ignore_patterns("fold_1"))

    preprocessed = Path("nnUNet_preprocessed/Dataset901_Stored").rename("nnUNet_preprocessed/Dataset501_Example")
    plans = json.loads((preprocessed / "nnUNetPlans.json").read_text())
    (preprocessed / "nnUNetPlans.json").write_text(json.dumps(plans | {"dataset_name": preprocessed.name}))


@pytest.mark.parametrize("page", EXAMPLES)
def test_doc_examples_run_and_write_their_outputs(stored, monkeypatch, page):
    monkeypatch.chdir(stored)
    write_example_inputs()
    write_dicom_inputs()
    namespace = {}
    for block in EXAMPLES[page]:
        exec(compile(block, page, "exec"), namespace)
    if page in EXPECTED_OUTPUTS:
        assert list(stored.glob(EXPECTED_OUTPUTS[page]))


def test_doc_examples_are_found():
    assert EXPECTED_OUTPUTS.keys() <= EXAMPLES.keys()
