"""The tutorials' commands, as they stand in the docs, work and print no warning. Models and runs are made small."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests.support import tiny
from tests.support.quiet import run_without_warning
from tests.support.vision_models import save_vision_model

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
    r"train\.steps=32": "train.steps=3",
    r"--step 14": "--step 2",
    r"skip_steps=14-15": "skip_steps=1-2",
    r'"vocab_size": 4096': '"vocab_size": 320',
    r"HuggingFaceTB/SmolVLM-256M-Instruct": "stand-in-vlm",
    r'"longest_edge": 256': '"longest_edge": 32',
    r'"train": 640, "test": 64': '"train": 56, "test": 2',
    r"eval_rows=32,\n": "eval_rows=8,\n",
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
    return [shlex.split(line, comments=True) for line in lines if line.startswith(("distrain ", "python samples/"))]


def make_smaller(path):
    path.write_text(smaller(path.read_text(encoding="utf-8")), encoding="utf-8")
    return str(path)


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(DOCS.glob("tutorial-*.md")), ids=lambda page: page.stem)
def test_a_tutorial_prints_no_warning(tmp_path, monkeypatch, page):
    monkeypatch.chdir(tmp_path)
    tiny.save_text_model(tmp_path / "stand-in")
    tokenizer = AutoTokenizer.from_pretrained(tiny.save_text_model(tmp_path / "stand-in-Instruct"))
    tokenizer.chat_template = CHATML
    tokenizer.save_pretrained(tmp_path / "stand-in-Instruct")
    (tmp_path / "stand-in-vlm").mkdir()
    save_vision_model(tmp_path / "stand-in-vlm", "smolvlm")
    for program, *words in commands(page):
        if program == "python":
            runpy.run_path(make_smaller(Path(words[0])), run_name="__main__")
            continue
        run_without_warning(words)
        if words[0] == "init":
            make_smaller(Path(f"{words[1]}.py"))
    assert list(tmp_path.glob("runs/*/final"))
