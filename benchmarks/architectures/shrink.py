"""Makes a tiny random model of any architecture in transformers, with stock code only.

Widths shrink by rules on the config's key names. Head widths stay, since RoPE settings depend on them. The depth is the
least that still has every kind of layer, as told by each layer's modules and its entries in the config's lists.
"""

import copy
import re
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from benchmarks.architectures.published import FOR_IMAGES, PUBLISHED

VOCABULARY = 256
FIRST_PLAIN_TOKEN = 64  # special tokens lie below
VOCABULARY_WITH_IMAGES = 512  # a token for each byte, and the processor's
MOST_PARAMETERS = 30e6

CLASS_NAMES = {**modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, **modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES}

_IN_PIXELS = ("window_size", "image_size")
_DEPTH = r"(num_|n_)?(hidden_|decoder_|encoder_|transformer_)?(layers?|blocks)|depth"
_WIDTH = r"hidden_size|d_model|n_embd|emb_dim|embed_dim|dim|width"
_HEADS = r"(num_|n_)?(decoder_|encoder_)?(attention_)?heads?"
_AT_MOST = {
    r".*vocab_size.*|n_words": VOCABULARY,
    r".*(intermediate|ffn|inner|mlp|d_ff|dff|feed_forward|moe)_?(hidden_)?(size|dim)?(_mlp)?": 64,
    r".*(lora_rank|per_layer_input)": 32,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts|num_selected_experts|experts_per_token": 2,
    r"n_groups?|topk_group|num_expert_groups?|.*_n_groups|o_groups|n_head_kv|kv_n_heads|.*kv_heads": 1,
    r"index(er)?_n_heads": 32,  # with fewer, many keys score exactly 0, and an indexer's choice among them is arbitrary
    r"(linear|index|swa)_.*heads": 2,
    r"index_topk|indexer_budget": 8,  # so that an indexer leaves out keys of short rows too
    r"index_kpool|compress_rates": 4,
    r"(mamba_)?d_state|(ssm_)?state_size|(mamba_)?chunk_size": 16,
    r"sliding_window(_size)?|attention_chunk_size|window_size": 8,
    r".*(dropout|pdrop|layerdrop|jitter|drop_path|drop_rate).*": 0,
}


def model_class(model_type: str) -> Any:
    """The class that published configs name: the wrapper, where there is one."""
    return getattr(transformers, CLASS_NAMES[model_type])


def full_size_config(model_type: str) -> Any:
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(PUBLISHED.get(model_type, {})))
    config.architectures = [CLASS_NAMES[model_type]]
    return config


def tiny_model(model_type: str, *, for_images: bool = False) -> Any:
    config = full_size_config(model_type)
    build, keys = model_class(model_type), config.to_dict()
    in_pixels = {key: value for key, value in (keys.get("vision_config") or {}).items() if key in _IN_PIXELS}
    _narrow(keys)
    if for_images:
        _fit_tower(keys, in_pixels, FOR_IMAGES.get(model_type, {}))
    deep = _on_meta(build, type(config), keys)
    for part in _parts(keys):
        keys = _shallowest(build, type(config), keys, part, _kinds(deep))
    if (size := _on_meta(build, type(config), keys).num_parameters()) > MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = build._from_config(type(config).from_dict(copy.deepcopy(keys)), dtype=torch.float32)
    for parameter in model.parameters():  # zeros and ones would hide a lost or swapped tensor
        parameter.data = parameter.data.nan_to_num(0, 0, 0) + 0.02 * torch.randn_like(parameter)
    return model


def _fit_tower(keys: dict[str, Any], in_pixels: dict[str, Any], changes: dict[str, Any]) -> None:
    """Many default configs join a tower and a text model of different widths. An image needs many tokens."""
    vision, text = keys.get("vision_config") or {}, keys.get("text_config") or keys
    output = "out_hidden_size" if "out_hidden_size" in vision else "hidden_size" if "embed_dim" in vision else None
    vision |= ({output: text.get("hidden_size")} if output else {}) | in_pixels
    text |= dict.fromkeys(_find(text, "vocab_size(_per_layer_input)?"), VOCABULARY_WITH_IMAGES)
    text |= {key: max(text[key], 8192) for key in _find(text, "max_position_embeddings")}
    vision |= changes.get("vision_config", {})
    keys |= {key: value for key, value in changes.items() if key != "vision_config"}


def _on_meta(build: Any, config_class: Any, keys: dict[str, Any]) -> Any:
    with torch.device("meta"):
        return build._from_config(config_class.from_dict(copy.deepcopy(keys)))


def _find(keys: dict[str, Any], pattern: str) -> list[str]:
    return [key for key, value in keys.items() if re.fullmatch(pattern, key) and type(value) is int]


def _parts(keys: dict[str, Any], path: tuple[str, ...] = ()) -> list[tuple[str, ...]]:
    """The config and each config within it."""
    inner = (
        key for key, value in keys.items() if isinstance(value, dict) and re.search("config$|decoder|encoder", key)
    )
    return [path, *(part for key in inner for part in _parts(keys[key], (*path, key)))]


def _at(keys: dict[str, Any], path: tuple[str, ...]) -> dict[str, Any]:
    return _at(keys[path[0]], path[1:]) if path else keys


