"""Models in their published layouts go in, and come out as the base with the trained tensors replaced."""

import functools
import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from distrain.cli import main
from tests.support import four_bit, oracle, published
from tests.support.published import edit_json, stock_class, tensors_in
from tests.support.runs import Trial, assert_same_run

slow = pytest.mark.slow
LORA = {"rank": 4}
NOT_TEXT = ("vision", "visual", "projector", "mtp.")


@pytest.fixture(scope="module")
def layout_of(tmp_path_factory):
    return functools.cache(lambda kind: published.LAYOUTS[kind](tmp_path_factory.mktemp(kind)))


def load(folder):
    return oracle.load(folder, stock_class(folder))


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def merged(run, *flags):
    assert main(["export", str(run), f"{run}-merged", "--merge", *flags]) == 0
    return Path(f"{run}-merged")


def assert_has_the_runs_loss(model, trial):
    assert oracle.evaluate(model, trial.rows) == pytest.approx(trial.evaluations()[-1]["eval_loss"], abs=1e-4)


@pytest.mark.parametrize("kind", published.LAYOUTS)
@slow
def test_a_learning_rate_of_almost_0_gives_the_base_back(tmp_path, layout_of, kind, capsys):
    base = layout_of(kind)
    plain = base.with_name("plain")
    trial = Trial(tmp_path, base, optim__name="sgd", train__steps=1, moe__balance="none").train(optim__lr=1e-12)
    (line,), (expected,) = trial.steps(), oracle.train(load(plain), trial.batches(steps=1), [0.0], sgd=True)
    assert (line["loss"], line["grad_norm"]) == pytest.approx((expected["loss"], expected["grad_norm"]), rel=2e-4)
    torch.testing.assert_close(trial.weights(), tensors_in(plain), atol=1e-7, rtol=0)
    config = config_of(base)
    assert ("dequantized" in capsys.readouterr().out) == bool(config.pop("quantization_config", None))
    assert config_of(trial.out / "final") == config
    assert not [key for key in trial.saved_state() if any(word in key for word in NOT_TEXT)]


@slow
@pytest.mark.parametrize("kind", published.LAYOUTS)
def test_qlora_resume_and_merge(tmp_path, layout_of, kind):
    base, keys = layout_of(kind), {"model__lora": LORA, "model__quantize": "nf4"}
    unbroken = Trial(tmp_path / "unbroken", base, **keys).train()
    trial = Trial(tmp_path, base, **keys).train(train__stop_at_step=1).train()
    assert_same_run(trial, unbroken, exactly=True)
    assert not [name for name in trial.weights() if any(word in name for word in NOT_TEXT)]
    result = merged(trial.out)
    assert stock_class(result) is stock_class(base)
    assert_has_the_runs_loss(load(result), trial)
    before, after = tensors_in(base.with_name("plain")), tensors_in(result)
    assert before.keys() == after.keys()
    never_loaded = [n for n in before if any(word in n for word in NOT_TEXT) or n.startswith("model.layers.2.")]
    assert all(torch.equal(before[name], after[name]) for name in never_loaded)
    assert bool(never_loaded) == (kind != "gpt_oss")


@pytest.mark.parametrize("kind", [pytest.param(k, marks=[] if k == "qwen3_5" else slow) for k in published.WRAPPERS])
def test_an_adapter_fits_the_class_that_the_config_names(tmp_path, kind):
    base = published.save_wrapper(tmp_path / "base", kind)
    trial = Trial(tmp_path, base, model__lora=LORA | {"also_train": ["norm"]}).train()
    assert_has_the_runs_loss(peft.PeftModel.from_pretrained(load(base), str(trial.out / "final")), trial)
    assert not [name for name in trial.weights() if any(word in name for word in NOT_TEXT)]
    assert trial.status()["setup"]["kernels"]["batches"] == "flat"


@slow
@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
def test_a_wrapper_is_the_same_run_when_sharded(tmp_path, layout_of, engine):
    alone = Trial(tmp_path / "alone", layout_of("gemma4")).train()
    trial = Trial(tmp_path, layout_of("gemma4")).train(train__stop_at_step=1)
    assert_same_run(trial.train(2, layout__engine=engine, layout__recompute=True), alone, exactly=False)


def test_fp8_in_whole_blocks_is_read_as_stock_transformers_reads_it(tmp_path):
    base = published.deepseek_v3(tmp_path, block=4)
    trial = Trial(tmp_path, base, train__steps=1).train()
    assert trial.steps()[0]["loss"] == pytest.approx(oracle.evaluate(load(base), trial.rows), rel=1e-5)


