"""Checks every causal LM and every multimodal wrapper in the installed transformers, each shrunk to a tiny model.

    python -m benchmarks.architectures FOLDER [TYPE ...] [--sampler | --images]

Each type runs in its own process, and its result is kept in FOLDER, so a second call goes on with the rest. Types that
are named run again. The exit status is 1 after a crash or a wrong result.
--sampler checks the sampler alone, and --images the image-text types on rows with images. Each wants a folder of its
own, and benchmarks.architectures.page makes docs/architectures.md of the three.
"""

import argparse
import collections
import functools
import gc
import json
import multiprocessing
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.architectures import images, shrink
from benchmarks.architectures.check import check

DEADLINE = 300
Check = Callable[[str, Path], dict[str, Any]]


def _check_and_save(model_type: str, folder: Path, check_one: Check) -> None:
    result = check_one(model_type, folder / model_type)
    (folder / f"{model_type}.json").write_text(json.dumps(result))
    if result["verdict"] in ("ok", "skipped"):
        shutil.rmtree(folder / model_type, ignore_errors=True)


def result_of(model_type: str, folder: Path, again: bool, check_one: Check) -> dict[str, Any]:
    file = folder / f"{model_type}.json"
    if again or not file.exists():
        shutil.rmtree(folder / model_type, ignore_errors=True)
        (folder / model_type).mkdir(parents=True)
        file.unlink(missing_ok=True)
        arguments = (model_type, folder, check_one)
        process = multiprocessing.get_context("fork").Process(target=_check_and_save, args=arguments)
        process.start()
        process.join(DEADLINE)
        process.kill()
        if not file.exists():
            file.write_text(json.dumps({"type": model_type, "verdict": "crashed", "reason": "it died or timed out"}))
    return json.loads(file.read_text())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("types", nargs="*")
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--sampler", action="store_true")
    kinds.add_argument("--images", action="store_true")
    args = parser.parse_intermixed_args()
    all_types = images.TYPES if args.images else sorted(shrink.CLASS_NAMES)
    check_one: Check = images.check_images if args.images else functools.partial(check, only_sampler=args.sampler)
    if unknown := set(args.types) - set(all_types):
        parser.error(f"transformers has no such model of type {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)  # threads do not survive a fork
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:  # so that no forked process pays for the imports
        check_one("qwen2_vl" if args.images else "llama", Path(scratch))
    gc.freeze()  # or each would copy all of this process's memory to collect its garbage
    results = []
    for model_type in args.types or all_types:
        results.append(result := result_of(model_type, args.folder.resolve(), bool(args.types), check_one))
        print(
            f"{model_type:28}{result['verdict']:9}{result.get('reason') or result.get('sampler') or result['batches']}",
            file=sys.stderr,
            flush=True,
        )
    counts = collections.Counter(result["verdict"] for result in results)
    print(dict(counts))
    return int(bool(counts["crashed"] or counts["wrong"]))


if __name__ == "__main__":
    sys.exit(main())