def _narrow(keys: dict[str, Any]) -> None:
    widths: dict[int, int] = {}
    special: dict[int, int] = {}
    parts = [_at(keys, path) for path in sorted(_parts(keys), key=lambda path: "text_config" not in path)]
    for part in parts:
        _narrow_attention(part, widths)
    for part in parts:
        for key, value in part.items():
            if re.search("token_(id|index)s?$", key):
                part[key] = _each(value, lambda id_: id_ if id_ < 8 else special.setdefault(id_, 8 + len(special)))
            elif most := [most for pattern, most in _AT_MOST.items() if re.fullmatch(pattern, key)]:
                part[key] = _each(value, lambda number, most=most[0]: min(number, type(number)(most)))
            elif re.search("size|dim|width|channels", key) and not re.fullmatch(_WIDTH, key) and "head" not in key:
                part[key] = _each(value, lambda size: widths.get(size, size) if size > 512 else size)
        _fit_state_space_heads(part)
        part |= {key: True for key in ("is_decoder", "causal") if key in part}


def _each(value: Any, change: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_each(item, change) for item in value]
    if isinstance(value, dict):
        return {key: _each(item, change) for key, item in value.items()}
    return change(value) if type(value) in (int, float) else value


def _narrow_attention(part: dict[str, Any], widths: dict[int, int]) -> None:
    heads = _find(part, _HEADS)
    head_count = part[heads[0]] if heads else 1
    for key in _find(part, _WIDTH):
        has_own_head_width = not heads or any(part.get(name) for name in ("head_dim", "qk_rope_head_dim"))
        narrow = 64 if has_own_head_width else 2 * (part[key] // head_count)
        if has_own_head_width and heads and part.get("head_dim") == part[key] // head_count:
            narrow = 2 * part["head_dim"]  # the key may be derived, and not read
        widths.setdefault(part[key], narrow)
        part[key] = narrow
    part |= dict.fromkeys(heads, 2)
    for key in _find(part, r".*key_value_heads"):
        part[key] = 1 if "kv_lora_rank" not in part and part[key] < head_count else 2
    if "attention_hidden_size" in part:  # Zamba's attention also sees the embeddings
        part |= {"attention_hidden_size": 2 * part["hidden_size"], "attention_head_dim": part["hidden_size"]}
    for overrides in (part.get("per_layer_config") or {}).values():
        overrides |= dict.fromkeys(_find(overrides, _HEADS), 2) | dict.fromkeys(_find(overrides, ".*value_heads"), 1)


def _fit_state_space_heads(part: dict[str, Any]) -> None:
    """Mamba's heads must fill its inner width exactly."""
    if expand := part.get("mamba_expand") or part.get("expand"):
        inner = int(expand * part["hidden_size"])
        heads = _find(part, r"mamba_n(um)?_heads|n_mamba_heads|num_heads")
        part |= dict.fromkeys(heads, 2) | dict.fromkeys(_find(part, "mamba_d_ssm"), inner)
        head_width = r"mamba_(d_head|head_?dim)" + ("|head_dim" if "num_heads" in heads else "")
        part |= dict.fromkeys(_find(part, head_width), inner // 2)


def _kinds(model: Any) -> set[Any]:
    def kind(layer: Any) -> frozenset[Any]:
        marks = ("layer_type", "is_kv_shared_layer", "use_rope", "is_sliding", "attention_type")
        return frozenset(
            (name, type(module).__name__, *(str(getattr(module, mark, None)) for mark in marks))
            for name, module in layer.named_modules()
        )

    return {kind(layer) for module in model.modules() if isinstance(module, torch.nn.ModuleList) for layer in module}


def _shallowest(build: Any, config_class: Any, keys: dict[str, Any], path: tuple[str, ...], kinds: set[Any]) -> Any:
    """Towers get two layers at most. The text model gets as many as it takes to keep its kinds."""
    part = _at(keys, path)
    depth = max([part[key] for key in _find(part, _DEPTH)] or [len(part.get("layers_block_type") or ())])
    is_tower = bool(path) and not re.search("text|decoder|language|llm", path[-1])
    for count in [count for count in (2, 3, 4, 5, 6, 8, 12) if count < depth]:
        trial = copy.deepcopy(keys)
        _cut(_at(trial, path), depth, count)
        try:
            if _kinds(_on_meta(build, config_class, trial)) >= kinds or is_tower:
                return trial
        except Exception:  # this architecture has a rule on its depth
            continue
    return keys


def _cut(part: dict[str, Any], depth: int, count: int) -> None:
    """Keeps the first layers, and the last in place of the last of those if the config lists it as another kind."""
    lists = [key for key, value in part.items() if isinstance(value, list) and len(value) == depth]
    entries = [repr([part[key][layer] for key in lists]) for layer in range(depth)]
    firsts = sorted({entries.index(entry) for entry in entries})
    kept = list(range(count))
    if len(firsts) > count or firsts[-1] >= count:
        kept = sorted([*firsts, *(layer for layer in range(depth) if layer not in firsts)][:count])
    if part.get("num_kv_shared_layers"):  # the last layers reuse the keys of earlier ones of their type
        part["num_kv_shared_layers"] = count // 2
        kept = (kept if count < 2 * len(firsts) else [*firsts * count][: count // 2] * 2 + firsts[-1:])[:count]
    for key, value in part.items():
        if key in lists:
            part[key] = [value[layer] for layer in kept]
        elif key == "per_layer_config" and value:
            by_layer = {int(layer): overrides for layer, overrides in value.items()}
            part[key] = {str(new): by_layer[old] for new, old in enumerate(kept) if old in by_layer}
        elif re.search("layer|ind(ex|ic)", key) and isinstance(value, list) and all(type(v) is int for v in value):
            part[key] = [layer for layer in value if layer < count]
    part |= {key: count for key in _find(part, _DEPTH) if part[key] > count}
