"""Frozen weights come from a recorded base model, which is known by its content."""

import json
import shutil

import peft
import pytest
import torch

from distrain.cli import main
from tests.support import oracle, own_models, tiny
from tests.support.runs import EPS, RATE, Trial, assert_like_oracle, assert_same_run

slow = pytest.mark.slow
LORA = {"rank": 2}
OWN = "tests.support.own_models:"


@pytest.fixture
def base(tmp_path, model_of):
    return shutil.copytree(model_of("llama"), tmp_path / "base")


def eval_loss(capsys, *words):
    capsys.readouterr()
    assert main(["eval", *map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)["eval_loss"]


def assert_has_the_runs_loss(loss, trial):
    assert loss == pytest.approx(trial.evaluations()[-1]["eval_loss"], rel=1e-5)


@pytest.mark.parametrize("engine", [None, *(pytest.param(name, marks=slow) for name in ("fsdp", "zero2", "zero3"))])
def test_weights_that_a_class_freezes_keep_the_bases_values(tmp_path, base, capsys, engine):
    trial = Trial(tmp_path, base, model__model_class=OWN + "PartlyFrozen").train(train__stop_at_step=1)
    trial.train(2, layout__engine=engine) if engine else trial.train()
    model = oracle.load(base, own_models.PartlyFrozen).freeze()
    assert_like_oracle(trial, model, oracle.train(model, trial.batches(), [RATE] * 3, eps=EPS))
    assert "weights/model.embed_tokens.weight" not in trial.saved_state()
    assert_has_the_runs_loss(eval_loss(capsys, trial.out), trial)
    stock = Trial(tmp_path / "stock", trial.out / "checkpoints" / "step-3", train__steps=1).train()
    assert_has_the_runs_loss(stock.steps()[0]["loss"], trial)


@pytest.mark.parametrize("start", ["scratch", "base", "base and lora"])
def test_frozen_weights_that_no_base_holds_are_kept(tmp_path, base, capsys, start):
    keys = {"model__model_class": OWN + "WithFrozenExtra", "seed": 5}
    keys |= {"scratch": {"model__config": base}, "base": {}, "base and lora": {"model__lora": LORA}}[start]
    trial = Trial(tmp_path, base, **keys).train(train__stop_at_step=1)
    frozen = trial.saved_state()["weights/mixer.weight"]
    trial.train(checkpoint__keep=1, checkpoint__every=1)
    assert main(["export", str(trial.out / "final"), str(tmp_path / "merged"), "--merge"]) == 0
    merged = oracle.load(tmp_path / "merged", own_models.WithFrozenExtra)
    assert_has_the_runs_loss(oracle.evaluate(merged, trial.rows), trial)
    assert start == "base and lora" or torch.equal(merged.mixer.weight, frozen)


def test_reopening_never_falls_through_to_the_seed(tmp_path, base, capsys):
    trial = Trial(tmp_path, base).train()
    saved = trial.out / "recipe.json"
    saved.write_text(saved.read_text().replace('"model_class": null', f'"model_class": "{OWN}WithFrozenExtra"'))
    for source in (trial.out, trial.out / "final"):
        assert main(["export", str(source), str(tmp_path / "exported")]) == 2
        assert "has no mixer.weight" in capsys.readouterr().err


@pytest.mark.parametrize("keys", [{}, {"model__lora": LORA}], ids=["full", "lora"])
def test_a_resume_goes_on_after_the_base_and_the_data_have_moved(tmp_path, base, monkeypatch, capsys, keys):
    whole = Trial(tmp_path / "whole", base, **keys).train()
    trial = Trial(tmp_path, base, **keys).train(train__stop_at_step=1)
    base.rename(tmp_path / "moved")
    trial.data.rename(tmp_path / "moved.jsonl")
    assert "If it has moved" in trial.refusal(capsys)
    monkeypatch.chdir(tmp_path)
    trial.keys |= {"data__train": "moved.jsonl", "data__eval": "./moved.jsonl"}
    other = tiny.save_model(tmp_path / "other", "llama")
    shutil.copy(tiny.save_model(tmp_path / "wider", "llama", initializer_range=0.2) / "model.safetensors", other)
    assert "base model: its content has changed" in trial.refusal(capsys, model__path=other)
    trial.train(model__path="moved", train__stop_at_step=2).train(model__path="./moved/")
    assert_same_run(trial, whole, exactly=not torch.cuda.is_available())
    assert "base model: its content has changed" in trial.refusal(capsys, model__path=other)


def test_a_resume_refuses_a_config_that_has_changed(tmp_path, base, capsys):
    trial = Trial(tmp_path, base).train(train__stop_at_step=1)
    config = base / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 0.1}))
    assert "model config: its content has changed" in trial.refusal(capsys)


