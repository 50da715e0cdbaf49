"""A result, loaded in the usual way by stock PEFT or transformers, is the model that was trained."""

import inspect
import json
import re
import shutil
from unittest.mock import Mock

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.bamba import modeling_bamba

from distrain.cli import main
from distrain.models.direct_reads import read_directly
from tests.support import oracle, published, tiny
from tests.support.runs import Trial

slow = pytest.mark.slow
LORA = {"rank": 4, "alpha": 8}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
CHATS = [{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]}]


def is_adapter(folder):
    return (folder / "adapter_config.json").exists()


def adapter_config(folder):
    return json.loads((folder / "adapter_config.json").read_text())


def as_usual(folder):
    return (peft.AutoPeftModelForCausalLM if is_adapter(folder) else AutoModelForCausalLM).from_pretrained(str(folder))


def assert_is_the_runs_model(model, trial):
    assert oracle.evaluate(model, trial.rows) == pytest.approx(trial.evaluations()[-1]["eval_loss"], abs=1e-4)


def by_its_card(folder, monkeypatch):
    monkeypatch.chdir(folder)
    exec(re.search("```python(.*)```", (folder / "README.md").read_text(), re.DOTALL)[1], made := {})
    return made["model"]


def exported(trial, *flags):
    assert main(["export", str(trial.out), str(trial.folder / "exported"), *flags]) == 0
    return trial.folder / "exported"


@slow
@pytest.mark.parametrize(("first_lora", "place"), [(LORA, "final"), (None, "checkpoints/step-2")], ids=str)
def test_lora_on_an_adapter_or_a_checkpoint_is_merged(tmp_path, model_of, first_lora, place):
    first = Trial(tmp_path / "first", model_of("llama"), model__lora=first_lora, train__steps=2).train()
    trial = Trial(tmp_path, first.out / place, model__lora=LORA, train__steps=2).train()
    shutil.rmtree(first.out)
    assert_is_the_runs_model(as_usual(trial.out / "final"), trial)


@slow
def test_lora_with_config_overrides_is_merged_and_can_go_on(tmp_path, model_of, capsys):
    keys = {"model__lora": LORA, "train__steps": 2}
    trial = Trial(tmp_path, model_of("llama"), model__config_overrides={"rope_scaling": YARN}, **keys).train()
    assert "final/ will be a merged model, since the config's rope" in capsys.readouterr().out
    assert_is_the_runs_model(as_usual(trial.out / "final"), trial)
    assert "not the model that was trained" in (exported(trial, "--adapter-only") / "README.md").read_text()
    more = Trial(tmp_path / "more", model_of("llama"), model__adapter=trial.out, **keys).train()
    assert more.steps()[0]["loss"] == pytest.approx(trial.evaluations()[-1]["eval_loss"], rel=1e-5)
    assert_is_the_runs_model(as_usual(more.out / "final"), more)


def test_an_override_that_only_training_sees_leaves_a_plain_adapter(tmp_path, model_of):
    keys = {"model__lora": LORA, "model__config_overrides": {"attention_dropout": 0.1}, "train__steps": 1}
    final = Trial(tmp_path, model_of("llama"), **keys).train().out / "final"
    assert adapter_config(final)["base_model_name_or_path"] == str(model_of("llama"))
    assert not (final / "base").exists()


@slow
@pytest.mark.parametrize(("kind", "quantize"), [("llama", "nf4"), ("qwen3_moe", "int8")])
def test_a_quantized_runs_adapter_brings_its_base(tmp_path, model_of, monkeypatch, kind, quantize):
    trial = Trial(tmp_path, model_of(kind), model__lora=LORA, model__quantize=quantize, train__steps=2).train()
    final = trial.out / "final"
    assert is_adapter(final)
    assert_is_the_runs_model(as_usual(final), trial)
    assert_is_the_runs_model(AutoModelForCausalLM.from_pretrained(final), trial)
    assert_is_the_runs_model(by_its_card(final.rename(tmp_path / "moved"), monkeypatch), trial)


@slow
def test_adapter_only_keeps_the_adapter_on_its_stock_base(tmp_path, model_of, capsys):
    keys = {"model__lora": LORA, "model__quantize": "int8", "checkpoint__adapter_only": True, "train__steps": 1}
    final = Trial(tmp_path, model_of("llama"), **keys).train().out / "final"
    assert "load as another model" in capsys.readouterr().out
    assert adapter_config(final)["base_model_name_or_path"] == str(model_of("llama"))
    assert not (final / "base").exists()


