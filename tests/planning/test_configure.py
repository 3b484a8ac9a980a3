import json
import shutil

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_lungext.cli.main import main
from nnunet_lungext.errors import LungextError
from nnunet_lungext.planning.configure import configure
from nnunet_lungext.planning.labelled_data import labelled_data_fault
from nnunet_lungext.planning.plan_keys import PlanKeys, plan_changes
from nnunet_lungext.planning.small_preset import small_keys
from nnunet_lungext.trainers import nnUNetTrainerLungSupervised


def stored(planned):
    return json.loads((planned.preprocessed / "nnUNetPlans.json").read_text())["configurations"]


def test_settings_become_flat_keys_that_survive_planning_again(planned, monkeypatch):
    monkeypatch.delenv("nnUNet_n_proc_DA")
    words = ["--set", "epochs=7", "fsfmt_noise=none", "--set", "lungext_fsfmt_fsfm=False", "seed=null", "batch_size=3"]
    assert main(["configure", "900", "mine", "--from", "2d", *words]) == 0
    ExperimentPlanner(900).plan_experiment()
    assert stored(planned)["mine"] == {
        "inherits_from": "2d",
        "batch_size": 3,
        "lungext_epochs": 7,
        "lungext_seed": None,
        "lungext_fsfmt_noise": "none",
        "lungext_fsfmt_fsfm": False,
    }


def test_a_new_spacing_gets_its_own_data_which_equals_nnunets(planned):
    assert main(["configure", "900", "coarse", "--from", "tiny", "--set", "spacing=40x12.5x8"]) == 0
    plans = PlansManager(str(planned.preprocessed / "nnUNetPlans.json"))
    configuration = plans.get_configuration("coarse")
    assert configuration.data_identifier == "nnUNetPlans_coarse"
    # Slices this thick are neither pooled nor convolved across at first.
    assert configuration.pool_op_kernel_sizes == [[1, 1, 1], [1, 2, 2], [1, 2, 2]]
    assert configuration.network_arch_init_kwargs["kernel_sizes"] == [[1, 3, 3], [1, 3, 3], [3, 3, 3]]

    data, mask, *_ = nnUNetDatasetBlosc2(str(planned.preprocessed / "nnUNetPlans_coarse")).load_case("a1")
    files = [str(planned.raw / "imagesTr/a1_0000.nii.gz")], str(planned.raw / "labelsTr/a1.nii.gz")
    expected = configuration.preprocessor_class().run_case(
        *files, plans, configuration, str(planned.raw / "dataset.json")
    )
    assert data.shape == (1, 6, 26, 40)
    np.testing.assert_allclose(data[:], expected[0], atol=1e-5)
    np.testing.assert_array_equal(mask[:], expected[1])


def test_the_paper_preset_gives_the_published_network(planned):
    plan = configure(900, "paper", preset="paper-fsfmt")
    network = plan["architecture"]["arch_kwargs"]
    assert (plan["spacing"], plan["patch_size"], plan["batch_size"]) == ([8, 1.62, 1.62], [32, 160, 160], 1)
    assert (network["features_per_stage"], network["strides"]) == ([32, 64, 128, 256], [[1] * 3] + [[2] * 3] * 3)
    assert (network["norm_op"], network["nonlin"]) == ("torch.nn.BatchNorm3d", "torch.nn.ReLU")


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("900 x --set fsfmt_kernel=6", 2, "no setting 'fsfmt_kernel'. Did you mean 'fsfmt_kernels'?"),
        ("900 x --set epochs=0", 2, "'epochs' cannot be 0"),
        ("900 x --set learning_rate=NaN", 2, "'learning_rate' cannot be nan"),
        ("900 x --set spacing=2,8,2,8", 2, "base configuration has 3 axes"),
        ("900 x --from tiny --set patch_size=16,30,32", 2, "Try [16, 32, 32]"),
        ("900 x --from tiny --set features=8,8,8,8,8,8", 2, "so 6 will not do"),
        ("900 3d_fullres --set epochs=5", 2, "add --from 3d_fullres"),
        ("900 a__b", 2, "cannot name a configuration"),
        ("900 tiny --from tiny", 2, "cannot inherit from itself"),
        ("900 x --from 3d", 1, "no configuration '3d', only 2d, 3d_fullres"),
        ("900 x -p other", 1, "other.json does not exist"),
        ("901 x", 1, "Run `nnUNetv2_plan_and_preprocess -d 901` first"),
    ],
)
def test_a_mistake_gives_one_message_and_changes_nothing(planned, capsys, words, status, message):
    before = stored(planned)
    assert main(["configure", *words.split()]) == status
    assert message in capsys.readouterr().err
    assert stored(planned) == before


