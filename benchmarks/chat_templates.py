"""Runs every chat template of the installed TRL over chats of each kind, and judges what distrain would learn.

    python benchmarks/chat_templates.py [PATTERN] [--show]

Every text in the chats is a unique word, so the judge only has to look where each word lands. It uses stock
transformers and none of distrain's rendering. The exit status is 1 if any chat has a fault.
"""

import argparse
import importlib.util
import itertools
import json
import logging
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from distrain import UserError, load_recipe
from distrain.data import ModelLimits, prepare_corpus

SAID = re.compile(r"(?:Answer|Thought|Argument)\d")
CONTEXT = re.compile(r"(?:Question|System|Result|Manual)\d")
THOUGHT_MARKERS = [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>", "<channel|>")]
# The models' tokenizers are not at hand, so whatever looks like a control token in a template becomes one.
CONTROL_TOKEN = re.compile(r"<[|｜][^\s<>'\"]+>|<\w+\|>|<(?:start|end)_of_\w+>")
PLAIN_KINDS = ("plain", "multi-turn")


def user(number: int) -> dict[str, Any]:
    return {"role": "user", "content": f"Question{number}?"}


def answer(number: int, reasoning: str | None = None) -> dict[str, Any]:
    message = {"role": "assistant", "content": f"Answer{number}."}
    if reasoning == "inline":
        return message | {"content": f"<think>Thought{number}.</think>{message['content']}"}
    return message | ({reasoning: f"Thought{number}."} if reasoning else {})


def tool_round(*numbers: int, as_text: bool = False, **more: str) -> list[dict[str, Any]]:
    calls, results = [], []
    for number in numbers:
        arguments = {"city": f"Argument{number}"}
        function = {"name": "forecast", "arguments": json.dumps(arguments) if as_text else arguments}
        calls.append({"id": f"call0000{number}", "type": "function", "function": function})
        results.append(
            {"role": "tool", "name": "forecast", "tool_call_id": calls[-1]["id"], "content": f"Result{number}"}
        )
    return [{"role": "assistant", "content": "", "tool_calls": calls, **more}, *results]


def with_tools(*messages: dict[str, Any]) -> dict[str, Any]:
    city = {"city": {"type": "string", "description": "A city"}}
    parameters = {"type": "object", "properties": city, "required": ["city"]}
    function = {"name": "forecast", "description": "Manual1", "parameters": parameters}
    return {"messages": list(messages), "tools": [{"type": "function", "function": function}]}


CHATS = {
    "plain": {"messages": [user(1), answer(1)]},
    "multi-turn": {"messages": [user(1), answer(1), user(2), answer(2), user(3), answer(3)]},
    "system": {"messages": [{"role": "system", "content": "System1."}, user(1), answer(1), user(2), answer(2)]},
    "reasoning inline": {"messages": [user(1), answer(1, "inline"), user(2), answer(2, "inline")]},
    "reasoning in a field": {"messages": [user(1), answer(1, "reasoning_content"), user(2), answer(2, "thinking")]},
    "tool call": with_tools(user(1), *tool_round(1), answer(1)),
    "tool call as JSON text": with_tools(user(1), *tool_round(1, as_text=True), answer(1)),
    "three rounds of calls": with_tools(
        user(1), *tool_round(1), *tool_round(2), answer(1), user(2), *tool_round(3), answer(2)
    ),
    "parallel calls": with_tools(user(1), *tool_round(1, 2), answer(1)),
    "text and a call": with_tools(user(1), *tool_round(1, content="Answer3."), answer(1)),
    "reasoning and a call": with_tools(user(1), *tool_round(1, reasoning_content="Thought3."), answer(1, "reasoning")),
}
SAME_TARGET = {"reasoning in a field": "reasoning inline", "tool call as JSON text": "tool call"}


class Outcome(NamedTuple):
    """What became of one chat under one template."""

    verdict: str  # learned, refused or fault
    detail: str
    is_renderable: bool  # whether the stock template takes the chat, and shows all that the assistant said last
    targets: list[str]


def template_files(pattern: str = "*") -> list[Path]:
    package = importlib.util.find_spec("trl")
    assert package and package.origin, "Install TRL: pip install -r requirements-dev.txt"
    return sorted(Path(package.origin).with_name("chat_templates").glob(f"{pattern}.jinja"))


def tokenizer_for(template: str) -> Any:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: at for at, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokens = set(CONTROL_TOKEN.findall(template))
    backend.add_special_tokens(sorted(tokens))
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)


