import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """The folder of real scans, which may not be redistributed."""
    if not os.environ.get("LUNGEXT_REAL_DATA"):
        pytest.skip("LUNGEXT_REAL_DATA is not set")
    return Path(os.environ["LUNGEXT_REAL_DATA"]).resolve()


@pytest.fixture
def nnunet_paths(tmp_path, monkeypatch):
    """Points nnU-Net's three variables at empty folders, and returns their parent."""
    for variable in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"):
        (tmp_path / variable).mkdir()
        monkeypatch.setenv(variable, str(tmp_path / variable))
    return tmp_path


@pytest.fixture(scope="session")
def planned_once(tmp_path_factory):
    from support.planned import plan_phantoms

    root = tmp_path_factory.mktemp("planned")
    with pytest.MonkeyPatch.context() as patch:
        for variable in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"):
            patch.setenv(variable, str(root / variable))
        plan_phantoms(root)
    return root


@pytest.fixture
def in_process_training(monkeypatch):
    """Makes trainers load batches in the test's own process."""
    from nnunetv2.training.logging.nnunet_logger import MetaLogger

    monkeypatch.setenv("nnUNet_n_proc_DA", "0")
    # Drawing nnU-Net's 3000x5400 picture after each epoch would take longer than these tests do.
    monkeypatch.setattr(MetaLogger, "plot_progress_png", lambda self, folder: None)


@pytest.fixture
def without_plots(monkeypatch):
    """Drawing the curves takes longer than a tiny epoch."""
    from nnunet_lungext.training.curves import Curves

    monkeypatch.setattr(Curves, "plot", lambda self, path: None)


@pytest.fixture
def planned(planned_once, nnunet_paths, in_process_training):
    """A fresh copy of the tiny planned dataset."""
    from support.planned import Planned

    shutil.copytree(planned_once, nnunet_paths, dirs_exist_ok=True)
    return Planned(nnunet_paths)


@pytest.fixture(scope="session", autouse=True)
def disable_tf32():
    """By default cuDNN rounds fp32 operands to 10 mantissa bits, which would exceed the tolerances for fp32."""
    if os.environ.get("LUNGEXT_TEST_DEVICE") == "cuda":
        import torch

        torch.backends.cudnn.allow_tf32 = False
