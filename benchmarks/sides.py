"""Runs one side of one job in a process of its own, and writes what it measured as JSON."""

import importlib
import importlib.util
import json
import os
import resource
import sys
import threading
import time
from pathlib import Path
from typing import Any

from benchmarks import grpo, vlm
from benchmarks.jobs import LR, Job

# Each peer setting, as what it changes in the plain Trainer with its largest micro-batch.
PEERS: dict[str, dict[str, Any]] = {
    "Trainer, one row per micro-batch": {"one_row": True},
    "Trainer, largest micro-batch": {},
    "Trainer, eager experts": {"experts": "eager"},
    "Trainer, compiled": {"compile": True},
    "TRL": {"trl": True},
    "TRL, padding-free": {"trl": True, "padding_free": True},
    "TRL DPO, largest micro-batch": {"dpo": True},
    "TRL DPO, one pair per micro-batch": {"dpo": True, "one_row": True},
    "TRL DPO, one pair, reference first": {"dpo": True, "one_row": True, "precompute": True},
    "TRL with images, largest micro-batch": {"images": True},
    "TRL with images, one row per micro-batch": {"images": True, "one_row": True},
    "TRL with images, compiled": {"images": True, "compile": True},
    "TRL GRPO, largest micro-batch": {"grpo": True, "samples_at_once": 16},
    "TRL GRPO, four samples per micro-batch": {"grpo": True, "samples_at_once": 4},
    "TRL GRPO, one sample per micro-batch": {"grpo": True, "samples_at_once": 1},
    "TRL GRPO, continuous batching": {
        "grpo": True,
        "samples_at_once": 4,
        "config": grpo.CONTINUOUS_BATCHING,
    },
    "TRL GRPO, compiled static cache": {
        "grpo": True,
        "samples_at_once": 16,
        "config": {"cache_implementation": "static"},
    },
}


def peers_for(job: Job, compile: bool) -> list[str]:
    """The settings that can differ from the others on this job, and that are installed."""
    has_trl = bool(importlib.util.find_spec("trl"))
    applies = {
        "Trainer, one row per micro-batch": job.peer_micro_batch != 1,
        "Trainer, compiled": compile,
        "TRL with images, compiled": compile,
        "TRL GRPO, compiled static cache": compile,
        "Trainer, eager experts": job.has_experts,
        "TRL": has_trl,
        "TRL, padding-free": has_trl and not job.has_equal_rows,
    }
    kind = {"dpo": bool(job.pairs), "images": bool(job.tile), "grpo": bool(job.new_tokens)}
    of_its_kind = (peer for peer in PEERS if all(PEERS[peer].get(key, False) == kind[key] for key in kind))
    return [peer for peer in of_its_kind if applies.get(peer, True)]


def finish(task: dict[str, Any], step_ends: list[float], losses: list[float]) -> None:
    import torch

    on_gpu = task["device"] == "cuda"
    peak = torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    result = {"step_ends": step_ends, "losses": losses, "peak_memory": peak, "waited": task["waited"]}
    Path(task["result"]).write_text(json.dumps(result))
    os._exit(0)


def run_distrain(job: Job, task: dict[str, Any]) -> None:
    import distrain

    on_gpu, steps, metrics = task["device"] == "cuda", task["steps"], Path(task["out"]) / "metrics.jsonl"
    first_step_ended: list[float] = []
    is_cut_short = on_gpu and not job.fixed_steps

    def report() -> None:
        lines = [json.loads(line) for line in metrics.read_text().split("\n")[:steps]]
        ends = [first_step_ended[0] + sum(line["step_time"] for line in lines[1:step]) for step in range(1, steps + 1)]
        finish(task, ends, [line["loss"] for line in lines])

    def watch() -> None:
        while not (metrics.exists() and metrics.stat().st_size):
            time.sleep(0.05)
        first_step_ended.append(time.time())
        while is_cut_short and metrics.read_text().count("\n") < steps:
            time.sleep(0.5)
        if is_cut_short:
            report()

    threading.Thread(target=watch, daemon=True).start()
    model = {"path": task["model"], "lora": {"rank": 16} if job.lora else None, "quantize": "nf4" if job.nf4 else None}
    # On a GPU it is the start of a long run, for which `auto` compiles. On a CPU it is the whole run, with its save.
    train = {
        "global_batch_size": job.batch_size,
        "steps": 100_000 if is_cut_short else steps,
        "precision": task["precision"],
    }
    keys: dict[str, Any] = {
        "output_dir": task["out"],
        "model": model,
        "data": {"train": task["rows"], "shuffle": False, "max_length": job.lengths[1] if job.lengths else 2048},
        "train": train,
        "optim": {"lr": LR, "schedule": "constant", "betas": (0.9, 0.999)},
        "objective": {"name": "dpo" if job.pairs else "lm"},
        "moe": {"balance": "none"},
        "checkpoint": {"every_epoch": False},
        "log": {"to": []},
    }
    if job.tile:
        keys["data"] |= {"max_length": None, "processor_kwargs": vlm.processor_kwargs(job.tile)}
    if job.new_tokens:
        keys |= grpo.recipe_keys(job.new_tokens)
    distrain.train(distrain.load_recipe(keys, task["overrides"]), overwrite=True)
    report()


