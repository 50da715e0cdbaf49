import tempfile
from pathlib import Path

import pytest

from tests.cluster.emulated_slurm import EmulatedSlurm, why_unavailable


@pytest.fixture(scope="package")
def running_slurm():
    if reason := why_unavailable():
        pytest.skip(reason)
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:  # pytest's own paths are too long for a socket
        cluster = EmulatedSlurm(Path(folder))
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop()


@pytest.fixture
def slurm(running_slurm):
    yield running_slurm
    running_slurm.cancel_all()


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path
