"""oneDNN's matmuls change nothing that is learned."""

import pytest
import torch

from distrain.kernels import onednn
from tests.support import oracle, tiny
from tests.support.runs import EPS, RATE, Trial, assert_like_oracle, assert_same_run

pytestmark = pytest.mark.skipif(not onednn.has_dtype(torch.float32), reason="this CPU has no oneDNN kernels")
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "initializer_range": 0.02}


@pytest.fixture(autouse=True)
def _on_any_cpu(monkeypatch):
    monkeypatch.setattr(onednn, "is_faster_in_fp32", lambda: True)


def test_full_training_is_plain_pytorch(tmp_path):
    trial = Trial(tmp_path, tiny.save_model(tmp_path / "model", "qwen2", **WIDE), train__steps=2).train()
    assert trial.status()["setup"]["kernels"]["matmuls"] == "oneDNN"
    model = oracle.load(trial.model)
    assert_like_oracle(trial, model, oracle.train(model, trial.batches(steps=2), [RATE] * 2, eps=EPS))


@pytest.mark.slow
def test_adapters_on_quantized_layers_train_as_without_it(tmp_path):
    model, keys = (
        tiny.save_model(tmp_path / "model", "llama", **WIDE),
        {"model__lora__rank": 4, "model__quantize": "int8"},
    )
    without = Trial(tmp_path / "without", model, **keys).train(layout__kernels__matmuls=False)
    assert_same_run(Trial(tmp_path / "with", model, **keys).train(), without, exactly=False)
