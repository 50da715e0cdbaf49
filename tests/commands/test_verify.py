"""`verify` finds that the promises hold, and each of its checks catches a planted fault."""

import json
import re
import shutil
from dataclasses import replace

import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from distrain.checkpoint.format import Checkpoint
from distrain.cli import main
from distrain.engines.torch_optimizer import TorchOptimizerEngine
from distrain.kernels import registry
from distrain.models.lazy_model import LazyModel
from distrain.objectives.causal_lm import CausalLM
from distrain.planner import auto_layout
from distrain.results.metadata import ModelMetadata
from distrain.training import trainer
from tests.support import tiny
from tests.support.ranks import Ranks
from tests.support.runs import Trial

slow = pytest.mark.slow


def printed(capsys, *words, status=0):
    capsys.readouterr()
    assert main([str(word) for word in words]) == status
    return capsys.readouterr().out


def verdicts(report):
    return dict(re.findall(r"^(\d)\. .*: (holds|FAILS|not checked)$", report, re.MULTILINE))


def verify_trial(tmp_path, **keys):
    rows = [{"prompt": "Say " + "a" * count, "completion": "b" * (9 - count)} for count in range(1, 8)]
    return Trial(tmp_path, tiny.save_text_model(tmp_path / "model", "qwen3_moe" if not keys else "llama"), rows, **keys)


@slow
@pytest.mark.parametrize(
    ("ranks", "keys"),
    [
        (1, {"train__precision": "bf16"}),
        (1, {"model__lora": {"dropout": 0.1}}),
        (2, {"layout__engine": "zero3"}),
        (2, {"optim__name": "sgd"}),
    ],
    ids=str,
)
def test_verify_finds_that_the_promises_hold(tmp_path, ranks, keys):
    trial = verify_trial(tmp_path)
    started = Ranks(ranks, main, ["verify", *trial.words(**keys)])
    started.results()
    assert list(verdicts(started.output).values()) == ["holds"] * 8, started.output
    assert not trial.out.exists() and not list(tmp_path.glob(".distrain-verify*"))


@slow
@pytest.mark.parametrize("name", ["dpo", "orpo", "distill"])
def test_verify_knows_the_objectives_and_leaves_steering_out(tmp_path, capsys, name):
    keys = {"train__best__patience": 1, "train__eval_at_start": True, "callbacks": ["sys:exit"], "optim__name": "sgd"}
    keys |= {"optim__groups": [{"match": "mlp", "lr_scale": 3, "weight_decay": 0.1}], "model__freeze": "layers.0"}
    trial = verify_trial(tmp_path, objective__name=name, **keys)
    if name == "distill":
        trial.keys["objective__teacher"] = tiny.save_text_model(tmp_path / "teacher", "qwen3")
    else:
        pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "no"} for row in trial.rows]
        tiny.write_jsonl(trial.data, pairs)
    assert list(verdicts(printed(capsys, "verify", *trial.words())).values()) == ["holds"] * 8


@slow
def test_verify_turns_off_dropout_and_takes_leftover_keys_and_overrides(tmp_path, capsys):
    trial = verify_trial(tmp_path, model__lora={"rank": 4}, model__config_overrides={"rms_norm_eps": 0.01})
    file = trial.model / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"attention_dropout": 0.5, "hidden_dropout": 0.1}))
    assert list(verdicts(printed(capsys, "verify", *trial.words())).values()) == ["holds"] * 8


@slow
def test_verify_takes_json_rows_that_span_lines(tmp_path, capsys):
    trial = verify_trial(tmp_path)
    trial.data.write_text("\n".join(json.dumps(row, indent=2) for row in trial.rows))
    assert verdicts(printed(capsys, "verify", *trial.words()))["7"] == "holds"


def plant(monkeypatch, fault):
    if fault == "a mean of means":
        loss = CausalLM.loss
        monkeypatch.setattr(
            CausalLM,
            "loss",
            lambda self, batch, counts: loss(self, batch, {"targets": len(batch.target_N) + 0 * counts["targets"]}),
        )
    elif fault == "moments lost on resume":
        read = Checkpoint.read_range
        monkeypatch.setattr(
            Checkpoint, "read_range", lambda self, key, *span: read(self, key, *span) * key.startswith("weights")
        )
    elif fault == "signals unheard":
        monkeypatch.setattr(trainer.StopRequest, "signal_number", 0)
    elif fault == "no finite check":
        update = TorchOptimizerEngine.update
        monkeypatch.setattr(TorchOptimizerEngine, "update", lambda *arguments: min(1.0, update(*arguments)))
    elif fault == "a wrong export":
        monkeypatch.setattr(LazyModel, "merged", lambda self, name: self.value(name) * 1.5)
    elif fault == "a wrong stop token":
        monkeypatch.setattr(ModelMetadata, "_generation_keys", lambda *_: {"eos_token_id": 7})
    elif fault == "no activation checkpointing, beside another note":
        choose = auto_layout.choose_layout
        monkeypatch.setattr(auto_layout, "choose_layout", lambda *given: replace(choose(*given), recompute=False))
        return {"layout__recompute": True, "moe__bias_rate": 0.5}
    elif fault == "padding without a word":
        monkeypatch.setattr(registry, "KERNELS", [kernel for kernel in registry.KERNELS if kernel.part != "batches"])
        return {"moe__bias_rate": 0.5}
    return {}


@slow
@pytest.mark.parametrize(
    ("fault", "promise"),
    [
        ("a mean of means", "1"),
        ("moments lost on resume", "3"),
        ("signals unheard", "4"),
        ("no finite check", "5"),
        ("a wrong export", "6"),
        ("a wrong stop token", "2"),
        ("no activation checkpointing, beside another note", "8"),
        ("padding without a word", "8"),
    ],
)
def test_verify_catches_a_planted_fault(tmp_path, monkeypatch, capsys, fault, promise):
    keys = plant(monkeypatch, fault)
    assert failures(capsys, verify_trial(tmp_path), **keys) == [promise]


def failures(capsys, trial, **keys):
    found = verdicts(printed(capsys, "verify", *trial.words(**keys), status=1))
    return [number for number, verdict in found.items() if verdict == "FAILS"]


@slow
@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "muon", "paged_adamw_32bit"])
def test_verify_catches_a_tensor_that_the_optimizer_leaves_alone(tmp_path, capsys, optimizer):
    kept = []

    def stuck(optimizer):
        return optimizer.param_groups[0]["params"][3].data

    with (
        register_optimizer_step_pre_hook(lambda optimizer, *_: kept.append(stuck(optimizer).clone())),
        register_optimizer_step_post_hook(lambda optimizer, *_: stuck(optimizer).copy_(kept.pop())),
    ):
        assert failures(capsys, verify_trial(tmp_path), optim__name=optimizer, optim__weight_decay=0.1) == ["5"]


@slow
def test_verify_catches_a_tokenizer_that_changes_the_text(tmp_path, capsys):
    trial = verify_trial(tmp_path)
    file = trial.model / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"normalizer": {"type": "Lowercase"}}))
    assert failures(
        capsys,
        trial,
        model__tokenizer=shutil.copytree(
            trial.model, tmp_path / "tokenizer", ignore=shutil.ignore_patterns("config.json")
        ),
    ) == ["7"]


@slow
def test_verify_catches_a_model_that_mixes_its_rows(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FAULT", "mixes rows")
    trial = verify_trial(tmp_path, model__model_class="tests.support.own_models:Faulty")
    assert verdicts(printed(capsys, "verify", *trial.words(), status=1))["1"] == "FAILS"