@slow
def test_an_adapter_stops_at_the_token_that_it_learned(tmp_path):
    base = tiny.save_text_model(tmp_path / "base")
    trial = Trial(tmp_path, base, CHATS, model__lora=LORA, data__chat_template="chatml", train__steps=1).train()
    final = trial.out / "final"
    stop = json.loads((final / "tokenizer.json").read_text())["added_tokens"]
    stop = next(token["id"] for token in stop if token["content"] == "<|im_end|>")
    for model in (as_usual(final), AutoModelForCausalLM.from_pretrained(final)):
        assert stop in model.generation_config.eos_token_id


@slow
def test_an_adapter_with_new_tokens_loads(tmp_path):
    base, rows = tiny.save_text_model(tmp_path / "base"), [{"input_ids": [5, 259, 7, 259], "labels": [5, 259, 7, 259]}]
    trial = Trial(tmp_path, base, rows, model__lora=LORA, model__new_tokens=["<x>"], train__steps=2).train()
    assert_is_the_runs_model(as_usual(trial.out / "final"), trial)


@slow
@pytest.mark.parametrize("overrides", [{"tie_word_embeddings": False}, {"vocab_size": 320}], ids=str)
def test_token_rows_that_peft_would_misplace_are_merged(tmp_path, overrides):
    base = tiny.save_text_model(tmp_path / "base", tie_word_embeddings=True)
    rows = [{"input_ids": [5, 259, 7, 259], "labels": [5, 259, 7, 259]}]
    keys = {"model__lora": LORA, "model__new_tokens": ["<x>"], "model__config_overrides": overrides}
    trial = Trial(tmp_path, base, rows, train__steps=2, **keys).train()
    assert not is_adapter(trial.out / "final")
    assert_is_the_runs_model(as_usual(trial.out / "final"), trial)


@slow
def test_an_adapter_for_a_multimodal_base_names_its_class(tmp_path):
    base = published.save_wrapper(tmp_path / "base", "qwen3_5")
    trial = Trial(tmp_path, base, tiny.make_rows([9]), model__lora=LORA, train__steps=1).train()
    assert_is_the_runs_model(as_usual(trial.out / "final"), trial)


@slow
def test_rslora_is_saved_as_plain_lora_and_can_go_on(tmp_path, model_of):
    keys = {"model__lora": {"rank": 8, "alpha": 4, "rslora": True}, "train__steps": 2}
    trial = Trial(tmp_path, model_of("llama"), **keys).train()
    config = adapter_config(trial.out / "final")
    assert (config["use_rslora"], config["lora_alpha"]) == (False, pytest.approx(4 * 8**0.5))
    assert_is_the_runs_model(as_usual(trial.out / "final"), trial)
    more = Trial(tmp_path / "more", model_of("llama"), model__adapter=trial.out, **keys).train()
    assert more.steps()[0]["loss"] == pytest.approx(trial.evaluations()[-1]["eval_loss"], rel=1e-5)


def test_rslora_with_a_rank_for_each_layer_is_exported_as_plain_lora(tmp_path, model_of):
    settings = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"1.mlp.up_proj": 3}, "init_lora_weights": False}
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "up_proj"], use_rslora=True, **settings)
    stock, rows = peft.get_peft_model(oracle.load(model_of("llama")), config), tiny.make_rows([9])
    stock.save_pretrained(str(tmp_path / "adapter"))
    assert main(["export", str(tmp_path / "adapter"), str(tmp_path / "out")]) == 0
    assert not adapter_config(tmp_path / "out")["use_rslora"]
    assert oracle.evaluate(as_usual(tmp_path / "out"), rows) == pytest.approx(oracle.evaluate(stock, rows), rel=1e-5)


def test_an_adapter_with_tensors_that_fit_nowhere_is_refused(tmp_path, model_of, capsys):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"])
    peft.get_peft_model(oracle.load(model_of("llama")), config).save_pretrained(str(tmp_path / "adapter"))
    file, extra = tmp_path / "adapter" / "adapter_model.safetensors", "base_model.model.score.lora_A.weight"
    save_file(load_file(file) | {extra: torch.ones(8, 32)}, file)
    assert extra in Trial(tmp_path, tmp_path / "adapter").refusal(capsys)


