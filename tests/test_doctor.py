"""The start-up line, and `lungext doctor`."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from nnunet_lungext import doctor
from nnunet_lungext.cli.main import main
from nnunet_lungext.doctor import TRAINER_INDEX

SHOW = "import os; print(os.environ.get('nnUNet_extTrainer'))"


def python(*arguments, listed=None, cwd=None):
    environment = {name: value for name, value in os.environ.items() if name != "nnUNet_extTrainer"}
    environment |= {"nnUNet_extTrainer": listed} if listed is not None else {}
    result = subprocess.run([sys.executable, *arguments], env=environment, cwd=cwd, capture_output=True, text=True)
    return (result.stdout + result.stderr).strip()


@pytest.mark.parametrize(
    ("listed", "expected"),
    [(None, ["ours"]), ("", ["ours"]), (["mine"], ["mine", "ours"]), (["ours", "mine"], ["ours", "mine"])],
)
def test_start_up_adds_our_folder_once_and_keeps_the_users(listed, expected):
    def joined(names):
        return names and os.pathsep.join(names).replace("ours", str(TRAINER_INDEX))

    assert python("-c", SHOW, listed=joined(listed)) == joined(expected)


def test_start_up_is_silent_when_the_package_has_gone(tmp_path):
    line = Path(sysconfig.get_path("purelib"), "nnunet_lungext.pth").read_text().strip()
    assert python("-I", "-S", "-c", f"{line}; {SHOW}", cwd=tmp_path) == "None"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [("nnUNetv2_train -device cpu", "PASSIVE"), ("nnUNetv2_train -device cuda", "None"), ("other -device cpu", "None")],
)
def test_start_up_line_stops_openmp_from_spinning_only_in_nnunet_on_a_cpu(monkeypatch, arguments, expected):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    assert python("-c", "import os; print(os.environ.get('OMP_WAIT_POLICY'))", *arguments.split()) == expected


def test_doctor_passes_when_nnunet_finds_the_trainers(nnunet_paths, capsys):
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert "nnUNetTrainerFSFMT" in report
    assert "FAILED" not in report


@pytest.mark.parametrize(("nnunet_version", "supported"), [("2.8.0", False), ("2.9.2", True), ("2.10.0", False)])
def test_doctor_fails_on_an_unsupported_nnunet_version(nnunet_paths, monkeypatch, capsys, nnunet_version, supported):
    get_version = doctor.version
    monkeypatch.setattr(doctor, "version", lambda name: nnunet_version if name == "nnunetv2" else get_version(name))
    monkeypatch.setattr(doctor, "_check_trainers", list)
    assert main(["doctor"]) == (not supported)
    assert (f"Unsupported: nnunetv2 {nnunet_version}. Run: pip install" in capsys.readouterr().out) != supported


def test_doctor_gives_the_remedy_for_each_fault(nnunet_paths, monkeypatch, capsys):
    monkeypatch.setenv("nnUNet_extTrainer", "my trainers")
    monkeypatch.delenv("nnUNet_results")
    monkeypatch.setenv("nnUNet_raw", __file__)
    assert main(["doctor"]) == 1
    report = capsys.readouterr().out
    assert f"export nnUNet_extTrainer='my trainers{os.pathsep}{TRAINER_INDEX}'" in report
    assert "FAILED nnUNet_results: nnUNet_results is not set" in report
    assert "test_doctor.py is a file" in report