def stock_rendering(tokenizer: Any, messages: list[dict[str, Any]], tools: Any, **settings: Any) -> str:
    """Empty if the template fails. Content is given as text, or as parts where the template shows only those."""
    as_parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    for form in (messages, as_parts):
        try:
            text = tokenizer.apply_chat_template(form, tools=tools, tokenize=False, **settings)
        except Exception:
            continue
        if "Question1" in text:
            return text
    return ""


def is_renderable(tokenizer: Any, chat: dict[str, Any]) -> bool:
    """Whether each answer shows in full when it is the last. A thought that the template cuts counts as shown."""
    messages = chat["messages"]
    return all(
        set(SAID.findall(re.sub("<think>.*?</think>", "", json.dumps(message))))
        <= set(SAID.findall(stock_rendering(tokenizer, messages[: at + 1], chat.get("tools"))))
        for at, message in enumerate(messages)
        if message["role"] == "assistant"
    )


def learn(folder: Path, chat: dict[str, Any]) -> tuple[list[tuple[str, str]], list[str], str]:
    """Each learned span with all the text before it, the stop tokens, and the warnings."""
    (folder / "chat.jsonl").write_text(json.dumps(chat))
    data = {"train": folder / "chat.jsonl", "cache_dir": folder / "cache", "workers": 1, "max_length": 100_000}
    recipe = load_recipe({"model": {"path": folder}, "data": data})
    logger, said = logging.getLogger("distrain"), BufferingHandler(1000)
    logger.addHandler(said)
    try:
        corpus = prepare_corpus(recipe, ModelLimits(str(folder), None, None, growable=False))
    finally:
        logger.removeHandler(said)
    decode, spans = corpus.tokenizer.decode, []
    for row in map(corpus.train.row, range(corpus.train.rows_per_epoch)):
        edges = np.flatnonzero(np.diff(row.labels != -100, prepend=False, append=False)).reshape(-1, 2)
        spans += [(decode(row.input_ids[:start]), decode(row.input_ids[start:end])) for start, end in edges]
    warnings = "\n".join(record.getMessage() for record in said.buffer if record.levelno >= logging.WARNING)
    return spans, [decode([token]) for token in corpus.stop_token_ids], warnings


def faults(tokenizer: Any, chat: dict[str, Any], spans: list[tuple[str, str]], stops: list[str]) -> Iterator[str]:
    messages = chat["messages"]
    answers = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    if len(spans) != len(answers):
        yield f"{len(spans)} spans for {len(answers)} answers"
    if spans[0][0] != stock_rendering(tokenizer, messages[: answers[0]], chat.get("tools"), add_generation_prompt=True):
        yield "not the prompt that inference sends"
    for at, (prompt, target) in zip(answers, spans, strict=False):
        if CONTEXT.search(target) or Counter(SAID.findall(target)) - Counter(SAID.findall(json.dumps(messages[at]))):
            yield f"learns a prompt, or a text twice: {target!r}"
        if lost := set(CONTEXT.findall(json.dumps(messages[:at]))) - set(CONTEXT.findall(prompt)):
            yield f"the prompt lacks {sorted(lost)}"
        if not target.endswith(tuple(stops)) or any(stop in target[:-1] for stop in stops):
            yield f"does not end at its first stop token: {target!r}"
        if re.search(r'\\"city|\{\{|\{\'city', target):
            yield f"malformed arguments: {target!r}"
        if is_malformed_thought(CONTEXT.split(prompt)[-1], target):
            yield f"malformed thought: {prompt[-30:]!r} + {target!r}"


