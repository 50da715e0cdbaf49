"""Sinks, soft-capping, chunks and recurrent layers on packed rows, with and without the GPU's kernels."""

import copy
import importlib.machinery
import itertools
import sys
import types

import pytest
import torch
from torch.nn.attention.varlen import varlen_attn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.qwen3_next import modeling_qwen3_next

from distrain.kernels import attention, portable_attention, registry
from distrain.kernels.activation_checkpointing import checkpoint_layers
from distrain.kernels.packed_sequences import LengthGroups
from distrain.models.language_model import LanguageModel
from tests.support import gpu, oracle, tiny
from tests.support.micro_batches import batch_of
from tests.support.runs import RATE, Trial, assert_like_oracle

slow = pytest.mark.slow


def train_like_plain_pytorch(tmp_path, folder, ranks=1, **keys):
    trial = Trial(tmp_path, folder, optim__name="sgd", train__steps=2, moe__balance="none").train(ranks, **keys)
    model = oracle.load(folder)
    assert_like_oracle(trial, model, oracle.train(model, trial.batches(steps=2), [RATE] * 2, sgd=True))
    assert trial.status()["setup"]["kernels"]["batches"] == "flat"
    return trial.status()["setup"]


def train_in_bf16(tmp_path, folder):
    trial = Trial(tmp_path, folder, moe__balance="none", optim__lr=1e-3, train__steps=2).train(train__precision="bf16")
    gpu.assert_near_oracle(trial)
    return trial.status()["setup"]


def install(monkeypatch, name, **members):
    package = types.ModuleType(name)
    vars(package).update(members, __spec__=importlib.machinery.ModuleSpec(name, None))
    monkeypatch.setitem(sys.modules, name, package)


@pytest.mark.parametrize("kind", ["gpt_oss", "gemma2"])
def test_rows_longer_than_a_block_of_queries(tmp_path, model_of, monkeypatch, kind):
    monkeypatch.setattr(portable_attention, "_FEWEST_QUERIES", 16)
    monkeypatch.setitem(portable_attention.SCORES_AT_ONCE, "cpu", 1)
    assert train_like_plain_pytorch(tmp_path, model_of(kind))["kernels"]["attention"] == "in blocks of queries"


def test_positions_that_a_layer_counts_itself_start_again_in_each_row(tmp_path, model_of):
    """Llama 4 scales queries from a place on that no row reaches here, but that the micro-batch does."""
    changes = {"no_rope_layer_interval": 2, "floor_scale": 64, "attn_scale": 2.0}
    train_like_plain_pytorch(tmp_path, model_of("llama4_text", **changes))


@slow
@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
def test_recurrent_layers_on_ranks_with_different_documents(tmp_path, model_of, engine):
    keys = {"layout__engine": engine, "layout__recompute": engine == "fsdp", "layout__micro_tokens": 100}
    train_like_plain_pytorch(tmp_path, model_of("qwen3_next"), 2, **keys)


def test_groups_pad_little_and_give_each_token_back():
    lengths = (3, 500, 1, 41, 40, 498, 3, 250)
    groups, tokens = LengthGroups(lengths, torch.device("cpu")), torch.arange(sum(lengths))
    assert groups.shapes == [(2, 500), (1, 250), (3, 41), (2, 3)]
    assert torch.equal(groups.join(groups.split(tokens)), tokens)


def test_a_layer_that_runs_again_has_its_own_documents_and_is_stock_without_any(model_of, kernels_of):
    stock = oracle.load(model_of("lfm2"))
    model = LanguageModel(copy.deepcopy(stock), kernels_of("lfm2"), torch.float32, 64)
    assert kernels_of("lfm2").needs_whole_documents and not kernels_of("gpt_oss").needs_whole_documents
    checkpoint_layers(model.model)
    first, _ = (model.predict(batch_of(lengths)).log_probs.sum() for lengths in ([9, 3], [4, 8]))
    prompts = {"input_ids": torch.tensor([[5, 6, 7], [8, 9, 10]]), "max_new_tokens": 5, "use_cache": True}
    with model.model_forward.stock_attention():
        assert torch.equal(model.model.generate(**prompts), stock.generate(**prompts))
    (-first).backward()
    sum(oracle.summed_loss(stock, {"input_ids": [5] * n, "labels": [5] * n}) for n in (9, 3)).backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, stock)), atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
def test_a_backward_that_ignores_the_sinks_is_done_without(kernels_of, monkeypatch):
    stock = torch.ops.torch_attn

    def backward(gradient, query, key, value, output, logsumexp, starts, *rest):
        without_sinks = stock._varlen_attn(query, key, value, starts, *rest[:4], *rest[5:], **attention._GQA_OPTION)
        return stock._varlen_attn_backward(gradient, query, key, value, *without_sinks[:2], starts, *rest)

    operators = types.SimpleNamespace(_varlen_attn=stock._varlen_attn, _varlen_attn_backward=backward)
    monkeypatch.setattr(attention, "VARLEN_OPERATORS", operators)
    assert "differ" in kernels_of("gpt_oss").refused[registry.VARLEN_ATTENTION.name]


