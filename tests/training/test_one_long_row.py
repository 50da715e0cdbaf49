"""A row far longer than the rest gets what it needs, and the other micro-batches run as they would without it."""

import json
import re
from collections import Counter
from dataclasses import replace

import pytest
import torch

from benchmarks.shapes import SHAPES
from distrain import load_recipe
from distrain.cli import main
from distrain.commands.plan import machine_for
from distrain.commands.plan.assumptions import assumed_job, expected_kernels
from distrain.engines.layout import LongRows
from distrain.planner import peak_memory
from distrain.planner.auto_layout import choose_layout
from distrain.planner.host_memory import host_memory
from distrain.runtime.gpus import known_gpu
from distrain.runtime.world import join
from distrain.training import setup
from tests.support import oracle, tiny
from tests.support.ranks import Ranks
from tests.support.runs import Trial

slow = pytest.mark.slow
STAGES = (LongRows(20, "selective", None, False), LongRows(40, True, 16, True))


def prepared(words, world):
    return setup.prepare(load_recipe(words[0], words[1:]), world)


def staged(words, world):
    """An engine whose rows of over 20 and over 40 tokens are long ones."""
    job = prepared(words, world)
    plan = setup.plan(job, world)
    module = setup.build(job, replace(plan, layout=replace(plan.layout, long_rows=STAGES)), world)
    return job, module.engine, module.loader


def accumulate(job, engine, loader):
    """A step's gradients. Returns how often the first layer's norm took each number of tokens."""
    seen, rows = Counter(), job.corpus.train
    layer = job.lazy_model.model.model.layers[0]
    layer.input_layernorm.register_forward_pre_hook(lambda _, args: seen.update([args[0].shape[1]]))
    batch = loader.load(rows, rows.pick(0, rows.rows_per_epoch))
    for index, micro_batch in enumerate(loader.micro_batches(batch)):
        engine.accumulate(micro_batch, batch.counts, 1.0, last=index == len(batch.groups) - 1)
    return seen


def plain_gradients(trial):
    model = oracle.load(trial.model)
    (sum(oracle.summed_loss(model, row) for row in trial.rows) / oracle.targets_in(trial.rows)).backward()
    return {name: weight.grad for name, weight in model.named_parameters()}


@pytest.mark.parametrize(
    ("keys", "tolerance"),
    [({}, 1e-5), ({"layout__kernels": "none"}, 1e-5), ({"train__precision": "bf16"}, 0.05)],
    ids=str,
)
def test_only_a_micro_batch_with_a_long_row_is_checkpointed_or_tiled(tmp_path, model_of, keys, tolerance):
    trial = Trial(tmp_path, model_of("llama"), tiny.make_rows((61, 33, 17, 19)), layout__micro_tokens=20, **keys)
    job, engine, loader = staged(trial.words(), join(1))
    tiles = set()
    projection = job.lazy_model.model.model.layers[0].mlp.up_proj
    projection.register_forward_pre_hook(lambda _, args: tiles.add(args[0].shape[1]))
    assert accumulate(job, engine, loader) == {61: 2, 33: 2, 19: 1, 17: 1}
    assert tiles == {15, 16, 33, 19, 17}
    assert engine.objective.language_model.model_forward.casts_once == ("train__precision" in keys)
    for name, expected in plain_gradients(trial).items():
        assert (job.lazy_model.model.get_parameter(name).grad - expected).norm() < tolerance * expected.norm()


def steps_on_each_engine(cases):
    world, found = join(1), []
    for words in cases:
        job, engine, loader = staged(words, world)
        found.append((accumulate(job, engine, loader), engine.update(0.0, 1.0)))
    return found


@slow
def test_ranks_with_different_micro_batches_give_the_plain_gradient_on_every_engine(tmp_path, model_of):
    rows = tiny.make_rows((61, 33, 17, 19))  # the first rank has the first row, and the second the rest
    trial = Trial(tmp_path, model_of("qwen2_moe"), rows, layout__micro_tokens=20, moe__balance="none")
    cases = [trial.words(layout__engine=engine) for engine in ("ddp", "fsdp", "zero1", "zero2", "zero3")]
    first, second = Ranks(2, steps_on_each_engine, [trial.words(layout__expert_parallel=2), *cases]).results(300)
    norm = torch.cat([gradient.flatten() for gradient in plain_gradients(trial).values()]).norm().item()
    assert [grad_norm for _, grad_norm in first + second] == pytest.approx([norm] * 12, rel=1e-4)
    assert [passes for passes, _ in first] == [{61: 2, 2: 2}] * 6
    assert [passes for passes, _ in second] == [{33: 2, 19: 1, 17: 1}] * 6


@pytest.fixture
def with_a_long_row(tmp_path, model_of, monkeypatch):
    """On a machine with a few MiB beside what the libraries are taken to need."""

    def trial(length, spare_mib, **keys):
        monkeypatch.setenv("SLURM_MEM_PER_NODE", str(round((512 + spare_mib) / 0.9)))
        model = model_of("llama", num_hidden_layers=4, max_position_embeddings=1 << 16)
        rows = tiny.make_rows((9, 20, 14, length, 30, 11))
        return Trial(tmp_path, model, rows, data__eval=None, train__global_batch_size=3, train__steps=2, **keys)

    return trial


