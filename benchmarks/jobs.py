"""The benchmark's jobs. Each side gets the same model folder and the same rows, as a rule of token ids."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import grpo, vlm

SMOL = "HuggingFaceTB/SmolLM2-135M"
LR = 1e-5

_SMALL_MOE = {
    **{"model_type": "qwen2_moe", "vocab_size": 49152, "hidden_size": 256, "num_hidden_layers": 6},
    **{"mlp_only_layers": [0], "intermediate_size": 1024, "num_attention_heads": 4, "num_key_value_heads": 4},
    **{"num_experts": 15, "moe_intermediate_size": 160, "num_experts_per_tok": 4},
    "shared_expert_intermediate_size": 320,
}
_DENSE_1B = {
    **{"model_type": "llama", "vocab_size": 49152, "hidden_size": 2048, "num_hidden_layers": 16},
    **{"intermediate_size": 8192, "num_attention_heads": 16, "num_key_value_heads": 4, "tie_word_embeddings": True},
}
_MOE_3B = {
    **{"model_type": "qwen3_moe", "vocab_size": 49152, "hidden_size": 2048, "num_hidden_layers": 9},
    **{"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128},
    **{"num_experts": 64, "moe_intermediate_size": 768, "num_experts_per_tok": 8},
}
_LLAMA_3_8B = {
    **{"model_type": "llama", "vocab_size": 128256, "hidden_size": 4096, "num_hidden_layers": 32},
    **{
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
    },
}
_TINY = {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 2, "intermediate_size": 64}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}


@dataclass(frozen=True)
class Job:
    """A model, a way to train it, and the rows of a step."""

    model: str | dict[str, Any]  # a hub name, or the config of a random model
    batch_size: int
    lengths: tuple[int, int] | None = None  # of random rows; None for GSM8K
    lora: bool = False
    nf4: bool = False
    peer_micro_batch: int | None = None  # the most rows that fit a peer's GPU at once; None for the whole batch
    target: str = ""  # on one H100
    pairs: int = 0  # DPO on so many pairs, timed as a whole process, so that the reference pass counts
    median_length: int = 450
    tile: int = 0  # each row has an image, as one tile of this side; `lengths` then count words
    new_tokens: int = 0  # GRPO with samples of up to so many tokens, timed as a whole process; a row is a prompt

    @property
    def fixed_steps(self) -> int:
        """Of a job that is timed as a whole process; else 0."""
        return grpo.STEPS if self.new_tokens else self.pairs // self.batch_size

    def shrunk(self) -> "Job":
        """The same job at a size that takes a CPU a second."""
        assert isinstance(self.model, dict) and self.lengths
        model = self.model | _TINY | ({"moe_intermediate_size": 16} if self.has_experts else {})
        if self.tile:
            model = self.model | {part: self.model[part] | _TINY for part in ("text_config", "vision_config")}
        lengths = (self.lengths[0] // 16, self.lengths[1] // 16)
        smaller = {"batch_size": min(self.batch_size, 4), "tile": self.tile // 4, "new_tokens": self.new_tokens // 16}
        return replace(self, model=model, lengths=lengths, **smaller)

    @property
    def has_experts(self) -> bool:
        return isinstance(self.model, dict) and "num_experts" in self.model

    @property
    def has_equal_rows(self) -> bool:
        return self.lengths is not None and self.lengths[0] == self.lengths[1]


CPU_JOBS = {
    "moe": Job(_SMALL_MOE, 8, (512, 512)),
    "full": Job(SMOL, 8),
    "lora": Job(SMOL, 8, lora=True),
    "nf4": Job(SMOL, 8, lora=True, nf4=True),
    "dpo": Job(SMOL, 8, lora=True, peer_micro_batch=4, pairs=48),  # 8 pairs at once would take TRL some 24 GiB
    "vlm": Job(vlm.SMOL_VLM, 8, (12, 512), lora=True, median_length=64, tile=256),
    "grpo": Job(grpo.SMOL_INSTRUCT, 2, lora=True, new_tokens=64),
}
_TUNING_TARGET = "2x the speed in 0.6x the memory"
GPU_JOBS = {
    "dense-1b": Job(_DENSE_1B, 8, (2048, 2048), target="1.5x"),
    # As the best published figure: 512k tokens a step, beside which the optimizer's share is small.
    "dense-1b-512k": Job(_DENSE_1B, 256, (2048, 2048), peer_micro_batch=8, target="57% MFU, 1.5x"),
    "moe-3b": Job(_MOE_3B, 32, (2048, 2048), peer_micro_batch=4, target="38% MFU, 2x"),
    "lora-8b": Job(_LLAMA_3_8B, 8, (4096, 4096), lora=True, peer_micro_batch=1, target="15,000 tokens/s"),
    "full-1b": Job(_DENSE_1B, 12, (50, 2048), target=_TUNING_TARGET),
    "lora-1b": Job(_DENSE_1B, 12, (50, 2048), lora=True, target=_TUNING_TARGET),
    "qlora-1b": Job(_DENSE_1B, 12, (50, 2048), lora=True, nf4=True, target=_TUNING_TARGET),
    "vlm-256m": Job(vlm.SMOL_VLM_SHAPE, 16, (50, 2048), lora=True, tile=512, target="1.3x in no more memory"),
    "grpo-135m": Job(
        grpo.SMOL_SHAPE, 2, (64, 160), lora=True, median_length=90, new_tokens=64, target="2x in no more memory"
    ),
}


def model_folder(job: Job, scratch: Path, device: str) -> str:
    if isinstance(job.model, str):
        return job.model
    folder = scratch / f"{job.model['model_type']}-{job.model.get('text_config', job.model)['hidden_size']}"
    folder = folder.with_name(f"{folder.name}-with-tokenizer") if job.new_tokens else folder
    if not (folder / "whole").exists():  # a deadline may have cut an earlier one short
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        torch.manual_seed(0)
        with torch.device(device):
            if job.tile:
                vlm.save_random_model(job.model, folder)
            else:
                config = AutoConfig.for_model(**job.model)
                AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        if job.new_tokens:
            grpo.save_word_tokenizer(job.model["vocab_size"], folder)
        (folder / "whole").touch()
    return str(folder)


def write_rows(job: Job, steps: int, gsm8k: Path | None, path: Path) -> None:
    count = steps * job.batch_size
    if job.tile:
        rows = vlm.rows(_random_lengths(job, count, np.random.default_rng(0)), path.parent)
    elif job.new_tokens and job.lengths:
        rows = [{"prompt": " ".join(map(str, row["input_ids"]))} for row in _random_rows(job, count)]
    elif job.new_tokens:
        rows = [
            {"prompt": [{"role": "user", "content": pair["prompt"].strip()}]} for pair in _gsm8k_pairs(gsm8k, count)
        ]
    elif job.lengths:
        rows = _random_rows(job, count)
    else:
        pairs = _gsm8k_pairs(gsm8k, count)
        rows = pairs if job.pairs else tokenized(pairs, "chosen")
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def _row(ids: list[int], prompt_length: int) -> dict[str, Any]:
    return {"input_ids": ids, "labels": [-100] * prompt_length + ids[prompt_length:]}


def _random_lengths(job: Job, count: int, draw: np.random.Generator) -> list[int]:
    """They are log-normal, as those of chats are."""
    assert job.lengths
    return np.clip(draw.lognormal(np.log(job.median_length), 0.9, count), *job.lengths).astype(int).tolist()


def _random_rows(job: Job, count: int) -> list[dict[str, Any]]:
    assert job.lengths and isinstance(job.model, dict)
    draw, (shortest, longest) = np.random.default_rng(0), job.lengths
    return [
        _row(draw.integers(3, job.model["vocab_size"], n).tolist(), 0 if shortest == longest else n // 3)
        for n in _random_lengths(job, count, draw)
    ]


def _gsm8k_pairs(file: Path | None, count: int) -> list[dict[str, Any]]:
    """The rejected answer is that of the question before."""
    assert file
    records = [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()[:count]]
    return [
        {"prompt": record["question"] + "\n", "chosen": record["answer"], "rejected": records[index - 1]["answer"]}
        for index, record in enumerate(records)
    ]


def tokenized(pairs: list[dict[str, Any]], side: str) -> list[dict[str, Any]]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    parts = [(tokenizer.encode(pair["prompt"]), tokenizer.encode(pair[side])) for pair in pairs]
    return [_row([*prompt, *answer, tokenizer.eos_token_id], len(prompt)) for prompt, answer in parts]
