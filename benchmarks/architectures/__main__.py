"""Checks every causal LM and every multimodal wrapper in the installed transformers, each shrunk to a tiny model.

    python -m benchmarks.architectures FOLDER [TYPE ...] [--sampler] [--table]

Each type runs in its own process, and its result is kept in FOLDER, so a second call goes on with the rest. Types that
are named run again. --table prints the table for docs/models.md. The exit status is 1 after a crash or a wrong result.
--sampler checks the sampler alone, and wants a folder of its own.
"""

import argparse
import collections
import gc
import json
import multiprocessing
import shutil
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.architectures import shrink
from benchmarks.architectures.check import check

DEADLINE = 300


def _check_and_save(model_type: str, folder: Path, only_sampler: bool) -> None:
    result = check(model_type, folder / model_type, only_sampler=only_sampler)
    (folder / f"{model_type}.json").write_text(json.dumps(result))
    if result["verdict"] in ("ok", "skipped"):
        shutil.rmtree(folder / model_type, ignore_errors=True)


def result_of(model_type: str, folder: Path, again: bool, only_sampler: bool) -> dict[str, Any]:
    file = folder / f"{model_type}.json"
    if again or not file.exists():
        shutil.rmtree(folder / model_type, ignore_errors=True)
        (folder / model_type).mkdir(parents=True)
        file.unlink(missing_ok=True)
        arguments = (model_type, folder, only_sampler)
        process = multiprocessing.get_context("fork").Process(target=_check_and_save, args=arguments)
        process.start()
        process.join(DEADLINE)
        process.kill()
        if not file.exists():
            file.write_text(json.dumps({"type": model_type, "verdict": "crashed", "reason": "it died or timed out"}))
    return json.loads(file.read_text())


def table(results: list[dict[str, Any]]) -> str:
    rows = collections.defaultdict(list)
    for result in results:
        if result["verdict"] == "ok":
            for part, doing in {"batches": "trains", "sampler": "samples"}.items():
                if part in result:
                    rows[f"{doing}, {result[part]}"].append(result["type"])
        elif result["verdict"] == "skipped":
            rows[f"not checked: {result['reason'].partition(':')[0]}"].append(result["type"])
        else:
            rows[f"{result['verdict']}: {result['reason']}"].append(result["type"])
    lines = [f"| {what} | {len(types)} | {', '.join(types)} |" for what, types in sorted(rows.items(), reverse=True)]
    return "\n".join([f"| with transformers {transformers.__version__} | types | |", "| --- | --- | --- |", *lines])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--sampler", action="store_true")
    parser.add_argument("--table", action="store_true")
    args = parser.parse_intermixed_args()
    if unknown := set(args.types) - shrink.CLASS_NAMES.keys():
        parser.error(f"transformers has no causal LM or wrapper of type {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)  # threads do not survive a fork
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:  # so that no forked process pays for the imports
        check("llama", Path(scratch), only_sampler=args.sampler)
    gc.freeze()  # or each would copy all of this process's memory to collect its garbage
    results = []
    for model_type in args.types or sorted(shrink.CLASS_NAMES):
        results.append(result := result_of(model_type, args.folder.resolve(), bool(args.types), args.sampler))
        print(
            f"{model_type:28}{result['verdict']:9}{result.get('reason') or result.get('sampler', '')}",
            file=sys.stderr,
            flush=True,
        )
    counts = collections.Counter(result["verdict"] for result in results)
    print(table(results) if args.table else dict(counts))
    return int(bool(counts["crashed"] or counts["wrong"]))


if __name__ == "__main__":
    sys.exit(main())