def test_a_spacing_that_others_inherit_cannot_change(planned, capsys):
    configure(900, "heir", base="tiny")
    assert main(["configure", "900", "tiny", "--set", "spacing=12,12,12"]) == 1
    assert "while heir inherit it" in capsys.readouterr().err


def base(shape, spacing):
    architecture = {"arch_kwargs": {"n_stages": 6, "n_blocks_per_stage": [1, 3, 4, 6, 6, 6]}}
    return {"patch_size": shape, "median_image_size_in_voxels": shape, "spacing": spacing, "architecture": architecture}


@pytest.mark.parametrize(
    ("shape", "spacing", "small_spacing", "patch_size"),
    [
        ([41, 512, 512], [8, 0.75, 0.75], [8, 3, 3], [20, 56, 56]),
        ([46, 46, 46], [2, 2, 2], [2, 2, 2], [48, 48, 48]),
        ([512, 512], [0.75, 0.75], [3, 3], [128, 128]),
    ],
)
def test_the_small_preset(shape, spacing, small_spacing, patch_size):
    keys = small_keys(base(shape, spacing), {})
    assert (keys["spacing"], keys["patch_size"], keys["features"]) == (small_spacing, patch_size, [16, 32, 64, 128])


@given(st.integers(80, 700), st.integers(80, 500), st.floats(0.5, 8), st.floats(0.4, 2))
def test_the_small_preset_always_gives_a_small_network_that_divides_its_patch(length_mm, width_mm, gap, pixel):
    spacing = [max(gap, pixel), pixel, pixel]
    planned = base(np.divide([length_mm, width_mm, width_mm], spacing).round().tolist(), spacing)
    changes = plan_changes(PlanKeys(**small_keys(planned, {})), planned)
    network = changes["architecture"]["arch_kwargs"]
    assert not np.mod(changes["patch_size"], np.prod(network["strides"], 0)).any()
    assert np.prod(changes["patch_size"]) < 200_000
    assert len(network["n_blocks_per_stage"]) == len(network["strides"]) == network["n_stages"] <= 4


def test_an_edited_mask_is_refused_until_configure_has_preprocessed_it(planned):
    mask = planned.raw / "labelsTr" / "a1.nii.gz"
    sitk.WriteImage(sitk.ReadImage(mask) * 0, mask)
    with pytest.raises(LungextError, match="The scans and masks have changed since"):
        planned.started(nnUNetTrainerLungSupervised)
    configure(900, "again", base="tiny")
    data = nnUNetDatasetBlosc2(planned.started(nnUNetTrainerLungSupervised).preprocessed_dataset_folder)
    assert data.load_case("a1")[1][:].max() == 0


def test_a_changed_spacing_is_noticed_in_data_that_nnunet_preprocessed(planned):
    shutil.rmtree(planned.preprocessed / "nnUNetPlans_3d_fullres" / "lungext")
    trainer = planned.trainer(nnUNetTrainerLungSupervised)
    assert labelled_data_fault(trainer.plans_manager, trainer.configuration_manager, 3) is None
    assert "holds 3 labelled cases that this nnU-Net can read, but the dataset has 2" in labelled_data_fault(
        trainer.plans_manager, trainer.configuration_manager, 2
    )
    trainer.configuration_manager.configuration["spacing"] = [15, 12, 10]
    with pytest.raises(LungextError, match="The planned spacing has changed since"):
        trainer.initialize()
