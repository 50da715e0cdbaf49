"""Knowledge distillation: a student learns a frozen teacher's next-token distribution on the answers of chats.

    accelerate launch -m distrain recipes/distill.py

That lets a small base model learn from its own chat version, on a model-written sample. It is meant for a teacher that
is larger than the student, and has the same tokenizer:

    accelerate launch -m distrain recipes/distill.py model.path=Qwen/Qwen3-0.6B model.tokenizer=null \\
        objective.teacher=Qwen/Qwen3-8B data.train=my/chats.jsonl
"""

from pathlib import Path

from distrain import DataConfig, ModelConfig, ObjectiveConfig, OptimConfig, Recipe, TrainConfig

teacher = "HuggingFaceTB/SmolLM2-135M-Instruct"

recipe = Recipe(
    output_dir="runs/distill",
    model=ModelConfig(path="HuggingFaceTB/SmolLM2-135M", tokenizer=teacher),  # the same ids, with a chat template
    data=DataConfig(
        train=Path(__file__).parent / "samples" / "distill" / "chats.jsonl",  # any rows will do, plain text too
        eval_rows=4,
    ),
    objective=ObjectiveConfig(
        name="distill",
        teacher=teacher,  # teacher_quantize="nf4" holds a large one in a quarter of the memory
        kl_weight=0.8,  # the rest of the loss is the cross-entropy of the answers as they are written
        temperature=1.0,
    ),
    train=TrainConfig(global_batch_size=4, epochs=2, eval_at_start=True),
    optim=OptimConfig(lr=5e-5, warmup_ratio=0.1),
)
