"""The main job, and the commands that load a model, on a GPU."""

import json
import re

import pytest
import torch
from transformers import AutoTokenizer

from distrain.cli import main
from distrain.runtime.bundled import bundled
from tests.support import gpu, oracle, tiny
from tests.support.ranks import Ranks
from tests.support.runs import Trial

pytestmark = pytest.mark.gpu
ROWS = [{"prompt": "Say " + "a" * count, "completion": "b" * (9 - count)} for count in range(1, 8)]


def printed(capsys, *words):
    capsys.readouterr()
    torch.cuda.reset_peak_memory_stats()
    assert main([str(word) for word in words]) == 0
    return capsys.readouterr().out


def used_the_gpu():
    return torch.cuda.max_memory_allocated() > torch.cuda.memory_allocated()


def test_the_main_job_learns(tmp_path):
    trial = Trial(tmp_path, None, output_dir=tmp_path / "run", train__steps=8, optim__warmup_steps=2, data__eval_rows=8)
    trial.file = bundled("recipes") / "moe_pretrain.py"
    assert gpu.train(trial, deadline=300).keys() <= {gpu.USUAL_WAIT}
    assert trial.evaluations()[-1]["eval_loss"] < trial.steps()[0]["loss"] - 0.5
    assert trial.status()["setup"]["precision"] == "bf16" and "warning" not in trial.output


def test_eval_and_export_give_the_loss_of_stock_transformers(tmp_path, capsys, trial_of):
    trial = trial_of("qwen2_moe", model__lora={"rank": 4, "experts": True}, optim__lr=1e-2)
    gpu.train(trial)
    printed(capsys, "export", trial.out, tmp_path / "merged", "--merge")
    stock = oracle.evaluate(oracle.load(tmp_path / "merged"), trial.rows)
    assert stock < trial.steps()[0]["loss"] - 0.05
    found = json.loads(printed(capsys, "eval", trial.out, "--json"))
    assert found["eval_loss"] == pytest.approx(stock, rel=5e-3) and used_the_gpu()


def test_generate_and_samples_give_what_was_learned(tmp_path, capsys):
    rows, prompt = [{"prompt": "Say", "completion": " hello"}] * 2, "Say"
    trial = Trial(tmp_path, tiny.save_text_model(tmp_path / "model"), rows, train__precision="bf16", train__steps=15)
    gpu.train(trial, log__samples=[prompt])
    assert "hello" in (trial.out / "samples.jsonl").read_text().splitlines()[-1]
    assert "hello" in printed(capsys, "generate", trial.out, prompt) and used_the_gpu()
    ids = AutoTokenizer.from_pretrained(trial.out / "final")(prompt, return_tensors="pt")["input_ids"]
    stock = oracle.load(trial.out / "final").generate(ids, max_new_tokens=6, do_sample=False)
    assert AutoTokenizer.from_pretrained(trial.out / "final").decode(stock[0]) == "Say hello"


@pytest.mark.parametrize(
    ("ranks", "keys"),
    [(1, {}), (1, {"train__precision": "fp32", "model__lora": {"rank": 4}}), (2, {"layout__engine": "fsdp"})],
    ids=str,
)
def test_verify_finds_that_the_promises_hold(tmp_path, ranks, keys):
    trial = Trial(tmp_path, tiny.save_text_model(tmp_path / "model", "qwen3_moe"), ROWS, train__precision="bf16")
    started = Ranks(ranks, main, ["verify", *trial.words(**keys)])
    started.results()
    assert re.findall(r"^\d\. .*: (.*)$", started.output, re.MULTILINE) == ["holds"] * 8, started.output
    assert "running without" not in started.output