def _peer_model(job: Job, task: dict[str, Any], setting: dict[str, Any]) -> Any:
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig

    half = job.lora and task["precision"] == "bf16"  # frozen weights need no fp32 masters
    options: dict[str, Any] = {"dtype": torch.bfloat16 if half else torch.float32, "device_map": task["device"]}
    if "experts" in setting:
        options["experts_implementation"] = setting["experts"]
    if job.nf4:
        four_bit = {
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": True,
            "bnb_4bit_compute_dtype": options["dtype"],
        }
        options["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, **four_bit)
    model = (AutoModelForImageTextToText if job.tile else AutoModelForCausalLM).from_pretrained(
        task["model"], **options
    )
    model.config.use_cache = False
    if job.lora:
        import peft

        targets = vlm.LORA_TARGETS if job.tile else "all-linear"
        config = peft.LoraConfig(r=16, lora_alpha=32, target_modules=targets, task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, config)
    return model


def run_peer(job: Job, task: dict[str, Any]) -> None:
    import torch
    import transformers
    from tokenizers import Tokenizer, models

    setting, on_gpu = PEERS[task["side"]], task["device"] == "cuda"
    step_ends: list[float] = []
    losses: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
            if "loss" in logs:  # reading the loss has waited for the device
                step_ends.append(time.time())
                losses.append(float(logs["loss"]))

    micro_batch_size = 1 if setting.get("one_row") else job.peer_micro_batch or job.batch_size
    arguments = {
        **{"output_dir": task["out"], "max_steps": task["steps"], "train_sampling_strategy": "sequential"},
        **{
            "per_device_train_batch_size": micro_batch_size,
            "gradient_accumulation_steps": job.batch_size // micro_batch_size,
        },
        **{"learning_rate": LR, "lr_scheduler_type": "constant", "optim": "adamw_torch_fused"},
        **{"bf16": task["precision"] == "bf16", "use_cpu": not on_gpu, "torch_compile": bool(setting.get("compile"))},
        **{"gradient_checkpointing": False, "logging_steps": 1, "save_strategy": "no", "report_to": "none"},
    }
    rows = [json.loads(line) for line in Path(task["rows"]).read_text().splitlines()]
    # The rows are ids already; the peers want a tokenizer only to pad with.
    padder = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel({"#": 0}, "#")), pad_token="#", eos_token="#"
    )
    common = {"model": _peer_model(job, task, setting), "callbacks": [Clock()]}
    if job.pairs:
        import datasets
        import trl

        config = trl.DPOConfig(**arguments, max_length=None, precompute_ref_log_probs=bool(setting.get("precompute")))
        tokenizer = transformers.AutoTokenizer.from_pretrained(task["model"], pad_token="<|endoftext|>")
        trainer = trl.DPOTrainer(
            args=config, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer, **common
        )
    elif job.new_tokens:
        trainer = grpo.trl_trainer(task["model"], job.new_tokens, rows, arguments, setting, **common)
    elif job.tile:
        trainer = vlm.trl_trainer(task["model"], job.tile, rows, arguments, **common)
    elif setting.get("trl"):
        import datasets
        import trl

        only_trl = {"padding_free": setting.get("padding_free", False), "max_length": None, "router_aux_loss_coef": 0.0}
        config = trl.SFTConfig(**arguments, **only_trl)
        trainer = trl.SFTTrainer(
            args=config, train_dataset=datasets.Dataset.from_list(rows), processing_class=padder, **common
        )
    else:
        collator = transformers.DataCollatorForSeq2Seq(padder)
        trainer = transformers.Trainer(
            args=transformers.TrainingArguments(**arguments), train_dataset=rows, data_collator=collator, **common
        )
    torch.manual_seed(0)
    trainer.train()
    finish(task, step_ends, losses)


def run(task: dict[str, Any]) -> None:
    """Writes the task's result, and ends the process."""
    if task["device"] == "cuda":  # or Trainer would spread each batch over all GPUs
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    (run_peer if task["side"] in PEERS else run_distrain)(Job(**task["job"]), task)


def main() -> None:
    task = json.loads(sys.argv[1])
    is_peer = task["side"] in PEERS
    if task["device"] == "cuda":  # while another side has the GPU
        trl = ["trl.trainer.sft_trainer"] if task["side"].startswith("TRL") else []
        for module in ["transformers.trainer", *trl] if is_peer else ["distrain.training.trainer"]:
            importlib.import_module(module)
    ready = time.time()
    input()
    task["waited"] = time.time() - ready
    run(task)


if __name__ == "__main__":
    main()