@slow
def test_a_run_checkpoints_its_long_row_alone_and_plan_says_so(with_a_long_row, capsys):
    trial = with_a_long_row(1500, 9)
    capsys.readouterr()
    assert main(["plan", *trial.words(), "--json"]) == 0
    planned, used = json.loads(capsys.readouterr().out), trial.train().status()["setup"]
    stages = [{"above": 30, "recompute": "selective", "tile_tokens": None, "offload_activations": False}]
    assert planned["long_rows"] == used["long_rows"] == stages and planned["fits"]
    assert planned["layout"]["recompute"] is used["recompute"] is False and used["micro_tokens"] == 1024
    assert "only a micro-batch with a row of over 30 tokens" in " ".join(planned["notes"])
    expected = oracle.train(oracle.load(trial.model), trial.batches(3, 2), [0.01] * 2, eps=1e-4)
    assert [line["grad_norm"] for line in trial.steps()] == pytest.approx([e["grad_norm"] for e in expected], rel=2e-4)


@slow
def test_a_row_that_fits_no_layout_is_refused_with_a_length_that_fits(with_a_long_row, capsys):
    trial = with_a_long_row(5000, 7)
    said = trial.refusal(capsys)
    (length,) = re.findall(r"Set data.max_length=(\d+)", said)
    assert "5,000 tokens" in said and not trial.lines()
    assert main(["plan", *trial.words(), "--json"]) == 0
    planned = json.loads(capsys.readouterr().out)
    assert not planned["fits"] and planned["refusal"] in said and f"data.max_length={length}" in planned["advice"]
    world = join(1)
    assert setup.plan(prepared(trial.words(data__max_length=int(length)), world), world).fits
    assert not setup.plan(prepared(trial.words(data__max_length=5000), world), world).fits  # the user's choice


def test_an_evaluation_row_gets_tiles_of_its_own_or_is_refused(with_a_long_row, capsys):
    trial, world = with_a_long_row(12, 900), join(1)
    keys = {"data__eval": tiny.write_jsonl(trial.folder / "eval.jsonl", tiny.make_rows([20_000]))}
    job = prepared(trial.words(**keys), world)
    plan = setup.plan(job, world)
    engine = setup.build(job, plan, world).engine
    mlp, seen = job.lazy_model.model.model.layers[0].mlp, []
    mlp.up_proj.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[1]))
    engine.run(lambda: mlp(torch.zeros(1, 20_000, 32)))
    assert seen == [10_000, 10_000] and not (plan.layout.tile_tokens or plan.layout.long_rows)
    assert "data.max_length" in with_a_long_row(12, 9).refusal(capsys, **keys)


def test_nothing_is_sized_by_the_models_positions_or_by_one_long_row(tmp_path, model_of):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    tiny.save_model(tmp_path, "phi3", max_position_embeddings=1 << 17, rope_parameters=rope)  # it switches at 4,096
    for lengths in [(9, 20, 14), (9, 20, 14, 5000)]:
        world = join(1)
        job = prepared(Trial(tmp_path / str(lengths), tmp_path, tiny.make_rows(lengths)).words(), world)
        built = setup.build(job, setup.plan(job, world), world)
        engine, loader = built.engine, built.loader
        *_, short = loader.micro_batches(loader.load(job.corpus.train, job.corpus.train.pick(0, len(lengths))))
        assert short.rows == 3 and engine.objective.language_model.model_forward.sequences(short).max_seqlen == 2048


def test_every_window_is_searched_for_the_most_padding(tmp_path):
    rows = [{"text": "a" * 30}] * 5000 + [{"text": "a" * 14}, *[{"text": "b"}] * 8]
    trial = Trial(tmp_path, tiny.save_text_model(tmp_path / "model"), rows, data__max_length=31, data__eval=None)
    job, world = prepared(trial.words(layout__kernels="none"), join(1)), join(1)
    assert setup.plan(job, world).workload.largest_row == 9 * 15


@pytest.mark.gpu
def test_compiled_layers_and_working_weights_serve_the_rows_around_a_long_one(tmp_path, model_of):
    keys = {"layout__micro_tokens": 20, "layout__compile": True, "train__precision": "bf16"}
    trial = Trial(tmp_path, model_of("llama"), tiny.make_rows((17, 61, 19)), **keys)
    job, engine, loader = staged(trial.words(), join(1))
    counts = {"tokens": 97, "targets": oracle.targets_in(trial.rows)}
    for index in range(3):
        with torch.compiler.set_stance("fail_on_recompile" if index == 2 else "default"):
            engine.accumulate(loader.collate([job.corpus.train.row(index)]), counts, 1.0, last=index == 2)
    assert engine.objective.language_model.model_forward.casts_once
    for name, expected in plain_gradients(trial).items():
        assert (job.lazy_model.model.get_parameter(name).grad.cpu() - expected).norm() < 0.05 * expected.norm()


@slow
def test_large_models_keep_their_layout_when_long_rows_join_the_data(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["Qwen3-8B"]))
    recipe = load_recipe({"model": {"path": str(tmp_path), "lora": {}}, "data": {"train": "-"}})
    job = assumed_job(recipe, machine_for(recipe, 1, card=known_gpu("H100")), row_tokens=500)
    short, machine = setup.planning.workload_of(job, expected_kernels(job)), job.machine
    longer = {6000: 1, 30_000: 1, 200_000: 1}
    mixed = replace(short, row_counts=short.row_counts | longer, largest_row=200_000)
    layout = choose_layout(mixed, machine)
    assert replace(layout, long_rows=()) == choose_layout(short, machine) and peak_memory.fits(mixed, layout, machine)
    keys = [(one.recompute, one.offload_activations) for one in map(layout.for_row, longer)]
    assert keys == [(False, False), ("selective", False), (True, True)]
    offloaded = host_memory(mixed, layout, machine).training - host_memory(short, layout, machine).training
    assert offloaded == 36 * 200_000 * 4096 * 2
