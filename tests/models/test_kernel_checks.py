"""Kernels are selected, checked at start and turned off as documented."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn import attention as torch_attention
from torch.nn import functional as F
from torch.nn.attention.varlen import varlen_attn

from distrain import UserError, load_recipe
from distrain.kernels import attention, compilation, experts, registry
from distrain.recipe.schema import KernelsConfig
from tests.support import oracle
from tests.support.runs import EPS, RATE, Trial, assert_like_oracle

QLORA = {"model__lora": {"rank": 4, "experts": True}, "model__quantize": "nf4"}


def with_gradient(tensor, change):
    if tensor.requires_grad:
        tensor = tensor.view_as(tensor)
        tensor.register_hook(change)
    return tensor


@pytest.mark.parametrize(("kind", "keys"), [("gemma3_text", {}), ("deepseek_v3", QLORA), ("opt", {})], ids=str)
@pytest.mark.gpu
def test_sound_kernels_pass(kernels_of, kind, keys):
    assert kernels_of(kind, **keys).notes == []


@pytest.mark.parametrize("fault", ["no window", "5% in the keys' gradient", "no grouped heads", "no cuDNN"])
@pytest.mark.gpu
def test_a_faulty_attention_kernel_is_said_and_done_without(kernels_of, monkeypatch, fault):
    def kernel(query, key, *rest, window_size, **options):
        assert fault != "no grouped heads" or key.shape == query.shape
        key = with_gradient(key, lambda gradient: gradient * (1.05 if "5%" in fault else 1))
        window_size = (-1, 0) if fault == "no window" else window_size
        return varlen_attn(query, key, *rest, window_size=window_size, **options)

    monkeypatch.setattr(attention, "varlen_attn", kernel)
    if fault == "no cuDNN":
        monkeypatch.setattr(attention, "sdpa_kernel", None)
    faulty = {"no grouped heads": registry.GROUPED_QUERY_ATTENTION, "no cuDNN": registry.CUDNN_ATTENTION}
    assert list(kernels_of("gemma3_text").refused) == [faulty.get(fault, registry.VARLEN_ATTENTION).name]


@pytest.mark.parametrize(
    ("change", "keys", "reason"),
    [
        (lambda gradient: gradient * 1.05, {}, "differ"),
        (lambda gradient: gradient + 1e-20, {}, "idle expert"),
        (lambda gradient: gradient * (1.2 if 8 in gradient.shape else 1), QLORA, "differ"),  # an adapter's, padded
    ],
    ids=["5% off", "not quite zero", "in LoRA only"],
)
@pytest.mark.gpu
def test_a_grouped_matmul_with_wrong_weight_gradients_is_refused(kernels_of, monkeypatch, change, keys, reason):
    def faulty(inputs, weight, offs):
        return F.grouped_mm(inputs, with_gradient(weight, change), offs=offs)

    monkeypatch.setattr(experts, "F", SimpleNamespace(grouped_mm=faulty, embedding_bag=F.embedding_bag))
    (note,) = kernels_of("qwen3_moe", **keys).notes
    assert "grouped_mm" in note and reason in note


@pytest.mark.gpu
def test_the_compiler_is_checked_on_the_layer_that_trains(kernels_of, monkeypatch):
    seen = []

    def wrong_in_one_adapter(forward):
        def run(layer, *args, **kwargs):
            seen.extend(parameter.dtype for parameter in layer.parameters())
            lora_B = layer.self_attn.v_proj.lora_B.default
            lora_B._parameters["weight"] = with_gradient(lora_B.weight, lambda gradient: gradient * 1.1)
            return forward(layer, *args, **kwargs)

        return run

    monkeypatch.setattr(compilation, "compiled", wrong_in_one_adapter)
    compilation._compiled_forward.cache_clear()
    kernels = kernels_of("llama", layout__compile=True, model__lora={"rank": 4}, model__quantize="nf4")
    assert torch.uint8 in seen and not kernels.has("compile")
    assert kernels.notes[0].startswith("running without compilation: its results differ")


@pytest.mark.parametrize(("works", "dropout", "expected"), [(True, 0.0, "FA3"), (True, 0.1, None), (False, 0.0, None)])
@pytest.mark.gpu
def test_flash_attention_3_is_taken_where_it_works(kernels_of, monkeypatch, works, dropout, expected):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs Hopper")
    monkeypatch.setattr(registry, "find_spec", lambda name: name == "flash_attn_interface")
    register = (lambda: SimpleNamespace(remove=list)) if works else None
    monkeypatch.setitem(torch_attention._registry._FLASH_ATTENTION_IMPLS, "FA3", register)
    kernels = kernels_of("llama", {"attention_dropout": dropout})
    assert torch_attention.current_flash_attention_impl() == expected
    assert (
        ("cuDNN" in kernels.describe(False)["attention"]) == ("FlashAttention-3" in kernels.refused) == (not expected)
    )


def test_every_kernel_has_a_switch():
    switches = {kernel.switch or kernel.part for kernel in registry.KERNELS}
    assert switches | {"sampler"} == {*KernelsConfig.model_fields, "compile"}


@pytest.mark.gpu
def test_a_switch_turns_off_its_kernel_and_what_builds_on_it(kernels_of):
    kernels = kernels_of("qwen3_moe", layout__kernels={"attention": False, "grouped_mm": False, "weights": False})
    assert kernels.describe(True) | {"allocator": None, "head": None} == {
        "batches": "flat",
        "attention": "SDPA, a document at a time",
        "experts": "grouped, a matmul per expert",
        "allocator": None,
        "head": None,
    }
    assert [note.rpartition(": ")[2] for note in kernels.notes] == ["layout.kernels turns it off"] * 3


def test_a_run_goes_on_without_its_kernels_as_the_same_run(tmp_path, model_of):
    trial = Trial(tmp_path, model_of("qwen3_moe"), moe__balance="none").train(train__stop_at_step=1)
    trial.file = trial.out / "recipe.json"  # there `layout.kernels` is spelled out as auto
    trial.train(train__stop_at_step=2, layout__kernels__head=False)
    assert trial.status()["setup"]["kernels"]["head"] == "stock"
    trial.train(train__stop_at_step=None, layout__kernels="none")
    assert set(trial.status()["setup"]["kernels"].values()) == {"padded", "stock"}
    model = oracle.load(trial.model)
    assert_like_oracle(trial, model, oracle.train(model, trial.batches(), [RATE] * 3, eps=EPS))


def test_an_unknown_switch_is_refused_with_the_nearest():
    with pytest.raises(UserError, match=r"The nearest is layout\.kernels\.head"):
        load_recipe({"model": {"path": "m"}, "data": {"train": "d"}}, ["layout.kernels.heads=false"])
