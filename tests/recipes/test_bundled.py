"""Each bundled recipe, on its own sample and a tiny model. None prints a warning."""

import json

import pytest
from transformers import AutoTokenizer

from distrain.cli import main
from distrain.runtime.bundled import bundled
from tests.support import oracle, rollouts, tiny
from tests.support.quiet import run_without_warning

pytestmark = pytest.mark.slow


def run(name, out, *overrides):
    print(run_without_warning([bundled("recipes") / f"{name}.py", f"output_dir={out}", *overrides]))
    return json.loads((out / "status.json").read_text())


def tune(name, out, model, capsys):
    """Also checks that it learns: the held-out loss falls, from that of the model as the run starts from it."""
    words = [
        str(bundled("recipes") / f"{name}.py"),
        f"model.path={model}",
        "optim.lr=5e-3",
    ]  # a tiny random model needs more
    status = run(name, out, *words[1:])
    said = capsys.readouterr().out
    assert main(["eval", *words, "--json"]) == 0
    assert status["eval_loss"] < json.loads(capsys.readouterr().out)["eval_loss"] - 0.1
    return status, said


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    out = tmp_path_factory.mktemp("pretrained")
    return out, run("moe_pretrain", out, "train.steps=12", "optim.warmup_steps=2", "data.eval_rows=8")


def test_moe_pretrain_learns_and_stock_transformers_generates(pretrained):
    out, status = pretrained
    first = json.loads((out / "metrics.jsonl").read_text().splitlines()[0])
    assert status["eval_loss"] < first["loss"] - 1
    assert {"eval_loss/prose", "eval_loss/code", "perplexity"} <= status.keys()
    prompt = AutoTokenizer.from_pretrained(out / "final")("def ", return_tensors="pt")
    assert oracle.load(out / "final").generate(**prompt, max_new_tokens=5).shape[1] == prompt["input_ids"].shape[1] + 5


def test_full_instruct_from_a_pretraining_run(tmp_path, pretrained, capsys):
    tune("full_instruct", tmp_path, pretrained[0], capsys)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "final")
    assert tokenizer.eos_token == "<|im_end|>"
    assert oracle.load(tmp_path / "final").generation_config.eos_token_id[0] == tokenizer.eos_token_id


def test_qlora_chat(tmp_path, capsys):
    setup = tune("qlora_chat", tmp_path / "run", tiny.save_text_model(tmp_path / "model"), capsys)[0]["setup"]
    assert (setup["quantize"], setup["optimizer"], setup["recompute"]) == ("nf4", "paged_adamw_32bit", True)


def test_lora_moe_on_latent_attention(tmp_path, capsys):
    status, _ = tune("lora_moe", tmp_path / "run", tiny.save_text_model(tmp_path / "model", "deepseek_v2"), capsys)
    targets = json.loads((tmp_path / "run/final/adapter_config.json").read_text())["target_modules"]
    assert {"kv_a_proj_with_mqa", "kv_b_proj"} <= {name.rpartition(".")[2] for name in targets}
    assert status["setup"]["precision"] == "fp16"


def test_int8_pretokenized(tmp_path, model_of, capsys):
    _, said = tune("int8_pretokenized", tmp_path, model_of("qwen3", vocab_size=49152), capsys)
    assert "only the unquantized ones can train" in said


def test_lora_exact_match_keeps_the_step_with_the_best_score(tmp_path):
    model = tiny.save_text_model(tmp_path / "model")
    stand_ins = [f"model.path={model}", "data.chat_template=chatml"]
    # A random model never scores, and a best step from before any training rightly gets a warning.
    status = run("lora_exact_match", tmp_path / "run", *stand_ins, "train.eval_at_start=false")
    lines = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    scores = {line["step"]: line["exact_match"] for line in lines if "eval_loss" in line}
    assert status["best"] == {"step": max(scores, key=scores.get), "value": max(scores.values())}
    assert status["finished_by"] == "train.best.patience" and (tmp_path / "run/samples.jsonl").stat().st_size


def test_dpo(tmp_path):
    model = tiny.save_text_model(tmp_path / "model")
    faster = 'optim.groups={"match": "lora_?", "lr_scale": 100}'  # a tiny random model needs it
    status = run("dpo", tmp_path / "run", f"model.path={model}", "data.chat_template=chatml", faster)
    assert status["eval_loss"] < 0.68 and status["eval_reward_margin"] > 0


def test_distill(tmp_path):
    student, teacher = (tiny.save_text_model(tmp_path / kind, kind) for kind in ("llama", "qwen3"))
    models = [f"model.path={student}", f"model.tokenizer={teacher}", f"objective.teacher={teacher}"]
    status = run("distill", tmp_path / "run", *models, "data.chat_template=firefly", "optim.lr=5e-3")
    first = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[0])
    assert status["eval_kl"] < first["eval_kl"] and status["eval_loss"] < first["eval_loss"]


def test_grpo(tmp_path):
    """A random model never adds right. With many stop tokens it does stop, and learns to be brief."""
    stand_ins = [f"model.path={rollouts.save_model(tmp_path / 'model')}", "data.chat_template=chatml"]
    short = ["train.steps=8", "data.eval_rows=8", "optim.lr=2e-2", "model.lora.also_train=lm_head"]
    status = run("grpo", tmp_path / "run", *stand_ins, *short)
    first = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[1])
    assert status["reward/brief"] > first["reward/brief"] + 0.1 and "eval_reward/final_number" in status


def test_upcycle(tmp_path):
    model = tiny.save_text_model(tmp_path / "model")
    status = run("upcycle", tmp_path / "run", f"model.path={model}", "data.max_length=64", "optim.lr=5e-3")
    first = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[0])
    assert status["eval_loss"] < first["eval_loss"] - 0.1
    assert oracle.load(tmp_path / "run/final").config.model_type == "mixtral"


def test_the_7b_recipe_is_that_size_and_fits_8_gpus(tmp_path, capsys):
    (tmp_path / "corpus.txt").write_text("Some words. " * 2000)
    stand_ins = [f"data.train={tmp_path / 'corpus.txt'}", "data.eval_rows=0", "model.config.vocab_size=49152"]
    stand_ins.append(f"model.tokenizer={tiny.save_tokenizer(tmp_path / 'tokenizer')}")
    machine = ["--ranks", "8", "--memory", "80", "--device", "cuda", "--json"]
    assert main(["plan", str(bundled("recipes") / "moe_pretrain_7b.py"), *machine, *stand_ins]) == 0
    printed = capsys.readouterr()
    assert "warning: " not in printed.err
    plan = json.loads(printed.out)
    assert plan["fits"] and plan["layout"]["engine"] == "fsdp"
    assert (plan["parameters"]["total"], plan["parameters"]["active"]) == pytest.approx((7e9, 1e9), rel=0.1)