@pytest.mark.gpu
def test_one_wide_head_does_not_cost_the_other_layers_their_kernel(tmp_path, model_of, monkeypatch):
    widths = set()

    def kernel(query, *rest, **options):
        widths.update([query.shape[2]] * (len(query) == sum(tiny.UNEQUAL_LENGTHS)))
        return varlen_attn(query, *rest, **options)

    monkeypatch.setattr(attention, "varlen_attn", kernel)
    model = oracle.load(model_of("gemma4_text", global_head_dim=264))
    model.model.layers[1].self_attn.q_norm.weight.data /= 16  # Gemma 4 leaves the scale of its scores to this weight
    model.save_pretrained(tmp_path / "base")
    (note,) = train_in_bf16(tmp_path, tmp_path / "base")["notes"]
    assert widths == {8} and "flash attention: in layers with heads 264 wide" in note


@pytest.mark.gpu
def test_soft_capping_takes_flash_attn_where_it_is_installed_and_right(tmp_path, model_of, kernels_of, monkeypatch):
    @torch.autocast("cuda", enabled=False)
    def kernel(query, key, value, starts, *_, softmax_scale, causal, window_size, softcap):
        keys, values = (t.float().repeat_interleave(query.shape[1] // t.shape[1], dim=1) for t in (key, value))
        scores = softmax_scale * torch.einsum("qhd,khd->hqk", query.float(), keys)
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        place = torch.arange(len(query), device=query.device)
        document, behind = torch.bucketize(place, starts, right=True), place[:, None] - place
        seen = (document[:, None] == document) & (behind >= 0) & ((behind <= window_size[0]) | (window_size[0] < 0))
        return torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen, -torch.inf).softmax(2), values).to(query.dtype)

    assert kernels_of("gemma2").notes == ["running without flash attention with soft-capping: pip install flash-attn"]
    install(
        monkeypatch,
        "flash_attn",
        flash_attn_varlen_func=lambda *inputs, **keys: kernel(*inputs, **keys | {"softcap": 0}),
    )
    assert "differ" in kernels_of("gemma2").refused[registry.SOFTCAP_ATTENTION.name]
    install(monkeypatch, "flash_attn", flash_attn_varlen_func=kernel)
    setup = train_in_bf16(tmp_path, model_of("gemma2"))
    assert setup["notes"] == [] and "soft-capping" in setup["kernels"]["attention"]


@pytest.mark.parametrize("fault", [None, "not installed", "no reset"])
@pytest.mark.gpu
def test_recurrent_kernels_are_taken_where_they_reset_their_state(tmp_path, model_of, kernels_of, monkeypatch, fault):
    convolve, recur = modeling_qwen3_next.causal_conv1d_fn, modeling_qwen3_next.torch_chunk_gated_delta_rule

    def convolution(inputs, *args, seq_idx=None, cu_seq_lens_q=None, **options):
        parts = [inputs] if seq_idx is None else inputs.split(seq_idx[0].bincount().tolist(), dim=2)
        return torch.cat([convolve(part, *args, **options) for part in parts], dim=2)

    def delta_rule(query, key, value, g, beta, cu_seqlens=None, seq_idx=None, **options):
        is_whole = cu_seqlens is None or fault == "no reset"
        spans = itertools.pairwise([0, None] if is_whole else cu_seqlens.tolist())
        parts = [recur(*(t[:, start:end] for t in (query, key, value, g, beta)), **options) for start, end in spans]
        return torch.cat([output for output, _ in parts], dim=1), None

    if fault != "not installed":
        install(monkeypatch, "fla")
        install(monkeypatch, "causal_conv1d")
        monkeypatch.setattr(modeling_qwen3_next, "causal_conv1d_fn", convolution)
        monkeypatch.setattr(modeling_qwen3_next, "torch_chunk_gated_delta_rule", delta_rule)
    if fault:
        (note,) = kernels_of("qwen3_next").notes
        assert "recurrent layers" in note
        assert note.endswith("pip install causal-conv1d flash-linear-attention") == (fault == "not installed")
    else:
        setup = train_in_bf16(tmp_path, model_of("qwen3_next"))
        assert (setup["notes"], setup["kernels"]["recurrent"]) == ([], "variable-length kernels")


def test_position_embeddings_get_each_rows_own_positions(tmp_path):
    """BART's decoder ignores the positions that it is given, and has fewer than this micro-batch has tokens."""
    sizes = {"d_model": 32, "decoder_layers": 2, "decoder_ffn_dim": 48, "max_position_embeddings": 64, "dropout": 0.0}
    config = AutoConfig.for_model("bart", vocab_size=tiny.VOCABULARY, init_std=0.1, **sizes)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    train_like_plain_pytorch(tmp_path, tmp_path / "base")
