"""Quantized weights are read at the scales that they were stored with, or refused."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from distrain import ModelConfig
from distrain.errors import UserError
from distrain.models import loading, quantize
from distrain.models.spec import ModelSpec
from distrain.runtime.world import World
from tests.support import four_bit, oracle
from tests.support.published import edit_json, tensors_in
from tests.support.runs import Trial

CPU = torch.device("cpu")
UP = "model.layers.0.mlp.up_proj.weight"  # 48 x 32


def opened(path, **keys):
    return loading.starting_model(ModelSpec(ModelConfig(path=str(path), **keys)), 0, World(CPU))


class SafeShapes(TorchDispatchMode):
    """Holds that no block spans two rows of what bitsandbytes dequantizes, which only an AVX-512 CPU would show."""

    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.name() == "bitsandbytes::dequantize_4bit":
            _, _, block, _, (*rows, width), _ = args
            assert width % block == 0 or rows in ([], [1])
            self.calls += 1
        return func(*args, **kwargs or {})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_4_bit_weights_of_any_width_are_those_of_plain_pytorch(kind):
    for shape in [(48, 32), (32, 48), (6, 80), (4, 128), (3, 5, 16)]:
        weight = (
            torch.randn(shape, generator=torch.Generator().manual_seed(0)) * torch.arange(shape[-2])[:, None].exp2()
        )
        packed, dequantize = quantize.pack(weight, kind, False, torch.float32)
        with SafeShapes() as mode:
            torch.testing.assert_close(dequantize(packed), four_bit.dequantized(weight, kind), atol=0, rtol=1e-3)
        assert mode.calls == 1


@pytest.mark.slow
@pytest.mark.parametrize("kept_in", [None, "nf4"])
def test_a_stored_4_bit_base_has_the_weights_of_plain_pytorch(tmp_path, model_of, kept_in):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    stock = AutoModelForCausalLM.from_pretrained(model_of("llama"), quantization_config=config, device_map="cpu")
    stock.save_pretrained(tmp_path)
    expected, lazy_model = (
        four_bit.with_weights_of(stock, oracle.load(model_of("llama"))),
        opened(tmp_path, quantize=kept_in),
    )
    with SafeShapes() as mode:
        lazy_model.fill(lazy_model.model.parameters(), CPU, torch.float32)
        found = lazy_model.model.model.layers[0].mlp.up_proj.weight
    assert mode.calls
    torch.testing.assert_close(found, expected.get_parameter(UP))


def save_fp8(folder, plain, block, scale="weight_scale", shaped=lambda scales: scales, config=None, modelopt=None):
    """Returns the weights that the files stand for."""
    shutil.copytree(plain, folder)
    stored, exact = tensors_in(plain), tensors_in(plain)
    for name in [name for name in exact if name.endswith("_proj.weight")]:
        bands = [band.split(block[1], 1) for band in exact[name].split(block[0])]
        scales = torch.tensor([[part.abs().max() / 448 for part in band] for band in bands])
        spread = torch.cat(
            [
                torch.cat([s.expand_as(p) for s, p in zip(*row, strict=True)], 1)
                for row in zip(scales, bands, strict=True)
            ]
        )
        stored[name] = (exact[name] / spread).to(torch.float8_e4m3fn)
        stored[name.removesuffix("weight") + scale], exact[name] = shaped(scales), stored[name].float() * spread
    save_file(stored, folder / "model.safetensors")
    if config:
        edit_json(folder / "config.json", quantization_config=config)
    if modelopt:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": modelopt}}))
    return exact


def compressed_tensors(**weights):
    group = {"weights": weights, "input_activations": {"group_size": 16, "block_structure": [24, 24]}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}


WHOLE, PARTIAL = (99, 99), (32, 32)  # the shapes would suggest blocks of 24 for the 48 rows
READ = {
    "compressed-tensors": (PARTIAL, {"config": compressed_tensors(block_structure=[32, 32])}),
    "blocks that divide no axis": ((20, 12), {"config": compressed_tensors(block_structure="20x12")}),
    "groups": ((1, 20), {"config": compressed_tensors(group_size=20)}),
    "channels": ((1, 99), {"config": compressed_tensors(strategy="channel")}),
    "another name": (
        PARTIAL,
        {"config": {"quant_method": "fp8", "block_shape": [32, 32]}, "scale": "weight_scale_inv"},
    ),
    "modelopt": (WHOLE, {"modelopt": "FP8", "shaped": torch.squeeze}),
    "modelopt in config.json": (
        (1, 99),
        {"config": {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, "shaped": torch.flatten},
    ),
    "undeclared": (WHOLE, {"shaped": torch.squeeze}),
}
REFUSED = {
    "does not say which block size": (PARTIAL, {"config": compressed_tensors(strategy="block")}),
    "2 x 1 scales for 48 x 32|1 x 2 scales for 32 x 48": (PARTIAL, {}),
    "which block size gives that": ((20, 20), {"config": compressed_tensors(block_structure=[32, 32])}),
    "without a scale that distrain knows": (WHOLE, {"scale": "scale_weight"}),
    "ModelOpt's NVFP4": (WHOLE, {"modelopt": "NVFP4"}),
}


@pytest.mark.parametrize(("block", "how"), READ.values(), ids=READ)
def test_fp8_is_read_at_its_scales(tmp_path, model_of, block, how):
    exact, lazy_model = save_fp8(tmp_path / "base", model_of("llama"), block, **how), opened(tmp_path / "base")
    torch.testing.assert_close({name: lazy_model.value(name) for name in exact}, exact, atol=0, rtol=0)
    assert not lazy_model.base.unused


@pytest.mark.parametrize("message", REFUSED)
def test_fp8_is_refused_where_its_scales_cannot_be_known(tmp_path, model_of, message):
    block, how = REFUSED[message]
    save_fp8(tmp_path / "base", model_of("llama"), block, **how)
    with pytest.raises(UserError, match=message):
        opened(tmp_path / "base")


def test_a_result_of_a_modelopt_base_is_plain(tmp_path, model_of):
    exact = save_fp8(tmp_path / "base", model_of("llama"), WHOLE, shaped=torch.squeeze, modelopt="FP8")
    for_activations = {f"model.layers.0.self_attn.k_proj.{name}": torch.ones(()) for name in ("input_scale", "k_scale")}
    save_file(tensors_in(tmp_path / "base") | for_activations, tmp_path / "base" / "model.safetensors")
    trial = Trial(tmp_path, tmp_path / "base", train__steps=1).train(optim__lr=0)
    torch.testing.assert_close(trial.weights(), exact, atol=0, rtol=0)
    assert not (trial.out / "final" / "hf_quant_config.json").exists()


def test_a_second_scale_is_not_left_unused(tmp_path, model_of):
    save_fp8(tmp_path / "base", model_of("llama"), WHOLE)
    save_file(
        tensors_in(tmp_path / "base") | {f"{UP}_scale_2": torch.ones(())}, tmp_path / "base" / "model.safetensors"
    )
    with pytest.raises(UserError, match=r"needs .*weight_scale_2"):
        opened(tmp_path / "base")


def test_fp8_in_a_pickle_is_read_at_its_scales(tmp_path, model_of):
    exact = save_fp8(tmp_path / "base", model_of("llama"), WHOLE)
    torch.save(
        {name: t.clone() for name, t in tensors_in(tmp_path / "base").items()}, tmp_path / "base/pytorch_model.bin"
    )
    (tmp_path / "base" / "model.safetensors").unlink()
    assert torch.equal(opened(tmp_path / "base").value(UP), exact[UP])
