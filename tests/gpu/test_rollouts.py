"""GRPO on a GPU, in half precision."""

import pytest

from tests.support import gpu, rollouts
from tests.support.rollouts import RolloutTrial

pytestmark = pytest.mark.gpu


def test_an_adapter_with_its_reference_waits_only_for_the_sampled_tokens(tmp_path):
    keys = {"model__lora": {"rank": 8}, "objective__beta": 0.1, "objective__average": "samples"}
    trial = RolloutTrial(tmp_path, rollouts.save_model(tmp_path / "model"), rollout__temperature=0.7, **keys)
    assert gpu.train(trial, train__precision="bf16").keys() <= {gpu.USUAL_WAIT}
    first, _, last = trial.steps()
    assert first["kl"] == 0 < last["kl"] and last["sampler_gap"] < 0.05
