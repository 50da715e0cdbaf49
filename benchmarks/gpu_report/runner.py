"""Runs each part in a forked process with a deadline, and writes its result and log as they come."""

import importlib
import importlib.metadata
import multiprocessing
import os
import platform
import shutil
import signal
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from distrain.runtime.files import json_object_in, write_json
from tests import emulator

Result = dict[str, Any]

# Imported once, before the forks. bitsandbytes and DeepSpeed start CUDA as they are imported, so they are not here.
_PRELOADED = (
    *("distrain.training.trainer", "distrain.cli.rank", "distrain.engines.ddp", "distrain.engines.fsdp", "accelerate"),
    *("peft", "torch._dynamo", "torch._inductor.compile_fx", "transformers.conversion_mapping", "transformers.trainer"),
    *(f"transformers.models.{name}.modeling_{name}" for name in ("llama", "qwen2_moe", "qwen3_moe")),
)
_LEAST_SECONDS_TO_START = 5


def is_rehearsal() -> bool:
    """Without a real GPU the parts run at tiny sizes, and their figures mean nothing."""
    return emulator.is_on() or not torch.cuda.is_available()


@dataclass(frozen=True)
class Part:
    """One check or measurement."""

    name: str
    work: Callable[[Path], Result]  # given a new folder, whose parent all parts share; it raises if the check fails
    deadline: float = 120  # seconds
    may_fail: bool = False  # a peer trainer may lack the memory, or a kernel


class Report:
    """The folder of results, which may be filled over several calls."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def file(self, name: str, suffix: str) -> Path:
        return self.folder / (name.replace("/", "--") + suffix)

    def result(self, part: Part) -> Result:
        """Empty if the part has not been reached."""
        return json_object_in(self.file(part.name, ".json"))

    def run(self, parts: Sequence[Part], scratch: Path, end: float) -> None:
        """`end` is by `time.monotonic`."""
        for module in _PRELOADED if parts else ():
            importlib.import_module(module)
        method = self._start_method(scratch, end) if parts else "fork"
        for part in parts:
            if end - time.monotonic() < _LEAST_SECONDS_TO_START:
                return
            result = self._run(part, method, scratch, end)
            print(f"{part.name}: {result.get('status', 'cut short')} {result.get('error', '')}", flush=True)

    def _start_method(self, scratch: Path, end: float) -> str:
        result = self._run(MACHINE, "fork", scratch, end)
        if result.get("status") != "failed":
            return "fork"
        print(f"A forked process cannot use the GPU ({result['error']}), so each part imports for itself.", flush=True)
        self._run(MACHINE, "spawn", scratch, end)
        return "spawn"

    def _run(self, part: Part, method: str, scratch: Path, end: float) -> Result:
        file, log, folder = self.file(part.name, ".json"), self.file(part.name, ".log"), scratch / "part"
        file.unlink(missing_ok=True)
        folder.mkdir()
        started = time.monotonic()
        process = multiprocessing.get_context(method).Process(target=_part_main, args=(part, folder, file, log))  # type: ignore[attr-defined]
        process.start()
        try:
            process.join(max(0, min(part.deadline, end - started)))
            status, result = process.exitcode, self.result(part)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its ranks and compiler workers too
            process.kill()
            process.join()
            shutil.rmtree(folder, ignore_errors=True)
        if not result and status is None and end - started < part.deadline:
            return {}  # it was the report's time that ran out, so the next call tries again
        ending = {"status": "timed out"} if status is None else {"status": "failed", "error": f"exit status {status}"}
        write_json(file, (result or ending) | {"seconds": time.monotonic() - started})
        return self.result(part)


def _part_main(part: Part, folder: Path, file: Path, log: Path) -> None:
    os.setsid()
    os.environ["XDG_CACHE_HOME"] = str(folder.parent / "cache")
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.stdout = sys.stderr = os.fdopen(output, "w", buffering=1)
    try:
        result = {"status": "passed"} | part.work(folder)
    except Exception as error:
        traceback.print_exc()
        result = {"status": "failed", "error": f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"}
    write_json(file, result)
    os._exit(0)


def _describe_machine(_: Path) -> Result:
    on_gpu = torch.cuda.is_available()
    torch.ones(1, device="cuda" if on_gpu else "cpu").item()
    device = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}" if on_gpu else "CPU"
    if is_rehearsal():
        device += " (emulated, a rehearsal)" if on_gpu else " (a rehearsal)"
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("torch", "transformers")]
    return {"summary": ", ".join([device, f"Python {platform.python_version()}", *versions])}


MACHINE = Part("machine", _describe_machine, deadline=60)
