"""Tiny random vision-language models with their tokenizer, template and processor, and their stock inputs."""

import copy
import functools
import json

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.published import WRAPPERS

FAMILIES = ("smolvlm", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "gemma3", "gemma4", "mistral3")
VOCABULARY = 320

# A turn is `<s>ROLE\nCONTENT</s>`, and an image is the family's mark.
TEMPLATE = (
    "{% for message in messages %}{{ '<s>' + message.role + '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}MARK{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}{{ '<s>assistant\\n' }}{% endif %}"
)
_QWEN_TOKENS = {
    **{"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"},
    **{"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"},
}
_TILES = {f"tile_{row}_{column}_token": f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)}
_TOKENS = {
    "smolvlm": {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"}
    | {"global_image_token": "<global-img>", "end_of_utterance_token": "<end_of_utterance>", **_TILES},
    "gemma3": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
    "gemma4": {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    | {"video_token": "<|video|>", "audio_token": "<|audio|>"},
    "mistral3": {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"},
}
_MARKS = {"smolvlm": "<image>", "gemma3": "<start_of_image>", "gemma4": "<|image|>", "mistral3": "[IMG]"}
_QWEN_MARK = "<|vision_start|><|image_pad|><|vision_end|>"


def _size(height, width):
    return {"height": height, "width": width}


_QWEN_IMAGES = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 2, "merge_size": 2}
_QWEN_IMAGES |= {"size": {"shortest_edge": 16, "longest_edge": 400}}
# The processor's class, its own keys, and its image processor's.
_PROCESSORS = {
    "smolvlm": (
        "Idefics3Processor",
        {"image_seq_len": 4},
        {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 32}}
        | {"max_image_size": {"longest_edge": 16}},
    ),
    "qwen2_5_vl": ("Qwen2_5_VLProcessor", {}, _QWEN_IMAGES),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5"), ("Qwen3VLProcessor", {}, _QWEN_IMAGES)),
    "gemma3": (
        "Gemma3Processor",
        {"image_seq_length": 4},
        {"image_processor_type": "Gemma3ImageProcessor", "size": _size(16, 16)},
    ),
    "gemma4": (
        "Gemma4Processor",
        {"image_seq_length": 70},
        {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 2, "max_soft_tokens": 70}
        | {"pooling_kernel_size": 2},
    ),
    "mistral3": (
        "PixtralProcessor",
        {"patch_size": 4, "spatial_merge_size": 2},
        {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 32}, "patch_size": _size(4, 4)},
    ),
}


def _config_keys(family):
    """The model's type, and its keys. Towers have two layers, and weights that are large enough to matter."""
    like = {"smolvlm": "mistral3", "qwen2_5_vl": "qwen3_vl", "qwen3_vl_moe": "qwen3_vl"}.get(family, family)
    keys = copy.deepcopy(WRAPPERS[like])
    text, vision = keys["text_config"], keys["vision_config"]
    text |= {"vocab_size": VOCABULARY, "max_position_embeddings": 1024}
    vision |= {"depth" if "depth" in vision else "num_hidden_layers": 2, "initializer_range": 0.1}
    if family == "smolvlm":
        text |= {"model_type": "llama"}
        del vision["model_type"], vision["head_dim"]
        vision |= {"patch_size": 4}
        return "idefics3", keys | {"scale_factor": 2, "pad_token_id": 0}
    if family == "qwen2_5_vl":
        del text["rope_parameters"]["mrope_interleaved"], vision["deepstack_visual_indexes"]
        vision |= {"window_size": 8, "fullatt_block_indexes": [1]}
    if family == "qwen3_vl_moe":
        text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    if family == "gemma4":
        text |= {"use_bidirectional_attention": "vision", "vocab_size_per_layer_input": VOCABULARY}
        vision |= {"pooling_kernel_size": 2, "position_embedding_size": 64}
    if family == "mistral3":
        vision |= {"patch_size": 4, "image_size": 32}
    return family, keys


def _save_tokenizer(folder, family):
    """A token a byte, after <pad>, <s> and </s>; then the family's own."""
    symbols = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        **{"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"},
        extra_special_tokens=_TOKENS.get(family, _QWEN_TOKENS),
        chat_template=TEMPLATE.replace("MARK", _MARKS.get(family, _QWEN_MARK)),
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_processor(folder, family):
    """Returns the tokenizer."""
    tokenizer = _save_tokenizer(folder, family)
    processor, own, of_images = _PROCESSORS[family]
    (folder / "processor_config.json").write_text(json.dumps(own | {"processor_class": processor}))
    (folder / "preprocessor_config.json").write_text(json.dumps(of_images | {"processor_class": processor}))
    return tokenizer


def save_vision_model(folder, family, **changes):
    tokenizer = save_processor(folder, family)
    model_type, keys = _config_keys(family)
    config = transformers.AutoConfig.for_model(model_type, **keys | changes)
    for role, token in _TOKENS.get(family, _QWEN_TOKENS).items():
        for key in (f"{role}_id", f"{role}_index"):
            if hasattr(config, key):
                setattr(config, key, tokenizer.convert_tokens_to_ids(token))
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for parameter in model.parameters():  # Gemma's projector starts at zero
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def picture(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


@functools.cache
def _stock_parts(folder):
    name = json.loads((folder / "processor_config.json").read_text())["processor_class"]
    needs_torchvision = name.startswith(("Qwen", "Gemma4", "Pixtral"))
    loader = transformers.AutoImageProcessor if needs_torchvision else transformers.AutoProcessor
    return transformers.AutoTokenizer.from_pretrained(folder), name, loader.from_pretrained(folder)


def stock_inputs(folder, messages, images, add_generation_prompt=False):
    """What stock transformers gives the model for one chat."""
    tokenizer, name, processor = _stock_parts(folder)
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=add_generation_prompt)
    if not images:
        return dict(tokenizer(text, return_tensors="pt"))
    if isinstance(processor, transformers.ProcessorMixin):
        return dict(processor(text=[text], images=[images], return_tensors="pt"))
    options, token = {"patch_size": 8} if name.startswith("Pixtral") else {}, tokenizer.image_token
    inputs = dict(processor(images, return_tensors="pt", **options))
    if name.startswith("Qwen"):
        runs = [token * (patches // 4) for patches in inputs["image_grid_thw"].prod(1).tolist()]
    elif name.startswith("Pixtral"):
        runs = ["[IMG_BREAK]".join([token * w] * h) + "[IMG_END]" for h, w in (inputs["image_sizes"] // 8).tolist()]
    else:
        counts = inputs.pop("num_soft_tokens_per_image").tolist()
        runs = [tokenizer.boi_token + token * count + tokenizer.eoi_token for count in counts]
    text = "".join(part + run for part, run in zip(text.split(token), [*runs, ""], strict=True))
    inputs |= tokenizer(text, return_tensors="pt")
    types = {"mm_token_type_ids": (inputs["input_ids"] == tokenizer.image_token_id).long()}
    return inputs if name.startswith("Pixtral") else inputs | types
