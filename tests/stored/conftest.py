import tarfile
from pathlib import Path

import pytest


@pytest.fixture
def stored(nnunet_paths, in_process_training):
    """A directory with all that release 0.1.0 stored, at which nnU-Net's three variables point."""
    with tarfile.open(Path(__file__).with_name("release-0.1.0.tar.xz")) as archive:
        archive.extractall(nnunet_paths, filter="data")
    return nnunet_paths
