"""QLoRA chat tuning: 4-bit weights, adapters on every linear layer, and loss on the answers only.

    accelerate launch -m distrain recipes/qlora_chat.py

That tunes a small model on a model-written sample. It is meant for Qwen/Qwen3-8B, or any base model of 7B and up:

    accelerate launch -m distrain recipes/qlora_chat.py model.path=Qwen/Qwen3-8B data.train=my/chats.jsonl \\
        train.global_batch_size=64 data.eval_rows=500
"""

from pathlib import Path

from distrain import DataConfig, LayoutConfig, LoraConfig, ModelConfig, OptimConfig, Recipe, TrainConfig

recipe = Recipe(
    output_dir="runs/qlora_chat",
    model=ModelConfig(
        path="HuggingFaceTB/SmolLM2-135M",
        quantize="nf4",  # double-quantized; each rank loads straight onto its own device, a tensor at a time
        lora=LoraConfig(rank=64, alpha=16, dropout=0.05),  # all linear layers but the head
    ),
    data=DataConfig(
        # Firefly's rows: {"conversation": [{"human": ..., "assistant": ...}, ...]}. `messages` and ShareGPT work too.
        train=Path(__file__).parent / "samples" / "qlora_chat" / "chats.jsonl",
        chat_template="firefly",  # leave it out to keep the template of a chat model
        max_length=1024,
        eval_rows=4,
    ),
    train=TrainConfig(global_batch_size=4, epochs=2),
    # A paged optimizer moves its state to the CPU when a long batch needs the GPU's memory.
    optim=OptimConfig(name="paged_adamw_32bit", lr=2e-4, schedule="constant", warmup_ratio=0.1, max_grad_norm=0.3),
    layout=LayoutConfig(recompute=True),  # DDP if the model fits one GPU, else FSDP
)
