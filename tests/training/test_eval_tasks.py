"""Benchmarks in the loop, against `lm_eval --model hf` on the export."""

import json
import random

import numpy as np
import pytest
import yaml

import distrain
from distrain.cli import main
from tests.support import tiny
from tests.support.runs import Trial

pytestmark = pytest.mark.slow
POSITIONS = 96
MEAN = {"aggregation": "mean", "higher_is_better": True}
FIRST = {"function": "take_first"}
TASKS = {
    "choose": {
        **{"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer", "num_fewshot": 1},
        "metric_list": [
            *({"metric": name} | MEAN for name in ("acc", "acc_norm", "exact_match")),
            {"metric": "brier_score", "aggregation": "brier_score", "higher_is_better": False},
        ],
    },
    "write": {
        **{"output_type": "generate_until", "doc_to_target": "{{choices[answer]}}"},
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 12},
        "metric_list": [{"metric": "exact_match"} | MEAN, {"metric": "chrf"}],
        "filter_list": [
            {"name": "whole", "filter": [FIRST]},
            {"name": "letter", "filter": [{"function": "regex", "regex_pattern": "([a-z])"}, FIRST]},
        ],
    },
    "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "question"},
}


def documents():
    """Some have choices of one token, and the last is longer than the model's positions."""
    draw = random.Random(0)
    questions = [f"{draw.randrange(10**size)} is" for size in (*range(1, 10), 2 * POSITIONS)]
    choices = [["a", "b", "c"], ["cab", "ab", "a bc"]]
    return [{"question": each, "choices": choices[at % 2], "answer": at % 3} for at, each in enumerate(questions)]


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    data = str(tiny.write_jsonl(folder / "documents.jsonl", documents()))
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": data}, "cache_dir": str(folder / "cache")},
    }
    shared |= {"test_split": "test", "doc_to_text": "{{question}}", "target_delimiter": ""}
    for name, keys in TASKS.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | shared | keys))
    return [str(folder / f"{name}.yaml") for name in TASKS]


@pytest.fixture(scope="module")
def trial_of(tmp_path_factory):
    """GPT-2 has dropout, and fails on a position past its last."""
    model = tiny.save_text_model(
        tmp_path_factory.mktemp("model"), "gpt2", max_position_embeddings=POSITIONS, resid_pdrop=0.1
    )
    rows = [
        {"prompt": each["question"], "completion": each["choices"][each["answer"]] + ".b"} for each in documents()[:9]
    ]
    return lambda folder, **keys: Trial(folder, model, rows, train__steps=12, optim__lr=0.03, **keys)


def scores_of_the_harness(folder, tasks, limit=None):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    options = {
        "task_manager": TaskManager(include_defaults=False),
        "limit": limit,
        "bootstrap_iters": 0,
        "device": "cpu",
    }
    results = simple_evaluate("hf", {"pretrained": str(folder)}, tasks, **options)["results"]
    names = {",none": "", ",whole": "", ",letter": "/letter"}
    return {
        f"eval/{task}/{key.removesuffix(ending)}{suffix}": value
        for task, values in results.items()
        for key, value in values.items()
        for ending, suffix in names.items()
        if key.endswith(ending) and "_stderr" not in key
    }


def scores_in(line):
    return {key: value for key, value in line.items() if key.startswith("eval/")}


def test_the_live_sharded_model_scores_as_its_export_does(tmp_path, trial_of, tasks, capsys):
    trial = trial_of(tmp_path, train__eval_tasks=tasks).train(2, layout__engine="fsdp", layout__micro_tokens=128)
    expected = scores_of_the_harness(trial.out / "final", tasks)
    assert 0 < expected["eval/write/chrf"] < 100 and 0 < expected["eval/choose/exact_match"] < 1
    assert scores_in(trial.evaluations()[-1]) == pytest.approx(expected, rel=1e-3)
    assert "warning" not in trial.output.lower() and "it/s" not in trial.output
    capsys.readouterr()
    assert main(["eval", str(trial.out), "--tasks", ",".join(tasks[:2]), "--limit", "3", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found == pytest.approx(scores_of_the_harness(trial.out / "final", tasks[:2], limit=3), rel=1e-3)


def test_tasks_change_nothing_in_the_run_and_can_choose_its_best_step(tmp_path, trial_of, tasks):
    keys = {"train__eval_every": 4, "checkpoint__every": 4}
    plain = trial_of(tmp_path / "plain", **keys).train()
    trial = trial_of(
        tmp_path / "tasks", train__eval_tasks=tasks[0], train__best__metric="eval/choose/brier_score", **keys
    )
    states = random.getstate(), np.random.get_state()[1].tolist()
    trial.train()
    assert (random.getstate(), np.random.get_state()[1].tolist()) == states
    assert [line["loss"] for line in trial.steps()] == [line["loss"] for line in plain.steps()]
    best = min(trial.evaluations(), key=lambda line: line["eval/choose/brier_score"])
    assert trial.status()["best"]["step"] == best["step"]
    assert scores_in(distrain.evaluate(trial.out)) == pytest.approx(scores_in(best), rel=1e-4)
    assert main(["plot", str(trial.out), "-o", str(tmp_path / "plot.png")]) == 0


def test_a_mistake_is_refused_before_the_first_step(tmp_path, trial_of, tasks, capsys):
    trial, broken = trial_of(tmp_path), tmp_path / "broken.yaml"
    broken.write_text(f"include: {tasks[1]}\ngeneration_kwargs: {{max_gen_toks: 500}}")
    broken.write_text(broken.read_text() + "\ntask: long")
    assert "no task file" in trial.refusal(capsys, train__eval_tasks="missing.yaml")
    assert "generates 500 tokens" in trial.refusal(capsys, train__eval_tasks=str(broken))
    assert "eval/choose/acc_norm" in trial.refusal(
        capsys, train__eval_tasks=tasks[0], train__best__metric="eval/choose/f1"
    )
    assert not trial.lines()
