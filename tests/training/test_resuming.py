"""A run that is stopped and resumed, on any layout, is the same run."""

import json
import math
import shutil

import pytest
import torch

from distrain.cli import main
from tests.support import oracle, tiny
from tests.support.runs import RATE, Trial, assert_same_run

slow = pytest.mark.slow
ENGINES = ["ddp", "fsdp", "zero1", "zero2", "zero3"]
KEYS = {
    **{"train__steps": 5, "train__global_batch_size": 4, "train__eval_every": 2, "data__shuffle": True},
    **{"optim__schedule": "cosine", "optim__warmup_steps": 2, "optim__weight_decay": 0.1, "layout__micro_tokens": 64},
}
WITH_BIASES = KEYS | {"moe__balance": "bias"}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, model_of):
    return Trial(tmp_path_factory.mktemp("unbroken"), model_of("deepseek_v3"), **WITH_BIASES).train()


def test_through_one_process_bit_for_bit(tmp_path, unbroken):
    trial = Trial(tmp_path, unbroken.model, **WITH_BIASES).train(train__stop_at_step=3)
    assert (trial.status()["status"], trial.status()["step"]) == ("stopped", 3)
    assert not (trial.out / "final").exists()
    run_id = trial.status()["run_id"]
    assert_same_run(trial.train(), unbroken, exactly=not torch.cuda.is_available())
    assert (trial.status()["status"], trial.status()["run_id"]) == ("finished", run_id)


@slow
@pytest.mark.parametrize(
    "legs",
    [
        [(2, "ddp"), (3, "ddp")],
        [(2, "zero3"), (1, "ddp"), (3, "fsdp"), (2, "zero2")],
        [(2, "fsdp"), (3, "zero3"), (3, "zero1"), (1, "zero3"), (1, "fsdp")],
        [(2, "experts"), (1, "ddp"), (4, "experts"), (3, "zero2"), (1, "zero1")],
    ],
    ids=lambda legs: "-".join(f"{engine}x{ranks}" for ranks, engine in legs),
)
def test_across_engines_and_rank_counts(tmp_path, unbroken, legs):
    trial = Trial(tmp_path, unbroken.model, **WITH_BIASES)
    for leg, (ranks, engine) in enumerate(legs, 1):
        layout = {"layout__expert_parallel": 2} if engine == "experts" else {"layout__engine": engine}
        trial.train(ranks, train__stop_at_step=leg if leg < len(legs) else None, **layout)
    assert_same_run(trial, unbroken, exactly=False)
    warm_up, fall = [RATE / 2, RATE], [RATE * (1 + math.cos(math.pi * step / 3)) / 2 for step in range(3)]
    assert [line["lr"] for line in trial.steps()] == pytest.approx(warm_up + fall)


@slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="flash attention's backward adds in no fixed order")
@pytest.mark.parametrize("engine", ENGINES)
def test_same_layout_is_bit_exact_in_bf16_with_dropout(tmp_path, model_of, engine):
    keys = KEYS | {"layout__engine": engine, "train__precision": "bf16", "train__steps": 3, "optim__lr": 1e-5}
    keys |= {"model__config_overrides": {"attention_dropout": 0.2}, "checkpoint__every": 1}
    ranks = 3 if engine == "ddp" else 2  # from 3 on, the order of a reduction depends on DDP's buckets
    whole = Trial(tmp_path / "whole", model_of("qwen3_moe"), **keys).train(ranks)
    resumed = Trial(tmp_path / "whole", model_of("qwen3_moe"), **keys)
    resumed.out = shutil.copytree(whole.out, tmp_path / "resumed", ignore=shutil.ignore_patterns("final", "step-[23]"))
    assert_same_run(resumed.train(ranks, output_dir=resumed.out), whole, exactly=True)

    # Steps of 1e-5 are far below bf16's precision. They land all the same, from masters that were never rounded.
    start = oracle.load(whole.model).state_dict()
    for name, value in start.items():
        master = resumed.saved_state()[f"weights/{name}"]
        assert master.dtype == torch.float32
        assert 0 < (master - value).abs().max() < 4e-5, name


