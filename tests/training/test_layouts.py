"""What each layout really holds, how it is chosen, and what is refused."""

import gc
import json
import weakref

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from distrain import load_recipe
from distrain.engines.deepspeed.library import cpu_adam, import_deepspeed
from distrain.engines.layout import candidates
from distrain.modules.layers import decoder_layers
from distrain.runtime.bundled import bundled
from distrain.runtime.world import join
from distrain.training.setup import build, plan, prepare
from tests.support import oracle, tiny
from tests.support.ranks import Ranks
from tests.support.runs import EPS, RATE, Trial, assert_like_oracle

slow = pytest.mark.slow
MINIMAL = {"model": {"path": "base"}, "data": {"train": "rows.jsonl"}}


def resident(parameter):
    tensor = parameter.to_local() if hasattr(parameter, "to_local") else parameter
    return tensor.numel()


def live_bytes():
    gc.collect()
    tensors = [found for found in gc.get_objects() if type(found) in (torch.Tensor, torch.nn.Parameter)]
    storages = [tensor.untyped_storage() for tensor in tensors if not tensor.is_meta]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def holdings(words):
    """What this rank holds at rest, and how many gathered layers are still in memory when a forward pass ends."""
    world = join(1)
    job = prepare(load_recipe(words[0], words[1:]), world)
    built = build(job, plan(job, world), world)
    engine, loader = built.engine, built.loader
    model, gathered = job.lazy_model.model, []
    for layer in decoder_layers(model).values():
        projection = layer.self_attn.q_proj
        projection.register_forward_hook(
            lambda module, *_: gathered.append(module.weight.untyped_storage()._weak_ref())
        )
    kept = []

    def count_kept(*_):
        storages = [torch.UntypedStorage._new_with_weak_ptr(reference) for reference in gathered]
        kept.append(sum(storage is not None and storage.nbytes() > 0 for storage in storages))

    model.model.norm.register_forward_hook(count_kept)
    (batch,) = loader.micro_batches(loader.load(job.corpus.train, job.corpus.train.pick(0, 4)))
    engine.accumulate(batch, None, 1.0, last=True)
    engine.update(RATE, 1.0)
    moments = [state["exp_avg"] for state in engine.optimizer.state.values()]
    zero = getattr(engine, "zero", None)
    experts = model.model.layers[0].mlp.experts.down_proj
    return {
        "moments": sum(moment.numel() for moment in moments) / job.stats.all.count,
        "weights": sum(resident(p) if not hasattr(p, "ds_tensor") else p.ds_tensor.numel() for p in model.parameters())
        / job.stats.all.count,
        "bytes a weight": live_bytes() / job.stats.all.count,
        "layers kept": kept[0],
        "state on": moments[0].device.type,
        "offloads": [
            bool(getattr(zero, "cpu_offload", False) or getattr(zero, "offload_optimizer", False)),
            bool(getattr(zero, "offload_param", False)),
        ],
        "experts": (experts.to_local() if hasattr(experts, "to_local") else experts).detach().cpu(),
    }


@slow
@pytest.mark.parametrize(
    ("engine", "offload", "moments", "weights"),
    [
        ("ddp", "none", 1, 1),
        ("zero1", "none", 0.5, 1),
        ("zero2", "optimizer", 0.5, 1),
        ("zero3", "none", 0.5, 0.5),
        ("zero3", "all", 0.5, 0.5),
        ("fsdp", "all", 0.5, 0.5),
    ],
)
def test_the_state_really_is_sharded_or_offloaded(tmp_path, model_of, engine, offload, moments, weights):
    words = Trial(tmp_path, model_of("qwen3_moe", num_hidden_layers=4)).words(
        layout__engine=engine, layout__offload=offload
    )
    for held in Ranks(2, holdings, words).results():
        assert (held["moments"], held["weights"]) == pytest.approx((moments, weights), abs=0.01)
        assert held["layers kept"] == 4 if weights == 1 else held["layers kept"] <= 2  # those that backward needs first
        assert engine != "fsdp" or held["bytes a weight"] < 7  # half of a weight and its moments, and no whole copy
        assert offload == "none" or held["state on"] == "cpu"
        assert engine == "fsdp" or held["offloads"] == [offload != "none", offload == "all"]


