"""Times distrain beside Hugging Face Trainer and TRL, on the same rows, in the same precision and in one run.

    python -m benchmarks.compare [JOB ...] [--gsm8k train.jsonl] [key=value ...]

The first round runs every peer setting. Later rounds alternate distrain and those that came near the fastest. The ratio
is the median over the rounds, against the setting that is fastest over them. `key=value` goes to distrain's recipe.
"""

import argparse
import json
import sys
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks import grpo, vlm
from benchmarks.jobs import CPU_JOBS, GPU_JOBS, Job, model_folder, tokenized, write_rows
from benchmarks.sides import PEERS, peers_for
from benchmarks.timing import WARM_UP_STEPS, Timing, in_turn

NEAR_THE_FASTEST = 1.1


def matmul_ceiling(device: str, dtype: torch.dtype) -> float:
    """FLOP/s of a large square matmul: the best of several."""
    size = 8192 if device == "cuda" else 2048
    matrix, best = torch.randn(size, size, device=device, dtype=dtype), float("inf")
    for _ in range(10):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        best = min(best, time.perf_counter() - started)
    return 2 * size**3 / best


def useful_work(job: Job, task: dict[str, Any]) -> tuple[int, float]:
    """The timed steps' tokens and FLOPs: no padding, nothing computed twice, and logits only where learned."""
    from distrain import ModelConfig
    from distrain.models import loading, lora_targets
    from distrain.models.spec import ModelSpec
    from distrain.models.stats import ModelStats

    model = ModelConfig(path=task["model"], lora={"rank": 16} if job.lora else None)
    lazy_model = loading.starting_model(ModelSpec(model), seed=0, world=None)
    if model.lora:
        lazy_model.add_adapter(lora_targets.peft_settings(lazy_model.model, model.lora, []))
    if job.new_tokens:  # the sides draw other samples, so each counts as running to its end; prompts are left out
        sampled = job.fixed_steps * job.batch_size * grpo.SAMPLES * job.new_tokens
        stats = ModelStats(lazy_model)
        return sampled, stats.flops(sampled, sampled, 0) + sampled * stats.forward_flops_per_token(0)
    if job.tile:
        lengths, targets, tower = vlm.timed_work(task["model"], job.tile, task["rows"], WARM_UP_STEPS * job.batch_size)
    else:
        (lengths, targets), tower = _timed_tokens(job, task), 0.0
    squares = sum(length**2 for length in lengths)
    return sum(lengths), ModelStats(lazy_model).flops(sum(lengths), targets, squares) + tower


def _timed_tokens(job: Job, task: dict[str, Any]) -> tuple[list[int], int]:
    """Each timed row's length, and how many tokens are learned."""
    rows = [json.loads(line) for line in Path(task["rows"]).read_text().splitlines()]
    rows = (
        tokenized(rows, "chosen") + tokenized(rows, "rejected") if job.pairs else rows[WARM_UP_STEPS * job.batch_size :]
    )
    targets = sum(label != -100 for row in rows for label in row["labels"][1:])
    return [len(row["input_ids"]) for row in rows], targets


def time_rounds(task: dict[str, Any], peers: list[str], rounds: int) -> dict[str, list[Timing]]:
    timings = {side: [timing] for side, timing in in_turn(task, ["distrain", *peers])}
    if "distrain" not in timings:
        sys.exit("distrain failed")
    seconds = {side: runs[0].seconds for side, runs in timings.items() if side != "distrain"}
    contenders = [side for side in seconds if seconds[side] <= NEAR_THE_FASTEST * min(seconds.values())]
    for _ in range(rounds - 1):
        for side, timing in in_turn(task, ["distrain", *contenders]):
            timings[side].append(timing)
    return timings


def typical(runs: list[Timing], field: str) -> float:
    return median(getattr(run, field) for run in runs)


def speed_ratios(ours: list[Timing], theirs: list[Timing]) -> list[float]:
    return [peer.seconds / own.seconds for own, peer in zip(ours, theirs, strict=False)]


def report(name: str, timings: dict[str, list[Timing]], tokens: int, flops: float, ceiling: float) -> None:
    columns = [
        name,
        "rounds",
        "s",
        "tokens/s",
        "GFLOP/s",
        "of ceiling",
        "peak GiB",
        "first step, s",
        "loss",
        "our speed",
    ]
    print("\n| " + " | ".join(columns) + " |\n" + "| --- " * len(columns) + "|")
    ours = timings["distrain"]
    for side, runs in timings.items():
        seconds, losses = typical(runs, "seconds"), runs[0].losses
        speed = (
            f"{seconds:.1f} | {tokens / seconds:,.0f} | {flops / seconds / 1e9:,.0f} | {flops / seconds / ceiling:.0%}"
        )
        rest = (
            f"{typical(runs, 'peak_gib'):.2f} | {typical(runs, 'first_step'):.1f} | {losses[0]:.3f}, {losses[-1]:.3f}"
        )
        print(f"| {side} | {len(runs)} | {speed} | {rest} | {median(speed_ratios(ours, runs)):.2f}x |", flush=True)
    contenders = [side for side, runs in timings.items() if side != "distrain" and len(runs) == len(ours)]
    if fastest := min(contenders, key=lambda side: typical(timings[side], "seconds"), default=None):
        ratios = speed_ratios(ours, timings[fastest])
        each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
        memory = typical(ours, "peak_gib") / typical(timings[fastest], "peak_gib")
        print(
            f"\n{name}: {median(ratios):.2f}x the speed ({each}) and {memory:.2f}x the memory of {fastest}", flush=True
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
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16" if on_gpu else "fp32")
    parser.add_argument("--peer", action="append", choices=PEERS, help="only this peer setting; may be repeated")
    parser.add_argument("--alone", action="store_true", help="no peer")
    parser.add_argument("--rows", type=int, help="rows per step, in place of the job's")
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
    device, precision = "cuda" if on_gpu else "cpu", args.precision
    ceiling = matmul_ceiling(device, torch.bfloat16 if precision == "bf16" else torch.float32)
    name = (
        torch.cuda.get_device_name()
        if on_gpu
        else f"{torch.get_num_threads()} CPU threads, {torch.backends.cpu.get_cpu_capability()}"
    )
    print(f"{name}, {precision}: a matmul reaches {ceiling / 1e9:,.0f} GFLOP/s")
    with tempfile.TemporaryDirectory() as folder:
        common = {"device": device, "precision": precision, "overrides": args.overrides}
        common |= {"rows": f"{folder}/rows.jsonl", "out": f"{folder}/out", "result": f"{folder}/result.json"}
        for name in args.jobs:
            job = (CPU_JOBS | GPU_JOBS)[name]
            job = replace(job, batch_size=args.rows or job.batch_size)
            steps = job.fixed_steps or args.steps
            write_rows(job, steps, args.gsm8k, Path(folder, "rows.jsonl"))
            task = common | {
                "steps": steps,
                "job": asdict(job),
                "model": model_folder(job, Path(folder), device),
            }
            torch.cuda.empty_cache()
            peers = [] if args.alone else args.peer or peers_for(job, args.compile)
            report(name, time_rounds(task, peers, args.rounds), *useful_work(job, task), ceiling)


if __name__ == "__main__":
    main()
