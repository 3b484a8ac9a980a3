"""Checks that stock nnU-Net can train and predict with this installation."""

import os
import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path
from typing import get_args

from packaging.requirements import Requirement

from nnunet_lungext.errors import LungextError
from nnunet_lungext.paths import Root, nnunet_root

TRAINER_INDEX = Path(__file__).with_name("trainer_index")

# Runs in a new interpreter, which starts as nnU-Net's commands do.
_PROBE = """
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name as find
from nnunet_lungext import trainers
from nnunet_lungext.networks.fast import has_native_bf16
import torch
assert all(find(name) is getattr(trainers, name) for name in trainers.__all__), "another trainer has one of our names"
print(", ".join(trainers.__all__))
if torch.cuda.is_available():
    print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}")
else:
    print(f"no CUDA device, so add -device cpu; this CPU computes in {'bf16' if has_native_bf16() else 'fp32'}")
"""


@dataclass(frozen=True)
class Finding:
    """What one check found; if it failed, `detail` holds the remedy."""

    subject: str
    passed: bool
    detail: str


def diagnose() -> list[Finding]:
    """Checks the versions, nnU-Net's three folders, and that nnU-Net finds every trainer. Also reports the device."""
    folders = [_check_folder(variable) for variable in get_args(Root)]
    return [_check_versions(), *folders, *_check_trainers()]


def _check_versions() -> Finding:
    requirements = [Requirement(line) for line in requires("nnunet_lungext") or []]
    installed, unmet = {}, []
    for requirement in requirements:
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        with suppress(PackageNotFoundError):
            installed[requirement.name] = version(requirement.name)
        found = installed.get(requirement.name)
        if not (found and requirement.specifier.contains(found, prereleases=True)):
            unmet.append(requirement)
    if unmet:
        found = ", ".join(f"{each.name} {installed.get(each.name, '(not installed)')}" for each in unmet)
        return Finding("versions", False, f"Unsupported: {found}. Run: pip install {shlex.join(map(str, unmet))}")
    names = ("nnunet_lungext", "nnunetv2", "torch")
    return Finding("versions", True, ", ".join(f"{name} {version(name)}" for name in names))


def _check_folder(variable: Root) -> Finding:
    try:
        folder = nnunet_root(variable).absolute()
    except LungextError as error:
        return Finding(variable, False, str(error))
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not existing.is_dir():
        return Finding(variable, False, f"{existing} is a file. Point {variable} at a folder.")
    # A shared raw folder may well be read-only.
    if not os.access(existing, os.R_OK if variable == "nnUNet_raw" and existing == folder else os.W_OK):
        return Finding(variable, False, f"You lack permission for {existing}. Point {variable} elsewhere.")
    return Finding(variable, True, str(folder) if existing == folder else f"{folder} (will be created)")


def _check_trainers() -> Iterator[Finding]:
    listed = [folder for folder in os.environ.get("nnUNet_extTrainer", "").split(os.pathsep) if folder]
    if not any(Path(folder, "nnunet_lungext_trainers.py").is_file() for folder in listed):
        export = f"export nnUNet_extTrainer={shlex.quote(os.pathsep.join([*listed, str(TRAINER_INDEX)]))}"
        yield Finding("trainers", False, f"This Python did not run nnunet_lungext.pth. Add to your shell:\n  {export}")
        return
    probe = subprocess.run([sys.executable, "-P", "-c", _PROBE], capture_output=True, text=True, check=False)
    if probe.returncode:
        cause = (probe.stderr.strip().splitlines() or [f"exit status {probe.returncode}"])[-1]
        yield Finding("trainers", False, f"nnU-Net cannot load them ({cause}). Mend that, or reinstall in a new venv.")
        return
    trainers, device = probe.stdout.splitlines()[-2:]
    yield Finding("trainers", True, trainers)
    yield Finding("device", True, device)
