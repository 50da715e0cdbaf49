"""The report's checks. distrain trains in child processes; the reference is plain PyTorch in fp32 on the CPU."""

import json
import multiprocessing
import os
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_report.runner import Result, is_rehearsal
from distrain.cli import main
from distrain.runtime.bundled import bundled
from distrain.runtime.rendezvous import shared_gpu_environment
from tests.support import oracle, tiny
from tests.support.ranks import free_port
from tests.support.runs import EPS, Trial

# Grouped heads, a sliding window, experts, and latent attention, at head widths that real models have.
KERNEL_MODELS: dict[str, dict[str, Any]] = {
    "llama": {"head_dim": 128},
    "mistral": {"head_dim": 64},
    "qwen2_moe": {"hidden_size": 256},
    "deepseek_v3": {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
}
_LR = 1e-3
_TOLERANCES = {"bf16": 4e-2, "fp16": 4e-2, "fp32": 2e-4}


def kernels(kind: str, layout: dict[str, object], folder: Path) -> Result:
    trial = _trial(folder, kind, KERNEL_MODELS[kind], **layout_keys(layout))
    on_ranks(1, trial.words())
    setup = trial.status()["setup"]
    assert not (fallbacks := [note for note in setup["notes"] if "running without" in note]), fallbacks
    return {"summary": f"{'; '.join(setup['kernels'].values())}; {_compared_with_plain_pytorch(trial)}"}


def engine(ranks: int, layout: dict[str, object], folder: Path) -> Result:
    trial = _trial(folder, "qwen2_moe", {}, **layout_keys(layout))
    on_ranks(ranks, trial.words(train__stop_at_step=1))
    on_ranks(ranks, trial.words())
    return {"summary": f"stopped and resumed; {_compared_with_plain_pytorch(trial)}"}


def tuning(quantize: str | None, engine: str, ranks: int, folder: Path) -> Result:
    keys = {"model__lora": {"rank": 16}, "model__quantize": quantize, "layout__engine": engine, "optim__lr": 10 * _LR}
    trial = _trial(folder, "qwen2_moe", {}, **keys)
    on_ranks(ranks, trial.words())
    on_ranks(1, ["export", str(trial.out), str(folder / "merged"), "--merge", "--dtype", "fp32"])
    first, last = trial.steps()[0]["loss"], trial.evaluations()[-1]["eval_loss"]
    stock = oracle.evaluate(oracle.load(folder / "merged"), trial.rows)
    assert last < first - 0.05, f"the loss went from {first} to {last}"
    assert abs(stock - last) < _tolerance(trial) * stock / 4, f"the merged model's loss is {stock}, not {last}"
    return {"summary": f"loss {first:.3f} to {last:.3f}; merged, in stock transformers {stock:.3f}"}


def quickstart(folder: Path) -> Result:
    steps, out = 8 if is_rehearsal() else 100, folder / "run"
    keys = [f"output_dir={out}", f"train.steps={steps}", f"optim.warmup_steps={steps // 4}", "data.eval_rows=8"]
    on_ranks(1, [str(bundled("recipes") / "moe_pretrain.py"), *keys])
    first = json.loads((out / "metrics.jsonl").read_text().partition("\n")[0])["loss"]
    last = json.loads((out / "status.json").read_text())["eval_loss"]
    assert last < first - 0.5, f"the loss went from {first} to {last}"
    return {"summary": f"{steps} steps, loss {first:.2f} to {last:.2f} held out"}


def layout_keys(layout: dict[str, object]) -> dict[str, object]:
    return {f"layout__{key}": value for key, value in layout.items()}


def _trial(folder: Path, kind: str, sizes: dict[str, Any], **keys: Any) -> Trial:
    torch.set_num_threads(1)  # OpenMP's threads do not survive the forks that follow
    model = tiny.save_model(folder / "model", kind, initializer_range=0.03, **sizes)
    common = {"moe__balance": "none", "optim__lr": _LR, "layout__micro_tokens": 100}
    return Trial(folder, model, train__precision="auto" if torch.cuda.is_available() else "fp32", **common | keys)


def _tolerance(trial: Trial) -> float:
    return _TOLERANCES[trial.status()["setup"]["precision"]]


def _compared_with_plain_pytorch(trial: Trial) -> str:
    expected = oracle.train(oracle.load(trial.model), trial.batches(), [_LR] * 3, eps=EPS)
    pairs = zip(trial.steps(), expected, strict=True)
    worst = max(abs(ours[key] / theirs[key] - 1) for ours, theirs in pairs for key in ("loss", "grad_norm"))
    assert worst < _tolerance(trial), f"loss or gradient norm is off plain PyTorch's by {worst:.1e}"
    return f"{trial.status()['setup']['precision']} within {worst:.1e} of plain PyTorch"


def on_ranks(ranks: int, words: list[str]) -> None:
    """With fewer GPUs than ranks they share, as under `distrain train --share-gpus`."""
    gpus, meeting = torch.cuda.device_count(), {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    processes = []
    for rank in range(ranks):
        own = meeting | {"WORLD_SIZE": str(ranks), "RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {}
        own |= shared_gpu_environment(rank, ranks, gpus) if 0 < gpus < ranks else {}
        processes.append(multiprocessing.Process(target=_rank_main, args=(words, own)))
        processes[-1].start()
    for process in processes:
        process.join()
    assert not any(statuses := [process.exitcode for process in processes]), f"exit status {statuses}; see the log"


def _rank_main(words: list[str], variables: dict[str, str]) -> None:
    os.environ.update(variables)
    # torch renews its thread pool after a fork. Left to autograd's threads, one for each GPU, that is a race.
    torch.set_num_threads(torch.get_num_threads())
    os._exit(main(words))