def test_export_and_eval_take_a_moved_base(tmp_path, base, capsys):
    trial = Trial(tmp_path, base, model__lora=LORA).train()
    moved, other = base.rename(tmp_path / "moved"), tiny.save_model(tmp_path / "other", "llama", initializer_range=0.2)

    def export(source, name, *flags):
        return main(["export", *map(str, [source, tmp_path / name, *flags])])

    assert export(trial.out, "merged", "--merge") == 2 and "--base PATH" in capsys.readouterr().err
    assert export(trial.out, "merged", "--base", other) == 2 and "does not hold the base" in capsys.readouterr().err
    assert export(trial.out / "final", "merged", "--merge", "--base", moved) == 0
    assert_has_the_runs_loss(oracle.evaluate(oracle.load(tmp_path / "merged"), trial.rows), trial)
    assert_has_the_runs_loss(eval_loss(capsys, trial.out, "--base", moved), trial)
    assert export(trial.out, "adapter", "--base", moved) == 0
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(str(tmp_path / "adapter"))
    assert_has_the_runs_loss(oracle.evaluate(adapted, trial.rows), trial)
    assert export(tmp_path / "adapter", "again", "--base", other) == 2


@pytest.mark.parametrize("keys", [{"model__lora": LORA}, {"model__model_class": OWN + "PartlyFrozen"}], ids=str)
def test_a_base_that_may_not_last_is_refused(tmp_path, base, capsys, keys):
    assert "output_dir is the folder of the base model" in Trial(tmp_path, base, **keys).refusal(
        capsys, output_dir=base
    )
    unfinished = Trial(tmp_path / "first", base).train(train__stop_at_step=1)
    checkpoint = unfinished.out / "checkpoints" / "step-1"
    for path in (unfinished.out, checkpoint):
        assert f"distrain export {checkpoint} BASE" in Trial(tmp_path, path, **keys).refusal(capsys)
    unfinished.train()
    assert Trial(tmp_path, checkpoint, **keys).train().status()["status"] == "finished"


def test_overwrite_spares_the_base_of_the_adapter_that_the_recipe_reads(tmp_path, base, capsys):
    first = Trial(tmp_path / "first", base).train()
    adapter = Trial(tmp_path / "second", first.out, model__lora=LORA).train()
    assert "would remove" in first.refusal(capsys, "--overwrite", model__path=adapter.out)


@pytest.mark.parametrize(
    "keys", [{"model__quantize": "nf4"}, {"model__config_overrides": {"rms_norm_eps": 0.1}}], ids=str
)
def test_eval_of_an_adapter_gives_the_loss_that_training_starts_from(tmp_path, base, capsys, keys):
    adapter = Trial(tmp_path / "first", base, model__lora=LORA).train()
    trial = Trial(tmp_path, adapter.out / "final", train__steps=1, **keys).train()
    assert eval_loss(capsys, *trial.words()) == pytest.approx(trial.steps()[0]["loss"], rel=1e-5)
    assert trial.steps()[0]["loss"] != pytest.approx(adapter.evaluations()[-1]["eval_loss"], rel=1e-4)


def test_generate_names_a_class_that_cannot(tmp_path, capsys):
    trial = Trial(tmp_path, tiny.save_text_model(tmp_path / "base"), model__model_class=OWN + "WithoutGenerate")
    assert main(["generate", str(trial.train().out), "Hi"]) == 2
    assert "WithoutGenerate has no generate" in capsys.readouterr().err
