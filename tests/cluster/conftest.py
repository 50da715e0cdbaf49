import logging
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from distrain.cli import main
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


@pytest.fixture
def distrain(workdir, capsys):
    """Runs a command in this process, and gives its exit status and what it printed."""
    logger = logging.getLogger("distrain")
    before = logger.handlers[:], logger.level, logger.propagate

    def run(*words):
        status = main([str(word) for word in words])
        printed = capsys.readouterr()
        return SimpleNamespace(status=status, out=printed.out, err=printed.err)

    yield run
    logger.handlers, level, logger.propagate = before
    logger.setLevel(level)


@pytest.fixture
def no_wandb_account(tmp_path, monkeypatch):
    """wandb sees nothing of the developer's account, and probes nothing about the machine."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path / "wandb-config"))
    monkeypatch.setenv("WANDB_X_DISABLE_STATS", "true")
    monkeypatch.setenv("WANDB_X_DISABLE_MACHINE_INFO", "true")
