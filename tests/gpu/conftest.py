import pytest

from tests.support.runs import Trial


@pytest.fixture
def trial_of(tmp_path, model_of):
    """A run in bf16 that `gpu.assert_near_oracle` can follow, with two micro-batches a step."""

    def trial(kind, rows=None, changes=None, **keys):
        usual = {"train__precision": "bf16", "moe__balance": "none", "optim__lr": 1e-3, "layout__micro_tokens": 100}
        return Trial(tmp_path, model_of(kind, **changes or {}), rows, **usual | keys)

    return trial
