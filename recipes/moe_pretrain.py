"""Pretrain a small mixture-of-experts model on prose and code, with no download.

    accelerate launch -m distrain recipes/moe_pretrain.py
    accelerate launch -m distrain recipes/moe_pretrain.py data.train=my/corpus output_dir=runs/mine

It takes a few minutes on two CPU cores. moe_pretrain_7b.py is the same job at a real size.
"""

import sysconfig
from pathlib import Path

from distrain import CheckpointConfig, DataConfig, ModelConfig, MoeConfig, OptimConfig, Recipe, Source, TrainConfig

library = Path(sysconfig.get_path("stdlib"))

recipe = Recipe(
    output_dir="runs/moe_pretrain",
    model=ModelConfig(
        # Any transformers config will do. Here each token passes through the shared expert and 2 of the 8 routed ones.
        config={
            "model_type": "qwen2_moe",
            "hidden_size": 128,
            "num_hidden_layers": 4,
            "num_attention_heads": 4,
            "num_key_value_heads": 4,
            "num_experts": 8,
            "num_experts_per_tok": 2,
            "norm_topk_prob": True,
            "moe_intermediate_size": 128,
            "shared_expert_intermediate_size": 256,
            "max_position_embeddings": 1024,
            "tie_word_embeddings": True,
        },
        tokenizer={"vocab_size": 4096},  # a byte-level BPE, trained on the data below
    ),
    data=DataConfig(
        # Text that every Python installation has. A weight is the source's share of the rows.
        train=[
            Source(path=library / "pydoc_data" / "topics.py", name="prose", weight=1),
            Source(path=library / "*.py", name="code", weight=2),
        ],
        max_length=256,
        eval_fraction=0.02,
    ),
    train=TrainConfig(global_batch_size=8, steps=400, eval_every=100),
    optim=OptimConfig(lr=3e-3, weight_decay=0.1, warmup_steps=30, min_lr_ratio=0.1),
    moe=MoeConfig(balance_weight=0.02, z_loss_weight=0.001),
    checkpoint=CheckpointConfig(every=100),
)
