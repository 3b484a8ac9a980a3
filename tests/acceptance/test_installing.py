"""Each way to install, in a new environment outside the checkout.

To spare gigabytes, an environment of this Python borrows its libraries. Set LUNGEXT_OTHER_PYTHON to another
interpreter to test that too, with a full install.
"""

import os
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from support.stock_commands import predict, run, train

pytestmark = pytest.mark.acceptance
CHECKOUT = Path(__file__).parents[2]
NNUNET = "nnunetv2==2.8.1"
# Between them, these call every dependency.
LOWEST_VERSION_TESTS = [
    *("tests/stored", "tests/imaging", "tests/dicom", "tests/test_doctor.py", "tests/analysis/test_metrics.py"),
    *(
        "tests/trainers/test_stock_commands.py",
        "tests/trainers/test_stored_formats.py",
        "tests/rcte/test_dense_unet.py",
    ),
]


def call(*command):
    return subprocess.run(
        list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, cwd="/"
    ).stdout.strip()


@pytest.fixture
def clone(tmp_path):
    call("git", "clone", "--quiet", CHECKOUT, tmp_path / "clone")
    return tmp_path / "clone"


@pytest.fixture
def scripts(tmp_path):
    """The bin folder of an environment that has every library, but neither nnU-Net nor this package."""
    call(sys.executable, "-m", "venv", tmp_path / "venv")
    site = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "venv"}))
    for library in Path(sysconfig.get_path("purelib")).iterdir():
        taken = any(site.glob(library.name.partition("-")[0] + "*")) and library.name.startswith(("pip", "setuptools"))
        if "nnunet" not in library.name and not taken and not (site / library.name).exists():
            (site / library.name).symlink_to(library)
    return tmp_path / "venv" / "bin"


def install(scripts, *requirements):
    call(scripts / "pip", "install", "--quiet", "--no-deps", *requirements)


def assert_trains_and_predicts(scripts, planned, package_in):
    assert Path(call(scripts / "python", "-c", "import nnunet_lungext as n; print(n.__file__)")).is_relative_to(
        package_in
    )
    assert "FAILED" not in run("lungext", "doctor", scripts=scripts)
    assert "Mean Validation Dice" in train(900, "tiny", "nnUNetTrainerFSFMT", scripts=scripts)
    output = planned.root / "predictions"
    predict(900, "tiny", "nnUNetTrainerFSFMT", output, scripts=scripts)
    run("lungext", "report", planned.raw / "imagesTs", output, "-o", planned.root / "report", scripts=scripts)
    assert "t0" in (planned.root / "report" / "index.html").read_text()


def test_from_a_wheel_and_uninstalling(clone, scripts, planned):
    call(scripts / "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", clone / "dist", clone)
    install(scripts, NNUNET, *clone.glob("dist/*.whl"))
    assert_trains_and_predicts(scripts, planned, scripts.parent)
    call(scripts / "pip", "uninstall", "--yes", "nnunet_lungext")
    assert list(scripts.parent.glob("lib/*/site-packages/*lungext*")) == []


def test_from_a_git_url(clone, scripts, planned):
    install(scripts, NNUNET, f"git+{clone.as_uri()}")
    assert_trains_and_predicts(scripts, planned, scripts.parent)


def test_editable_beside_an_editable_nnunet(clone, scripts, planned, tmp_path):
    call(scripts / "pip", "download", "--quiet", "--no-deps", "--no-binary", "nnunetv2", "--dest", tmp_path, NNUNET)
    with tarfile.open(*tmp_path.glob("nnunetv2-*.tar.gz")) as archive:
        archive.extractall(tmp_path / "nnunet", filter="data")
    install(scripts, "--editable", *(tmp_path / "nnunet").iterdir(), "--editable", clone)
    assert_trains_and_predicts(scripts, planned, clone)


def test_lowest_declared_versions_pass_the_main_job_and_the_file_format_tests(clone, tmp_path):
    project = tomllib.loads((clone / "pyproject.toml").read_text())["project"]
    pins = []
    for requirement in map(Requirement, project["dependencies"]):
        (floor,) = (specifier.version for specifier in requirement.specifier if specifier.operator == ">=")
        pins.append(f"{requirement.name}=={floor}")
    call(sys.executable, "-m", "venv", tmp_path / "venv")
    scripts = tmp_path / "venv" / "bin"
    call(scripts / "pip", "install", "--quiet", "--editable", f"{clone}[dev]", *pins)
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "nnUNet_extTrainer")}
    subprocess.run([scripts / "pytest", "-q", *LOWEST_VERSION_TESTS], cwd=clone, env=environment, check=True)


@pytest.mark.skipif(not os.environ.get("LUNGEXT_OTHER_PYTHON"), reason="LUNGEXT_OTHER_PYTHON is not set")
def test_on_another_python(clone, planned, tmp_path):
    call(os.environ["LUNGEXT_OTHER_PYTHON"], "-m", "venv", tmp_path / "venv")
    scripts = tmp_path / "venv" / "bin"
    call(scripts / "pip", "install", "--quiet", clone)
    run("nnUNetv2_preprocess", "-d", 900, "-c", "tiny", "-np", 1, scripts=scripts)
    assert_trains_and_predicts(scripts, planned, scripts.parent)
