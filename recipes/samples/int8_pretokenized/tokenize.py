"""Turns questions.jsonl into padded rows of ids: python tokenize.py MODEL FOLDER"""

import json
import sys
from pathlib import Path

from datasets import Dataset
from transformers import AutoTokenizer

WIDTH = 48


def padded_row(tokenizer: AutoTokenizer, question: str, answer: str) -> dict[str, list[int]]:
    prompt = tokenizer.encode(f"Question: {question}\nAnswer:")
    learned = [*tokenizer.encode(f" {answer}", add_special_tokens=False), tokenizer.eos_token_id]
    padding = max(0, WIDTH - len(prompt) - len(learned))
    return {
        "input_ids": prompt + learned + [tokenizer.eos_token_id] * padding,
        "attention_mask": [1] * (len(prompt) + len(learned)) + [0] * padding,
        "labels": [-100] * len(prompt) + learned + [-100] * padding,
    }


if __name__ == "__main__":
    model, folder = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(model)
    lines = Path(__file__).with_name("questions.jsonl").read_text(encoding="utf-8").splitlines()
    Dataset.from_list([padded_row(tokenizer, **json.loads(line)) for line in lines]).save_to_disk(folder)
