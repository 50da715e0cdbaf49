"""What a run asks of cuDNN, bitsandbytes, FlashAttention-4 and the packages of recurrent kernels."""

import functools
import importlib.util
import sys

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from distrain.cli import main
from tests.support import gpu, oracle, tiny
from tests.support.ranks import Ranks
from tests.support.runs import EPS, Trial

pytestmark = pytest.mark.gpu

# A stand-in with the signature and the results of flash-attn-4 4.0.0b43's public function.
FLASH_ATTENTION_4 = """
from torch.nn.attention.varlen import varlen_attn

def flash_attn_varlen_func(q, k, v, qv=None, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None,
                           max_seqlen_k=None, *, softmax_scale=None, causal=False, window_size=(None, None)):
    assert qv is None and causal
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    window = (-1 if window_size[0] is None else window_size[0], 0)
    bounds = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return varlen_attn(q, k, v, *bounds, scale=softmax_scale, window_size=window), None
"""
FAILING_FLA = """
import torch

class Rule(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        if "{when}" == "forward":
            raise RuntimeError("this Triton is not supported")
        return v.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise RuntimeError("this Triton is not supported")

def chunk_gated_delta_rule(q, k, v, **_):
    return Rule.apply(v), None
"""


def write_modules(folder, **sources):
    """Keywords are module names, with `__` for the dot."""
    for name, source in sources.items():
        parts = name.split("__")
        if importlib.util.find_spec(parts[0]):
            pytest.skip(f"the real {parts[0]} is installed")
        folder.joinpath(*parts).mkdir(parents=True)
        for depth in range(1, len(parts) + 1):
            folder.joinpath(*parts[:depth], "__init__.py").write_text(source if depth == len(parts) else "")
    return str(folder)


def install(folder):
    sys.path.append(folder)


def main_with(folder, words):
    install(folder)
    return main(words)


def test_flash_attention_4_is_called_by_its_public_function(tmp_path, model_of):
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("needs Hopper or Blackwell")
    site = write_modules(tmp_path / "site", flash_attn__cute=FLASH_ATTENTION_4, cutlass="")
    trial = Trial(tmp_path, model_of("gemma3_text"), train__precision="bf16", optim__lr=1e-3)
    gpu.train(trial, before=functools.partial(install, site))
    assert trial.status()["setup"]["kernels"]["attention"] == "variable-length FlashAttention-4"
    gpu.assert_near(trial.steps(), oracle.train(oracle.load(trial.model), trial.batches(), [1e-3] * 3, eps=EPS))


@pytest.mark.parametrize(("when", "kernels"), [("forward", "auto"), ("backward", "none")])
def test_a_failing_package_of_recurrent_kernels_is_named_at_start(tmp_path, model_of, when, kernels):
    site = write_modules(tmp_path / "site", fla__ops__gated_delta_rule=FAILING_FLA.format(when=when))
    trial = Trial(tmp_path, model_of("qwen3_5_text"), train__precision="bf16", layout__kernels=kernels)
    started = Ranks(1, main_with, site, trial.words())
    assert started.wait() == [2] and "Traceback" not in started.output
    assert "flash-linear-attention fails" in started.output and "this Triton is not supported" in started.output


def refuse_empty_tensors():
    def check(optimizer, *_):
        assert all(tensor.numel() for group in optimizer.param_groups for tensor in group["params"])

    register_optimizer_step_pre_hook(check)


def test_bitsandbytes_gets_no_empty_shard(tmp_path, model_of):
    """The gate of the shared expert has one row, so the second rank holds none of it."""
    keys = {"layout__engine": "fsdp", "optim__name": "paged_adamw_32bit", "optim__lr": 1e-3, "moe__balance": "none"}
    trial = Trial(tmp_path, model_of("qwen2_moe", num_hidden_layers=1), train__precision="bf16", **keys)
    gpu.train(trial, 2, before=refuse_empty_tensors)
    gpu.assert_near(trial.steps(), oracle.train(oracle.load(trial.model), trial.batches(), [1e-3] * 3, eps=EPS))


class CudnnWatcher(torch.overrides.TorchFunctionMode):
    """Collects, for each call of SDPA, whether cuDNN may serve it."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.nn.functional.scaled_dot_product_attention:
            self.seen.add(torch.backends.cuda.cudnn_sdp_enabled())
        return func(*args, **(kwargs or {}))


def watch_cudnn(words):
    torch.backends.cuda.enable_cudnn_sdp(True)
    with CudnnWatcher() as watcher:
        assert main(words) == 0
    return watcher.seen


@pytest.mark.parametrize("switch", ["batches", "attention", "generate"])
def test_cudnn_is_off_outside_the_call_that_passed_its_check(tmp_path, switch):
    model = tiny.save_text_model(tmp_path / "base")
    words = Trial(tmp_path, model, train__precision="bf16", train__steps=1).words(layout__kernels={switch: False})
    words = ["generate", str(model), "Hello", "--max-new-tokens", "2"] if switch == "generate" else words
    assert Ranks(1, watch_cudnn, words).results() == [{False}]
