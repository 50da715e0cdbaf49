"""Config keys for types whose default config does not build, or lacks a kind of layer that published models have."""

_GLM_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [8, 12, 12]}
_GLM_TEXT = {"text_config": {"rope_parameters": _GLM_ROPE}}
_GEMMA4 = {"num_kv_shared_layers": 12, "enable_moe_block": True, "num_experts": 8, "top_k_experts": 2}
_GEMMA4 |= {"moe_intermediate_size": 704}
_LATENT_MOE = {"num_experts_per_tok": 6, "first_k_dense_replace": 1}
_HEAD = {"head_dim": 128}
_IMAGE_TOKENS = {"vocabulary_map": {"<image>": 9, "<|extra_200|>": 10}}
_OMNI = {"vision_start_token_id": 151652}

PUBLISHED = {
    "bamba": {"attn_layer_indices": [1, 18, 27]},
    "chameleon": _IMAGE_TOKENS,
    "dbrx": {"attn_config": {"rope_theta": 5e5, "clip_qkv": 8.0}},
    "deepseek_v2": _LATENT_MOE,
    "dots1": _LATENT_MOE | {"n_routed_experts": 128, "n_shared_experts": 2},
    "emu3": _IMAGE_TOKENS,
    "gemma4": {"text_config": _GEMMA4, "vision_config": {}, "audio_config": {}},
    "gemma4_text": _GEMMA4,
    "glm46v": _GLM_TEXT,
    "glm4v": _GLM_TEXT,
    "glm4v_moe": {"text_config": _GLM_TEXT["text_config"] | _HEAD},
    "glmga": _GLM_TEXT,
    "granitemoehybrid": {"layer_types": ["mamba", "attention", "mamba", "mamba"] * 8},
    "hunyuan_v1_dense": _HEAD,
    "hunyuan_v1_moe": _HEAD | {"num_experts": 64, "moe_topk": 8},
    "kolibri1_1": {"num_hidden_layers": 10},  # over 50, its rounding to 4 bits makes stock code differ from itself
    "lfm2": {"full_attn_idxs": [2, 5, 8]},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    "ministral": _HEAD,
    "nemotron": {"num_key_value_heads": 8},
    "qwen2_5_omni_thinker": _OMNI,
    "qwen3_omni_moe_thinker": _OMNI | {"text_config": _HEAD},
    "xmod": {"default_language": "en_XX"},
}

# For types whose default tower and projector do not fit each other.
_SMALL_TILES = {"vision_config": {"image_size": 56, "patch_size": 14}}
FOR_IMAGES = {
    "aria": {"vision_config": {"image_size": 490, "patch_size": 14}},
    **dict.fromkeys(("aya_vision", "idefics3", "smolvlm", "ovis2"), _SMALL_TILES),
    "mllama": {"vision_config": {"intermediate_layers_indices": [0], "vision_output_dim": 320, "image_size": 56}},
    "vipllava": {"vision_feature_layers": [-2, -1]},
    "gemma3": _SMALL_TILES | {"mm_tokens_per_image": 4},
}
