"""What the planner budgets on the device and on the host, and what a run does when the host is short."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.shapes import SHAPES
from benchmarks.simulate import METHODS
from distrain import load_recipe
from distrain.checkpoint import writer
from distrain.cli import main
from distrain.commands.plan import machine_for
from distrain.commands.plan.assumptions import assumed_job, expected_kernels
from distrain.data.packing import balance_across_ranks, pack_sequences
from distrain.engines import memory
from distrain.engines.layout import Layout
from distrain.modules.layers import decoder_layers
from distrain.planner import activations, peak_memory
from distrain.planner.auto_layout import choose_layout
from distrain.planner.host_memory import host_memory
from distrain.runtime import hardware
from distrain.runtime.bundled import bundled
from distrain.runtime.gpus import find_gpu, known_gpu
from distrain.runtime.hardware import GIB
from distrain.runtime.world import join
from distrain.training import setup
from tests.support import tiny
from tests.support.runs import Trial

slow = pytest.mark.slow
QWEN3_8B = 8.19e9


@pytest.fixture
def recipe_file(tmp_path):
    """For a published shape. Neither its weights nor its data exist."""

    def write(shape, **changes):
        (tmp_path / "config.json").write_text(json.dumps(SHAPES[shape] | changes))
        data = {"train": "not-yet.jsonl", "max_length": 2048}
        recipe = {"model": {"path": str(tmp_path)}, "data": data, "train": {"steps": 1000}}
        (tmp_path / "recipe.json").write_text(json.dumps(recipe))
        return tmp_path / "recipe.json"

    return write


@pytest.fixture
def plan(capsys):
    def run(*words):
        capsys.readouterr()
        assert main(["plan", *map(str, words), "--row-tokens", "500", "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def job_on(file, gpu, ranks, *overrides):
    recipe = load_recipe(file, overrides)
    return assumed_job(recipe, machine_for(recipe, ranks, card=known_gpu(gpu)), row_tokens=500)


@pytest.fixture
def always_measured(monkeypatch):
    monkeypatch.setattr(activations, "_NOT_WORTH_MEASURING", 0)


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("llama", {"model__lora": {"dropout": 0.1}, "model__quantize": "nf4"}),
        ("gemma2", {}),
        ("deepseek_v3", {}),
        pytest.param("gpt_oss", {"model__lora": {"experts": True}}, marks=slow),
        pytest.param("qwen3_next", {}, marks=slow),
    ],
    ids=str,
)
@slow
def test_the_measure_is_what_real_tensors_take(tmp_path, model_of, always_measured, kind, keys):
    words = Trial(tmp_path, model_of(kind), tiny.make_rows([128] * 4)).words(**keys)
    world, saved, running = join(1), {}, []
    job = setup.prepare(load_recipe(words[0], words[1:]), world)
    planned = setup.plan(job, world)
    measured = planned.workload.activations.at(512, torch.float32)
    built = setup.build(job, planned, world)
    engine, loader = built.engine, built.loader
    batch = loader.collate([job.corpus.train.row(index) for index in range(4)])

    for layer in decoder_layers(job.lazy_model.model).values():
        layer.register_forward_pre_hook(lambda layer, _: running.append(layer))
        layer.register_forward_hook(lambda *_: running.clear())

    embedding = job.lazy_model.model.get_input_embeddings()  # the measure takes the first layer to be like the rest
    embedding.register_forward_hook(lambda _, __, embedded: embedded.requires_grad_())

    def note(tensor):
        if running:
            saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        engine.objective.language_model.hidden_states(batch)
    for weight in job.lazy_model.model.parameters():
        saved.pop(weight.untyped_storage().data_ptr(), None)
    assert not planned.workload.activations.failure
    real = sum(tensor.untyped_storage().nbytes() for tensor in saved.values())
    assert measured.saved == pytest.approx(real, rel=0.1)


@pytest.mark.parametrize(
    ("kind", "keys"),
    [("llama", {"model__model_class": "tests.support.own_models:PartlyFrozen"}), ("bloom", {})],
    ids=str,
)
def test_a_model_that_cannot_be_measured_trains_and_says_so(
    tmp_path, model_of, always_measured, monkeypatch, kind, keys
):
    monkeypatch.setattr(
        activations._LayerProbe, "_forward_and_backward", lambda _, hidden, *a, **k: hidden.sum().item()
    )
    status = Trial(tmp_path, model_of(kind)).train(train__steps=1, **keys).status()
    assert status["status"] == "finished" and "could not be measured" in " ".join(status["setup"]["notes"])


def test_measuring_changes_no_weight(tmp_path, model_of, monkeypatch):
    keys = {"model__lora": {"dropout": 0.1}}
    unmeasured = Trial(tmp_path / "a", model_of("qwen3_moe")).train(**keys).weights()
    monkeypatch.setattr(activations, "_NOT_WORTH_MEASURING", 0)
    measured = Trial(tmp_path / "b", model_of("qwen3_moe")).train(**keys).weights()
    torch.testing.assert_close(measured, unmeasured, atol=0, rtol=0)


@slow
def test_a_large_model_is_planned_on_the_path_that_it_will_take(recipe_file, plan):
    words = [recipe_file("Gemma-2-9B"), "model.lora={}", "layout.recompute=false", "--gpu", "H100"]
    found, packed = plan(words[0], "layout.kernels.batches=false", *words[1:]), plan(*words)
    assert packed["kernels"]["batches"] == "flat"
    assert packed["largest_micro_batch_tokens"] > found["largest_micro_batch_tokens"]
    scores = 42 * 16 * 2048 * found["largest_micro_batch_tokens"] * (4 + 2 + 2) / GIB  # softmax, its cast and the tanh
    assert found["kernels"]["batches"] == "padded" and found["memory_by_part_gib"]["activations"] > scores


@slow
@pytest.mark.parametrize("ranks", [1, 4])
def test_no_micro_batch_exceeds_what_was_budgeted(recipe_file, ranks):
    job = job_on(recipe_file("Qwen3-8B"), "H100", ranks, *METHODS["QLoRA"], "train.global_batch_size=8")
    planned = setup.plan_with(job, expected_kernels(job))
    steps = np.random.default_rng(0).lognormal(6, 1.2, (600, 8)).clip(2, 2048).astype(int)
    shares = [lengths[rows] for lengths in steps for rows in balance_across_ranks(lengths, ranks, 1e-4)]
    largest = max(own[group].sum() for own in shares for group in pack_sequences(own, planned.layout.micro_tokens))
    assert planned.fits and largest <= planned.workload.largest_micro_batch(planned.layout) <= 1.2 * largest


@slow
def test_auto_adds_what_a_longer_row_needs_the_cheapest_first(recipe_file):
    job = job_on(recipe_file("Qwen3-8B"), "H100", 8, "model.lora={}", "train.global_batch_size=8")
    work, taken = setup.planning.workload_of(job, expected_kernels(job)), []
    keys = ("recompute", "tile_tokens", "offload_activations", "context_parallel")

    def chosen(row, **machine):
        longer, on = replace(work, largest_row=row, row_counts={row: 1}), replace(job.machine, **machine)
        layout = choose_layout(longer, on)
        assert peak_memory.fits(longer, layout, on)
        return layout, host_memory(longer, layout, on)

    for row in (4096, 65536, 163840, 262144, 1 << 20):
        taken.append([key for key in keys if getattr(chosen(row)[0], key)])
    assert taken[:3] == [[], ["recompute"], ["recompute", "tile_tokens"]]
    assert "offload_activations" in taken[3] and ["context_parallel" in some for some in taken[3:]] == [False, True]
    assert chosen(262144)[1].training - chosen(4096)[1].training == 8 * 36 * 262144 * 4096 * 2
    on_a_small_host = chosen(262144, host_memory=256 * GIB)[0]
    assert on_a_small_host.context_parallel and not on_a_small_host.offload_activations


def test_the_padding_between_a_windows_documents_is_budgeted(tmp_path):
    rows = [{"text": "a" * 100}, *[{"text": "b"}] * 50]
    trial = Trial(tmp_path, tiny.save_text_model(tmp_path / "model", "gemma2"), rows, data__max_length=200)
    words, world = trial.words(layout__micro_tokens=200, layout__kernels={"batches": False}), join(1)
    job = setup.prepare(load_recipe(words[0], words[1:]), world)
    planned = setup.plan(job, world)
    padded = setup.build(job, planned, world).loader.collate([job.corpus.train.row(0)]).input_ids_BL.numel()
    assert planned.workload.largest_micro_batch(planned.layout) == padded > 3000


@slow
@pytest.mark.parametrize(("gpu", "engine"), [("H100", "zero2"), ("A100-40", "zero3")])
def test_offload_counts_the_gradients_that_zero2_keeps_on_the_gpu(recipe_file, plan, gpu, engine):
    found = plan(recipe_file("Qwen3-8B"), "layout.offload=optimizer", "--gpu", gpu)
    assert (found["layout"]["engine"], found["fits"]) == (engine, True)
    assert (found["memory_by_part_gib"]["gradients"] >= 4 * QWEN3_8B / GIB) == (engine == "zero2")
    assert found["host_memory_gib"] > (16 + 12) * QWEN3_8B / GIB


@slow
def test_quantization_scales_stay_whole_under_fsdp(recipe_file):
    stats = job_on(recipe_file("Qwen3-8B", num_hidden_layers=4), "H100", 1, "model.quantize=nf4").stats
    whole = memory.state_memory(Layout("fsdp"), stats, "sgd", "bf16", "cuda", ranks=1 << 20).weights
    gathered = stats.outside_layers.stored_bytes(2, 2) + 2 * stats.largest_layer.stored_bytes(2, 2)
    assert whole - gathered == pytest.approx(stats.all.quantized / 64, rel=0.05)  # a byte for each block of 64


@slow
def test_the_qlora_recipe_shards_a_model_that_needs_it(tmp_path, model_of):
    qlora = bundled("recipes") / "qlora_chat.py"
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["Llama-70B"] | {"num_hidden_layers": 40}))
    job = job_on(qlora, "4090", 8, f"model.path={tmp_path}", "data.chat_template=null")
    planned = setup.plan_with(job, expected_kernels(job))
    assert (planned.layout.engine, planned.fits) == ("fsdp", True)

    keys = {"model__quantize": "nf4", "model__lora": {"rank": 1}, "optim__name": job.recipe.optim.name}
    alone = Trial(tmp_path / "alone", model_of("llama"), **keys).train()
    sharded = Trial(tmp_path / "sharded", model_of("llama"), **keys)
    sharded.train(2, layout__engine="fsdp", train__stop_at_step=2).train()  # with a rank of 1, some shards are empty
    torch.testing.assert_close(sharded.weights(), alone.weights(), atol=1e-4, rtol=1e-3)


@slow
def test_hours_follow_from_the_stated_mfu_and_the_host_holds_a_checkpoint(recipe_file, plan):
    words = [recipe_file("Qwen3-8B"), "--gpu", "h100", "--ranks", 8]
    found = plan(*words)
    flops = 6 * (QWEN3_8B - 151936 * 4096) * 1000 * 32 * 500
    assert found["hours"] == pytest.approx(flops / (8 * 989e12 * found["mfu"]) / 3600, rel=0.03)
    assert found["host_memory_gib"] > found["checkpoint_gib"] == pytest.approx(12 * QWEN3_8B / GIB, rel=0.01)
    short = plan(*words, "--host-memory", 100)
    assert short["fits"] and short["host_memory_gib"] < 90 and "streamed" in short["notes"][0]
    assert not plan(*words, "--host-memory", 16)["fits"]


@slow
def test_each_piece_of_advice_makes_the_run_fit(recipe_file, plan):
    words = [recipe_file("Qwen3-8B", num_hidden_layers=12), "--gpu", "A100-40", "--host-memory", 50]
    advice = plan(*words)["advice"]
    assert advice == ["--ranks 4", "model.lora={}"]  # the host has no room for offload, and shorter rows do not help
    assert all(plan(words[0], *change.split(), *words[1:])["fits"] for change in advice)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--gpu", "H900"], "is none of H100"),
        (["--gpu", "H100", "--device", "cpu"], "contradict"),
        (["train.precision=bf16", "--gpu", "T4"], "has no bf16"),
        (["--host-memory", "nan"], "one node's memory"),
        (["--row-tokens", "4000"], "raise data.max_length"),
        ([], "--row-tokens"),
    ],
    ids=str,
)
def test_plan_names_what_is_wrong_with_its_flags(recipe_file, capsys, words, said):
    assert main(["plan", str(recipe_file("Qwen3-8B")), *words]) == 2
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "card"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H100 PCIe", "H100-PCIe"),
        ("NVIDIA A100-SXM4-40GB", "A100-40"),
        ("NVIDIA GeForce RTX 4090", "4090"),
        ("rtx4090", "4090"),
        ("NVIDIA L40S", "L40S"),
        ("Tesla V100-SXM2-16GB", "V100-16"),
        ("gpu:a100:8", "A100-80"),
        ("NVIDIA RTX A4000", None),
    ],
)
def test_a_card_is_known_by_the_names_that_it_goes_by(name, card):
    assert getattr(find_gpu(name), "name", None) == card


def test_a_run_that_is_short_of_host_memory_streams_the_same_checkpoints(tmp_path, model_of, monkeypatch):
    keys = {"checkpoint__every": 1, "checkpoint__keep": 3}
    roomy = Trial(tmp_path / "roomy", model_of("llama")).train(**keys)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "512")
    monkeypatch.setattr(writer, "STREAMED_FILE_BYTES", 20_000)
    short = Trial(tmp_path / "short", model_of("llama")).train(**keys, train__stop_at_step=2).train(**keys)
    assert "streamed" in " ".join(short.status()["setup"]["notes"])
    sizes = [file.stat().st_size for file in (short.out / "checkpoints/step-1").glob("*.safetensors")]
    assert len(sizes) > 5 and max(sizes) < 2 * 20_000
    torch.testing.assert_close(short.saved_state(1), roomy.saved_state(1))
    torch.testing.assert_close(short.weights(), roomy.weights())


@pytest.mark.parametrize(
    ("membership", "file"),
    [("0::/slurm/job/step", "slurm/job/memory.max"), ("4:memory:/job/step", "memory/job/memory.limit_in_bytes")],
)
def test_the_limit_of_a_cgroup_above_the_process_counts(tmp_path, membership, file):
    (tmp_path / "cgroup").write_text(f"3:cpu:/other\n{membership}\n")
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("4096\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert list(hardware._cgroup_limits(tmp_path / "cgroup", tmp_path)) == [4096]