@pytest.mark.parametrize("name", ["adamw_8bit", "paged_adamw_32bit", "muon", "sgd"])
@slow
def test_each_optimizer_learns_and_resumes(tmp_path, model_of, name):
    model, keys = model_of("qwen3_moe", hidden_size=64), {"optim__name": name}  # wide enough for 8-bit state
    whole = Trial(tmp_path / "whole", model, **keys).train()
    resumed = Trial(tmp_path / "resumed", model, **keys).train(train__stop_at_step=1).train()
    assert_same_run(resumed, whole, exactly=not torch.cuda.is_available())
    assert whole.steps()[-1]["loss"] < whole.steps()[0]["loss"]
    assert any(state.dtype == torch.uint8 for state in whole.saved_state().values()) == (name == "adamw_8bit")


@slow
def test_muon_is_the_same_when_sharded(tmp_path, model_of):
    whole = Trial(tmp_path / "whole", model_of("qwen2_moe"), optim__name="muon").train()
    sharded = Trial(tmp_path / "sharded", model_of("qwen2_moe"), optim__name="muon")
    sharded.train(3, layout__engine="fsdp", train__stop_at_step=2).train(2, layout__expert_parallel=2)
    assert_same_run(sharded, whole, exactly=False)


@slow
@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
def test_initial_weights_do_not_depend_on_the_layout(tmp_path, engine):
    keys = {"model__config": tiny.config_keys("qwen2_moe", vocab_size=320), "train__steps": 1}
    keys["model__tokenizer"] = tiny.save_tokenizer(tmp_path / "tokenizer")
    alone = Trial(tmp_path / "alone", "unused", **keys).train()
    assert_same_run(Trial(tmp_path / "sharded", "unused", **keys).train(2, layout__engine=engine), alone, exactly=False)
    assert Trial(tmp_path / "other", "unused", **keys).train(seed=1).steps()[0]["loss"] != alone.steps()[0]["loss"]


def test_which_checkpoints_are_kept(tmp_path, model_of):
    trial = Trial(tmp_path, model_of("llama"), train__steps=8, checkpoint__every=1)
    assert trial.train().checkpoints() == [6, 7, 8]
    assert trial.train(1, "--overwrite", checkpoint__keep=1, checkpoint__keep_every=3).checkpoints() == [3, 6, 8]
    by_clock = {"checkpoint__every": None, "checkpoint__every_minutes": 1e-9}
    assert trial.train(1, "--overwrite", **by_clock).checkpoints() == [6, 7, 8]


def test_epochs_keep_the_last_short_batch_and_save_at_their_ends(tmp_path, model_of):
    trial = Trial(tmp_path, model_of("llama"), tiny.make_rows([10] * 7), train__global_batch_size=3)
    trial.train(train__epochs=2.5, checkpoint__every_epoch=True)
    assert [line["tokens"] for line in trial.steps()] == [30] * 6
    assert trial.checkpoints() == [3, 5, 6]
    assert [line["tokens"] for line in trial.train(1, "--overwrite", train__epochs=1).steps()] == [30, 30, 10]
    assert len(trial.train(1, "--overwrite", train__tokens=100).steps()) == 4


def test_a_finished_run_says_so_and_can_be_run_from_its_own_recipe(unbroken, capsys):
    before = (unbroken.out / "metrics.jsonl").read_bytes()
    assert main([str(unbroken.out / "recipe.json")]) == 0
    assert "already finished" in capsys.readouterr().out
    assert (unbroken.out / "metrics.jsonl").read_bytes() == before


def test_a_changed_recipe_or_file_is_refused_with_what_changed(tmp_path, model_of, capsys):
    trial = Trial(tmp_path, model_of("llama")).train(train__stop_at_step=1)
    error = trial.refusal(capsys, optim__lr=0.5, seed=3, log__every=1)
    assert "optim.lr: was 0.01, is 0.5" in error and "seed" in error and "resume_from" in error
    assert "log.every" not in error
    tiny.write_jsonl(trial.data, tiny.make_rows(seed=1))
    assert "rows.jsonl: its content has changed" in trial.refusal(capsys)
    assert (trial.status()["status"], trial.checkpoints()) == ("stopped", [1])


