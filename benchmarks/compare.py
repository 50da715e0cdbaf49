"""Times distrain beside Hugging Face Trainer and TRL, on the same rows, in the same precision and in one run.

    python -m benchmarks.compare [JOB ...] [--gsm8k train.jsonl] [key=value ...]

The first round runs every peer setting. Later rounds alternate distrain and the fastest of them, and the ratio is the
median over the rounds. `key=value` goes to distrain's recipe.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.jobs import CPU_JOBS, GPU_JOBS, Job, model_folder, write_rows
from benchmarks.sides import PEERS

WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Timing:
    seconds: float  # of the timed steps
    first_step: float  # seconds from the process's start
    peak_gib: float
    losses: list[float]


def measure(task: dict[str, Any], side: str) -> Timing | None:
    """None if the side fails, as a peer may for want of memory or of a kernel."""
    shutil.rmtree(task["out"], ignore_errors=True)
    started = time.time()
    command = [sys.executable, "-m", "benchmarks.sides", json.dumps(task | {"side": side})]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    if process.returncode:
        print(f"{task['job']}, {side}: {process.stderr.strip().splitlines()[-1:]}", file=sys.stderr)
        return None
    result = json.loads(Path(task["result"]).read_text())
    ends = result["step_ends"]
    return Timing(
        ends[-1] - ends[WARM_UP_STEPS - 1], ends[0] - started, result["peak_memory"] / 2**30, result["losses"]
    )


def product_ceiling(device: str, dtype: torch.dtype) -> float:
    """FLOP/s of a large square product: the best of several."""
    size = 8192 if device == "cuda" else 2048
    matrix, best = torch.randn(size, size, device=device, dtype=dtype), float("inf")
    for _ in range(10):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        best = min(best, time.perf_counter() - started)
    return 2 * size**3 / best


def useful_work(job: Job, task: dict[str, Any]) -> tuple[int, float]:
    """The tokens and the FLOPs of the timed steps: no padding, no recomputation, logits only where they are learned."""
    from distrain import ModelConfig
    from distrain.models import assemble, lora_targets
    from distrain.models.census import Census
    from distrain.models.config import Architecture

    model = ModelConfig(path=task["model"], lora={"rank": 16} if job.lora else None)
    blueprint = assemble.draft(Architecture(model), seed=0)
    if model.lora:
        blueprint.add_adapter(lora_targets.peft_settings(blueprint.model, model.lora, []))
    rows = [json.loads(line) for line in Path(task["rows"]).read_text().splitlines()[WARM_UP_STEPS * job.rows_a_step :]]
    lengths = [len(row["input_ids"]) for row in rows]
    targets = sum(label != -100 for row in rows for label in row["labels"][1:])
    return sum(lengths), Census(blueprint).flops(sum(lengths), targets, sum(length**2 for length in lengths))


def compare(job: Job, task: dict[str, Any], peers: list[str], rounds: int, ceiling: float) -> None:
    timings = {side: [found] for side in ["distrain", *peers] if (found := measure(task, side))}
    if "distrain" not in timings:
        sys.exit("distrain failed")
    fastest = min(timings.keys() - {"distrain"}, key=lambda side: timings[side][0].seconds, default=None)
    for side in ["distrain", *([fastest] if fastest else [])] * (rounds - 1):
        timings[side] += filter(None, [measure(task, side)])
    tokens, flops = useful_work(job, task)
    print(
        f"\n| {task['job']} | tokens/s | of ceiling | peak GiB | first step, s | first loss | last loss |\n"
        + "| --- " * 7
        + "|"
    )
    for side, runs in timings.items():
        seconds, peak, first = (
            median(getattr(run, field) for run in runs) for field in ("seconds", "peak_gib", "first_step")
        )
        figures = f"{tokens / seconds:,.0f} | {flops / seconds / ceiling:.0%} | {peak:.2f} | {first:.1f}"
        print(f"| {side} | {figures} | {runs[0].losses[0]:.3f} | {runs[0].losses[-1]:.3f} |")
    if fastest:
        pairs = list(zip(timings["distrain"], timings[fastest], strict=False))
        ratios, memory = (
            [peer.seconds / ours.seconds for ours, peer in pairs],
            median(ours.peak_gib / peer.peak_gib for ours, peer in pairs),
        )
        each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
        print(
            f"\n{task['job']}: {median(ratios):.2f}x the speed ({each}) and {memory:.2f}x the memory of {fastest}",
            flush=True,
        )


def parse_arguments(on_gpu: bool) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="JOB or key=value", help=", ".join(CPU_JOBS | GPU_JOBS))
    parser.add_argument("--gsm8k", type=Path, help="train.jsonl of openai/grade-school-math, for the SmolLM2 jobs")
    parser.add_argument("--steps", type=int, default=10 if on_gpu else 5, help="of which the first two are not timed")
    parser.add_argument("--rounds", type=int, default=1 if on_gpu else 3)
    parser.add_argument(
        "--compile", action=argparse.BooleanOptionalAction, default=on_gpu, help="run torch_compile too"
    )
    parser.add_argument("--peer", action="append", choices=PEERS, help="only this peer setting; may be repeated")
    args = parser.parse_intermixed_args()
    args.overrides = [word for word in args.words if "=" in word]
    usual = GPU_JOBS if on_gpu else [name for name, job in CPU_JOBS.items() if job.lengths or args.gsm8k]
    args.jobs = [word for word in args.words if "=" not in word] or list(usual)
    for name in args.jobs:
        if name not in CPU_JOBS | GPU_JOBS or not ((CPU_JOBS | GPU_JOBS)[name].lengths or args.gsm8k):
            parser.error(f"{name} is no job, or it needs --gsm8k")
    if args.steps <= WARM_UP_STEPS:
        parser.error(f"--steps must be more than {WARM_UP_STEPS}")
    return args


def main() -> None:
    on_gpu = torch.cuda.is_available()
    args = parse_arguments(on_gpu)
    device, precision, dtype = ("cuda", "bf16", torch.bfloat16) if on_gpu else ("cpu", "fp32", torch.float32)
    ceiling = product_ceiling(device, dtype)
    name = (
        torch.cuda.get_device_name()
        if on_gpu
        else f"{torch.get_num_threads()} CPU threads, {torch.backends.cpu.get_cpu_capability()}"
    )
    print(f"{name}, {precision}: a matrix product reaches {ceiling / 1e9:,.0f} GFLOP/s")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        for name in args.jobs:
            job = (CPU_JOBS | GPU_JOBS)[name]
            write_rows(job, args.steps, args.gsm8k, scratch / "rows.jsonl")
            task = {
                "job": name,
                "device": device,
                "precision": precision,
                "steps": args.steps,
                "overrides": args.overrides,
            }
            task |= {"model": model_folder(job, scratch, device), "rows": f"{scratch}/rows.jsonl"}
            task |= {"out": f"{scratch}/out", "result": f"{scratch}/result.json"}
            torch.cuda.empty_cache()
            left_out = {"Trainer, compiled": not args.compile, "Trainer, eager experts": "moe" not in name}
            compare(job, task, args.peer or [peer for peer in PEERS if not left_out.get(peer)], args.rounds, ceiling)


if __name__ == "__main__":
    main()
