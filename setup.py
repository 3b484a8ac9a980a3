"""Installs the start-up line that lets stock nnU-Net find our trainers. Everything else is in pyproject.toml."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

# Python runs this at every start, so it imports nothing of ours and stays silent if the package has gone.
START_UP_LINE = "; ".join(
    [
        "import importlib.util, os, sys",
        "spec = importlib.util.find_spec('nnunet_lungext')",
        "ours = spec and spec.origin and os.path.join(os.path.dirname(spec.origin), 'trainer_index')",
        "listed = list(filter(None, os.environ.get('nnUNet_extTrainer', '').split(os.pathsep)))",
        "ours and ours not in listed and os.environ.update(nnUNet_extTrainer=os.pathsep.join([*listed, ours]))",
        # OpenMP reads this when nnU-Net imports torch, before any trainer is loaded. Its default, to spin, stalls all
        # threads when one must share a core.
        "command = ' '.join(sys.orig_argv).replace('=', ' ')",
        "on_cpu = 'nnUNetv2_' in command and '-device cpu' in command",
        "ours and on_cpu and os.environ.setdefault('OMP_WAIT_POLICY', 'PASSIVE')",
    ]
)


class BuildWithStartUpLine(build_py):
    def run(self) -> None:
        super().run()
        # An editable build discards build_lib and packs install_lib.
        folder = Path(self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "nnunet_lungext.pth").write_text(START_UP_LINE + "\n", encoding="ascii")


setup(cmdclass={"build_py": BuildWithStartUpLine})
