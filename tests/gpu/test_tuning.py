"""Adapters, quantized bases and each objective in bf16 on a GPU, against the same run in fp32 on the CPU."""

import pytest

from tests.support import gpu, tiny
from tests.support.runs import Trial

pytestmark = pytest.mark.gpu
LORA = {"model__lora": {"rank": 4, "experts": True}}
SUMS = [(f"{a} + {7 * a} " + "really " * (a % 3) + "is", f" {8 * a}.") for a in range(6)]
ANSWERS = [{"prompt": prompt, "completion": answer} for prompt, answer in SUMS]
PAIRS = [{"prompt": prompt, "chosen": answer, "rejected": " no idea"} for prompt, answer in SUMS]


def focal(tokens):
    return -((1 - tokens.logprobs.exp()) ** 2) * tokens.logprobs


def assert_like_the_cpu(folder, model, rows, keys, ranks=1, **layout):
    keys = {"optim__lr": 1e-3} | keys
    on_cpu = Trial(folder / "cpu", model, rows, **keys).train(env={"CUDA_VISIBLE_DEVICES": ""})
    trial = Trial(folder / "gpu", model, rows, **keys)
    syncs = gpu.train(trial, ranks, train__precision="bf16", **layout)
    assert on_cpu.status()["setup"]["device"] == "CPU"
    gpu.assert_near(trial.steps(), on_cpu.steps())
    return syncs


@pytest.mark.parametrize(
    ("quantize", "ranks", "engine"),
    [(None, 1, "ddp"), ("nf4", 1, "ddp"), ("int8", 1, "ddp"), ("nf4", 2, "fsdp"), (None, 2, "zero3")],
)
def test_lora(tmp_path, model_of, quantize, ranks, engine):
    keys = LORA | {"model__quantize": quantize}
    assert_like_the_cpu(tmp_path, model_of("qwen2_moe"), None, keys, ranks, layout__engine=engine)


@pytest.mark.gpu(real="it is about Inductor's kernels")
@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_compiled_lora(tmp_path, model_of, quantize):
    keys = LORA | {"model__quantize": quantize}
    assert_like_the_cpu(tmp_path, model_of("qwen2_moe"), None, keys, layout__compile=True, deadline=400)


@pytest.mark.parametrize("name", ["dpo", "ipo", "simpo", "orpo", "distill", "own"])
def test_an_objective(tmp_path, name):
    model = tiny.save_text_model(tmp_path / "model")
    rows, keys = ANSWERS if name in ("distill", "own") else PAIRS, {"objective__name": name}
    if name == "distill":
        keys["objective__teacher"] = tiny.save_text_model(tmp_path / "teacher", "qwen3")
    elif name == "own":
        keys["objective__name"] = f"{__file__}:focal"
    elif name == "dpo":
        keys["model__lora"] = {"rank": 4}
    assert assert_like_the_cpu(tmp_path, model, rows, keys).keys() <= {gpu.USUAL_WAIT}
