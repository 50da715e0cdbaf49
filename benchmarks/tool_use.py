"""Trains a tiny model by GRPO on a task that only a tool can solve, and prints its held-out reward before and after.

    python -m benchmarks.tool_use FOLDER [--seeds 3]

The task is to give the secret digit of a three-digit key, which is a hash of it. Guessing is right one time in ten, as
no held-out key is trained on. A model with random weights would never write a call, so it first imitates chats that
show the form: four in five guess 0, and half of those that call the tool ignore its result, which is made up.
"""

import argparse
import hashlib
import json
import logging
import random
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast
from transformers.utils import get_json_schema

import distrain

MODEL = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
MODEL |= {"num_attention_heads": 4, "num_key_value_heads": 4, "max_position_embeddings": 256, "initializer_range": 0.1}
HELD_OUT_KEYS = 200
TEMPLATE = Path(distrain.__file__).parent / "data/encode/templates/chatml.jinja"


def look_up(key: str) -> int:
    """Gives the secret digit of a key.

    Args:
        key: Three digits.
    """
    return hashlib.sha256(key.encode()).digest()[0] % 10


def correct(completions: list[Any], secret: list[int], **_: Any) -> list[float]:
    last = [messages[-1] for messages in completions]
    return [
        float(each == {"role": "assistant", "content": str(right)}) for each, right in zip(last, secret, strict=True)
    ]


def question(key: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": f"What is the secret of {key}?"}]


def imitated_chat(key: str, draw: random.Random, share_of_calls: float) -> dict[str, Any]:
    messages, result, answer = question(key), str(draw.randrange(10)), "0"
    if draw.random() < share_of_calls:
        call = {"type": "function", "function": {"name": "look_up", "arguments": {"key": key}}}
        messages += [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": result}]
        answer = draw.choice([result, str(draw.randrange(10))])
    return {"messages": [*messages, {"role": "assistant", "content": answer}], "tools": [get_json_schema(look_up)]}


def save_tokenizer(chats: list[dict[str, Any]], folder: Path) -> None:
    """A token for each digit, and few for the text between them, so that rows are short."""
    backend = Tokenizer(models.BPE())
    pieces = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.Split("\n", "isolated")]
    backend.pre_tokenizer = pre_tokenizers.Sequence([*pieces, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    options = {"eos_token": "<|im_end|>", "chat_template": TEMPLATE.read_text()}
    render = PreTrainedTokenizerFast(tokenizer_object=backend, **options).apply_chat_template
    texts = [render(chat["messages"], tools=chat["tools"], tokenize=False) for chat in chats]
    special, alphabet = ["<|im_end|>", "<|im_start|>"], pre_tokenizers.ByteLevel.alphabet()
    between = [piece for text in texts for piece in text.replace(*special).split(special[1])]
    backend.train_from_iterator(
        between, trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    )
    PreTrainedTokenizerFast(tokenizer_object=backend, **options).save_pretrained(folder)


def imitating_model(folder: Path, keys: list[str], seed: int, steps: int = 400, share_of_calls: float = 0.2) -> Path:
    draw = random.Random(seed)
    chats = [imitated_chat(draw.choice(keys), draw, share_of_calls) for _ in range(16 * steps)]
    save_tokenizer(chats[:100], folder / "tokenizer")
    recipe = {"output_dir": folder / "imitation", "seed": seed, "data": {"train": chats}}
    recipe |= {"model": {"config": MODEL, "tokenizer": str(folder / "tokenizer")}, "optim": {"lr": 4e-3}}
    distrain.train(recipe | {"train": {"steps": steps, "global_batch_size": 16, "precision": "fp32"}})
    return folder / "imitation" / "final"


def rewards_before_and_after(folder: Path, seed: int) -> list[float]:
    keys = random.Random(seed).sample([f"{key:03}" for key in range(1000)], 1000)
    rows = [{"prompt": question(key), "secret": look_up(key)} for key in keys]
    recipe = {
        **{"output_dir": folder / "grpo", "seed": seed, "optim": {"lr": 1e-3}},
        "model": {"path": str(imitating_model(folder, keys[HELD_OUT_KEYS:], seed))},
        "data": {"train": rows[HELD_OUT_KEYS:], "eval": rows[:HELD_OUT_KEYS]},
        "objective": {"name": "grpo", "rewards": [correct]},
        "rollout": {"tools": [look_up], "max_new_tokens": 48, "max_turns": 2},
        "train": {"steps": 40, "global_batch_size": 8, "eval_at_start": True, "precision": "fp32"},
    }
    distrain.train(recipe)
    lines = map(json.loads, (folder / "grpo" / "metrics.jsonl").read_text().splitlines())
    first, *_, last = (line["eval_reward"] for line in lines if "eval_reward" in line)
    return [first, last]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    logging.disable(logging.INFO)
    print("| seed | held-out reward before | after |\n| --- | --- | --- |")
    for seed in range(args.seeds):
        before, after = rewards_before_and_after(args.folder / f"seed-{seed}", seed)
        print(f"| {seed} | {before:.3f} | {after:.3f} |", flush=True)


if __name__ == "__main__":
    main()
