import pytest

from distrain import load_recipe
from distrain.kernels import attention, compilation
from distrain.runtime.world import join
from distrain.training import setup
from tests.support import tiny
from tests.support.runs import Trial


@pytest.fixture
def kernels_of(tmp_path, model_of):
    def select(kind, changes=None, **keys):
        trial = Trial(
            tmp_path, model_of(kind, **changes or {}), tiny.make_rows([24] * 4), train__precision="bf16", **keys
        )
        world, (file, *overrides) = join(1), trial.words()
        return setup.plan(setup.prepare(load_recipe(file, overrides), world), world).kernels

    yield select
    attention.use_flash_implementation(None)
    compilation._compiled_forward.cache_clear()
