"""The parts of the `vlm` jobs: chats about drawn pictures, SmolVLM's shape with random weights, and TRL's side."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOL_VLM_SHAPE = {
    **{"model_type": "idefics3", "scale_factor": 4, "pad_token_id": 0},
    "text_config": {"model_type": "llama", "vocab_size": 49280, "hidden_size": 576, "num_hidden_layers": 30}
    | {"intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3, "max_position_embeddings": 8192},
    "vision_config": {"hidden_size": 768, "num_hidden_layers": 12, "intermediate_size": 3072}
    | {"num_attention_heads": 12, "image_size": 512, "patch_size": 16},
}
LORA_TARGETS = r".*text_model.*_proj"  # for PEFT: the layers that distrain adapts by default
_PIXELS_PER_TOKEN_SIDE = 64
_WORDS = [
    "the",
    "a",
    "red",
    "green",
    "blue",
    "large",
    "small",
    "circle",
    "square",
    "line",
    "is",
    "lies",
    "left",
    "right",
    "of",
    "above",
    "below",
    "and",
    "beside",
    "near",
]
_SPECIAL_TOKENS = [
    "<pad>",
    "<|im_start|>",
    "<end_of_utterance>",
    "<image>",
    "<fake_token_around_image>",
    "<global-img>",
]
_TEMPLATE = (
    "<|im_start|>{% for message in messages %}{{ message.role }} {% if message.content is string %}"
    "{{ message.content }}{% else %}{% for part in message.content %}{{ part.text or '<image>' }}{% endfor %}"
    "{% endif %}<end_of_utterance>{% endfor %}{% if add_generation_prompt %}assistant {% endif %}"
)


def processor_kwargs(tile: int) -> dict[str, Any]:
    """One tile of that side for each image."""
    edge, tokens = {"longest_edge": tile}, (tile // _PIXELS_PER_TOKEN_SIDE) ** 2
    return {"do_image_splitting": False, "size": edge, "max_image_size": edge, "image_seq_len": tokens}


def rows(words: list[int], folder: Path, size: tuple[int, int] = (640, 480)) -> list[dict[str, Any]]:
    """Each has a JPEG of its own, and so many words, of which a third are the question."""
    draw, made = np.random.default_rng(0), []
    for number, length in enumerate(words):
        _picture(draw, size).save(path := folder / f"{number}.jpg")
        question, answer = (" ".join(draw.choice(_WORDS, n)) for n in (length // 3, length - length // 3))
        made.append(
            {
                "prompt": [{"role": "user", "content": question}],
                "completion": [{"role": "assistant", "content": answer}],
                "images": [str(path)],
            }
        )
    return made


def _picture(draw: np.random.Generator, size: tuple[int, int]) -> Image.Image:
    picture = Image.new("RGB", size, "white")
    for x, y, side, *colour in draw.integers(256, size=(12, 6)).tolist():
        ImageDraw.Draw(picture).ellipse((2 * x, y, 2 * x + side, y + side), tuple(colour))
    return picture


def save_random_model(keys: dict[str, Any], folder: Path) -> None:
    """With a processor, and a tokenizer that knows only the rows' words, so that nothing is downloaded."""
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokens = [*_SPECIAL_TOKENS, "user", "assistant", *_WORDS, "?"]
    backend = Tokenizer(models.WordLevel({token: id for id, token in enumerate(tokens)}, "?"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        **{"pad_token": "<pad>", "eos_token": "<end_of_utterance>", "extra_special_tokens": _SPECIAL_TOKENS},
        chat_template=_TEMPLATE,
    ).save_pretrained(folder)
    processor = {"processor_class": "Idefics3Processor", "image_processor_type": "Idefics3ImageProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    config = transformers.AutoConfig.for_model(**keys, image_token_id=tokens.index("<image>"))
    transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def trl_trainer(path: str, tile: int, rows: list[dict[str, Any]], arguments: dict[str, Any], **common: Any) -> Any:
    import datasets
    import transformers
    import trl

    processor = transformers.AutoProcessor.from_pretrained(path, **processor_kwargs(tile))
    dataset = datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))
    workers = 0 if arguments["use_cpu"] else 8  # a CPU has no core to spare for them
    config = trl.SFTConfig(**arguments, max_length=None, dataloader_num_workers=workers)
    return trl.SFTTrainer(args=config, train_dataset=dataset, processing_class=processor, **common)


def timed_work(model: str, tile: int, rows_file: str, first_row: int) -> tuple[list[int], int, float]:
    """The length of each row from that one on, their learned tokens, and the FLOPs of the tower's forward pass."""
    from distrain import Recipe
    from distrain.data import prepare_corpus
    from distrain.models.spec import ModelSpec

    data = {"train": rows_file, "processor_kwargs": processor_kwargs(tile)}
    recipe = Recipe(output_dir="unused", model={"path": model}, data=data)
    spec = ModelSpec(recipe.model)
    train, tower = prepare_corpus(recipe, spec.limits()).train, spec.config.vision_config
    timed = [train.row(int(id)) for id in train.in_file_order(np.arange(first_row, train.rows_per_epoch))]
    patches, width = (tile // tower.patch_size) ** 2, tower.hidden_size
    per_patch = 2 * width * (4 * width + 2 * tower.intermediate_size + 2 * patches) * tower.num_hidden_layers
    return [len(row) for row in timed], sum(row.learned for row in timed), len(timed) * patches * per_patch
