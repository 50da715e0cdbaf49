"""Times tokenizing into the cache beside the tokenizer's own batch call, on the same text and cores.

    python benchmarks/tokenizing.py [--tokenizer NAME] [--megabytes 8] [--repeats 3]

The text is Python's library source. distrain's time runs from the file to a finished cache; the tokenizer's is for
strings that are already in memory, and for chats already rendered. Loading the tokenizer is in neither.
A second table has the time and memory for one long chat, of which `max_length` keeps only the start.
"""

import argparse
import itertools
import json
import statistics
import sysconfig
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from distrain import DataConfig
from distrain.data.cache import Cache
from distrain.data.read.sources import find_sources
from distrain.data.tokenizing import Tokenizing
from distrain.data.workers import usable_cores

BATCH = 1000
MAX_LENGTH = 2048
# Like Qwen3's, this template writes a block into the last answer only, so that each answer becomes a row.
REWRITING_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ '<think></think>' if loop.last and m.role == 'assistant' }}"
    "{{ m.content }}<|im_end|>{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


def passages(characters: int, size: int) -> list[str]:
    def every() -> Iterator[str]:
        for path in itertools.cycle(sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))):
            text = path.read_text(encoding="utf-8")
            yield from (text[at : at + size].strip() for at in range(0, len(text) - size, size))

    return list(itertools.islice(every(), characters // size))


def jobs(tokenizer: Any, characters: int) -> Iterator[tuple[str, str, str, list[str]]]:
    """Each job's name, its file's name and content, and the strings that the tokenizer gets."""

    def lines(records: Any) -> str:
        return "".join(json.dumps(record) + "\n" for record in records)

    documents, turns = passages(characters, 4000), passages(characters, 500)
    yield "JSONL documents of 4 KB", "a.jsonl", lines({"text": text} for text in documents), documents
    yield "one text file", "a.txt", "\n".join(documents), documents
    pairs = list(zip(turns[::2], turns[1::2], strict=False))
    records = ({"prompt": prompt, "completion": answer} for prompt, answer in pairs)
    yield "prompts and completions of 1 KB", "a.jsonl", lines(records), ["".join(pair) for pair in pairs]
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]
    chats = [messages[at : at + 4] for at in range(0, len(messages) - 3, 4)]
    rendered = tokenizer.apply_chat_template(chats, tokenize=False)
    yield "chats of 4 messages, 2 KB", "a.jsonl", lines({"messages": chat} for chat in chats), rendered


def seconds(work: Callable[..., object], *arguments: Any, clock: Callable[[], float] = time.perf_counter) -> float:
    began = clock()
    work(*arguments)
    return clock() - began


def in_batches(encode: Callable[[list[str]], object], texts: list[str]) -> None:
    for at in range(0, len(texts), BATCH):
        encode(texts[at : at + BATCH])


def time_distrain(tokenizer: Any, name: str, content: str, **timing: Any) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_text(content, encoding="utf-8")
        data, cache = DataConfig(train=Path(folder, name)), Cache(f"{folder}/cache")
        tokenizing = Tokenizing(find_sources(data.train, "train", cache), data, tokenizer, cache, MAX_LENGTH)
        return seconds(tokenizing.run, **timing), tokenizing.tokens_made


def long_chats(tokenizer: Any, repeats: int) -> None:
    print("\n| template | messages | CPU seconds | peak of Python's memory | tokens cached |\n" + "| --- " * 5 + "|")
    for kind, template in [("keeps earlier turns", tokenizer.chat_template), ("rewrites them", REWRITING_TEMPLATE)]:
        tokenizer.chat_template = template
        for count in (200, 2000):
            turns = enumerate(passages(count * 120, 120))
            chat = json.dumps({"messages": [{"role": ("user", "assistant")[at % 2], "content": t} for at, t in turns]})
            times = [time_distrain(tokenizer, "a.jsonl", chat, clock=time.process_time)[0] for _ in range(repeats)]
            tracemalloc.start()
            tokens = time_distrain(tokenizer, "a.jsonl", chat)[1]
            peak = tracemalloc.get_traced_memory()[1] / 2**20
            tracemalloc.stop()
            print(f"| {kind} | {count:,} | {statistics.median(times):.2f} | {peak:.1f} MiB | {tokens:,} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="one with a chat template")
    parser.add_argument("--megabytes", type=float, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer, model_max_length=10**9)
    peers = (tokenizer, tokenizer.backend_tokenizer.encode_batch_fast)
    print(f"{usable_cores()} cores; medians of {args.repeats} alternating runs\n")
    print("| data | tokens a second | to `tokenizer(texts)` | to `encode_batch_fast` |\n| --- | --- | --- | --- |")
    for job, name, content, texts in jobs(tokenizer, int(args.megabytes * 1e6)):
        runs = []
        for _ in range(args.repeats):
            ours, tokens = time_distrain(tokenizer, name, content)
            runs.append([tokens / ours, *(seconds(in_batches, encode, texts) / ours for encode in peers)])
        speed, to_call, to_rust = map(statistics.median, zip(*runs, strict=True))
        print(f"| {job} | {speed:,.0f} | {to_call:.2f} | {to_rust:.2f} |", flush=True)
    long_chats(tokenizer, args.repeats)


if __name__ == "__main__":
    main()
