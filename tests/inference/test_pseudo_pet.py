import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from support.planned import stock_predictor
from support.predictions import ORIENTATIONS
from support.predictors import lps_voxels, predictor_of, save_scan

from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.geometry import same_grid
from nnunet_lungext.inference.pseudo_pet import predict_pseudo_pet
from nnunet_lungext.networks.connected.layouts import paper_layers
from nnunet_lungext.networks.connected.network import ConnectedUNet
from nnunet_lungext.trainers import nnUNetTrainerConnectedUNet

SPACING = (3.0, 2.0, 1.5)
# From -400 to 518 HU, with another slope along each axis.
HU = np.fromfunction(lambda z, y, x: -400 + 50 * z + 21 * y + 13 * x, (10, 14, 16))
NORMALISED = (HU + 500) / 500


def echoing(dimensions=3):
    """A connected U-Net whose pseudo-PET is its input."""
    sizes = {"widths": [2, 2], "kernels": [[3] * dimensions] * 2, "strides": [[1] * dimensions] * 2}
    layers = [paper_layers(1, 1, **sizes, linked=linked) for linked in (False, True)]
    network = ConnectedUNet(*layers, deep_supervision=False, checkpointing=True)
    network.pet_unet = (torch.nn.Conv3d if dimensions == 3 else torch.nn.Conv2d)(1, 1, 1, bias=False)
    torch.nn.init.ones_(network.pet_unet.weight)
    return network


@given(
    orientation=st.sampled_from(ORIENTATIONS),
    reader=st.sampled_from(["SimpleITKIO", "SimpleITKIOWithReorient", "NibabelIO", "NibabelIOWithReorient"]),
    transpose=st.permutations(range(3)),
    dimensions=st.sampled_from([2, 3]),
)
def test_the_pseudo_pet_comes_back_on_the_scans_own_grid(tmp_path_factory, orientation, reader, transpose, dimensions):
    path = save_scan(HU, SPACING, tmp_path_factory.mktemp("scan") / "scan.nii.gz", orientation)
    plan = {"spacing": [1.2, 1.3, 1.4][-dimensions:], "patch": [32] * dimensions}
    predictor = predictor_of(echoing(dimensions), **plan, reader=reader, transpose=transpose)
    pseudo_pet = predict_pseudo_pet(predictor, path)

    assert same_grid(pseudo_pet, sitk.ReadImage(path))
    assert pseudo_pet.GetPixelID() == sitk.sitkFloat32
    # One voxel's shift along x would be off by 0.026.
    assert np.abs(np.log1p(lps_voxels(pseudo_pet)) - NORMALISED)[1:-1, 1:-1, 1:-1].max() < 0.01


def test_corners_are_not_rounded_and_a_percentile_model_gives_shares(tmp_path):
    path = save_scan(HU, SPACING, tmp_path / "scan.nrrd")
    predictor = predictor_of(echoing(), spacing=SPACING, patch=HU.shape, connected_pet_scale="percentile")
    np.testing.assert_allclose(lps_voxels(predict_pseudo_pet(predictor, path)), NORMALISED, atol=0.02)


def test_a_cropped_border_and_a_negative_output_are_zero(tmp_path):
    hu = HU.copy()
    hu[:2], hu[5, 5, 5] = 0, -900
    predictor = predictor_of(echoing(), spacing=SPACING, patch=[16, 16, 32])
    suv = lps_voxels(predict_pseudo_pet(predictor, save_scan(hu, SPACING, tmp_path / "scan.nii.gz")))
    assert suv[:2].max() == suv[5, 5, 5] == 0
    assert suv[6, 6, 6] == pytest.approx(np.expm1(NORMALISED[6, 6, 6]), rel=0.01)


def test_two_trained_folds_are_averaged_and_the_predictor_still_segments(planned):
    trainers = [planned.trainer(nnUNetTrainerConnectedUNet, fold=fold, epochs=1) for fold in (0, 1)]
    for trainer in trainers:
        trainer.run_training()
    scan, patch = planned.raw / "imagesTs" / "t0_0000.nii.gz", torch.randn(1, 16, 24, 32)
    predictors = [stock_predictor(trainers[0], folds) for folds in ([0], [1], [0, 1])]
    logits = predictors[2].predict_logits_from_preprocessed_data(patch)
    first, second, both = (np.log1p(lps_voxels(predict_pseudo_pet(each, scan))) for each in predictors)

    positive = (first > 0) & (second > 0)
    assert np.abs(first - second)[positive].mean() > 0.1
    np.testing.assert_allclose(both[positive], (first + second)[positive] / 2, atol=0.01)
    assert torch.equal(predictors[2].predict_logits_from_preprocessed_data(patch), logits)


def test_what_cannot_give_a_pseudo_pet_is_refused(tmp_path):
    scan, plan = save_scan(HU, SPACING, tmp_path / "scan.nii.gz"), {"spacing": SPACING, "patch": [8, 8, 8]}
    fit = predictor_of(echoing(), **plan)
    for predictor, files, message in [
        (nnUNetPredictor(device=torch.device("cpu")), scan, "holds no model"),
        (predictor_of(torch.nn.Conv3d(1, 2, 1), **plan), scan, "nnUNetTrainer predicts no PET"),
        (predictor_of(echoing(), **plan, connected_pet=False), scan, "has seen no PET"),
        (fit, [scan, scan], "one file for each of its 1 channel.*got 2"),
        (fit, tmp_path / "none.nii.gz", "none.nii.gz cannot be read"),
        (fit, save_scan(HU + 1024, SPACING, tmp_path / "offset.nii.gz"), "offset.nii.gz is not a CT in HU"),
    ]:
        with pytest.raises(LungextError, match=message):
            predict_pseudo_pet(predictor, files)


def test_a_header_that_two_readers_take_differently_is_refused(tmp_path):
    image = nibabel.Nifti1Image(HU.T.astype(np.int16), None)
    image.set_qform(np.diag([-1.5, -2, 3, 1]), code=1)
    # ITK passes over a sheared sform, and nibabel does not.
    image.set_sform([[1.5, 0.4, 0, 0], [0, 2, 0, 0], [0, 0, 3, 0], [0, 0, 0, 1]], code=2)
    nibabel.save(image, tmp_path / "scan.nii.gz")
    predictor = predictor_of(echoing(), spacing=SPACING, patch=[8, 8, 8], reader="NibabelIOWithReorient")
    with pytest.raises(LungextError, match="sheared grid"):
        predict_pseudo_pet(predictor, tmp_path / "scan.nii.gz")
