"""Defaults that follow from the job: the learning rate, the best step, evaluation, saving and router biases."""

import json
import time

import pytest
import torch
from safetensors.torch import load_file

import distrain
from distrain import load_recipe
from tests.support import tiny
from tests.support.runs import Trial

RECIPE = {"model": {"path": "base"}, "data": {"train": "rows.jsonl"}}


@pytest.mark.parametrize(
    ("overrides", "lr"),
    [
        ([], 1e-4),
        *[([f"objective.name={name}"], 1e-6) for name in ("dpo", "ipo", "simpo", "orpo")],
        (["objective.name=dpo", "model.lora.rank=4"], 1e-5),
        (["objective.name=dpo", "model.adapter=run", "optim.warmup_steps=3"], 1e-5),
        (["objective.name=dpo", "optim.lr=1e-4"], 1e-4),
        (["objective.name=dpo", "optim.lr=1e-4", "optim.lr=null"], 1e-6),
    ],
    ids=str,
)
def test_the_learning_rate_follows_the_objective_and_what_trains(overrides, lr):
    assert load_recipe(load_recipe(RECIPE), overrides).optim.lr == lr


@pytest.mark.slow
def test_preference_tuning_trains_at_its_default_without_a_warning(tmp_path, capsys):
    pairs = [{"prompt": f"{n} + 1?", "chosen": f"{n + 1}", "rejected": f"{n}"} for n in range(4)]
    trial = Trial(tmp_path, tiny.save_text_model(tmp_path / "model"), pairs, objective__name="dpo", optim={})
    trial.train(train__steps=1, data__eval_rows=1, train__best__metric="eval_reward_accuracy")
    assert trial.steps()[0]["lr"] == json.loads((trial.out / "recipe.json").read_text())["optim"]["lr"] == 1e-6
    said = capsys.readouterr().out
    assert "warning: " not in said and "the highest eval_reward_accuracy" in said


@pytest.mark.parametrize(
    ("mode", "metrics"),
    [
        ("min", "eval_loss eval_loss/accuracy_set perplexity eval_reward_rejected eval_kl word_error_rate WER"),
        ("max", "eval_reward_accuracy eval_reward_margin eval_reward_chosen accuracy gsm8k/exact_match F1 pass@1"),
        (None, "score eval_tokens mismatch accuracy_drop neg_loss not_exact_match loss/accuracy lossless"),
    ],
)
def test_a_metric_has_its_own_direction_or_none(mode, metrics):
    recipe = load_recipe(RECIPE, ["objective.name=dpo", "train.best.metric=eval_loss"])
    for metric in metrics.split():
        assert load_recipe(recipe, [f"train.best.metric={metric}"]).train.best.mode == mode, metric
        assert load_recipe(recipe, [f"train.best.metric={metric}", "train.best.mode=max"]).train.best.mode == "max"


def test_a_callbacks_metric_is_maximized_or_refused_by_its_name(tmp_path, model_of):
    def measure(step):
        return dict.fromkeys(("accuracy", "score"), [0, 0.2, 0.9, 0.5][step.number])

    keys = json.loads(Trial(tmp_path, model_of("llama")).file.read_text()) | {"callbacks": [measure]}
    with pytest.raises(distrain.UserError, match=r"train\.best\.mode"):
        distrain.train(load_recipe(keys, ["train.best.metric=score"]))
    assert not (tmp_path / "run").exists()
    assert distrain.train(load_recipe(keys, ["train.best.metric=accuracy"]))["best"] == {"step": 2, "value": 0.9}


@pytest.mark.slow
def test_best_evaluates_along_the_way(tmp_path, model_of):
    unseen = tiny.write_jsonl(tmp_path / "unseen.jsonl", tiny.make_rows(seed=1))
    keys = {"data__eval": unseen, "train__steps": 20, "train__global_batch_size": 2}
    trial = Trial(tmp_path, model_of("llama"), train__best__metric="eval_loss", **keys).train()
    losses = {line["step"]: line["eval_loss"] for line in trial.evaluations()}
    assert list(losses) == list(range(2, 21, 2))
    assert trial.status()["best"]["step"] == min(losses, key=losses.get) < 20


def test_an_evaluation_after_each_epoch_also_across_a_resume(tmp_path, model_of):
    trial = Trial(tmp_path, model_of("llama"), train__eval_every="epoch", train__epochs=3, train__global_batch_size=3)
    trial.train(train__stop_at_step=4).train()
    assert [line["step"] for line in trial.evaluations()] == [3, 5, 7]  # 7 rows an epoch


def test_slow_steps_are_saved_every_half_hour(tmp_path, model_of, monkeypatch):
    trial, clock, passed = Trial(tmp_path, model_of("llama")), time.perf_counter, []
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(passed))
    keys = json.loads(trial.file.read_text()) | {"callbacks": [lambda step: passed.append(20 * 60)]}
    distrain.train(load_recipe(keys, ["train.steps=6"]))
    assert trial.checkpoints() == [3, 5, 6]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "moved"),
    [
        ({}, []),
        ({"moe__balance": "bias"}, [0, 1]),
        ({"moe__balance": "bias", "model__freeze": "layers.1"}, [0]),
        ({"moe__balance": "bias", "model__freeze": "layers.0.mlp.gate"}, [1]),
        ({"moe__balance": "bias", "model__freeze": "gate.weight"}, [0, 1]),
        ({"model__config": tiny.config_keys("deepseek_v3", first_k_dense_replace=0), "model__freeze": "layers.0"}, [1]),
    ],
)
def test_only_new_or_asked_for_router_biases_move_and_none_that_is_frozen(tmp_path, model_of, keys, moved):
    trial = Trial(tmp_path, model_of("deepseek_v3", first_k_dense_replace=0), train__steps=1, **keys)
    if "model__config" in keys:
        trial.keys |= {
            "model__tokenizer": tiny.save_tokenizer(tmp_path / "tokenizer"),
            "model__config__vocab_size": 259,
        }
    before, after = load_file(trial.model / "model.safetensors"), trial.train().weights()
    names = [f"model.layers.{layer}.mlp.gate.e_score_correction_bias" for layer in range(2)]
    assert [layer for layer, name in enumerate(names) if not torch.equal(before[name], after[name])] == moved
