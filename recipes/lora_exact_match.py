"""LoRA on chats that keeps the step with the best exact match, shows samples, and stops early.

    accelerate launch -m distrain recipes/lora_exact_match.py

That teaches a small model to write dates as 2021-03-04, on a model-written sample. For your own task, change the
model, the two files, and what `exact_match` counts as right.
"""

import json
from pathlib import Path

from distrain import DataConfig, LogConfig, LoraConfig, ModelConfig, OptimConfig, Recipe, Step, TrainConfig

samples = Path(__file__).parent / "samples" / "lora_exact_match"
validation = samples / "validation.jsonl"  # {"messages": [{"role": ..., "content": ...}, ...]}


def exact_match(step: Step) -> dict[str, float] | None:
    """Runs on every rank after each step. Generating takes time, so it scores only where there was an evaluation."""
    if "eval_loss" not in step.metrics:
        return None
    chats = [json.loads(line)["messages"] for line in validation.read_text(encoding="utf-8").splitlines()]
    answers = step.generate([chat[:-1] for chat in chats], max_new_tokens=16)
    right = [answer.strip() == chat[-1]["content"] for answer, chat in zip(answers, chats, strict=True)]
    return {"exact_match": sum(right) / len(right)}


recipe = Recipe(
    output_dir="runs/lora_exact_match",
    model=ModelConfig(path="HuggingFaceTB/SmolLM2-135M-Instruct", lora=LoraConfig(rank=16, alpha=32)),
    data=DataConfig(train=samples / "train.jsonl", eval=validation),
    train=TrainConfig(
        global_batch_size=4,
        epochs=3,
        eval_every=6,
        eval_at_start=True,  # step 0 shows what the model could do before
        best={"metric": "exact_match", "patience": 2},  # final/ is made of the step with the highest
    ),
    optim=OptimConfig(lr=1e-3, warmup_steps=3),
    log=LogConfig(samples=["The ferry sails on the 9th of June 2031. Date?"], sample_tokens=16),
    callbacks=[exact_match],
)
