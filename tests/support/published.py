"""Tiny random models whose files are laid out as the published ones are: names, dtypes, extra tensors and config keys.

Each builder writes `folder/published`, and `folder/plain` with the same weights as stock transformers saves them.
"""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import tiny

_TEXT = {key: value for key, value in tiny.config_keys("llama").items() if key != "model_type"}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_IMAGES = _TOWER | {"image_size": 16, "patch_size": 8}
_LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2},
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
_WINDOWS = {"head_dim": 8, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_QWEN_TOWER |= {"num_position_embeddings": 16, "patch_size": 2}

WRAPPERS = {
    "qwen3_5": {
        "text_config": _TEXT | _LINEAR_ATTENTION | {"head_dim": 32, "rope_parameters": _MROPE},
        "vision_config": _QWEN_TOWER,
    },
    "qwen3_vl": {
        "text_config": _TEXT | {"head_dim": 8, "rope_parameters": _MROPE},
        "vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0]},
    },
    "gemma3": {
        "text_config": _TEXT | _WINDOWS,
        "vision_config": _IMAGES | {"vision_use_head": False},
        "mm_tokens_per_image": 4,
    },
    "gemma4": {
        # Its global layers have wider heads, and its last layers reuse the keys and values of earlier ones.
        "text_config": _TEXT
        | _WINDOWS
        | {"num_hidden_layers": 4, "layer_types": 2 * _WINDOWS["layer_types"], "num_kv_shared_layers": 2}
        | {"global_head_dim": 16, "vocab_size_per_layer_input": tiny.VOCABULARY, "hidden_size_per_layer_input": 8}
        | {"pad_token_id": 0},
        "vision_config": _TOWER
        | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "position_embedding_size": 8},
    },
    "mistral3": {
        "text_config": _TEXT | {"model_type": "mistral", "head_dim": 8},
        "vision_config": _IMAGES | {"model_type": "pixtral", "head_dim": 8},
    },
}


def stock_class(folder):
    return getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def edit_json(path, remove=(), **keys):
    content = {key: value for key, value in json.loads(path.read_text()).items() if key not in remove}
    path.write_text(json.dumps(content | keys))


def save_wrapper(folder, kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(WRAPPERS[kind])))
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return folder


def _publish(plain, tensors, **config):
    """In two shards with an index, so that some weight lies apart from its scales."""
    folder = plain.with_name("published")
    folder.mkdir()
    files = {name: f"model-0000{1 + number % 2}-of-00002.safetensors" for number, name in enumerate(sorted(tensors))}
    for file in set(files.values()):
        save_file({name: tensors[name].contiguous() for name in files if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "config.json").write_text(json.dumps(json.loads((plain / "config.json").read_text()) | config))
    return folder


def _replace_weights(plain, tensors):
    save_file({name: t.contiguous() for name, t in tensors.items()}, plain / "model.safetensors", {"format": "pt"})


def in_fp8(weight, block):
    """The e4m3 weight, its scales, and what they stand for. A block at a time, so that edge blocks can be partial."""
    scales = torch.empty([-(-size // block) for size in weight.shape])
    stored, exact = torch.empty_like(weight, dtype=torch.float8_e4m3fn), torch.empty_like(weight)
    for row, column in torch.cartesian_prod(*map(torch.arange, scales.shape)).tolist():
        part = slice(row * block, (row + 1) * block), slice(column * block, (column + 1) * block)
        scales[row, column] = weight[part].abs().max() / 448
        stored[part] = (weight[part] / scales[row, column]).to(stored.dtype)
        exact[part] = stored[part].float() * scales[row, column]
    return stored, scales, exact


def deepseek_v3(folder, block=16):
    """Its last stored layer is for multi-token prediction, and transformers never loads it."""
    plain = tiny.save_model(folder / "plain", "deepseek_v3")
    exact = tensors_in(plain)
    exact |= {name.replace("layers.1.", "layers.2."): -t for name, t in exact.items() if "layers.1." in name}
    extra = {"eh_proj": (32, 64), "enorm": (32,), "hnorm": (32,), "shared_head.head": (tiny.VOCABULARY, 32)}
    exact |= {f"model.layers.2.{name}.weight": torch.randn(shape) for name, shape in extra.items()}
    stored = dict(exact)
    for name in [name for name in exact if "_proj" in name and "eh_proj" not in name]:
        stored[name], stored[f"{name}_scale_inv"], exact[name] = in_fp8(exact[name], block)
    _replace_weights(plain, exact)
    fp8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [block, block]}
    return _publish(plain, stored, quantization_config=fp8, num_nextn_predict_layers=1)


def gpt_oss(folder):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    plain = tiny.save_model(folder / "plain", "gpt_oss", intermediate_size=64)
    exact, stored = tensors_in(plain), tensors_in(plain)
    for name in [name for name in exact if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        exact[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    _replace_weights(plain, exact)
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return _publish(plain, stored, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": kept})


def qwen3_5(folder):
    plain = save_wrapper(folder / "plain", "qwen3_5")
    stored = tensors_in(plain) | {"mtp.fc.weight": torch.randn(32, 64), "mtp.norm.weight": torch.randn(32)}
    _replace_weights(plain, stored)
    return _publish(plain, stored)


def gemma3(folder):
    """Saved by transformers 4, whose SigLIP had one more level of names."""
    plain = save_wrapper(folder / "plain", "gemma3")
    stored = {name.replace("vision_tower.", "vision_tower.vision_model."): t for name, t in tensors_in(plain).items()}
    _replace_weights(plain, stored)
    return _publish(plain, stored)


def gemma4(folder):
    plain = save_wrapper(folder / "plain", "gemma4")
    return _publish(plain, tensors_in(plain))


def mistral3(folder):
    """As Ministral 3 and Devstral: FP8 with one scale for each tensor, and a second copy in Mistral's own format."""
    plain = save_wrapper(folder / "plain", "mistral3")
    exact, stored = tensors_in(plain), tensors_in(plain)
    for name in [name for name in exact if "language_model" in name and "_proj" in name]:
        stored[name], scale, exact[name] = in_fp8(exact[name], block=1000)
        stored |= {f"{name}_scale_inv": scale.reshape(()), name.replace("weight", "activation_scale"): torch.ones(())}
    _replace_weights(plain, exact)
    fp8 = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    fp8["modules_to_not_convert"] = ["model.vision_tower", "model.multi_modal_projector", "lm_head"]
    return _publish(plain, stored, quantization_config=fp8)


LAYOUTS = {builder.__name__: builder for builder in (gpt_oss, deepseek_v3, qwen3_5, gemma3, gemma4, mistral3)}
