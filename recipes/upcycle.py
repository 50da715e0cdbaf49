"""Upcycle a dense model into a mixture of experts, and go on pretraining it.

    accelerate launch -m distrain recipes/upcycle.py

That gives SmolLM2-135M four experts in each layer, 374M parameters in all, and takes a few steps on Python's own
source. The experts take billions of tokens to specialise. For a Qwen3:

    accelerate launch -m distrain recipes/upcycle.py model.path=Qwen/Qwen3-1.7B model.upcycle.model_type=qwen3_moe \\
        data.train=my/corpus train.tokens=10000000000 train.global_batch_size=512 data.max_length=4096
"""

import sysconfig
from pathlib import Path

from distrain import DataConfig, ModelConfig, MoeConfig, OptimConfig, Recipe, TrainConfig

recipe = Recipe(
    output_dir="runs/upcycle",
    model=ModelConfig(
        path="HuggingFaceTB/SmolLM2-135M",
        # Each expert starts as a copy of its layer's MLP, and only the routers are new. So step 0 has the dense loss.
        upcycle={"model_type": "mixtral", "num_experts": 4, "num_experts_per_tok": 2},
    ),
    data=DataConfig(train=Path(sysconfig.get_path("stdlib")) / "*.py", max_length=256, eval_rows=8),
    train=TrainConfig(global_batch_size=2, steps=10, eval_at_start=True),
    optim=OptimConfig(lr=1e-4, weight_decay=0.1, warmup_steps=3),
    moe=MoeConfig(balance_weight=0.01),
)
