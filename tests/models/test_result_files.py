"""What goes into a result besides the weights, and what becomes of an export that is cut short."""

import json
import os
import shutil
from pathlib import Path

import pytest
import yaml

from distrain.cli import main
from distrain.runtime.files import files_in
from tests.support import tiny
from tests.support.published import edit_json
from tests.support.runs import Trial

slow = pytest.mark.slow


def test_only_what_belongs_to_a_model_is_carried(tmp_path, capsys):
    base = tiny.save_text_model(tmp_path / "base")
    private = ["hf_token.txt", "customers.csv", "prod.env", "train.py", "credentials.json", "notes.md", "id_rsa"]
    private += ["tokenizer_corpus.txt", "vocab.csv", "churn.model", "license_key.txt", "deploy_config.json"]
    own = {"LICENSE": "", "USE_POLICY.md": "", "USAGE_POLICY": "", "NOTICE.txt": "", "pieces.txt": ""}
    own |= {"processor_config.json": '{"use_auth_token": "SESAME"}'}
    own |= {"own.py": "from .helper import FILE\n", "helper.py": "FILE = 'pieces.txt'\n"}
    for name, text in (dict.fromkeys(private, "SESAME") | own).items():
        (base / name).write_text(text)
    edit_json(base / "config.json", auto_map={"AutoModel": "own.Own"})
    edit_json(base / "tokenizer_config.json", token="SESAME")
    trial = Trial(tmp_path, base, train__steps=1).train()
    assert "churn.model, credentials.json" in capsys.readouterr().out
    assert set(own) <= set(files_in(trial.out / "final"))
    assert not [name for name in files_in(trial.out) if b"SESAME" in (trial.out / name).read_bytes()]


@slow
@pytest.mark.parametrize("key", ["model__path", "model__adapter", "checkpoint__resume_from"])
def test_the_card_has_every_stage(tmp_path, model_of, key):
    base = shutil.copytree(model_of("llama"), tmp_path / "first-base")
    (base / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    lora, before = {"rank": 2} if key == "model__adapter" else None, {}
    for stage, name in enumerate(["one", "two", "three"], 1):
        rows = tiny.make_rows([5 + stage], seed=stage)
        data, out = tiny.write_jsonl(tmp_path / f"{name}.jsonl", rows), tmp_path / f"run-{name}"
        steps = 2 * stage if key == "checkpoint__resume_from" else 2
        keys = {"output_dir": out, "data__train": data, "data__eval": None, "train__steps": steps, "model__lora": lora}
        trial = Trial(tmp_path / name, base, rows, **keys | before)
        if stage == 2:
            trial.train(train__stop_at_step=steps - 1)
        trial.train()
        before = {key: out}
    card = (out / "final" / "README.md").read_text()
    assert "on `three.jsonl`. The first stage began from `first-base`." in card
    assert "| `run-one` | `one.jsonl` | `lm` | 2 | 12 |\n| `run-two` | `two.jsonl` | `lm` | 2 | 14 |" in card
    assert "| `steps` | 2 |\n| `tokens` | 16 |" in card
    assert yaml.safe_load(card.split("---")[1])["license"] == "apache-2.0"
    assert str(tmp_path) not in card


def export_until_killed(words, moves):
    """In a child, which ends as SIGKILL would once it has moved that many files into the folder."""
    if not (child := os.fork()):
        rename, done = Path.rename, []

        def counted(path, target):
            done.extend([target] if Path(target).parent == Path(words[2]) else [])
            return os._exit(9) if len(done) > moves else rename(path, target)

        Path.rename = counted
        os._exit(main(words))
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@slow
def test_a_killed_export_into_an_empty_folder_finishes(tmp_path, model_of):
    out = tmp_path / "out"
    out.mkdir()
    words = ["export", str(model_of("llama")), str(out)]
    assert export_until_killed(words, 2) == 9
    assert len(list(out.glob("[!.]*"))) == 2 and not (out / "config.json").exists()
    (out / "mine.txt").write_text("mine")
    assert main(words) == 2
    (out / "mine.txt").unlink()
    assert export_until_killed(words, 3) == 9
    assert main(words) == 0
    assert {path.name for path in out.iterdir()} == {
        "distrain.json",
        *json.loads((out / "distrain.json").read_text())["files"],
    }


def test_an_export_to_a_url_is_refused(tmp_path, model_of, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["export", str(model_of("llama")), "s3://bucket/out"]) == 2
    assert "s3://bucket/out" in capsys.readouterr().err and not any(tmp_path.iterdir())