@slow
@pytest.mark.parametrize(
    ("layout", "own_experts"),
    [
        ({"layout__expert_parallel": 2}, [[0], [2], [1], [3]]),
        ({"layout__expert_parallel": 2, "layout__shard_ranks": 2}, [[0, 1], [2, 3]] * 2),
    ],
    ids=["2 of 4", "in groups of 2"],
)
def test_each_rank_holds_only_its_experts(tmp_path, model_of, layout, own_experts):
    trial = Trial(tmp_path, model_of("qwen3_moe"))
    stock = oracle.load(trial.model).model.layers[0].mlp.experts.down_proj
    for held, own in zip(Ranks(4, holdings, trial.words(**layout)).results(), own_experts, strict=True):
        torch.testing.assert_close(held["experts"], stock[own].detach(), atol=1.01 * RATE, rtol=0)  # one step on
        assert held["weights"] == pytest.approx(len(own) / 4, abs=0.01)


def test_recomputation_leaves_no_activation_behind(tmp_path, model_of):
    words = Trial(tmp_path, model_of("qwen3_moe")).words(layout__recompute=True)
    world, inputs = join(1), []
    job = prepare(load_recipe(words[0], words[1:]), world)
    built = build(job, plan(job, world), world)
    engine, loader = built.engine, built.loader
    for layer in decoder_layers(job.lazy_model.model).values():
        layer.mlp.register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage())))
    (batch,) = loader.micro_batches(loader.load(job.corpus.train, job.corpus.train.pick(0, 4)))
    engine.accumulate(batch, None, 1.0, last=True)
    assert [reference() for reference in inputs] == [None] * 4  # two layers, twice


def reductions_by_pass(words):
    world, reductions = join(1), []
    job = prepare(load_recipe(words[0], words[1:]), world)
    built = build(job, plan(job, world), world)
    engine, loader = built.engine, built.loader

    def count(_, bucket):
        reductions[-1] += 1
        return allreduce_hook(None, bucket)

    engine.ddp.register_comm_hook(None, count)
    share = loader.load(job.corpus.train, job.corpus.train.pick(0, 6))
    for index, batch in enumerate(loader.micro_batches(share)):
        reductions.append(0)
        engine.accumulate(batch, None, 1.0, last=index == len(share.groups) - 1)
    return reductions


