"""What an earlier release stored still opens. The folders under tests/stored are never made again.

Commit fb10dbb wrote those named format-1*, in a folder /example, so their base models have also moved since.
"""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

from distrain.cli import main
from tests.support import oracle

STORED = Path(__file__).parents[1] / "stored"
RUNS = ["format-1", *(f"format-1-{kind}" for kind in ("lora", "qlora", "int8", "fsdp", "zero3", "frozen"))]


@pytest.fixture
def enter(tmp_path, monkeypatch):
    return lambda name: monkeypatch.chdir(shutil.copytree(STORED / name, tmp_path / "copy"))


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def assert_has_the_runs_loss(model, run="run"):
    rows = [{"labels": row["input_ids"], **row} for row in lines_of("rows.jsonl")]
    assert oracle.evaluate(model, rows) == pytest.approx(lines_of(f"{run}/metrics.jsonl")[-1]["eval_loss"], rel=1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_resumes_and_exports(enter, name):
    enter(name)
    assert main(["export", "run", "stopped", "--merge"]) == 0
    assert main(["run/recipe.json", "train.stop_at_step=null", "layout.engine=auto"]) == 0
    losses = [line["loss"] for line in lines_of("run/metrics.jsonl") if "loss" in line]
    assert losses == pytest.approx(json.loads(Path("unbroken_losses.json").read_text()), rel=1e-4)
    assert json.loads(Path("run/recipe.json").read_text())["train"]["stop_at_step"] is None  # it is the run's own
    assert main(["export", "run", "merged", "--merge"]) == 0
    if name == "format-1":
        assert oracle.load("run/final").config.model_type == "qwen3_moe"
    else:
        assert_has_the_runs_loss(oracle.load("merged"))
    if name == "format-1-lora":
        assert_has_the_runs_loss(peft.AutoPeftModelForCausalLM.from_pretrained(str(Path("run/final").resolve())))


@pytest.mark.parametrize("name", ["format-1-lora", "format-1-fsdp"])
def test_a_stored_run_is_recognised_by_overwrite_and_after_a_move(enter, name):
    enter(name)
    shutil.move("base", "moved")
    shutil.move("rows.jsonl", "moved.jsonl")
    words = ["run/recipe.json", "layout.engine=auto", "model.path=moved", "data.train=moved.jsonl"]
    assert main([*words, "data.eval=moved.jsonl", "train.stop_at_step=3"]) == 0
    assert main(["run/recipe.json", "train.stop_at_step=1", "--overwrite"]) == 0
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-1"]


def assert_frozen_as_in_the_base(folder, base="base"):
    found, expected = (load_file(f"{name}/model.safetensors") for name in (folder, base))
    for name in ("model.embed_tokens.weight", "model.layers.0.mlp.up_proj.weight"):
        assert torch.equal(found[name], expected[name])


def test_a_checkpoint_that_lacks_its_frozen_weights_is_repaired(enter, capsys):
    enter("format-1-frozen")
    with pytest.raises(AssertionError):
        assert_frozen_as_in_the_base("finished/final")
    assert main(["finished/recipe.json"]) == 0
    assert "random values in place of the frozen weights" in capsys.readouterr().out
    assert_frozen_as_in_the_base("finished/final")
    assert_has_the_runs_loss(oracle.load("finished/final"), "finished")

    stock = ["run/recipe.json", "model.model_class=null", "model.path=run/checkpoints/step-2", "output_dir=tuned"]
    assert main([*stock, "optim.lr=0", "train.stop_at_step=null"]) == 0
    assert_frozen_as_in_the_base("tuned/final")

    Path("models").mkdir()
    shutil.move("base", "models/moved")
    Path("base").mkdir()
    assert main(["export", "run", "exported"]) == 2
    assert "--base" in capsys.readouterr().err
    assert main(["export", "run", "exported", "--base", "models/moved"]) == 0
    assert_frozen_as_in_the_base("exported", "models/moved")
