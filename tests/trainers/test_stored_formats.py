"""Both nnU-Net versions' files are read alike, and none can run code."""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from nnunetv2.postprocessing.remove_connected_components import remove_all_but_largest_component_from_segmentation
from support.runs import checkpoint, continued

from nnunet_lungext import compat
from nnunet_lungext.checkpoint_files import FINAL, CorruptCheckpointError, open_checkpoint, write_checkpoint
from nnunet_lungext.errors import LungextError
from nnunet_lungext.export import export_model
from nnunet_lungext.inference.postprocessing import find_postprocessing, read_postprocessing
from nnunet_lungext.inference.predictor import LungextPredictor
from nnunet_lungext.pickles import load_pickle
from nnunet_lungext.planning.configure import configure
from nnunet_lungext.trainers import nnUNetTrainerLungSupervised as Supervised
from nnunet_lungext.training.checkpoints import restore_state_strides

pytestmark = pytest.mark.usefixtures("without_plots")
DATA = "nnUNetPlans_3d_fullres"


class DirectoryCreator:
    """Creates a directory when it is unpickled without restriction."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.fixture
def payload(tmp_path):
    yield DirectoryCreator(tmp_path / "marker")
    assert not (tmp_path / "marker").exists()


@pytest.fixture
def finished(planned):
    trainer = planned.trainer(Supervised, "tiny2d")
    trainer.run_training()
    return trainer


def list_checkpoint_consumers(planned, model_directory):
    return [
        lambda: continued(planned, Supervised),
        lambda: export_model(model_directory, planned.root / "export"),
        lambda: LungextPredictor(device="cpu").initialize_from_trained_model_folder(model_directory),
    ]


def test_open_checkpoint_runs_no_code_for_resume_export_predict_or_pretrained_weights(
    planned, finished, payload, monkeypatch
):
    content = open_checkpoint(checkpoint(finished, "final"))
    checkpoint(finished, "final").unlink()
    torch.save(content | {"extra": payload}, path := checkpoint(finished, "final").with_suffix(".pth"))
    for consume in list_checkpoint_consumers(planned, finished.results.model):
        with pytest.raises(LungextError, match="could run code"):
            consume()
    monkeypatch.setattr("sys.argv", ["nnUNetv2_train", "-pretrained_weights", str(path)])
    with pytest.raises(LungextError, match="could run code"):
        planned.trainer(Supervised, "tiny2d", fold=1).initialize()


def test_open_checkpoint_detects_a_flipped_bit_for_export_and_predict(planned, finished):
    path = checkpoint(finished, "final")
    kernel = next(iter(open_checkpoint(path)["network_weights"].values())).numpy().tobytes()
    content = bytearray(path.read_bytes())
    content[content.index(kernel)] ^= 1
    path.write_bytes(content)
    for consume in list_checkpoint_consumers(planned, finished.results.model)[1:]:
        with pytest.raises(CorruptCheckpointError, match=f"{FINAL} is corrupt"):
            consume()


def test_open_checkpoint_detects_a_changed_plain_value(tmp_path):
    write_checkpoint(path := tmp_path / FINAL, {"network_weights": {}, "_best_ema": np.float32(0.5)}, {"name": "abc"})
    assert open_checkpoint(str(path))["_best_ema"] == 0.5
    path.write_bytes(path.read_bytes().replace(b"abc", b"abd"))
    with pytest.raises(CorruptCheckpointError):
        open_checkpoint(path)


def test_restore_state_strides_pairs_a_fused_optimisers_momentum_with_the_right_weights():
    parameter = torch.zeros(2, 3, 2, 2).to(memory_format=torch.channels_last).requires_grad_()
    optimizer = torch.optim.SGD([parameter], lr=1, momentum=0.5, fused=True)
    momentum = torch.arange(24.0).view(2, 3, 2, 2)
    optimizer.state[parameter]["momentum_buffer"] = momentum.clone()
    restore_state_strides(optimizer)
    parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    torch.testing.assert_close(parameter.detach(), -0.5 * momentum)


@pytest.mark.skipif(compat.IS_NNUNET_2_9, reason="2.9 reads both formats")
def test_run_training_under_2_8_does_not_restart_a_run_of_2_9(planned):
    trainer = continued(planned, Supervised)
    Path(trainer.output_folder, "checkpoint_latest.safetensors").write_bytes(b"written by 2.9")
    with pytest.raises(LungextError, match=r"needs nnU-Net 2\.9"):
        trainer.run_training()


def test_run_training_runs_no_code_from_case_properties(planned, payload):
    # The first case is also read by the check of the spacing, and so would not reach the loader.
    directory = planned.preprocessed / "nnUNetPlans_2d"
    shutil.rmtree(directory / "fg_sampling", ignore_errors=True)
    for case in ("a0", "a1", "a2"):
        properties = compat.read_properties(directory / case)
        compat.get_properties_path(directory / case).unlink()
        (directory / f"{case}.pkl").write_bytes(pickle.dumps(properties if case == "a0" else payload))
    with pytest.raises((LungextError, pickle.UnpicklingError), match=r"a[12]\.pkl was not loaded"):
        planned.trainer(Supervised, "tiny2d").run_training()


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_load_pickle_rebuilds_numpy_values(tmp_path, protocol):
    content = {(1, 2): np.arange(6).reshape(2, 3), "spacing": [np.float64(0.5)]}
    (tmp_path / "case.pkl").write_bytes(pickle.dumps(content, protocol))
    np.testing.assert_equal(load_pickle(tmp_path / "case.pkl"), content)


def test_read_postprocessing_runs_no_code(tmp_path, payload):
    (tmp_path / "postprocessing.pkl").write_bytes(pickle.dumps(payload))
    with pytest.raises(LungextError, match="mkdir, which could run code"):
        read_postprocessing(tmp_path / "postprocessing.pkl")


def test_read_postprocessing_takes_the_json_file_in_place_of_a_missing_pickle(tmp_path):
    function, arguments = remove_all_but_largest_component_from_segmentation, [{"labels_or_regions": [1]}]
    content = {"postprocessing_fns": [function.__name__], "postprocessing_kwargs": arguments}
    (tmp_path / "postprocessing.json").write_text(json.dumps(content))
    assert read_postprocessing(find_postprocessing(tmp_path / "postprocessing.pkl")) == ([function], arguments)


def test_read_foreground_locations_gives_every_voxel_of_small_classes(planned):
    stem = planned.preprocessed / DATA / "a1"
    locations = compat.read_foreground_locations(stem)
    segmentation = compat.open_case(stem)[1][0]

    annotated = locations.pop((-1, 0, 1, 2))
    assert set(segmentation[tuple(annotated.T)]) >= {0} and 3 not in segmentation[tuple(annotated.T)]
    expected = {label: np.argwhere(segmentation == label).tolist() for label in {1, 2} & set(segmentation.flat)}
    assert expected
    assert {label: sorted(voxels.tolist()) for label, voxels in locations.items()} == expected


@pytest.mark.skipif(not compat.IS_NNUNET_2_9, reason="2.8 has no store of foreground locations")
def test_configure_preprocesses_again_only_if_the_foreground_locations_are_missing(planned):
    directory = planned.preprocessed / DATA
    shutil.rmtree(directory / "lungext")
    configure(900, "unchanged", base="tiny")
    assert not (directory / "lungext").exists()
    shutil.rmtree(directory / "fg_sampling")
    configure(900, "repaired", base="tiny")
    assert json.loads((directory / "fg_sampling" / "meta.json").read_text())["identifiers"] == ["a0", "a1", "a2"]
