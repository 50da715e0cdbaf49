"""`loss_weight` and `data.fields` under every kind of objective, against plain PyTorch."""

import math
import sys

import pytest
import torch
from torch.nn import functional as F

from distrain.cli import main
from distrain.objectives.token_objective import TokenObjective
from distrain.recipe import objective_keys
from tests.support import gpu, oracle, tiny
from tests.support.runs import EPS, RATE, Trial
from tests.training.test_losses import ALONE, PAIRS, learned_logits, on_ranks, pair_loss, tokenized, train_and_resume

SCALED = """
def scaled(tokens):
    return -tokens.logprobs * tokens.fields["scale"] + tokens.fields["shift"] * tokens.logprobs.exp()
"""


def weighted_rows():
    """With no weight, with a number and with a list, in turn."""
    rows = tiny.make_rows()
    for at, row in enumerate(rows):
        listed = [math.sin(at + place) for place in range(len(row["input_ids"]))]
        row |= [{}, {"loss_weight": 2 - at}, {"loss_weight": listed}][at % 3]
        row |= {"scale": listed if at % 2 else 1.5, "shift": at}
    return rows


def at_learned_tokens(row, name):
    labels = torch.tensor(row["labels"])
    return torch.tensor(row.get(name, 1.0), dtype=torch.float32).expand(len(labels))[1:][labels[1:] != -100]


def assert_trains_weighted_and_evaluates_plain(trial, rows, row_loss):
    model = oracle.load(trial.model)
    figures = oracle.train(model, [rows] * 3, [RATE] * 3, eps=EPS, balance=0.01, row_loss=row_loss)
    for line, expected in zip(trial.steps(), figures, strict=True):
        assert {key: line[key] for key in expected} == pytest.approx(expected, rel=2e-4, abs=1e-5)
        assert line["loss/all"] == pytest.approx(line["loss"], abs=1e-5)
    torch.testing.assert_close(oracle.load(trial.out / "final").state_dict(), model.state_dict(), atol=2e-4, rtol=0)
    plain = sum(row_loss(model.eval(), row | {"loss_weight": 1.0}, rows) for row in rows).item()
    assert trial.evaluations()[-1]["eval_loss"] == pytest.approx(plain, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "kind", "keys", "first", "then"),
    [
        ("lm", "gemma2", {}, (1, "ddp", 40), ALONE),
        on_ranks("lm", "qwen3", {}, (2, "fsdp", 20, 2), (2, "zero2", 1)),
        on_ranks("distill", "llama", {"layout__kernels": "none"}, ALONE, ALONE),
        on_ranks("distill", "phi", {}, (2, "ddp", 30, 2), ALONE),
        on_ranks("scaled", "llama", {"data__fields": ["scale", "shift"]}, (2, "ddp", 20, 2), (2, "zero3", 1)),
    ],
)
def test_weights_on_tokens(tmp_path, model_of, name, kind, keys, first, then):
    (tmp_path / "loss.py").write_text(SCALED)
    objective = {"name": f"{tmp_path / 'loss.py'}:scaled" if name == "scaled" else name}
    objective |= {"teacher": model_of("qwen3")} if name == "distill" else {}
    trial = Trial(tmp_path, model_of(kind), weighted_rows(), objective=objective, data__train__0__name="all", **keys)
    train_and_resume(trial, first, then)
    teacher = oracle.load(model_of("qwen3")).requires_grad_(False)

    def row_loss(model, row, rows):
        logits, targets = learned_logits(model, row)
        losses = F.cross_entropy(logits, targets, reduction="none")
        if name == "distill":
            theirs = learned_logits(teacher, row)[0].log_softmax(1)
            losses = (losses + (theirs.exp() * (theirs - logits.log_softmax(1))).sum(1)) / 2
        if name == "scaled":
            losses = losses * at_learned_tokens(row, "scale") + row["shift"] * (-losses).exp()
        return (losses * at_learned_tokens(row, "loss_weight")).sum() / oracle.targets_in(rows)

    assert_trains_weighted_and_evaluates_plain(trial, trial.rows, row_loss)


class Shifted(TokenObjective):
    def token_losses(self, tokens):
        return -tokens.logprobs * tokens.fields["shift"], {"shift": tokens.fields["shift"]}


def test_an_objective_is_one_class_and_one_entry(tmp_path, model_of, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "distrain.objectives.shifted", sys.modules[__name__])
    traits = objective_keys.ObjectiveTraits("shifted:Shifted", fields=("shift",))
    monkeypatch.setitem(objective_keys._TRAITS, "shifted", traits)
    plain = Trial(tmp_path / "plain", model_of("llama"), objective__name="shifted")
    assert "line 1: field 'shift' is null or missing" in plain.refusal(capsys)
    trial = Trial(tmp_path, model_of("llama"), weighted_rows(), objective__name="shifted", data__train__0__name="all")

    def row_loss(model, row, rows):
        losses = F.cross_entropy(*learned_logits(model, row), reduction="none")
        return row["shift"] * losses @ at_learned_tokens(row, "loss_weight") / oracle.targets_in(rows)

    assert_trains_weighted_and_evaluates_plain(trial.train(), trial.rows, row_loss)


@pytest.mark.slow
def test_weights_on_pairs(tmp_path):
    weights, model = [2, -0.5, None, 0, 1.5], tiny.save_text_model(tmp_path / "model")
    pairs = [pair | {"margin": weight} for pair, weight in zip(PAIRS, weights, strict=True)]
    source = {"path": tmp_path / "rows.jsonl", "name": "all", "columns": {"loss_weight": "margin"}}
    trial = Trial(tmp_path, model, pairs, objective__name="dpo", data__train=source)
    train_and_resume(trial, (2, "ddp", 30, 2), ALONE)
    rows = [row | {"loss_weight": 1 if w is None else w} for row, w in zip(tokenized(model), weights, strict=True)]
    plain = pair_loss({"name": "dpo"}, oracle.load(model))
    assert_trains_weighted_and_evaluates_plain(trial, rows, lambda *given: given[1]["loss_weight"] * plain(*given))


@pytest.mark.slow
def test_verify_allows_for_weights(tmp_path, model_of):
    assert main(["verify", *Trial(tmp_path, model_of("llama"), weighted_rows()).words()]) == 0


def test_weights_on_the_models_own_loss_are_refused(tmp_path, model_of, capsys):
    trial = Trial(tmp_path, model_of("mixtral"), weighted_rows())
    assert "a loss_weight cannot apply" in trial.refusal(capsys, moe__balance="model")


@pytest.mark.gpu
def test_weights_and_the_losses_of_sources_add_no_host_sync(tmp_path, model_of):
    trial = Trial(tmp_path, model_of("llama"), weighted_rows(), data__train__0__name="all", train__precision="bf16")
    assert gpu.train(trial).keys() <= {gpu.USUAL_WAIT}
    model, rows = oracle.load(trial.model), trial.rows
    losses = [F.cross_entropy(*learned_logits(model, row), reduction="none") for row in rows]
    total = sum(each @ at_learned_tokens(row, "loss_weight") for each, row in zip(losses, rows, strict=True))
    assert trial.steps()[0]["loss/all"] == pytest.approx(total.item() / oracle.targets_in(rows), abs=0.03)
