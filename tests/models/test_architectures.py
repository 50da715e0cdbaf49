"""Any architecture equals plain PyTorch: on the fast path, or on the plain one with a note that says why."""

import json

import pytest
import transformers

from distrain.cli import main
from tests.support import oracle, tiny
from tests.support.runs import RATE, Trial, assert_like_oracle

PADDED = {"bloom", "falcon"}
QUICK = {"llama", "qwen2_moe", "gemma2", "gemma3_text", "lfm2", "gpt2"}


@pytest.mark.parametrize(
    "kind", [k if k in QUICK else pytest.param(k, marks=pytest.mark.slow) for k in tiny.ARCHITECTURES]
)
def test_equals_plain_pytorch(tmp_path, model_of, kind, capsys):
    if kind == "falcon" and transformers.__version__.startswith("5.17."):
        pytest.skip("in this release stock Falcon's eager and SDPA attention disagree under ALiBi")
    trial = Trial(tmp_path, model_of(kind), optim__name="sgd", train__steps=2, moe__balance="none")
    trial.train(layout__micro_tokens=100)
    model = oracle.load(trial.model)
    assert_like_oracle(trial, model, oracle.train(model, trial.batches(steps=2), [RATE] * 2, sgd=True))
    setup = trial.status()["setup"]
    assert setup["kernels"]["batches"] == ("padded" if kind in PADDED else "flat")
    assert setup["kernels"]["head"].startswith("chunked")
    assert ("padded path" in capsys.readouterr().out) == (kind in PADDED)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "deepseek_v3", "gpt_oss", "gpt2", "mamba", "qwen3_next", "llama4_text"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_stays_near_fp32(tmp_path, model_of, kind, precision):
    trial = Trial(tmp_path, model_of(kind), train__steps=1, moe__balance="none", layout__recompute=True)
    (line,) = trial.train(train__precision=precision).steps()
    (expected,) = oracle.train(oracle.load(trial.model), trial.batches(steps=1), [RATE])
    assert line["loss"] == pytest.approx(expected["loss"], rel=5e-3)
    assert line["grad_norm"] == pytest.approx(expected["grad_norm"], rel=5e-2)


@pytest.mark.slow
def test_longrope_rows_get_their_own_frequencies(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    folder = tiny.save_model(tmp_path / "model", "phi3", rope_parameters=rope, original_max_position_embeddings=32)
    trial = Trial(tmp_path, folder, optim__name="sgd").train()
    model = oracle.load(folder)
    assert_like_oracle(trial, model, oracle.train(model, trial.batches(), [RATE] * 3, sgd=True))
    assert any("LongRoPE" in note for note in trial.status()["setup"]["notes"])


def test_a_quoted_rope_theta_is_refused(tmp_path, model_of, capsys):
    trial = Trial(tmp_path, model_of("llama"), model__config_overrides={"rope_theta": "1e6"})
    assert "rope_theta is the text '1e6'" in trial.refusal(capsys)


@pytest.mark.slow
def test_plan_reads_sizes_from_the_layers_and_allocates_no_experts(tmp_path, capsys):
    """Gemma 4's layers differ in head width, and one layer of these experts would take 2 TB."""
    experts = {"enable_moe_block": True, "num_experts": 2**14, "top_k_experts": 2, "moe_intermediate_size": 2**12}
    transformers.AutoConfig.for_model("gemma4_text", **experts).save_pretrained(tmp_path / "base")
    assert main(["plan", *Trial(tmp_path, tmp_path / "base").words("--json")]) == 0
    assert json.loads(capsys.readouterr().out)["parameters"]["routed_experts"] == 30 * 2**14 * 3 * 2**12 * 2304
