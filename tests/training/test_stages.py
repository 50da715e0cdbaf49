"""Runs whose mixture and batch size change by stage, against plain PyTorch."""

import itertools
import json

import pytest
import torch

from distrain.cli import main
from tests.support import mtp_oracle, oracle, tiny
from tests.support.runs import EPS, RATE, Trial, assert_like_oracle

WEB, CODE = tiny.make_rows((9, 30, 4, 17, 25, 6, 12), seed=1), tiny.make_rows((14, 3, 40, 8, 21), seed=2)
# In file order, the stages below leave no choice. Both sources come round to their start again.
STEPS = [
    {"web": WEB[:2]},
    {"web": WEB[2:4]},
    {"code": CODE[:2]},
    {"code": CODE[2:] + CODE[:1]},
    {"web": WEB[4:6], "code": CODE[1:3]},
    {"web": WEB[6:] + WEB[:1], "code": CODE[3:]},
]
BATCHES = [list(itertools.chain(*step.values())) for step in STEPS]


def staged(folder, model, **keys):
    folder.mkdir(exist_ok=True)
    sources = [
        {"path": tiny.write_jsonl(folder / "web.jsonl", WEB), "name": "web", "weight": {1: 1, 3: 0, 5: 1}},
        {"path": tiny.write_jsonl(folder / "code.jsonl", CODE), "name": "code", "weight": {1: 0, 3: 1}},
    ]
    keys = {"data__train": sources, "train__global_batch_size": {1: 2, 4: 4}, "train__steps": 6} | keys
    return Trial(folder, model, **keys)


def output_of(capsys, command, trial, *flags):
    capsys.readouterr()
    assert main([command, *trial.words(*flags), "--json"]) == 0
    printed = capsys.readouterr()
    assert "other rows" not in printed.err
    return [json.loads(line) for line in printed.out.splitlines()]


def assert_data_shows(capsys, trial, step):
    found = [(line["source"], line["input_ids"]) for line in output_of(capsys, "data", trial, f"--step={step}")]
    assert sorted(found) == sorted((name, row["input_ids"]) for name, rows in STEPS[step - 1].items() for row in rows)


def test_a_staged_run_logs_each_sources_loss_and_the_tokens_so_far(tmp_path, model_of):
    trial = staged(tmp_path, model_of("llama")).train()
    model, by_source = oracle.load(trial.model), []

    def batches():
        for step, rows in zip(STEPS, BATCHES, strict=True):
            by_source.append({f"loss/{name}": oracle.evaluate(model, own) for name, own in step.items()})
            yield rows

    figures = oracle.train(model, batches(), [RATE] * 6, eps=EPS)
    assert_like_oracle(trial, model, figures)
    for line, expected in zip(trial.steps(), by_source, strict=True):
        assert {key: line[key] for key in line if key.startswith("loss/")} == pytest.approx(expected, rel=2e-4)
    totals = list(itertools.accumulate(step["tokens"] for step in figures))
    assert [line["total_tokens"] for line in trial.steps()] == totals


@pytest.mark.slow
@pytest.mark.parametrize(
    "starts",
    [[(1, None, 6)], [(2, "ddp", 6)], [(2, "fsdp", 2), (1, None, 4), (2, "zero2", 6)]],
    ids=["one rank", "two ranks", "resumed on other layouts"],
)
def test_stages_with_skipped_steps_and_multi_token_prediction(tmp_path, capsys, starts):
    base, skipped = mtp_oracle.save_base(tmp_path / "base", "deepseek_v3"), [3, 5]  # each begins a stage
    trial = staged(tmp_path, base, objective__mtp_weight=0.3, moe__balance="none", train__skip_steps=skipped)
    for ranks, engine, stop in starts:
        trial.train(ranks, train__stop_at_step=stop, **{"layout__engine": engine} if engine else {})
        assert_data_shows(capsys, trial, 2)
        assert_data_shows(capsys, trial, 5)
    model, batches = mtp_oracle.load(base), [rows for step, rows in enumerate(BATCHES, 1) if step not in skipped]
    figures = oracle.train(model, batches, [RATE] * 4, eps=EPS, row_loss=mtp_oracle.row_loss(0.3))
    assert [line["step"] for line in trial.steps() if line["skipped"]] == skipped
    for line, expected in zip((line for line in trial.steps() if not line["skipped"]), figures, strict=True):
        keys = ("loss", "grad_norm", "tokens")
        assert [line[key] for key in keys] == pytest.approx([expected[key] for key in keys], rel=2e-4)
    assert trial.steps()[-1]["total_tokens"] == sum(step["tokens"] for step in figures)
    torch.testing.assert_close(mtp_oracle.load(trial.out / "final").state_dict(), model.state_dict(), atol=2e-4, rtol=0)


@pytest.mark.slow
def test_a_branch_goes_on_through_the_stages_and_a_plan_counts_them(tmp_path, model_of, capsys):
    run = staged(tmp_path / "run", model_of("llama"), checkpoint__keep_every=2).train()
    branch = staged(tmp_path / "branch", run.model, checkpoint__resume_from=run.out / "checkpoints/step-2")
    assert_data_shows(capsys, branch, 4)
    assert main(["data", *branch.words("--step=2")]) == 2 and "before this branch began" in capsys.readouterr().err
    for trial in (run, branch):
        (plan,) = output_of(capsys, "plan", trial)
        assert (plan["steps"], plan["passes"]) == (6, {"web": pytest.approx(8 / 7), "code": 2})
        assert plan["tokens_by_source"] == {"web": round(103 * 8 / 7), "code": 172}
    assert "train.global_batch_size.4: was 4, is 8" in run.refusal(capsys, train__global_batch_size__4=8)
    assert main(["data", *run.words("--step=2", seed=1)]) == 0
    assert "may have had other rows than these: seed: was 0" in capsys.readouterr().err
    branch.train(train__stop_at_step=3).train()
    for ours, theirs in zip(branch.steps(), run.steps()[2:], strict=True):
        assert (ours["total_tokens"], ours["loss"]) == (theirs["total_tokens"], pytest.approx(theirs["loss"]))
    torch.testing.assert_close(branch.weights(), run.weights())