def test_dora_says_how_to_serve_it(tmp_path, model_of, capsys):
    trial = Trial(tmp_path, model_of("llama"), model__lora=LORA | {"dora": True}, train__steps=1).train()
    for text in (capsys.readouterr().out, (trial.out / "final" / "README.md").read_text()):
        assert re.search("vLLM.*DoRA.*export --merge", text)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        *((kind, {"out_proj"}) for kind in ("bamba", "granitemoehybrid", "zamba2")),
        ("jamba", {"dt_proj"}),
        ("mamba", {"x_proj", "dt_proj", "out_proj"}),
        *((kind, set()) for kind in ("llama", "bloom", "lfm2")),
    ],
    ids=lambda value: value if isinstance(value, str) else str(sorted(value)),
)
@slow
def test_linear_layers_whose_weight_is_read_directly(kind, expected):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind))
    linear = {name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    assert {name.rpartition(".")[2] for name in read_directly(model) & linear} == expected


@slow
def test_no_adapter_goes_where_it_would_not_train(tmp_path, model_of, capsys):
    trial = Trial(tmp_path, model_of("mamba"), tiny.make_rows([6]), model__lora=LORA, train__steps=1)
    assert "would never train" in trial.refusal(capsys, model__lora={"targets": ["in_proj", "dt_proj"]})
    ups = [tensor for name, tensor in trial.train().weights().items() if "lora_B" in name]
    assert ups and all(tensor.any() for tensor in ups)
    assert "never trained" not in capsys.readouterr().out


@slow
def test_a_resumed_run_keeps_the_adapters_that_it_has(tmp_path, model_of, monkeypatch):
    trial = Trial(tmp_path, model_of("mamba"), tiny.make_rows([6]), model__lora=LORA, train__steps=2)
    with monkeypatch.context() as patched:
        patched.setattr("distrain.models.lora_targets.read_directly", lambda _: set())
        trial.train(train__stop_at_step=1)
    assert any("x_proj.lora_B" in name for name in trial.train().weights())


def fused_mamba(projected, filters, filter_bias, dt_bias, decay, *, headdim, ngroups, outproj_weight, **options):
    """Stands in for mamba-ssm's training kernel, which takes `out_proj` as a weight."""
    width = outproj_weight.shape[1]
    gate, mixed, dt = projected.split([width, len(filters), len(decay)], -1)
    mixed = F.conv1d(F.pad(mixed.mT, (filters.shape[1] - 1, 0)), filters[:, None], filter_bias, groups=len(filters))
    inputs, into, out_of = F.silu(mixed).mT.split([width, *[(len(filters) - width) // 2] * 2], -1)
    scanned = inspect.unwrap(modeling_bamba.mamba2_chunk_scan)(
        *(inputs.unflatten(-1, (-1, headdim)), dt, decay, *(t.unflatten(-1, (ngroups, -1)) for t in (into, out_of))),
        **{"chunk_size": options["chunk_size"], "D": options["D"], "dt_bias": dt_bias, "dt_softplus": True},
    )
    gated = scanned.flatten(-2).float() * F.silu(gate.float())
    normed = F.rms_norm(gated, [width], options["rmsnorm_weight"].float(), options["rmsnorm_eps"])
    return F.linear(normed, outproj_weight)


@pytest.mark.gpu
def test_every_adapter_trains_beside_mambas_fused_kernel(tmp_path, monkeypatch):
    keys = tiny.config_keys("llama") | {"model_type": "bamba", "attn_layer_indices": [1], "mamba_chunk_size": 8}
    config = AutoConfig.for_model(**keys, mamba_n_heads=4, mamba_d_state=8)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    monkeypatch.setattr(modeling_bamba, "mamba2_split_conv1d_scan_combined", fused := Mock(wraps=fused_mamba))
    trial = Trial(tmp_path, tmp_path / "base", tiny.make_rows([9, 9]), model__lora=LORA, train__steps=2).train()
    ups = {name: tensor for name, tensor in trial.weights().items() if "lora_B" in name}
    assert fused.called and any("mamba.in_proj" in name for name in ups)
    assert all(tensor.any() for tensor in ups.values())
    assert_is_the_runs_model(as_usual(trial.out / "final"), trial)


IDLE_LAYER = """
import torch, transformers

class WithIdleLayer(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp.idle = torch.nn.Linear(4, 4, bias=False)
"""


@slow
def test_an_adapter_without_a_gradient_is_reported(tmp_path, capsys):
    (tmp_path / "idle.py").write_text(IDLE_LAYER)
    exec(IDLE_LAYER, made := {})
    made["WithIdleLayer"](AutoConfig.for_model(**tiny.config_keys("llama"))).save_pretrained(tmp_path / "base")
    keys = {"model__model_class": f"{tmp_path}/idle.py:WithIdleLayer", "model__lora": LORA, "train__steps": 1}
    Trial(tmp_path, tmp_path / "base", **keys).train()
    assert "2 of 16 adapters never trained, such as that of model.layers.0.mlp.idle" in capsys.readouterr().out
