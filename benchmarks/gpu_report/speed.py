"""The report's measurements: one side of one benchmark job, as `benchmarks.compare` runs it."""

import math
import multiprocessing
import re
import time
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks import sides
from benchmarks.compare import useful_work
from benchmarks.gpu_report.runner import Result, is_rehearsal
from benchmarks.jobs import GPU_JOBS, model_folder, write_rows
from benchmarks.timing import WARM_UP_STEPS
from distrain.runtime import hardware
from distrain.runtime.files import read_json

_MOST_TIMED_ROWS = 512  # a step of 256 takes seconds


def part_name(job: str, side: str) -> str:
    return f"speed/{job}/{re.sub(r'[^a-z]+', '-', side.lower())}"


def measure(name: str, side: str, folder: Path) -> Result:
    on_gpu = torch.cuda.is_available()
    job = GPU_JOBS[name].shrunk() if is_rehearsal() else GPU_JOBS[name]
    steps = WARM_UP_STEPS + (1 if is_rehearsal() else min(8, math.ceil(_MOST_TIMED_ROWS / job.batch_size)))
    steps = job.fixed_steps or steps
    overrides = ["layout.compile=false"] if is_rehearsal() else []
    task = {"side": side, "job": asdict(job), "steps": steps, "overrides": overrides, "waited": 0}
    task |= {"device": "cuda", "precision": "bf16"} if on_gpu else {"device": "cpu", "precision": "fp32"}
    task |= {key: str(folder / key) for key in ("out", "result")} | {"rows": str(folder / "rows.jsonl")}
    write_rows(job, steps, None, folder / "rows.jsonl")
    _in_a_child(model_folder, job, folder.parent, task["device"])  # so that its memory is not counted
    task["model"] = model_folder(job, folder.parent, task["device"])
    started = time.time()
    _in_a_child(sides.run, task)
    whole = time.time() - started
    found, (tokens, flops) = read_json(folder / "result"), useful_work(job, task)
    seconds = whole if job.fixed_steps else found["step_ends"][-1] - found["step_ends"][WARM_UP_STEPS - 1]
    peak = hardware.peak_flops(torch.device(task["device"]), task["precision"])
    return {
        **{"job": name, "side": side, "tokens_per_s": tokens / seconds, "mfu": peak and flops / seconds / peak},
        **{"peak_gib": found["peak_memory"] / hardware.GIB, "losses": found["losses"]},
    }


def _in_a_child(function: object, *arguments: object) -> None:
    process = multiprocessing.Process(target=function, args=arguments)  # type: ignore[arg-type]
    process.start()
    process.join()
    assert process.exitcode == 0, f"exit status {process.exitcode}; see the log"
