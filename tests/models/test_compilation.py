"""Compilation: its graph breaks and recompiles, its results, and when `auto` takes it."""

import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from distrain import load_recipe
from distrain.kernels import compilation, packed_sequences
from distrain.planner.peak_memory import Machine
from distrain.runtime.world import World
from distrain.training.setup import plan_with, prepare
from tests.support import fake, oracle
from tests.support.micro_batches import batch_of, objective_of
from tests.support.runs import EPS, RATE, Trial, assert_like_oracle

WITH_LORA = [("llama", {"dropout": 0.1}), ("qwen3_moe", {"rank": 4, "experts": True})]


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "lora"), [("llama", None), ("deepseek_v3", None), *WITH_LORA])
def test_a_layer_compiles_to_one_graph_once_for_all_lengths(monkeypatch, kind, lora):
    is_dense_too = (kind, lora) == ("llama", None)
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(
        compilation, "compiled", functools.partial(compilation.compiled, backend=counter, fullgraph=True)
    )
    torch.compiler.reset()
    compilation._compiled_forward.cache_clear()
    objective = objective_of(kind, "cuda", lora)
    compilation.compile_layers(objective.language_model.model)
    forward = objective.language_model.model_forward
    forward.use_cudnn_attention({24} if is_dense_too else ())
    forward.refresh_working_weights()
    compilations = []
    for lengths in ([24] * 3, [19, 3, 31], [100], [7] * 9, [24] * 5):
        objective(batch_of(lengths, "cuda")).backward()
        compilations.append(counter.frame_count)
    compilation._compiled_forward.cache_clear()
    assert compilations[1:] == [(1 + is_dense_too) * compilations[0]] * 4 > [0]  # cuDNN's is a graph of its own


@pytest.mark.slow
def test_compiled_layers_train_as_plain_pytorch_does(tmp_path, model_of):
    trial = Trial(tmp_path, model_of("qwen3_moe", num_hidden_layers=1), moe__balance_weight=0.5)
    trial.train(layout__compile=True, layout__recompute=True, layout__micro_tokens=100)
    assert trial.status()["setup"]["compile"], trial.status()["setup"]["notes"]
    model = oracle.load(trial.model)
    assert_like_oracle(trial, model, oracle.train(model, trial.batches(), [RATE] * 3, eps=EPS, balance=0.5))


def test_auto_compiles_a_long_quantized_run_on_a_gpu(tmp_path, model_of):
    keys = {"model__lora": {"rank": 4}, "model__quantize": "nf4", "train__steps": 10**10}
    file, *overrides = Trial(tmp_path, model_of("llama"), **keys).words()
    job = prepare(load_recipe(file, overrides), World(torch.device("cpu")), machine=Machine("cuda", 1, 1, 8e10, "bf16"))
    assert plan_with(job, fake.gpu_kernels(has_experts=False)).layout.compile


def test_masks_are_probed_in_the_first_forward_pass_only(monkeypatch):
    objective = objective_of("gemma3_text")
    objective.language_model.model_forward.varlen = False
    first = objective(batch_of([19, 3]))
    monkeypatch.delattr(packed_sequences, "probe_mask")
    assert objective(batch_of([19, 3])) == first
