import re

import numpy as np
import pytest
import SimpleITK as sitk
from support.planned import DEVICE, stock_predictor
from support.predictors import save_scan, save_stock_model

from nnunet_lungext.cli.main import main
from nnunet_lungext.demo.phantoms import chest_phantom
from nnunet_lungext.inference.pseudo_pet import predict_pseudo_pet
from nnunet_lungext.trainers import nnUNetTrainerConnectedUNet

HU = sitk.GetArrayFromImage(chest_phantom(0, (8, 16, 16)).scan)


@pytest.fixture
def model(nnunet_paths):
    folder = nnunet_paths / "nnUNet_results/Dataset007_X/nnUNetTrainer__nnUNetPlans__only"
    return save_stock_model(folder, spacing=[3, 2, 2], patch=[8, 16, 16], folds=(0, 2, "all"))


@pytest.fixture
def command(nnunet_paths, capsys):
    save_scan(HU, (3, 2, 2), nnunet_paths / "in/a.nii")

    def run(*arguments):
        paths = ["-i", nnunet_paths / "in", "-o", nnunet_paths / "out", "-device", DEVICE]
        return main(["predict", *map(str, (*paths, *arguments))]), *capsys.readouterr()

    return run


def test_the_model_is_named_as_for_stock_or_by_its_folder(command, model, nnunet_paths):
    out = nnunet_paths / "out"
    said = f"Predicting with fold 0, 2 on {DEVICE}, on whole scans.\nWrote 1 mask(s) to {out}.\n"
    assert command("-d", 7, "-c", "only", "-npp", 2, "-nps", 2) == (0, said, "")
    assert "kept 1 from an earlier run" in command("-m", model, "-f", 0, 2)[1]
    assert "Wrote 1" in command("-d", "Dataset007_X", "-c", "only", "-f", "all")[1]


def test_a_bad_scan_gives_status_1(command, model, nnunet_paths):
    (nnunet_paths / "in/b.nii").write_bytes((nnunet_paths / "in/a.nii").read_bytes()[:-2])
    status, said, complaint = command("-m", model)
    assert (status, "Wrote 1 mask" in said) == (1, True)
    assert re.fullmatch(r"lungext: .*b\.nii is truncated.*\nlungext: 1 scan\(s\) failed: b\.\n", complaint)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["-d", 7], 2, "either with -d"),
        (["-d", 7, "-c", "2d"], 1, "This dataset has: nnUNetTrainer__nnUNetPlans__only"),
        (["-d", 8, "-c", "only"], 1, "no dataset 8"),
        (["-m", "MODEL", "-f", 1], 1, "Those that have it: 0 2 all"),
        (["-m", "MODEL", "-f", "x"], 2, "Folds are numbers"),
        (["-m", "MODEL/fold_0"], 1, "has no plans.json"),
        (["-m", "MODEL", "-chk", "../plans.json"], 1, "corrupt, or no checkpoint"),
        (["-m", "MODEL", "-num_parts", 2, "-part_id", 2], 2, "no part 2"),
        (["-m", "MODEL", "-step_size", 2], 2, "at most 1"),
        (["-m", "MODEL", "--crop", "--exact"], 2, "only one of"),
        (["-m", "MODEL", "-device", "gpu"], 2, "cpu, cuda or mps"),
        (["-m", "MODEL", "-device", "cuda:99"], 1, "no device cuda:99"),
        (["-m", "MODEL", "--save-pseudo-pet"], 2, "predicts no PET"),
        (["-m", "MODEL", "--window", 0, 255], 2, "lowest and its highest HU"),
        (["-m", "MODEL", "--postprocessing", "MODEL/plans.json"], 1, "not a postprocessing file"),
        (["-m", "MODEL", "-prev_stage_predictions", "MODEL"], 2, "no other model"),
        (["-m", "MODEL", "--format", "dicom-seg"], 1, "must refer to a DICOM series"),
        (["-m", "MODEL", "-i", "MODEL"], 1, "holds no NIfTI"),
        (["-m", "MODEL", "-i", "MODEL/none"], 2, "does not exist"),
        (["-m", "MODEL", "-o", "MODEL/plans.json"], 1, "is a file"),
    ],
)
def test_mistakes_get_a_message(command, model, arguments, status, message):
    result = command(*(str(each).replace("MODEL", str(model)) for each in arguments))
    assert result[0] == status
    assert message in result[2]


@pytest.mark.parametrize(("old", "new"), [("dynamic_network_architectures", "absent"), ('"only"', '"other"')])
def test_a_model_that_cannot_be_built_gets_a_message(command, model, old, new):
    (model / "plans.json").write_text((model / "plans.json").read_text().replace(old, new).replace("PlainConv", "X"))
    status, _, complaint = command("-m", model)
    assert (status, "cannot be loaded" in complaint) == (1, True)


def test_a_model_with_the_older_key_for_its_channels_predicts(command, model):
    (model / "dataset.json").write_text((model / "dataset.json").read_text().replace("channel_names", "modality"))
    assert "Wrote 1 mask" in command("-m", model)[1]


def test_the_pseudo_pet_is_saved_apart_from_the_masks(planned, command):
    trainer = planned.trainer(nnUNetTrainerConnectedUNet, epochs=1, precision="fp32")
    trainer.run_training()
    scan = planned.raw / "imagesTs/t0_0000.nii.gz"
    assert command("-m", trainer.output_folder_base, "-i", scan, "--save-pseudo-pet", "--disable_tta")[0] == 0
    saved = sitk.GetArrayFromImage(sitk.ReadImage(planned.root / "out/pseudo_pet/t0.nii.gz"))
    expected = sitk.GetArrayFromImage(predict_pseudo_pet(stock_predictor(trainer), scan))
    assert expected.std() > 0.01
    assert np.quantile(np.abs(saved - expected) / (1 + expected), 0.99) < 0.01
