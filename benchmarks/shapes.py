"""The shapes of some published models, as config keys. No weights are needed to plan or simulate them."""

from typing import Any


def _shape(
    kind: str, vocabulary: int, hidden: int, mlp: int, layers: int, heads: tuple[int, int, int], **keys: Any
) -> Any:
    sizes = {"vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers}
    attention = dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True))
    return {"model_type": kind, "max_position_embeddings": 1 << 20, **sizes, **attention, **keys}


SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3-8B": _shape("qwen3", 151936, 4096, 12288, 36, (32, 8, 128)),
    "Qwen3-30B-A3B": _shape(
        "qwen3_moe",
        151936,
        2048,
        6144,
        48,
        (32, 4, 128),
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
    ),
    "gpt-oss-20b": _shape("gpt_oss", 201088, 2880, 2880, 24, (64, 8, 64), num_local_experts=32, num_experts_per_tok=4),
    "Gemma-2-9B": _shape("gemma2", 256000, 3584, 14336, 42, (16, 8, 256)),
    "Qwen3.5-9B": _shape("qwen3_5_text", 248320, 4096, 12288, 32, (16, 4, 256)),
    "Llama-70B": _shape("llama", 128256, 8192, 28672, 80, (64, 8, 128)),
}
QWEN3_0_6B = _shape("qwen3", 151936, 1024, 3072, 28, (16, 8, 128), tie_word_embeddings=True)
