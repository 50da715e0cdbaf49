"""Tiny random models, rows and tokenizers."""

import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCABULARY = 97  # odd, so that no number of ranks divides the embedding
UNEQUAL_LENGTHS = (2, 61, 5, 33, 3, 17, 48)

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
_EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
_LATENT = _EXPERTS | {
    **{"kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 8, "num_key_value_heads": 4},
    **{"n_routed_experts": 4, "n_shared_experts": 1, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1},
}
_WINDOWED = {"head_dim": 8, "sliding_window": 6}
_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"]}
_GATED_DELTA = {
    **{"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 2},
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 8, "head_dim": 8},
}

ARCHITECTURES = {
    "llama": {},
    "qwen3": {"head_dim": 16, "tie_word_embeddings": True},
    "qwen2_moe": _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 24},
    "qwen3_moe": _EXPERTS | {"num_experts": 4, "head_dim": 8},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": _LATENT | {"q_lora_rank": 16},
    "deepseek_v2": _LATENT | {"q_lora_rank": None},
    "mistral": _WINDOWED,
    "qwen2": {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    "gemma2": _WINDOWED | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
    "gemma3_text": _WINDOWED | _ALTERNATING | {"final_logit_softcapping": 2.0},
    "gemma4_text": _WINDOWED
    | _ALTERNATING
    | {"global_head_dim": 16, "vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 3.0, "embedding_multiplier": 2.0, "attention_multiplier": 0.5},
    "granitemoe": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt_oss": _WINDOWED | _ALTERNATING | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "llama4_text": {"head_dim": 8, "attention_chunk_size": 20, "num_local_experts": 4, "intermediate_size_mlp": 48},
    "phi": {},
    "phi3": {},
    "gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "gpt_neox": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "dropout": 0.0},
    "bloom": {},
    "falcon": {"alibi": True},
    "mamba": {"state_size": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_next": _EXPERTS | _GATED_DELTA | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "qwen3_5_text": _GATED_DELTA,
    "nemotron_h": {"layers_block_type": ["mamba", "attention", "mlp"], "num_hidden_layers": 3, "head_dim": 8}
    | {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 8, "n_groups": 2, "chunk_size": 16},
}


def config_keys(kind, **changes):
    return {"model_type": kind} | _COMMON | ARCHITECTURES[kind] | changes


def save_model(folder, kind, **changes):
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**config_keys(kind, **changes))).save_pretrained(folder)
    return folder


def make_rows(lengths=UNEQUAL_LENGTHS, seed=0):
    """The first third of each is a prompt, which is not learned."""
    draw = random.Random(seed)
    all_ids = [[draw.randrange(3, VOCABULARY - 1) for _ in range(length)] for length in lengths]
    return [{"input_ids": ids, "labels": [-100] * (len(ids) // 3) + ids[len(ids) // 3 :]} for ids in all_ids]


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), encoding="utf-8")
    return path


def save_tokenizer(folder):
    """A token a byte, after <pad>, <s> and </s>: 259 in all."""
    symbols = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>").save_pretrained(folder)
    return folder


def save_text_model(folder, kind="llama", **changes):
    return save_tokenizer(save_model(folder, kind, **{"vocab_size": 259, "max_position_embeddings": 1024} | changes))
