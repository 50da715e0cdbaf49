"""The report's parts, in order of value."""

from functools import partial

import torch

from benchmarks.gpu_report import checks, long_rows, speed
from benchmarks.gpu_report.runner import Part
from benchmarks.jobs import GPU_JOBS
from benchmarks.sides import peers_for
from tests import emulator

ENGINES = ("ddp", "fsdp", "zero1", "zero2", "zero3")
_PRETRAINING_JOBS = ("dense-1b", "dense-1b-512k", "moe-3b")
_COMPILING_SECONDS = 240
_BUILDING_CPU_ADAM_SECONDS = 300


def all_parts() -> list[Part]:
    kernels = [
        Part(f"kernels/{kind}", partial(checks.kernels, kind, {"compile": False})) for kind in checks.KERNEL_MODELS
    ]
    kernels.append(
        Part("kernels/compiled", partial(checks.kernels, "qwen2_moe", {"compile": True}), _COMPILING_SECONDS)
    )
    main = [Part("main/moe_pretrain", checks.quickstart), *(_speed(job, "distrain") for job in _PRETRAINING_JOBS)]
    engines = [_engine(f"{engine}-{ranks}", ranks, engine=engine) for ranks in (1, 2) for engine in ENGINES]
    engines.append(_engine("expert-parallel-2", 2, expert_parallel=2))
    engines.append(_engine("fsdp-offload-2", 2, engine="fsdp", offload="all"))
    tuning = [
        Part("tuning/lora-1", partial(checks.tuning, None, "ddp", 1)),
        Part("tuning/qlora-1", partial(checks.tuning, "nf4", "ddp", 1)),
        Part("tuning/int8-1", partial(checks.tuning, "int8", "ddp", 1)),
        Part("tuning/qlora-fsdp-2", partial(checks.tuning, "nf4", "fsdp", 2)),
        Part("tuning/lora-zero3-2", partial(checks.tuning, None, "zero3", 2)),
    ]
    on_one_rank = {"recompute": "selective", "tile_tokens": 20, "offload_activations": True}
    long = [
        Part("long/one-rank", partial(checks.engine, 1, on_one_rank)),
        Part(
            "long/compiled", partial(checks.kernels, "qwen2_moe", on_one_rank | {"compile": True}), _COMPILING_SECONDS
        ),
        Part("long/context-parallel-2", partial(checks.engine, 2, {"context_parallel": 2, "expert_parallel": 2})),
        Part("long/memory-1", long_rows.one_rank),
        Part("long/memory-2", long_rows.context_parallel),
    ]
    ours = [_speed(job, "distrain") for job in GPU_JOBS if job not in _PRETRAINING_JOBS]
    peers = [(job, peer) for job in GPU_JOBS for peer in peers_for(GPU_JOBS[job], torch.cuda.is_available())]
    peers.sort(key=lambda pair: "TRL" in pair[1] or "compiled" in pair[1])  # every job gets a ratio early
    offload = _engine("zero3-offload-1", 1, _BUILDING_CPU_ADAM_SECONDS, engine="zero3", offload="all")
    parts = [*kernels, *main, *engines, *tuning, *long, *ours, *(_speed(*pair) for pair in peers), offload]
    if emulator.is_on():  # it has neither Triton nor the nvcc that builds DeepSpeed's CPU Adam
        return [part for part in parts if "compiled" not in part.name and part is not offload]
    return parts


def _engine(name: str, ranks: int, deadline: float = Part.deadline, **layout: object) -> Part:
    return Part(f"engines/{name}", partial(checks.engine, ranks, layout), deadline)


def _speed(job: str, side: str) -> Part:
    name = speed.part_name(job, side)
    return Part(name, partial(speed.measure, job, side), _COMPILING_SECONDS, may_fail=side != "distrain")
