"""The CUDA path without a GPU: its shapes, its kernels' limits, and its graph breaks, recompiles and host syncs."""

import contextlib
import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F
from transformers import AutoConfig, AutoModelForCausalLM

from distrain.kernels import attention, compilation, device_checks, experts, registry
from distrain.kernels.activation_checkpointing import checkpoint_layers
from distrain.kernels.base import Unsupported
from distrain.kernels.trial import KernelTrial
from distrain.models.dummy import build_dummy_model
from tests.support import fake, oracle, tiny
from tests.support.micro_batches import batch_of, objective_of
from tests.support.runs import EPS, RATE, Trial, assert_like_oracle

KINDS = ["llama", "mistral", "qwen2_moe", "deepseek_v3"]
CPU = torch.device("cpu")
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


def varlen_by_its_documentation(
    query, key, value, starts, key_starts, longest, longest_key, *, scale, window_size, enable_gqa=False
):
    """Asserts the limits of the flash kernel, and computes what it documents."""
    assert query.dtype == key.dtype == value.dtype and query.dtype in (torch.bfloat16, torch.float16)
    assert query.shape[2] == key.shape[2] == value.shape[2] <= 256 and query.shape[2] % 8 == 0
    assert all(tensor.ndim == 3 and tensor.stride(2) == 1 for tensor in (query, key, value))
    assert starts.dtype == torch.int32 and starts is key_starts and starts[-1] == len(query)
    assert starts.diff().max() <= longest == longest_key and window_size[1] == 0
    assert enable_gqa or query.shape[1] == key.shape[1]
    place = torch.arange(len(query))
    document, behind = torch.bucketize(place, starts, right=True), place[:, None] - place
    seen = (document[:, None] == document) & (behind >= 0) & ((behind <= window_size[0]) | (window_size[0] < 0))
    heads_first = (tensor.transpose(0, 1) for tensor in (query, key, value))
    return F.scaled_dot_product_attention(*heads_first, seen, scale=scale, enable_gqa=enable_gqa).transpose(0, 1)


@pytest.mark.parametrize("kind", KINDS)
def test_what_the_kernels_are_given_is_within_their_limits_and_means_the_same(monkeypatch, kind):
    monkeypatch.setattr(attention, "varlen_attn", varlen_by_its_documentation)
    objective, batch = objective_of(kind), batch_of([19, 3, 30])

    def gradients():
        objective.zero_grad()
        objective(batch).backward()
        return torch.cat([parameter.grad.flatten() for parameter in objective.parameters()])

    with_kernels = gradients()
    objective.language_model.model_forward.varlen = False
    objective.language_model.model_forward.use_experts(experts.LOOPED)
    assert (with_kernels - gradients()).norm() < 0.05 * with_kernels.norm()


@pytest.mark.parametrize("is_faulty", [False, True])
def test_the_start_up_check_tells_a_faulty_kernel_from_a_sound_one(monkeypatch, is_faulty):
    def kernel(*arguments, window_size, **options):
        return varlen_by_its_documentation(*arguments, window_size=(-1, 0) if is_faulty else window_size, **options)

    monkeypatch.setattr(attention, "varlen_attn", kernel)
    config = AutoConfig.for_model(**tiny.config_keys("mixtral", sliding_window=6))
    dummy = build_dummy_model(AutoModelForCausalLM._model_mapping[type(config)], config, CPU)
    trial = KernelTrial(dummy, CPU, torch.bfloat16, 64)
    chosen = registry.select_kernels(trial)
    registry.GROUPED_MM.check(trial, chosen)
    with pytest.raises(Unsupported) if is_faulty else contextlib.nullcontext():
        registry.VARLEN_ATTENTION.check(trial, chosen)


@pytest.mark.parametrize(("kind", "lora"), [*((kind, None) for kind in KINDS), *WITH_LORA])
def test_no_pass_reads_a_value_from_the_device(monkeypatch, kind, lora):
    """Reading a fake tensor's value raises, so a host sync anywhere in forward or backward fails this."""
    monkeypatch.setattr(attention, "_window_of", fake.window_on_the_host)
    with on_fake_tensors(kind, lora) as objective:
        checkpoint_layers(objective.language_model.model)
        objective(batch_of([19, 3, 30])).backward()
    trained = [p for name, p in objective.named_parameters() if lora is None or "lora_" in name]
    assert trained and all(p.grad.shape == p.shape and p.grad.dtype == torch.float32 for p in trained)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_grouped_products_strides_suit_cuda(is_transposed):
    with FakeTensorMode():
        inputs = torch.empty(37, 64, dtype=torch.bfloat16, device="cuda")
        weight = torch.empty(4, 64, 64, dtype=torch.bfloat16, device="cuda")
        ends = torch.empty(4, dtype=torch.int32, device="cuda")
        assert experts.grouped_matmul(inputs, weight if is_transposed else weight.mT, ends).shape == (37, 64)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "lora"), [("llama", None), ("deepseek_v3", None), *WITH_LORA])
def test_a_layer_compiles_to_one_graph_once_for_all_lengths(monkeypatch, kind, lora):
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(
        compilation, "compiled", functools.partial(compilation.compiled, backend=counter, fullgraph=True)
    )
    monkeypatch.setattr(attention, "_window_of", fake.window_on_the_host)
    torch.compiler.reset()
    compilation._compiled_forward.cache_clear()
    with on_fake_tensors(kind, lora) as objective:
        compilation.compile_layers(objective.language_model.model)
        compilations = []
        for lengths in ([19, 3, 31], [100], [7] * 9):
            objective(batch_of(lengths)).backward()
            compilations.append(counter.frame_count)
    compilation._compiled_forward.cache_clear()
    assert compilations[0] == compilations[-1] > 0


@pytest.mark.slow
def test_compiled_layers_train_as_plain_pytorch_does(tmp_path, model_of):
    trial = Trial(tmp_path, model_of("qwen3_moe", num_hidden_layers=1), moe__balance_weight=0.5)
    trial.train(layout__compile=True, layout__recompute=True, layout__micro_tokens=100)
    assert trial.status()["setup"]["compile"], trial.status()["setup"]["notes"]
    model = oracle.load(trial.model)
    assert_like_oracle(trial, model, oracle.train(model, trial.batches(), [RATE] * 3, eps=EPS, balance=0.5))


def test_a_compiler_that_fails_is_said_and_done_without(tmp_path, model_of, monkeypatch, capsys):
    monkeypatch.setattr(device_checks, "compiled", lambda function: lambda *inputs: 2 * function(*inputs))
    assert not Trial(tmp_path, model_of("llama")).train(layout__compile=True).status()["setup"]["compile"]
    assert "running without compilation: its results differ" in capsys.readouterr().out