def in_bitsandbytes(folder, source, **settings):
    config = BitsAndBytesConfig(**settings)
    AutoModelForCausalLM.from_pretrained(source, quantization_config=config, device_map="cpu").save_pretrained(folder)
    stock = AutoModelForCausalLM.from_pretrained(folder, device_map="cpu")
    return four_bit.with_weights_of(stock, oracle.load(source)) if config.load_in_4bit else stock.dequantize().float()


@slow
@pytest.mark.parametrize(
    ("kind", "settings", "quantize"),
    [
        ("llama", {"bnb_4bit_quant_type": "nf4", "llm_int8_skip_modules": ["lm_head", "o_proj"]}, "nf4"),
        ("llama", {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}, None),
        ("gpt2", {"bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": "bfloat16"}, "fp4"),
        ("gpt2", {"load_in_4bit": False, "load_in_8bit": True}, None),
    ],
    ids=str,
)
def test_a_bitsandbytes_base_is_used_as_it_is(tmp_path, model_of, kind, settings, quantize):
    stock = in_bitsandbytes(tmp_path / "base", model_of(kind), **{"load_in_4bit": True} | settings)
    trial = Trial(tmp_path, tmp_path / "base", model__lora=LORA, model__quantize=quantize).train()
    tolerance = 1e-6 if "load_in_8bit" not in settings else 1e-4  # stock dequantizes int8 in half precision
    assert trial.steps()[0]["loss"] == pytest.approx(oracle.evaluate(stock, trial.rows), rel=tolerance)
    assert bool(trial.status()["setup"]["quantized_share"]) == bool(quantize)
    result = merged(trial.out)
    assert "quantization_config" not in config_of(result)
    assert tensors_in(result).keys() == tensors_in(model_of(kind)).keys()
    assert_has_the_runs_loss(load(result), trial)


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_gptq_and_awq_are_refused(tmp_path, model_of, method, capsys):
    base = shutil.copytree(model_of("llama"), tmp_path / "base")
    edit_json(base / "config.json", quantization_config={"quant_method": method, "bits": 4})
    assert f"quantized with {method}" in Trial(tmp_path, base).refusal(capsys)


def test_quantize_skip(tmp_path, model_of, capsys):
    trial = Trial(tmp_path, model_of("qwen3_moe"), model__lora=LORA, model__quantize="nf4")
    assert "q_proj" in trial.refusal(capsys, model__quantize_skip=["q_prj"])
    assert "model.quantize" in trial.refusal(capsys, model__quantize=None, model__quantize_skip=["q_proj"])
    trial.train(model__quantize_skip=["layers.[0]", "experts.down_*"], optim__lr=0)
    before, after = tensors_in(trial.model), tensors_in(merged(trial.out))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if "layers.1." in name and "_proj" in name and "down" not in name}
    assert_has_the_runs_loss(load(Path(f"{trial.out}-merged")), trial)


