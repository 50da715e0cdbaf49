"""Shows that start-up, resuming and reading cost the same at any corpus size.

    python benchmarks/corpus_scale.py

Each line is measured in a process of its own. The token files are sparse; the text files need 1 GB of free disk and
are tokenized by a tokenizer that is cheap on purpose, as memory is what is measured.
"""

import json
import multiprocessing
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from distrain import load_recipe
from distrain.data import Corpus, ModelLimits, prepare_corpus

STEP_ROWS = 4096
LINE = "word " * 200 + "\n"


def save_tokenizer(folder: Path) -> None:
    backend = Tokenizer(models.WordLevel({LINE.strip(): 0, "</s>": 1, "0": 2, "1": 3}, unk_token="</s>"))
    backend.pre_tokenizer = pre_tokenizers.CharDelimiterSplit("\n")
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder / "tokenizer")
    AutoTokenizer.from_pretrained(folder / "tokenizer")  # so that no measurement pays for imports


def prepare(folder: Path, source: Any) -> Corpus:
    data = {"train": source, "cache_dir": folder / "cache", "eval_rows": 10}
    limits = ModelLimits(str(folder / "tokenizer"), None, None, growable=False)
    return prepare_corpus(load_recipe({"model": {"path": "unused"}, "data": data}), limits)


def milliseconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - began)


def peak_mib(who: int = resource.RUSAGE_SELF) -> float:
    return resource.getrusage(who).ru_maxrss / 1024


def flat_tokens(folder: Path, tokens: int) -> None:
    with (folder / "a.bin").open("wb") as file:
        file.truncate(2 * tokens)
    corpora = []
    start = milliseconds(lambda: corpora.append(prepare(folder, {"path": folder / "a.bin", "dtype": "uint16"})))
    train = corpora[0].train

    def deal(step: int) -> np.ndarray:
        return train.lengths(train.pick(step * STEP_ROWS, STEP_ROWS))

    first, later = (statistics.median(milliseconds(lambda: deal(step)) for _ in range(9)) for step in (0, 10**6))  # noqa: B023
    print(
        f"| {tokens // 10**9}B | {start:.0f} ms | {first:.1f} ms | {later:.1f} ms | {peak_mib():.0f} MiB |", flush=True
    )


def text_source(folder: Path, suffix: str, megabytes: int) -> None:
    def record(number: int) -> str:
        """Documents end in their number's bits, as copies of one could not be split for evaluation."""
        return json.dumps({"text": LINE * 4 + "\n".join(f"{number:020b}")}) + "\n" if suffix == "jsonl" else LINE

    path = folder / f"a.{suffix}"
    with path.open("w") as file:
        file.writelines(map(record, range(megabytes * 10**6 // len(record(0)))))
    time.sleep(2.5)  # the hash of a file that was written a moment ago is not remembered
    prepare(folder, path)
    again = milliseconds(lambda: prepare(folder, path))
    memory = f"{peak_mib():.0f} MiB | {peak_mib(resource.RUSAGE_CHILDREN):.0f} MiB"
    print(f"| {megabytes:,} MB of .{suffix} | {memory} | {again:.0f} ms |", flush=True)
    path.unlink()


def apart(measure: Callable[..., None], *arguments: Any) -> None:
    process = multiprocessing.get_context("fork").Process(target=measure, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(process.exitcode)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_tokenizer(folder)
        print(f"| tokens | start-up | choosing step 1 ({STEP_ROWS:,} rows) | step 1,000,000 | peak memory |")
        print("| --- | --- | --- | --- | --- |", flush=True)
        for tokens in (10**9, 10**10):
            apart(flat_tokens, folder, tokens)
        print("\n| source | peak memory | of a worker | second start |\n| --- | --- | --- | --- |", flush=True)
        for suffix in ("txt", "jsonl"):
            for megabytes in (100, 1000):
                apart(text_source, folder, suffix, megabytes)


if __name__ == "__main__":
    main()
