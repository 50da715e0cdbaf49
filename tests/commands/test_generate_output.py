"""Where `generate` stops, and how its text is written."""

import io
import json
import sys
from string import ascii_letters

import pytest
from transformers import AutoTokenizer

from distrain.cli import main
from tests.support import oracle, tiny
from tests.support.published import edit_json
from tests.support.runs import Trial

PROMPTS = ["one", "two", "six"]


def stock_answers(folder, **options):
    model, tokenizer = oracle.load(folder), AutoTokenizer.from_pretrained(folder)
    inputs = [tokenizer(prompt, return_tensors="pt") for prompt in PROMPTS]
    return [tokenizer.decode(model.generate(**ids, max_new_tokens=12, **options)[0, 3:]) for ids in inputs]


@pytest.mark.slow
def test_stop_strings_end_each_answer_as_in_transformers(tmp_path, capsys):
    base = tiny.save_text_model(tmp_path / "base")
    others = [id_ for token, id_ in AutoTokenizer.from_pretrained(base).vocab.items() if token not in ascii_letters]
    edit_json(base / "generation_config.json", suppress_tokens=others, _from_model_config=False)
    whole = stock_answers(base)
    stop = whole[0][2:4]
    edit_json(base / "generation_config.json", stop_strings=[stop], pad_token_id=0)
    expected = stock_answers(base, tokenizer=AutoTokenizer.from_pretrained(base))
    assert expected != whole and len(set(map(len, expected))) > 1
    edit_json(base / "generation_config.json", return_dict_in_generate=True)
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    capsys.readouterr()
    assert main(["generate", str(base), "--prompts", str(tmp_path / "prompts.txt"), "--max-new-tokens", "12"]) == 0
    assert [json.loads(line)["generated"] for line in capsys.readouterr().out.split("\n")[:-1]] == expected
    trial = Trial(tmp_path, base, [{"text": "abc"}], train__steps=1, log__samples=PROMPTS, log__sample_tokens=12)
    samples = (trial.train(optim__lr=0).out / "samples.jsonl").read_text().splitlines()
    assert [json.loads(line)["generated"] for line in samples] == expected


def test_text_stays_text_under_an_ascii_locale(tmp_path, monkeypatch):
    base = tiny.save_text_model(tmp_path / "base")
    (tmp_path / "prompts.txt").write_bytes("café 你好\n".encode())
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii", write_through=True))
    words = ["generate", str(base), "--max-new-tokens", "2"]
    assert main([*words, "--prompts", str(tmp_path / "prompts.txt")]) == 0
    assert main([*words, "café 你好".encode().decode("ascii", "surrogateescape")]) == 0
    line, alone = written.getvalue().decode().split("\n", 1)
    assert json.loads(line) == {"prompt": "café 你好", "generated": alone[:-1]}
