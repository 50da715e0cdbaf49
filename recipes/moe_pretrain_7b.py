"""Pretrain a mixture-of-experts model of 7B parameters, 1B of them active, on 8 GPUs of 80 GB.

    distrain plan recipes/moe_pretrain_7b.py --ranks 8 --gpu H100 --row-tokens 4096
    accelerate launch --num_processes 8 -m distrain recipes/moe_pretrain_7b.py data.train=my/corpus

The layout is left to `auto`. This recipe has been planned, but not yet run on GPUs.
"""

from distrain import CheckpointConfig, DataConfig, ModelConfig, MoeConfig, OptimConfig, Recipe, TrainConfig

recipe = Recipe(
    output_dir="runs/moe_pretrain_7b",
    model=ModelConfig(
        # One dense layer, then 17 in which a token passes through the shared expert and 4 of the 64 routed ones.
        config={
            "model_type": "qwen2_moe",
            "hidden_size": 2048,
            "num_hidden_layers": 18,
            "mlp_only_layers": [0],
            "intermediate_size": 6144,
            "num_attention_heads": 16,
            "num_key_value_heads": 4,
            "num_experts": 64,
            "num_experts_per_tok": 4,
            "norm_topk_prob": True,
            "moe_intermediate_size": 960,
            "shared_expert_intermediate_size": 1920,
            "max_position_embeddings": 4096,
            "tie_word_embeddings": False,
        },
        tokenizer="HuggingFaceTB/SmolLM2-135M",  # 49,152 tokens; or {"vocab_size": N} to train one on your corpus
    ),
    data=DataConfig(
        # Parquet or JSONL files with a `text` field, or text files. For a mixture, give a list of
        # Source(path=..., name=..., weight=...). For billions of tokens, see `distrain data --shard` in docs/data.md.
        train="corpus",
        max_length=4096,
        eval_rows=512,
    ),
    train=TrainConfig(global_batch_size=512, tokens=100_000_000_000, eval_every=1000),  # 2M tokens a step
    # The learning rate stays at its peak until the last tenth, so checkpoint.resume_from can branch off a longer run.
    optim=OptimConfig(lr=4e-4, weight_decay=0.1, schedule="wsd", warmup_steps=2000, min_lr_ratio=0.1),
    moe=MoeConfig(balance="loss", balance_weight=0.01, z_loss_weight=0.001),
    checkpoint=CheckpointConfig(every=None, keep_every=10_000),  # and one every 30 minutes
)
