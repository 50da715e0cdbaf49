"""Preference tuning with DPO and LoRA, on pairs of a chosen and a rejected answer.

    accelerate launch -m distrain recipes/dpo.py

That tunes a small model on a model-written sample. To go on from an SFT adapter, which is then the reference too:

    accelerate launch -m distrain recipes/dpo.py model.adapter=runs/lora_exact_match
"""

from pathlib import Path

from distrain import DataConfig, LoraConfig, ModelConfig, ObjectiveConfig, OptimConfig, Recipe, TrainConfig

recipe = Recipe(
    output_dir="runs/dpo",
    model=ModelConfig(path="HuggingFaceTB/SmolLM2-135M-Instruct", lora=LoraConfig(rank=16, alpha=32)),
    data=DataConfig(
        train=Path(__file__).parent / "samples" / "dpo" / "pairs.jsonl",  # prompt, chosen, rejected: text or messages
        max_length=1024,  # the prompt and one answer
        eval_rows=8,
    ),
    # The reference model scores every pair once, before step 1. ipo takes the same keys; simpo and orpo need no
    # reference. A larger beta keeps the model nearer to it.
    objective=ObjectiveConfig(name="dpo", beta=0.1),
    train=TrainConfig(global_batch_size=4, epochs=1, eval_every=5),  # 4 pairs a step
    optim=OptimConfig(lr=5e-5, warmup_ratio=0.1),  # high, for so few pairs; without LoRA, about 5e-7
)
