"""`plan`, `data`, `verify`, `eval`, `plot` and the trackers, on a run with rollouts."""

import json

import pytest
import torch

import distrain
from distrain.cli import main
from distrain.commands.plan.sampling import cache_size
from distrain.commands.plot.curves import read_runs
from distrain.rollouts.check import choose_decoding
from tests.support import oracle, rollouts
from tests.support.rollouts import RolloutTrial

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grpo")
    return RolloutTrial(folder, rollouts.save_model(folder / "model"), data__eval=folder / "rows.jsonl")


def printed(capsys, *words):
    capsys.readouterr()
    assert main([str(word) for word in words]) == 0
    return capsys.readouterr().out


def test_plan_counts_the_samples_their_cache_and_their_time(trial, capsys):
    short, long = (
        json.loads(printed(capsys, "plan", *trial.words("--gpu", "H100", "--json", **keys)))
        for keys in ({"train__precision": "bf16", "rollout__max_new_tokens": tokens} for tokens in (100, 900))
    )
    assert (long["largest_row_tokens"], long["samples_per_rank"]) == (len("a much longer prompt") + 900, 16)
    per_token = 2 * 2 * 2 * 8 * 2  # layers, keys and values, heads, their width, bytes
    assert (long["kv_cache_gib"] - short["kv_cache_gib"]) * 2**30 == pytest.approx(16 * 800 * per_token)
    assert long["sampling_seconds"] == pytest.approx(9 * short["sampling_seconds"], rel=0.01)
    assert long["hours"] * 3600 == pytest.approx(3 * (long["sampling_seconds"] + long["compute_seconds"]), rel=0.01)
    assert "with a KV cache of" in printed(capsys, "plan", *trial.words("--row-tokens", "50"))


@pytest.mark.parametrize("kind", ["gemma3_text", "deepseek_v3", "lfm2"])
def test_a_plans_cache_grows_as_the_samplers_does(model_of, kind):
    model = oracle.load(model_of(kind))
    sizes = cache_size(model.config), choose_decoding(type(model), model.config, torch.device("cpu")).cache
    planned, measured = (size.bytes_of_row(200, 2) - size.bytes_of_row(3, 2) for size in sizes)
    assert planned == measured


def test_data_shows_each_prompt_with_its_columns(trial, capsys):
    assert "a much longer prompt" in (shown := printed(capsys, "data", *trial.words())) and "kind: ties" in shown
    line = json.loads(printed(capsys, "data", *trial.words("--json", "--step", "1")).splitlines()[0])
    assert line["columns"]["kind"] == "plain" and line["labels"] == [-100]


def test_verify(trial, capsys):
    report = printed(capsys, "verify", *trial.words())
    assert report.count(": holds") == 8 and "The sampler's log-probabilities" in report


def test_eval_plot_and_wandb(trial, tmp_path):
    from distrain.commands.plot.picture import draw

    offline = {"WANDB_MODE": "offline", "WANDB_X_DISABLE_STATS": "true", "WANDB_CONFIG_DIR": str(tmp_path)}
    (line,) = trial.train(env=offline).evaluations()
    assert {"step": 3} | distrain.evaluate(trial.out) == pytest.approx(line) and "eval_loss" not in line
    panel = draw(read_runs([trial.out])).axes[0]
    assert (panel.get_title("left") or panel.get_title()).startswith("Reward")
    assert list(panel.lines[0].get_ydata()) == [line["reward"] for line in trial.steps()]
    tables = [
        json.loads(file.read_text()) for file in trial.out.glob("wandb/offline-run-*/files/media/table/rollouts*")
    ]
    last = next(table for table in tables if table["data"][0][0] == 3)
    rewards = [row[last["columns"].index("reward")] for row in last["data"]]
    assert rewards == [reward for group in trial.rollouts()[-4:] for reward in group["rewards"]]
