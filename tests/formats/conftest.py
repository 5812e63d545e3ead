import tarfile

import pytest

from tests.formats.expected import SAMPLES_DIRECTORY


@pytest.fixture
def sample_directory(tmp_path):
    """A writable copy of the archive's files."""
    with tarfile.open(SAMPLES_DIRECTORY / "version-1.tar.xz") as archive:
        archive.extractall(tmp_path / "samples")
    return tmp_path / "samples"
