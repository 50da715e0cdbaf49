"""Full instruction tuning on Alpaca-style parquet files, with Chinese prompt formats.

    accelerate launch -m distrain recipes/full_instruct.py

That tunes a small model on a model-written sample. It is meant for a model of your own pretraining, such as that of
moe_pretrain_7b.py; name the run, or one of its checkpoints:

    accelerate launch -m distrain recipes/full_instruct.py model.path=runs/moe_pretrain_7b 'data.train=my/*.parquet'
"""

from pathlib import Path

from distrain import DataConfig, ModelConfig, OptimConfig, Recipe, TrainConfig

recipe = Recipe(
    output_dir="runs/full_instruct",
    model=ModelConfig(
        path="HuggingFaceTB/SmolLM2-135M",
        special_tokens={"eos": "<|im_end|>"},  # ends each answer; added to the model if it lacks it
    ),
    data=DataConfig(
        train=Path(__file__).parent / "samples" / "full_instruct" / "*.parquet",  # instruction, input, output
        # A row takes the first format whose fields are all non-empty.
        prompt_format=[
            "下面是一个任务和它的输入。请完成它。\n\n### 指令:\n{instruction}\n\n### 输入:\n{input}\n\n### 回答:\n",
            "下面是一个任务。请完成它。\n\n### 指令:\n{instruction}\n\n### 回答:\n",
        ],
        max_length=1024,
        eval_fraction=0.15,  # held out; the run closes with their perplexity
    ),
    train=TrainConfig(global_batch_size=4, epochs=2),
    optim=OptimConfig(lr=5e-5, weight_decay=0.1, warmup_ratio=0.1),
)
