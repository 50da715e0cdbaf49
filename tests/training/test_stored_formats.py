"""What an earlier release stored still opens. The folders under tests/stored are never made again.

Commit fb10dbb wrote those named format-1*, in a folder /example, so their base models have also moved since.
Commit a38de9d wrote format-1-second-release, whose runs lie beside the recipe files that they were started with.
`unbroken.json` has what the same recipes gave there without a stop. The rows are model-written.
"""

import json
import math
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

from distrain.checkpoint.format import Checkpoint
from distrain.cli import main
from distrain.runtime import hardware
from tests.support import four_bit, oracle

STORED = Path(__file__).parents[1] / "stored"
SECOND_RELEASE = "format-1-second-release"
RUNS = ["format-1", *(f"format-1-{kind}" for kind in ("lora", "qlora", "int8", "fsdp", "zero3", "frozen"))]


@pytest.fixture
def enter(tmp_path, monkeypatch):
    # The stored figures are from a CPU on which `auto` is fp32.
    monkeypatch.setattr(hardware, "choose_precision", lambda wanted, _: wanted.replace("auto", "fp32"))
    return lambda name: monkeypatch.chdir(shutil.copytree(STORED / name, tmp_path / "copy"))


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def evaluation(capsys, *words):
    capsys.readouterr()
    assert main(["eval", *words, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def assert_has_the_runs_loss(model, run="run"):
    rows = [{"labels": row["input_ids"], **row} for row in lines_of("rows.jsonl")]
    assert oracle.evaluate(model, rows) == pytest.approx(lines_of(f"{run}/metrics.jsonl")[-1]["eval_loss"], rel=1e-4)


def last_losses_of_the_qlora_run():
    """Its stored losses came from a kernel that misread the 4-bit scales. These are plain PyTorch's, from step 2 on."""
    saved, base = load_file("run/checkpoints/step-2/shard-00000.safetensors"), oracle.load("base")
    layers = {name: layer for name, layer in base.named_modules() if name.endswith("_proj")}
    for layer in layers.values():
        layer.weight.data = four_bit.dequantized(layer.weight, "nf4")
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, lora_alpha=32, target_modules=list(layers)))
    trained = {name.replace(".default", ""): p for name, p in model.named_parameters() if p.requires_grad}
    optimizer = torch.optim.AdamW(trained.values(), betas=(0.9, 0.95), eps=1e-4, weight_decay=0)
    for name, p in trained.items():
        p.data = saved[f"weights/{name}"].view_as(p)
        moments = {state: saved[f"optimizer/{state}/{name}"].view_as(p) for state in ("exp_avg", "exp_avg_sq")}
        optimizer.state[p] = moments | {"step": torch.tensor(2.0)}
    rows, losses = [{"labels": row["input_ids"], **row} for row in lines_of("rows.jsonl")], []
    for done, places in ((2, (0, 5, 4)), (3, (3, 1, 2))):  # the rows of its second epoch
        batch = [rows[place] for place in places]
        loss = sum(oracle.summed_loss(model, row) for row in batch) / oracle.targets_in(batch)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
        optimizer.param_groups[0]["lr"] = 0.01 * (1 + math.cos(math.pi * done / 4)) / 2
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_resumes_evaluates_and_exports(enter, name, capsys):
    enter(name)
    expected = json.loads(Path("unbroken_losses.json").read_text())
    if name == "format-1-qlora":
        expected[2:] = last_losses_of_the_qlora_run()
    assert evaluation(capsys, "run", "layout.engine=auto", "data.eval=rows.jsonl")["eval_loss"] > 0
    assert main(["export", "run", "stopped", "--merge"]) == 0
    assert main(["run/recipe.json", "train.stop_at_step=null", "layout.engine=auto"]) == 0
    losses = [line["loss"] for line in lines_of("run/metrics.jsonl") if "loss" in line]
    assert losses == pytest.approx(expected, rel=1e-4)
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


def assert_as_unbroken(name):
    unbroken, lines = json.loads(Path("unbroken.json").read_text())[name], lines_of(f"{name}/metrics.jsonl")
    assert len(lines) == len(unbroken["lines"])
    for line, expected in zip(lines, unbroken["lines"], strict=True):
        assert {key: line[key] for key in expected} == pytest.approx(expected, rel=1e-4)
    best = json.loads(Path(f"{name}/status.json").read_text()).get("best")
    if name == "dpo":  # it was keeping the lowest accuracy, so the best is chosen anew after its stored step 2
        unbroken["best"] = {"step": 3, "value": 1.0}
    assert best == (unbroken["best"] and pytest.approx(unbroken["best"], rel=1e-4))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["best", "branch", "defaults", "dpo", "held_out", "pretraining"])
