import functools
import os

import pytest
import torch

from tests import emulator
from tests.emulator import forwarding
from tests.support import ranks, s3, tiny

pytest.register_assert_rewrite("tests.support.runs", "tests.support.gpu")
torch.set_num_threads(1)  # tiny models gain nothing from threads, and the tests run side by side


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    """No test reads or leaves anything in the user's token cache, and none logs to the user's tracker."""
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        environment.setenv("NETRC", os.devnull)
        for name in ("WANDB_API_KEY", "WANDB_MODE"):
            environment.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """The folder of a tiny random model of an architecture."""
    return functools.cache(lambda kind, **changes: tiny.save_model(tmp_path_factory.mktemp(kind), kind, **changes))


@pytest.fixture(scope="session")
def _s3_server():
    with s3.S3() as server:
        yield server


@pytest.fixture
def bucket(_s3_server, monkeypatch):
    """A new one on an S3-compatible server, at which the environment points."""
    for name, value in _s3_server.environment.items():
        monkeypatch.setenv(name, value)
    _s3_server.set_mode("up")
    return _s3_server.new_bucket()


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="skip a case once it starts ranks without a GPU")


def pytest_configure(config):
    ranks.Ranks.only_on_gpus = config.getoption("--gpu")


def pytest_sessionfinish():
    forwarding.stop()


def pytest_collection_modifyitems(items):
    """A test that is marked `gpu` runs on a real one if there is one, and else on the emulator."""
    if not torch.cuda.is_available() and not emulator.is_on() and not emulator.why_unavailable():
        items[:] = [forwarding.EmulatedTest.in_place_of(item) if _may_be_emulated(item) else item for item in items]


def pytest_itemcollected(item):
    if item.get_closest_marker("gpu"):
        item.add_marker(pytest.mark.slow)


def _may_be_emulated(item):
    return item.get_closest_marker("gpu") and "real" not in item.get_closest_marker("gpu").kwargs


def pytest_runtest_setup(item):
    marker, has_gpu = item.get_closest_marker("gpu"), torch.cuda.is_available()
    if marker and "real" in marker.kwargs and (emulator.is_on() or not has_gpu):
        pytest.skip(f"needs a real GPU: {marker.kwargs['real']}")
    if marker and not has_gpu and not isinstance(item, forwarding.EmulatedTest):
        end = pytest.fail if os.environ.get("CI") else pytest.skip
        end(f"needs a GPU, and {emulator.why_unavailable()}")
