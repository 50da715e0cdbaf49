"""The CUDA path without a GPU: its shapes, its kernels' limits, and its graph breaks, recompiles and host syncs."""

import contextlib
import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend
from transformers.masking_utils import chunked_causal_mask_function

from benchmarks import count
from distrain import load_recipe
from distrain.engines.planner import Machine
from distrain.kernels import attention, compilation, experts, packed_sequences
from distrain.kernels.activation_checkpointing import checkpoint_layers
from distrain.runtime.world import World
from distrain.training.setup import plan_with, prepare
from tests.support import fake, oracle, stand_ins, tiny
from tests.support.micro_batches import batch_of, objective_of
from tests.support.runs import EPS, RATE, Trial, assert_like_oracle

KINDS = ["llama", "mistral", "qwen2_moe", "deepseek_v3"]
WITH_LORA = [("llama", {"dropout": 0.1}), ("qwen3_moe", {"rank": 4, "experts": True})]


@contextlib.contextmanager
def on_fake_tensors(kind, lora):
    if lora is None:
        with FakeTensorMode():
            yield objective_of(kind)
    else:
        adapted = objective_of(kind, lora=lora)  # PEFT cannot add its adapters to fake tensors
        with FakeTensorMode(allow_non_fake_inputs=True):
            yield adapted


@pytest.mark.parametrize("kind", KINDS)
def test_what_the_kernels_are_given_is_within_their_limits_and_means_the_same(monkeypatch, kind):
    monkeypatch.setattr(attention, "varlen_attn", stand_ins.varlen_attn)
    objective, batch = objective_of(kind), batch_of([19, 3, 30])

    def gradients():
        objective.zero_grad()
        objective(batch).backward()
        return torch.cat([parameter.grad.flatten() for parameter in objective.parameters()])

    with_kernels = gradients()
    objective.language_model.model_forward.varlen = False
    objective.language_model.model_forward.use_experts(experts.LOOPED)
    assert (with_kernels - gradients()).norm() < 0.05 * with_kernels.norm()


@pytest.mark.parametrize(("kind", "lora"), [*((kind, None) for kind in [*KINDS, "gpt_oss"]), *WITH_LORA])
@pytest.mark.slow
def test_no_pass_reads_a_value_from_the_device(kind, lora):
    """Reading a fake tensor's value raises, so a host sync anywhere in forward or backward fails this."""
    with on_fake_tensors(kind, lora) as objective:
        checkpoint_layers(objective.language_model.model)
        objective(batch_of([19, 3, 30])).backward()
    trained = [p for name, p in objective.named_parameters() if lora is None or "lora_" in name]
    assert trained and all(p.grad.shape == p.shape and p.grad.dtype == torch.float32 for p in trained)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_grouped_matmuls_strides_suit_cuda(is_transposed):
    with FakeTensorMode():
        inputs = torch.empty(37, 64, dtype=torch.bfloat16, device="cuda")
        weight = torch.empty(4, 64, 64, dtype=torch.bfloat16, device="cuda")
        ends = torch.empty(4, dtype=torch.int32, device="cuda")
        assert experts.grouped_matmul(inputs, weight if is_transposed else weight.mT, ends).shape == (37, 64)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "lora"), [("llama", None), ("deepseek_v3", None), *WITH_LORA])
def test_a_layer_compiles_to_one_graph_once_for_all_lengths(monkeypatch, kind, lora):
    is_dense_too = (kind, lora) == ("llama", None)
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(
        compilation, "compiled", functools.partial(compilation.compiled, backend=counter, fullgraph=True)
    )
    monkeypatch.setattr(attention, "DENSE_BACKEND", SDPBackend.FLASH_ATTENTION)
    torch.compiler.reset()
    compilation._compiled_forward.cache_clear()
    with on_fake_tensors(kind, lora) as objective:
        compilation.compile_layers(objective.language_model.model)
        forward = objective.language_model.model_forward
        forward.use_cudnn_attention({24} if is_dense_too else ())
        forward.refresh_working_weights()
        compilations = []
        for lengths in ([24] * 3, [19, 3, 31], [100], [7] * 9, [24] * 5):
            objective(batch_of(lengths)).backward()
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


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("qwen3_moe", ["model.lora.rank=4", "model.lora.experts=true"]),
        pytest.param("deepseek_v3", ["layout.recompute=true"], marks=pytest.mark.slow),
        pytest.param("llama", ["optim.name=muon"], marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_step_waits_for_the_device_once(kind, overrides):
    keys = ["train.global_batch_size=2", "layout.micro_tokens=20", *overrides]
    with count.fake_run(tiny.config_keys(kind), keys, row=20) as (job, _, steps):
        assert count.count_step(job, steps)[1] == 1


def test_a_mask_that_holds_tensors_is_probed_on_their_device(monkeypatch):
    """Llama 4's does. The meta device stands in for a GPU: it too refuses to mix with the host's tensors."""

    def chunked(size, device):
        return chunked_causal_mask_function(size, torch.zeros(1, dtype=torch.long, device=device))

    probe, probes = packed_sequences.probe_mask, []
    assert [probe(chunked(size, "cpu"), 16, "cpu").tolist() for size in (5, 16)] == [[0, 5], [16, 16]]
    monkeypatch.setattr(packed_sequences, "_pattern_of", lambda *arguments: probes.append(probe(*arguments)) or {})
    sequences = packed_sequences.PackedSequences(torch.zeros(2, device="meta"), (3,), 16, False)
    with packed_sequences.attending_within(sequences, []):
        packed_sequences._describe_mask(mask_function=chunked(5, "meta"), attention_mask=None)
    assert probes[0].is_meta


def test_masks_are_probed_in_the_first_forward_pass_only(monkeypatch):
    objective = objective_of("gemma3_text")
    objective.language_model.model_forward.varlen = False
    first = objective(batch_of([19, 3]))
    monkeypatch.delattr(packed_sequences, "probe_mask")
    assert objective(batch_of([19, 3])) == first