@slow
def test_ddp_reduces_only_within_the_last_backward(tmp_path, model_of):
    words = Trial(tmp_path, model_of("qwen3_moe"), tiny.make_rows([9] * 6)).words(layout__micro_tokens=9)
    assert Ranks(2, reductions_by_pass, words).results() == [[0, 0, 1]] * 2


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        (
            {"layout__engine": "zero3", "model__quantize": "nf4"},
            "model.quantize=nf4. The nearest choice that works is layout.engine=fsdp",
        ),
        ({"layout__engine": "zero2", "optim__name": "muon"}, "layout.engine=fsdp"),
        ({"layout__engine": "fsdp", "optim__name": "adamw_8bit"}, "layout.engine=ddp"),
        ({"layout__engine": "ddp", "layout__offload": "optimizer"}, "layout.engine=zero1"),
        ({"layout__engine": "zero2", "layout__offload": "all"}, "layout.engine=zero3"),
        ({"layout__engine": "zero3", "layout__shard_ranks": 1}, "layout.engine=fsdp"),
        ({"layout__offload": "optimizer", "optim__name": "adamw_8bit"}, "leave optim.name out"),
        ({"layout__expert_parallel": 2}, "must divide the number of ranks"),
        ({"layout__shard_ranks": 2}, "must divide the number of ranks"),
        ({"moe__balance": "bias"}, "no routers"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_with_the_nearest_choice(tmp_path, model_of, capsys, keys, said):
    trial = Trial(tmp_path, model_of("llama"))
    assert said in trial.refusal(capsys, **keys)
    assert not trial.out.exists()


@pytest.mark.parametrize(
    ("variables", "overrides", "expected"),
    [
        ({"ACCELERATE_USE_FSDP": "true", "FSDP_OFFLOAD_PARAMS": "false"}, [], ("fsdp", "none")),
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, [], ("zero2", "none")),
        (
            {
                "ACCELERATE_USE_DEEPSPEED": "true",
                "ACCELERATE_DEEPSPEED_ZERO_STAGE": "3",
                "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": "cpu",
            },
            [],
            ("zero3", "optimizer"),
        ),
        (
            {
                "ACCELERATE_USE_DEEPSPEED": "true",
                "ACCELERATE_DEEPSPEED_CONFIG_FILE": str(bundled("ds_configs") / "zero1.json"),
            },
            [],
            ("zero1", "none"),
        ),
        ({"ACCELERATE_USE_FSDP": "true"}, ["layout.engine=ddp"], ("ddp", "none")),
        ({}, ["layout.offload=optimizer"], ("zero2", "optimizer")),
        ({}, [f"layout.deepspeed={bundled('ds_configs') / 'zero3_nvme.json'}"], ("zero3", "all")),
    ],
)
def test_the_launchers_flags_choose_the_engine(monkeypatch, variables, overrides, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    found = [(layout.engine, layout.offload) for layout in candidates(load_recipe(MINIMAL, overrides), 2)]
    assert found == [expected, *([("zero3", "optimizer")] if overrides == ["layout.offload=optimizer"] else [])]


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"gradient_clipping": 5}, "gradient_clipping is 5"),
        ({"train_batch_size": 64}, "train_batch_size is 64"),
        (
            {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2},
            "gradient_accumulation_steps x 1 ranks is 4",
        ),
        ({"bf16": {"enabled": True}}, "bf16.enabled is true"),
        ({"optimizer": {"type": "Lamb"}}, 'optimizer.type is "Lamb"'),
        ({"optimizer": {"type": "AdamW", "params": {"lr": 0.5}}}, "optimizer.params.lr is 0.5"),
        ({"scheduler": {"type": "WarmupDecayLR"}}, 'scheduler.type is "WarmupDecayLR"'),
        ({"zero_optimization": {"stage": 3, "zero_quantized_gradients": True}}, "zero_quantized_gradients"),
        ({"zero_optimization": {"stage": 0}}, "layout.engine=ddp"),
        ({"zero_optimization": {"stage": True}}, "stage must be 1, 2 or 3"),
        ({"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "CPU"}}}, 'device is "CPU". Write "cpu"'),
        ({"gradient_accumulation_steps": "7"}, 'gradient_accumulation_steps is "7". Write a whole number'),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_deepspeed_file_that_contradicts_the_recipe_is_refused_by_key(tmp_path, model_of, capsys, config, said):
    (tmp_path / "own.json").write_text(json.dumps({"zero_optimization": {"stage": 2}} | config))
    assert said in Trial(tmp_path, model_of("llama")).refusal(capsys, layout__deepspeed=tmp_path / "own.json")


@slow
@pytest.mark.parametrize(
    "zero",
    [
        {"stage": 3, "reduce_bucket_size": "auto", "stage3_prefetch_bucket_size": "auto"},
        {"stage": 1, "round_robin_gradients": True, "overlap_comm": True, "offload_optimizer": None},
    ],
    ids=["stage 3", "stage 1"],
)
def test_a_deepspeed_file_in_trainers_style_is_clipped_by_the_recipe(tmp_path, model_of, zero):
    config = {
        "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}},
        "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 16},
        "zero_optimization": zero,
        "train_micro_batch_size_per_gpu": "auto",
        "steps_per_print": 100,
        "wall_clock_breakdown": False,
        "gradient_cliping": 3,
    }
    (tmp_path / "own.json").write_text(json.dumps(config))
    trial = Trial(tmp_path, model_of("llama")).train(
        2, layout__deepspeed=tmp_path / "own.json", optim__max_grad_norm=0.01
    )
    model = oracle.load(trial.model)
    assert_like_oracle(trial, model, oracle.train(model, trial.batches(), [RATE] * 3, clip=0.01, eps=EPS))
    (unread,) = [note for note in trial.status()["setup"]["notes"] if "does not read" in note]
    assert "gradient_cliping" in unread


def cpu_adam_beside_torchs():
    import_deepspeed(join(1))
    optim = load_recipe(MINIMAL, ["optim.lr=0.1"]).optim
    ours, theirs = (torch.nn.Parameter(torch.linspace(-1, 1, 100)) for _ in range(2))
    groups = [{"params": [ours], "weight_decay": 0.1}]
    for tensor, optimizer in (
        (ours, cpu_adam(optim, groups)),
        (theirs, torch.optim.AdamW([theirs], 0.1, optim.betas, weight_decay=0.1)),
    ):
        for _ in range(3):
            tensor.grad = tensor.detach().sin()
            optimizer.step()
    return ours.detach(), theirs.detach()


@slow
@pytest.mark.gpu(real="only runs beside one use it, and DeepSpeed builds it with nvcc")
def test_deepspeeds_cpu_adam_is_adamw():
    torch.testing.assert_close(*Ranks(1, cpu_adam_beside_torchs).results(400)[0])