@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("has_own_head", [True, False])
def test_a_stored_head_counts_although_the_config_says_tied(tmp_path, model_of, has_own_head, lora):
    base = shutil.copytree(model_of("llama"), tmp_path / "base")
    edit_json(base / "config.json", tie_word_embeddings=True)
    if not has_own_head:
        tensors = tensors_in(base)
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        save_file(tensors, base / "model.safetensors")
    trial = Trial(tmp_path, base, model__lora=lora).train()
    assert trial.steps()[0]["loss"] == pytest.approx(oracle.evaluate(load(base), trial.rows), rel=1e-5)
    result = merged(trial.out)
    assert tensors_in(result).keys() == tensors_in(base).keys()
    assert config_of(result)["tie_word_embeddings"] != has_own_head
    assert_has_the_runs_loss(load(result), trial)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickled_base(tmp_path, model_of, is_zip):
    base = shutil.copytree(model_of("llama"), tmp_path / "base")
    tensors = {name: tensor.clone() for name, tensor in tensors_in(base).items()}
    torch.save(tensors, base / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    (base / "model.safetensors").unlink()
    trial = Trial(tmp_path, base, train__steps=1).train()
    assert trial.steps()[0]["loss"] == pytest.approx(oracle.evaluate(load(base), trial.rows), rel=1e-5)
    assert not list(trial.out.glob("final/*.bin"))


def test_stored_names_and_fp32_tensors_last_without_the_base(tmp_path, model_of):
    """GPT-2 is published without its `transformer.` prefix, and many bf16 models keep a few tensors in fp32."""
    base = shutil.copytree(model_of("gpt2"), tmp_path / "base")
    stored = {
        name.removeprefix("transformer."): t if "ln_f" in name else t.bfloat16() for name, t in tensors_in(base).items()
    }
    save_file(stored, base / "model.safetensors")
    trial = Trial(tmp_path, base, train__steps=1).train(optim__lr=0)
    shutil.rmtree(base)
    torch.testing.assert_close(tensors_in(merged(trial.out, "--dtype", "bf16")), stored, atol=0, rtol=0)


def test_what_was_carried_survives_a_run_on_a_checkpoint(tmp_path, layout_of):
    first = Trial(tmp_path / "first", layout_of("qwen3_5"), train__steps=1).train()
    second = Trial(tmp_path, first.out / "checkpoints" / "step-1", model__lora=LORA, train__steps=1).train()
    before, after = tensors_in(first.model), tensors_in(merged(second.out))
    assert before.keys() == after.keys()
    assert torch.equal(before["mtp.fc.weight"], after["mtp.fc.weight"])
    assert_has_the_runs_loss(load(Path(f"{second.out}-merged")), second)


def test_layers_that_an_override_removes_are_not_carried(tmp_path, model_of):
    trial = Trial(tmp_path, model_of("llama"), train__steps=1, model__config_overrides={"num_hidden_layers": 1}).train()
    assert trial.weights().keys() == {name for name in tensors_in(trial.model) if "layers.1." not in name}


@slow
@pytest.mark.parametrize("name", ["tower_adapter", "tower_full", "text_class_adapter", "text_class_full"])
def test_released_runs_on_wrappers_export_and_resume(tmp_path, monkeypatch, name):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "stored" / "wrappers", tmp_path / "copy"))
    rows = [json.loads(line) for line in Path("rows.jsonl").read_text().splitlines()]
    unbroken = json.loads(Path("unbroken_losses.json").read_text())[name]
    assert main(["export", name, "early", "--merge"]) == 0
    assert oracle.evaluate(load(Path("early")), rows) == pytest.approx(unbroken[2], rel=1e-4)
    assert main([f"{name}/recipe.json", "train.stop_at_step=null"]) == 0
    lines = [json.loads(line) for line in Path(name, "metrics.jsonl").read_text().splitlines()]
    assert [line["loss"] for line in lines if "loss" in line] == pytest.approx(unbroken, rel=1e-4)
    base, result = Path("gemma3" if "tower" in name else "qwen3_5"), merged(name)
    assert (stock_class(result), tensors_in(result).keys()) == (stock_class(base), tensors_in(base).keys())
    assert oracle.evaluate(load(result), rows) == pytest.approx(lines[-1]["eval_loss"], rel=1e-4)
    if "adapter" in name:
        adapted = peft.PeftModel.from_pretrained(oracle.load(base), f"{name}/final")
        assert oracle.evaluate(adapted, rows) == pytest.approx(lines[-1]["eval_loss"], rel=1e-4)


@slow
@pytest.mark.parametrize("model_type", ["gemma4_unified", "glm4v_moe", "inkling_text", "paligemma", "qwen2_audio"])
def test_a_sample_of_the_architecture_sweep(tmp_path, model_type):
    from benchmarks.architectures import check, shrink

    if model_type not in shrink.CLASS_NAMES:
        pytest.skip("this transformers does not have it")
    result = check.check(model_type, tmp_path)
    assert (result["verdict"], result.get("batches")) == ("ok", "packed"), result


@slow
def test_verify_and_inspect_on_a_quantized_wrapper(tmp_path, layout_of):
    trial = Trial(tmp_path, layout_of("mistral3"), model__lora=LORA)
    assert main(["verify", *trial.words()]) == 0
    assert main(["inspect", *trial.words()]) == 0


@slow
def test_attention_that_can_look_both_ways_is_causal_on_a_row_without_padding(tmp_path):
    from benchmarks.architectures import shrink

    shrink.tiny_model("paligemma").save_pretrained(tmp_path / "base")
    trial = Trial(tmp_path, tmp_path / "base", train__steps=1).train(layout__kernels="none", layout__micro_tokens=1)
    assert trial.steps()[0]["loss"] == pytest.approx(oracle.evaluate(load(trial.model), trial.rows), rel=1e-5)
