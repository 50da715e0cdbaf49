"""Working weights that are cast once a step change no result."""

import pytest

from benchmarks import count
from tests.support import tiny
from tests.support.runs import Trial, assert_same_run


@pytest.mark.parametrize(
    ("kind", "ranks", "keys"),
    [
        ("qwen2_moe", 1, {}),
        ("gpt2", 1, {"train__precision": "fp16"}),
        pytest.param("qwen3_moe", 1, {"model__lora": {"rank": 4, "experts": True}}, marks=pytest.mark.slow),
        pytest.param("deepseek_v3", 2, {}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_stopped_and_resumed_they_equal_autocast_bit_for_bit(tmp_path, model_of, kind, ranks, keys):
    keys = {"train__precision": "bf16", "layout__micro_tokens": 64} | keys
    cast_once, autocast = (Trial(tmp_path / name, model_of(kind), **keys) for name in ("once", "autocast"))
    cast_once.train(ranks, train__stop_at_step=1).train(ranks)
    autocast.train(ranks, layout__kernels={"weights": False})
    assert ["weights" in trial.status()["setup"]["kernels"] for trial in (cast_once, autocast)] == [True, False]
    assert_same_run(cast_once, autocast, exactly=cast_once.status()["setup"]["device"] == "CPU")


@pytest.mark.gpu
def test_a_further_micro_batch_casts_no_weight():
    def bytes_cast(rows):
        keys = [f"train.global_batch_size={rows}", "layout.micro_tokens=21"]
        with count.fake_run(tiny.config_keys("llama"), keys, row=21) as run:
            moved = count.count_step(*run)
        return moved.bytes["weights", "_to_copy"] + moved.bytes["weights", "_foreach_copy_"]

    assert bytes_cast(1) == bytes_cast(3) > 0
