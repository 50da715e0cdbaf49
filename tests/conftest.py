import functools
import os

import pytest
import torch

from tests.support import ranks, tiny

pytest.register_assert_rewrite("tests.support.runs")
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


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="skip a case once it starts ranks without a GPU")


def pytest_configure(config):
    ranks.Ranks.only_on_gpus = config.getoption("--gpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
