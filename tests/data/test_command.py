"""`distrain data`."""

import json

import pytest

from distrain.cli import main


@pytest.fixture
def command(bench, capsys):
    bench.write("a.jsonl", [{"prompt": f"Q{number}:", "completion": " [red]four"} for number in range(5)])
    model = {"config": {"model_type": "llama"}, "tokenizer": bench.tokenizer_folders["bytes"]}
    bench.write("recipe.json", json.dumps({"model": model, "data": {"train": "a.jsonl", "cache_dir": "cache"}}))

    def run(*words):
        return main(["data", "recipe.json", *words]), *capsys.readouterr()

    return run


def test_json_is_every_row_in_file_order_and_nothing_else(bench, command):
    status, out, err = command("--json")
    stock = bench.stock()
    answer = [*stock.encode(" [red]four"), 2]
    prompts = [stock.encode(f"Q{number}:") for number in range(5)]
    assert [json.loads(line) for line in out.splitlines()] == [
        {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer} for prompt in prompts
    ]
    assert (status, "5 rows" in err) == (0, True)
    training, held = (command("--json", *flag, "data.eval_rows=2")[1].splitlines() for flag in ([], ["--eval"]))
    assert (len(held), sorted(training + held)) == (2, sorted(out.splitlines()))


def test_both_answers_of_a_pair_are_shown(bench, command, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    bench.write("a.jsonl", [{"prompt": "Q", "chosen": "A", "rejected": "B"}])
    _, out, _ = command("objective.name=dpo")
    assert "chosen: 3 tokens, 2 learned\nQ⟦A</s>⟧\n\nrow 1, rejected: 3 tokens, 2 learned\nQ⟦B</s>⟧" in out
    assert json.loads(command("--json", "objective.name=dpo")[1])["rejected_start"] == 3


def test_rows_are_shown_with_the_learned_part_marked(command, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.delenv("NO_COLOR", raising=False)
    _, out, err = command("--rows", "2")
    assert "Q1:⟦ [red]four</s>⟧" in out
    assert "Q2" not in out
    assert "p50" in err
    assert "a.jsonl: learned: completion\na.jsonl: context: prompt\n" in err
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "\x1b[32m [red]four</s>" in command()[1]


def test_a_shard_only_tokenizes(bench, command):
    assert (command("--shard", "1/2")[:2], len(bench.cached())) == ((0, ""), 0)
    assert (command("--shard", "0/2")[:2], len(bench.cached())) == ((0, ""), 1)
    with pytest.raises(SystemExit, match="2"):
        command("--shard", "2/2")


def test_a_mistake_exits_2_with_its_cause(command):
    status, out, err = command("data.train=gone.jsonl")
    assert (status, out) == (2, "")
    assert "There is no file or folder gone.jsonl" in err
