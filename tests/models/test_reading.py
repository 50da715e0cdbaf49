"""Reading parts of tensors, and quantized weights that are very large or compiled."""

import itertools

import pytest
import torch

from distrain import ModelConfig
from distrain.models import loading, quantize
from distrain.models.spec import ModelSpec
from distrain.models.weights import FileWeights
from distrain.runtime.world import World
from tests.support import oracle, published
from tests.support.runs import Trial

CPU = torch.device("cpu")


def opened(path, **keys):
    return loading.starting_model(ModelSpec(ModelConfig(path=str(path), **keys)), 0, World(CPU))


@pytest.mark.parametrize("stored", ["files", "fp8", "checkpoint"])
def test_rows_are_those_of_the_whole_tensor(tmp_path, stored):
    in_fp8 = published.deepseek_v3(tmp_path)
    path = in_fp8 if stored == "fp8" else tmp_path / "plain"
    expected = oracle.load(tmp_path / "plain").state_dict()
    if stored == "checkpoint":
        path = Trial(tmp_path, path, train__steps=1, moe__balance="none").train(optim__lr=0).out / "checkpoints/step-1"
    lazy_model = opened(path)
    for name, whole in expected.items():
        cuts = [0, 1, 1, 3, len(whole)]
        parts = [lazy_model.rows(name, *pair) for pair in itertools.pairwise(cuts)]
        torch.testing.assert_close(torch.cat(parts), whole, atol=0, rtol=0)


def test_a_quarter_of_the_experts_costs_a_quarter_of_the_reading(model_of, monkeypatch):
    lazy_model, read, sizes = opened(model_of("qwen3_moe")), FileWeights.read, []
    monkeypatch.setattr(FileWeights, "read", lambda *args: sizes.append((t := read(*args)).numel()) or t)
    assert lazy_model.rows("model.layers.0.mlp.experts.gate_up_proj", 1, 2).numel() == sum(sizes)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
@pytest.mark.slow
def test_a_tensor_past_what_bitsandbytes_can_count_is_quantized_in_chunks(monkeypatch, kind):
    from bitsandbytes import functional

    sizes, weight = [], torch.randn(7, 90, 65, generator=torch.Generator().manual_seed(0))
    whole = quantize.pack(weight, kind, False, torch.float32)
    name = {"nf4": "quantize_4bit", "int8": "int8_vectorwise_quant"}[kind]
    stock = getattr(functional, name)
    monkeypatch.setattr(functional, name, lambda rows, **options: sizes.append(rows.numel()) or stock(rows, **options))
    monkeypatch.setattr(quantize, "MOST_ELEMENTS", 20_000)
    packed, dequantize = quantize.pack(weight, kind, False, torch.float32)
    assert len(sizes) > 2 and max(sizes) <= 20_000
    assert torch.equal(packed, whole[0])
    torch.testing.assert_close(dequantize(packed), whole[1](whole[0]), atol=0.05, rtol=0)  # the scales' own rounding


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_quantized_layers_share_one_compiled_graph(model_of, kind):
    lazy_model, graphs = opened(model_of("llama"), quantize=kind), []
    lazy_model.fill(lazy_model.model.parameters(), CPU, torch.float32)
    torch.compiler.reset()
    run = torch.compile(lambda mlp, x: mlp(x), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    inputs = torch.randn(3, 32, requires_grad=True)
    for layer in lazy_model.model.model.layers:
        torch.testing.assert_close(run(layer.mlp, inputs), layer.mlp(inputs))
    assert len(graphs) == 1
