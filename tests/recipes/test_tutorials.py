"""The tutorials' commands, as they stand in the docs, work and print no warning. Models and runs are made small."""

import re
import shlex
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests.support import tiny
from tests.support.quiet import run_without_warning

DOCS = Path(__file__).parents[2] / "docs"
CHATML = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
SMALLER = {
    r"HuggingFaceTB/SmolLM2-135M": "stand-in",
    r'"\*\.py"': '"b*.py"',
    r"max_length=256": "max_length=32",
    r"steps=400": "steps=20",
    r"warmup_steps=30": "warmup_steps=2",
    r"train\.steps=60": "train.steps=2",
    r'"vocab_size": 4096': '"vocab_size": 320',
    # A random model never scores, and a best step from before any training rightly gets a warning.
    r"eval_at_start=True,  # step 0 shows": "#",
}


def smaller(text):
    for pattern, replacement in SMALLER.items():
        text = re.sub(pattern, replacement, text)
    return text


def commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    lines = smaller("".join(blocks).replace("\\\n", " ")).splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("distrain ")]


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(DOCS.glob("tutorial-*.md")), ids=lambda page: page.stem)
def test_a_tutorial_prints_no_warning(tmp_path, monkeypatch, page):
    monkeypatch.chdir(tmp_path)
    tiny.save_text_model(tmp_path / "stand-in")
    tokenizer = AutoTokenizer.from_pretrained(tiny.save_text_model(tmp_path / "stand-in-Instruct"))
    tokenizer.chat_template = CHATML
    tokenizer.save_pretrained(tmp_path / "stand-in-Instruct")
    for words in commands(page):
        run_without_warning(words)
        if words[0] == "init":
            recipe = Path(f"{words[1]}.py")
            recipe.write_text(smaller(recipe.read_text(encoding="utf-8")), encoding="utf-8")
    assert list(tmp_path.glob("runs/*/final"))
