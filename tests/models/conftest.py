import pytest
import torch

from distrain import load_recipe
from distrain.kernels import attention, compilation
from distrain.runtime.world import World
from distrain.training import setup
from tests.support import stand_ins, tiny
from tests.support.runs import Trial


@pytest.fixture
def h100(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("test_on_a_gpu.py runs the real kernels")
    stand_ins.act_as_an_h100(monkeypatch)
    yield monkeypatch
    attention.use_flash_implementation(None)
    compilation._compiled_forward.cache_clear()


@pytest.fixture
def kernels_of(tmp_path, model_of):
    def select(kind, changes=None, **keys):
        trial = Trial(
            tmp_path, model_of(kind, **changes or {}), tiny.make_rows([24] * 4), train__precision="bf16", **keys
        )
        world, (file, *overrides) = World(torch.device("cpu")), trial.words()
        return setup.plan(setup.prepare(load_recipe(file, overrides), world), world).kernels

    return select
