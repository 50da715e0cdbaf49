"""Selective checkpointing, tiles and offloaded activations change nothing that is learned, and save what they claim."""

import weakref
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from distrain import load_recipe
from distrain.modules.layers import decoder_layers
from distrain.runtime.world import join
from distrain.training.setup import build, plan, prepare
from tests.support import tiny
from tests.support.runs import Trial
from tests.training.test_splitting import compare, trial_of

slow = pytest.mark.slow
SELECTIVE = {"layout__recompute": "selective"}
OFFLOADED = {"layout__recompute": True, "layout__offload_activations": True}
TILED = {"layout__tile_tokens": 50}
ALL = OFFLOADED | SELECTIVE | TILED


def assert_resolved(trial, keys):
    wanted = {key.removeprefix("layout__"): value for key, value in keys.items() if key.startswith("layout__")}
    assert {key: trial.status()["setup"][key] for key in wanted} == wanted


@pytest.mark.parametrize(
    ("kind", "keys"),
    [("qwen3", SELECTIVE), ("qwen3", OFFLOADED), ("qwen2_moe", TILED), ("deepseek_v3", ALL), ("gpt_oss", ALL)],
    ids=str,
)
@slow
def test_each_equals_plain_pytorch(tmp_path, model_of, kind, keys):
    trial = trial_of(tmp_path, model_of, kind).train(**keys)
    compare(trial)
    assert_resolved(trial, keys)


@slow
@pytest.mark.parametrize(
    "keys", [{"layout__engine": "zero3"}, {"layout__engine": "ddp"}, {"layout__expert_parallel": 2}], ids=str
)
def test_all_together_on_ranks_with_unequal_numbers_of_tiles(tmp_path, model_of, keys):
    trial = trial_of(tmp_path, model_of, "qwen2_moe", tiny.make_rows((61, 2)))
    trial.train(2, **ALL | keys | {"layout__tile_tokens": 20})
    compare(trial)


def built(tmp_path, model, **keys):
    words, world = Trial(tmp_path, model).words(**keys), join(1)
    job = prepare(load_recipe(words[0], words[1:]), world)
    built = build(job, plan(job, world), world)
    engine, loader = built.engine, built.loader
    return engine, loader.collate([job.corpus.train.row(index) for index in range(7)])


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls[func.__name__.partition(".")[0]] += 1
        return func(*args, **(kwargs or {}))


def test_selective_checkpointing_runs_attention_once(tmp_path, model_of):
    calls = []
    for recompute in (False, "selective", True):
        engine, batch = built(tmp_path, model_of("llama"), layout__recompute=recompute)
        with Operations() as operations:
            engine.accumulate(batch, None, 1.0, last=True)
        calls.append([operations.calls[name] for name in ("_scaled_dot_product_flash_attention_for_cpu", "silu")])
    assert calls == [[14, 2], [14, 4], [28, 4]]  # 7 rows in 2 layers


def test_a_tiled_mlp_sees_a_tile_at_a_time_and_runs_only_twice(tmp_path, model_of):
    engine, batch = built(tmp_path, model_of("llama"), **ALL)
    seen, projection = [], engine.lazy_model.model.model.layers[0].mlp.up_proj
    projection.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[1]))
    engine.accumulate(batch, None, 1.0, last=True)
    assert max(seen) <= 50 and sum(seen) == 2 * sum(tiny.UNEQUAL_LENGTHS)


@pytest.mark.parametrize("offload", [False, True])
def test_offloaded_inputs_are_gone_when_forward_ends(tmp_path, model_of, offload):
    engine, batch = built(tmp_path, model_of("llama"), **ALL | {"layout__offload_activations": offload})
    inputs = []
    for layer in decoder_layers(engine.lazy_model.model).values():
        layer.register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage())))
    loss = engine.objective(batch)
    assert [reference() is None for reference in inputs] == [offload] * 2
    loss.backward()


@pytest.mark.parametrize("keys", [ALL, TILED], ids=str)
def test_dropout_draws_the_same_masks_in_every_pass(tmp_path, model_of, keys):
    """The gradient must be that of the function which forward computed."""
    model = model_of("llama", attention_dropout=0.3)
    engine, batch = built(tmp_path, model, model__lora={"dropout": 0.3}, **keys)
    trained = [weight for weight in engine.lazy_model.model.parameters() if weight.requires_grad]

    def loss_after(step):
        with torch.no_grad():
            for weight in trained:
                weight.add_(weight.grad, alpha=step) if step else weight.normal_(std=0.1)
        torch.manual_seed(0)
        return engine.objective(batch)

    loss_after(0).backward()
    norm = torch.cat([weight.grad.flatten() for weight in trained]).norm().item()
    step = 0.003 / norm
    assert (loss_after(step) - loss_after(-2 * step)).item() / (2 * step) == pytest.approx(norm**2, rel=0.01)


def test_a_module_that_mixes_tokens_is_not_tiled(tmp_path):
    from transformers import AutoModelForCausalLM, RwkvConfig

    config = RwkvConfig(vocab_size=tiny.VOCABULARY, hidden_size=32, num_hidden_layers=2)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    words, world = Trial(tmp_path, tmp_path / "model").words(), join(1)
    assert plan(prepare(load_recipe(words[0], words[1:]), world), world).kernels.tileable == {"LayerNorm"}


def test_offload_needs_checkpointing(tmp_path, model_of, capsys):
    trial = Trial(tmp_path, model_of("llama"), layout__offload_activations=True)
    assert "layout.recompute=selective" in trial.refusal(capsys, layout__recompute=False)
    assert trial.train(train__steps=1).status()["setup"]["recompute"] == "selective"