def test_the_unchanged_recipe_goes_on_as_the_same_run_also_after_a_save_in_format_2(enter, name, capsys):
    enter(SECOND_RELEASE)
    step = json.loads(Path(f"{name}/status.json").read_text())["step"] + 1
    assert main(["export", name, "stopped"]) == 0
    assert evaluation(capsys, name, *(["data.eval=long.jsonl"] if name == "defaults" else []))["eval_loss"] > 0
    assert main([f"{name}.json", f"train.stop_at_step={step}"]) == 0
    assert json.loads(Path(f"{name}/checkpoints/step-{step}/manifest.json").read_text())["format_version"] == 2
    assert main([f"{name}.json"]) == 0
    assert_as_unbroken(name)
    assert main(["export", name, "exported"]) == 0
    assert oracle.load("exported").config.hidden_size == 8
    if name != "defaults":
        best = json.loads(Path(f"{name}/status.json").read_text()).get("best")
        evaluations = {
            line["step"]: line["eval_loss"] for line in lines_of(f"{name}/metrics.jsonl") if "eval_loss" in line
        }
        expected = evaluations[best["step"] if best else max(evaluations)]
        assert evaluation(capsys, name)["eval_loss"] == pytest.approx(expected, rel=1e-4)
    shutil.rmtree(f"{name}/checkpoints")
    assert main([f"{name}.json"]) == 0
    assert "already finished" in capsys.readouterr().out


@pytest.mark.slow
def test_a_finished_stored_run_is_finished_and_evaluates_on_its_held_out_rows(enter, capsys):
    enter(SECOND_RELEASE)
    assert main(["parent.json"]) == 0
    assert "already finished" in capsys.readouterr().out
    expected = lines_of("parent/metrics.jsonl")[-1]["eval_loss"]
    assert evaluation(capsys, "parent")["eval_loss"] == pytest.approx(expected, rel=1e-4)
    assert main(["export", "parent/final", "exported"]) == 0
    [rule] = json.loads(Path("exported/distrain.json").read_text())["data"]["by_position"]
    assert all(path.isalnum() and not Path(path).exists() for path in rule["paths"])  # only hashes are published
    assert main(["parent.json", "--overwrite", "train.stop_at_step=1"]) == 0
    assert json.loads(Path("parent/recipe.json").read_text())["data"]["hold_out"] == "content"


@pytest.mark.parametrize("start", ["checkpoint.resume_from=parent", "model.path=parent"])
def test_a_run_that_starts_from_a_stored_one_holds_out_the_same_rows(enter, start):
    enter(SECOND_RELEASE)
    assert main(["parent.json", "output_dir=later", "train.steps=5", "optim.lr=0", start]) == 0
    later, parent = (lines_of(f"{name}/metrics.jsonl")[-1] for name in ("later", "parent"))
    assert later["eval_tokens"] == parent["eval_tokens"]
    assert later["eval_loss"] == pytest.approx(parent["eval_loss"], rel=1e-4)


@pytest.mark.parametrize("key", ["optim.lr=1e-6", "data.max_length=4096", "moe.balance=none", "data.bad_rows=error"])
def test_a_key_that_is_set_against_an_old_default_is_refused(enter, capsys, key):
    enter(SECOND_RELEASE)
    assert main(["defaults.json", key]) == 2
    assert f"{key.partition('=')[0]}: was" in capsys.readouterr().err


def test_a_checkpoint_without_its_run_folder_still_tells_the_old_defaults(enter):
    enter(SECOND_RELEASE)
    shutil.move("defaults/checkpoints/step-2", "alone")
    keys = Checkpoint(Path("alone")).recipe
    assert (keys["data"]["max_length"], keys["moe"]["balance"]) == (2048, "bias")


def test_a_stored_run_goes_on_with_the_tokenizer_of_its_checkpoint(enter):
    enter(SECOND_RELEASE)
    tokenizer = json.loads(Path("base/tokenizer.json").read_text())
    Path("base/tokenizer.json").write_text(json.dumps(tokenizer | {"normalizer": {"type": "Lowercase"}}))
    assert main(["held_out.json"]) == 0
    assert_as_unbroken("held_out")


@pytest.mark.slow
def test_a_stored_run_goes_on_with_corrected_rows_and_says_so(enter, capsys):
    enter(SECOND_RELEASE)
    assert main(["reread.json", "train.stop_at_step=3"]) == 0
    said = capsys.readouterr().out
    assert "has been corrected since this run started" in said
    assert "mixed: 8 rows" in said  # of 12
    assert "1 record(s) have an empty answer, which is left out" in said
    assert "1 record(s) are left out, as a column puts them in another split" in said
    assert any("left out" in line and "mixed/test.jsonl" in line for line in said.splitlines())
    assert main(["reread.json"]) == 0
    assert main(["export", "reread", "exported"]) == 0
    assert evaluation(capsys, "reread", "data.eval=sums.jsonl")["eval_loss"] > 0


@pytest.mark.parametrize("file", ["mixed/data.jsonl", "mixed/more.jsonl"])
def test_a_stored_run_still_refuses_data_that_has_changed(enter, capsys, file):
    enter(SECOND_RELEASE)
    with Path(file).open("a") as rows:
        rows.write('{"prompt": "2 + 2 =", "completion": " 4"}\n')
    assert main(["reread.json"]) == 2
    assert file in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tower_adapter", "tower_full", "text_class_adapter", "text_class_full"])
def test_a_stored_run_on_a_model_with_towers_evaluates(enter, name, capsys):
    enter("wrappers")
    assert main(["export", name, "merged", "--merge"]) == 0
    rows = [{"labels": row["input_ids"], **row} for row in lines_of("rows.jsonl")]
    expected = oracle.evaluate(oracle.load("merged"), rows)
    assert evaluation(capsys, name, "data.eval=rows.jsonl")["eval_loss"] == pytest.approx(expected, rel=1e-4)