def test_resume_from_branches_with_another_schedule(tmp_path, model_of, capsys):
    trunk = Trial(tmp_path / "trunk", model_of("llama"), train__steps=4, checkpoint__every=2).train()
    branch = Trial(tmp_path / "branch", model_of("llama"), checkpoint__resume_from=trunk.out / "checkpoints/step-2")
    assert "optim.name" in branch.refusal(capsys, optim__name="sgd")
    assert "longer" in branch.refusal(capsys, train__steps=2)
    branch.keys |= {"train__steps": 6, "optim__schedule": "wsd", "optim__decay_steps": 2}
    branch.train(train__stop_at_step=4)
    torch.testing.assert_close(branch.saved_state(4), trunk.saved_state(4), atol=1e-6, rtol=0)
    assert [(line["step"], line["lr"]) for line in branch.train().steps()] == [
        (3, RATE),
        (4, RATE),
        (5, RATE),
        (6, RATE / 2),
    ]


def test_overwrite_removes_only_what_a_run_wrote_and_only_for_good_input(tmp_path, model_of, capsys):
    trial = Trial(tmp_path, model_of("llama")).train()
    own = [trial.out / "notes.txt", trial.out / "checkpoints" / "best.txt"]
    for path in own:
        path.write_text("mine")
    trial.refusal(capsys, "--overwrite", data__train="missing.jsonl")
    assert "would remove" in trial.refusal(capsys, "--overwrite", model__path=trial.out)
    assert trial.checkpoints() == [3] and (trial.out / "final").is_dir()
    trial.train(1, "--overwrite", train__steps=2)
    assert (trial.checkpoints(), len(trial.steps())) == ([2], 2)
    assert [path.read_text() for path in own] == ["mine", "mine"]


def test_a_folder_of_another_trainer_is_left_alone(tmp_path, model_of, capsys):
    trial = Trial(tmp_path, model_of("llama"))
    (trial.out / "final").mkdir(parents=True)
    assert "no distrain run wrote" in trial.refusal(capsys, "--overwrite")
    assert (trial.out / "final").is_dir()


@pytest.mark.parametrize("damage", ["truncated", "one bit", "missing shard", "missing manifest", "edited manifest"])
@slow
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(tmp_path, unbroken, damage, capsys):
    trial = Trial(tmp_path, unbroken.model, **WITH_BIASES).train(train__stop_at_step=3, checkpoint__every=1)
    newest = trial.out / "checkpoints" / "step-3"
    shard, manifest = newest / "shard-00000.safetensors", newest / "manifest.json"
    content = shard.read_bytes()
    {
        "truncated": lambda: shard.write_bytes(content[:-100]),
        "one bit": lambda: shard.write_bytes(content[:-1] + bytes([content[-1] ^ 1])),
        "missing shard": shard.unlink,
        "missing manifest": manifest.unlink,
        "edited manifest": lambda: manifest.write_text(manifest.read_text().replace('"cursor": 12', '"cursor": 13')),
    }[damage]()
    capsys.readouterr()
    assert_same_run(trial.train(), unbroken, exactly=not torch.cuda.is_available())
    assert f"{newest} is damaged" in capsys.readouterr().out


def test_tuning_does_not_start_from_a_damaged_checkpoint(tmp_path, unbroken, capsys):
    checkpoint = shutil.copytree(unbroken.out / "checkpoints" / "step-5", tmp_path / "step-5")
    (shard,) = checkpoint.glob("*.safetensors")
    shard.write_bytes(shard.read_bytes()[:-1] + b"!")
    assert f"{checkpoint} is damaged" in Trial(tmp_path / "tuned", checkpoint).refusal(capsys)


def test_with_no_whole_checkpoint_or_a_newer_format_nothing_starts_over(tmp_path, model_of, capsys):
    trial = Trial(tmp_path, model_of("llama")).train(train__stop_at_step=1)
    manifest = trial.out / "checkpoints" / "step-1" / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    assert "Upgrade" in trial.refusal(capsys)
    manifest.unlink()
    assert "No whole one is left" in trial.refusal(capsys)
