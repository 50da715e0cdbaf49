"""`train.skip_steps`, `optim.skip_spikes` and `log.layers`, against plain PyTorch."""

import functools
import statistics
from collections import defaultdict

import pytest
import torch

from distrain import UserError, load_recipe
from distrain.checkpoint.format import Progress
from distrain.optim import spikes
from tests.support import gpu, oracle, tiny
from tests.support.runs import EPS, RATE, Trial

slow = pytest.mark.slow
STEPS, DEVIATIONS, LOSS_SPIKE, GRADIENT_SPIKE = 37, 3, 34, 36


def rows_with_spikes():
    """One a step. The model learns the usual row, so a new one raises the loss, and a short one only the gradient."""
    usual, new = tiny.make_rows((24, 24))
    rows = [usual] * STEPS
    rows[LOSS_SPIKE - 1] = new
    rows[GRADIENT_SPIKE - 1] = usual | {"labels": [-100] * 23 + usual["labels"][-1:]}
    return rows


def squares_by_layer(tensors):
    squares = defaultdict(float)
    for name, tensor in tensors.items():
        parts = name.removeprefix("model.").split(".")
        squares[".".join(parts[:2]) if parts[0] == "layers" else parts[0]] += tensor.square().sum().item()
    return squares


@functools.cache
def plain_run(folder, sgd):
    model, window, figures = oracle.load(folder), [], []
    weights = dict(model.named_parameters())
    adam = functools.partial(torch.optim.AdamW, betas=(0.9, 0.95), eps=EPS, weight_decay=0)
    optimizer = (torch.optim.SGD if sgd else adam)(weights.values(), lr=RATE / 10)
    for row in rows_with_spikes():
        optimizer.zero_grad()
        (loss := oracle.summed_loss(model, row) / oracle.targets_in([row])).backward()
        gradients = {name: weight.grad.clone() for name, weight in weights.items()}
        before = {name: weight.detach().clone() for name, weight in weights.items()}
        now = loss.item(), torch.nn.utils.clip_grad_norm_(weights.values(), 1.0).item()
        past = list(zip(*window, strict=True)) if len(window) >= 32 else []
        limits = [statistics.mean(values) + DEVIATIONS * statistics.stdev(values) for values in past]
        if not (skipped := any(value > limit for value, limit in zip(now, limits, strict=False))):
            optimizer.step()
        window.append(now)
        updates = {name: weight - before[name] for name, weight in weights.items()}
        figures.append({"loss": now[0], "grad_norm": now[1], "skipped": skipped})
        for kind, tensors in [("grad", gradients), ("weight", weights), ("update", updates)]:
            figures[-1] |= {f"{kind}_norm/{layer}": total**0.5 for layer, total in squares_by_layer(tensors).items()}
    return model, figures


def spiky_trial(tmp_path, model_of, **keys):
    keys |= {"train__steps": STEPS, "train__global_batch_size": 1, "optim__lr": RATE / 10, "data__eval": None}
    return Trial(tmp_path, model_of("llama"), rows_with_spikes(), optim__skip_spikes=DEVIATIONS, **keys)


@slow
@pytest.mark.parametrize(
    ("first", "then", "optimizer"),
    [("ddp", "zero3", "adamw"), ("fsdp", "zero1", "adamw"), ("zero2", "ddp", "sgd")],
)
def test_spikes_are_skipped_and_layers_logged_across_layouts(tmp_path, model_of, first, then, optimizer):
    trial = spiky_trial(tmp_path, model_of, log__layers=2, optim__name=optimizer)
    trial.train(1, train__stop_at_step=31)  # the window must come through the checkpoint
    offload = "optimizer" if first == "zero2" else "none"
    trial.train(2, layout__engine=first, layout__offload=offload, train__stop_at_step=LOSS_SPIKE)
    assert f"Step {LOSS_SPIKE} is skipped: its loss" in trial.output
    trial.train(2, layout__engine=then)
    model, figures = plain_run(trial.model, optimizer == "sgd")
    assert [step for step, each in enumerate(figures, 1) if each["skipped"]] == [LOSS_SPIKE, GRADIENT_SPIKE]
    for line, expected in zip(trial.steps(), figures, strict=True):
        logged = {key: value for key, value in expected.items() if "/" not in key or line["step"] % 2 == 0}
        found = {key: value for key, value in line.items() if key in expected or "_norm/" in key}
        assert found == pytest.approx(logged, rel=1e-3, abs=1e-7)
    torch.testing.assert_close(oracle.load(trial.out / "final").state_dict(), model.state_dict(), atol=2e-4, rtol=0)


@pytest.mark.gpu
def test_skipping_spikes_adds_no_host_sync(tmp_path, model_of):
    trial = spiky_trial(tmp_path, model_of)
    trial.train(1, train__stop_at_step=LOSS_SPIKE - 2)
    assert gpu.train(trial, dropped=["attention"]).keys() <= {gpu.USUAL_WAIT}  # in its second step, which is the spike
    assert [line["step"] for line in trial.steps() if line["skipped"]] == [LOSS_SPIKE, GRADIENT_SPIKE]


def test_a_lasting_rise_is_soon_trained_on():
    progress, skipped = Progress(), []
    for step in range(300):
        loss = 2 + step % 2 / 100 + (step >= 200)
        limits = spikes.SpikeLimits.after(progress, 6)
        skipped += [step] if limits and limits.are_exceeded_by(loss, 1.0) else []
        spikes.note_step(progress, loss, 1.0)
    assert skipped == [200, 201, 202, 203] and len(progress.recent_steps) == 128


def test_named_steps_are_passed_over_and_later_ones_may_be_added(tmp_path, model_of, capsys):
    trial = Trial(tmp_path, model_of("llama"), train__global_batch_size=2, train__steps=15, optim__schedule="linear")
    trial.train(train__skip_steps=2, train__stop_at_step=3)
    for changed in ([], [2, 3]):
        assert "is already taken" in trial.refusal(capsys, train__skip_steps=changed)
    branch = {"output_dir": tmp_path / "branch", "checkpoint__resume_from": trial.out, "train__skip_steps": [1, 2]}
    assert "Name an earlier checkpoint" in trial.refusal(capsys, **branch)
    trial.train(train__skip_steps="2,4-14")  # more than ten in a row
    assert "warning" not in capsys.readouterr().out
    taken = [0, 2, 14]
    assert [line["step"] - 1 for line in trial.steps() if not line["skipped"]] == taken
    model, batches = oracle.load(trial.model), trial.batches(2, 15)
    oracle.train(model, [batches[at] for at in taken], [RATE * (1 - at / 15) for at in taken], eps=EPS)
    torch.testing.assert_close(oracle.load(trial.out / "final").state_dict(), model.state_dict(), atol=2e-4, rtol=0)
    assert "is already taken" in trial.refusal(capsys, train__skip_steps="2,4-15")


@pytest.mark.parametrize(
    ("text", "steps"),
    [("7", (7,)), ("[9,7,7]", (7, 9)), ("7-9", (7, 8, 9)), ("[3, 7-8]", (3, 7, 8)), ("null", ())]
    + [(text, None) for text in ("0", "9-7", "1.5", "true", "1-999999999", "seven")],
)
def test_how_steps_are_written(text, steps):
    keys, overrides = {"model": {"path": "model"}, "data": {"train": "rows.jsonl"}}, [f"train.skip_steps={text}"]
    if steps is None:
        with pytest.raises(UserError, match=r"train\.skip_steps"):
            load_recipe(keys, overrides)
    else:
        assert load_recipe(keys, overrides).train.skip_steps == steps