def is_malformed_thought(header: str, target: str) -> bool:
    """A turn has one closed block at most, with the thought inside it and the answer after it."""
    for opening, closing in THOUGHT_MARKERS:
        is_open, is_closed = header.rstrip().endswith((opening, f"{opening}thought")), header.rstrip().endswith(closing)
        steps = re.findall(f"{re.escape(opening)}|{re.escape(closing)}|Thought|Answer|Argument", target)
        shape = "(" * is_open + "()" * is_closed + "".join({opening: "(", closing: ")"}.get(s, s[0]) for s in steps)
        if set(shape) & set("()") and not re.fullmatch(r"\(T?\)A*", shape):
            return True
    return False


def judge(file: Path) -> dict[str, Outcome]:
    tokenizer, outcomes = tokenizer_for(file.read_text(encoding="utf-8")), dict[str, Outcome]()
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        for kind, chat in CHATS.items():
            renderable = any(is_renderable(tokenizer, CHATS[form]) for form in _forms(kind))
            try:
                spans, stops, warnings = learn(Path(folder), chat)
            except UserError as error:
                outcomes[kind] = Outcome("fault" if kind in PLAIN_KINDS else "refused", str(error), renderable, [])
                continue
            targets = [target for _, target in spans]
            found = list(faults(tokenizer, chat, spans, stops))
            lost = set(SAID.findall(json.dumps(chat))) - set(SAID.findall("".join(targets)))
            if lost:
                found.append(f"loses {sorted(lost)}")
            if "tools" in chat and "Manual1" not in spans[0][0]:
                found.append("loses the tools")
            if warnings:
                found.append(f"warns: {warnings}")
            twin = outcomes.get(SAME_TARGET.get(kind, ""))
            if twin and twin.targets != targets:
                found.append(f"stored otherwise it gives {twin.targets}, not {targets}")
            outcomes[kind] = Outcome("fault" if found else "learned", "; ".join(found), renderable, targets)
    return outcomes


def _forms(kind: str) -> list[str]:
    """The template can render a call if it can in either of the ways to store it."""
    return ["tool call", "tool call as JSON text"] if kind.startswith("tool call") else [kind]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="*", help="of the templates' file names, such as 'qwen3*'")
    parser.add_argument("--show", action="store_true", help="print each chat's targets or refusal")
    args = parser.parse_args()
    logging.getLogger("distrain").propagate = False
    results = []
    for file in (files := template_files(args.pattern)):
        for kind, outcome in judge(file).items():
            results.append((kind, outcome))
            if args.show or outcome.verdict == "fault":
                print(f"{file.stem}, {kind}: {outcome.verdict} {outcome.targets} {outcome.detail}", flush=True)
    verdicts = ("learned", "refused", "fault")
    print(f"\n| chat | {' | '.join(verdicts)} |\n{'| --- ' * 4}|")
    for kind, group in itertools.groupby(sorted(results, key=lambda r: list(CHATS).index(r[0])), key=lambda r: r[0]):
        counts = Counter(outcome.verdict for _, outcome in group)
        print(f"| {kind} | {' | '.join(str(counts[verdict]) for verdict in verdicts)} |")
    learned = [outcome.is_renderable for _, outcome in results if outcome.verdict == "learned"]
    renderable = sum(outcome.is_renderable for _, outcome in results)
    print(
        f"\n{len(files)} templates, {len(results):,} chats. Learned in full: {len(learned) / len(results):.1%} of all,"
    )
    print(f"and {sum(learned) / renderable:.1%} of the {renderable:,} that their template can render.")
    return int(any(outcome.verdict == "fault" for _, outcome in results))


if __name__ == "__main__":
    sys.exit(main())
